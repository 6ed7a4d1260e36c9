"""A subset of a store's images, selected by patterns over their names."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from itm.errors import ItmError, format_list
from itm.patterns import Pattern, PatternError, Patterns, compile_patterns, parse_patterns, resolve_exclusions
from itm.store import ImageReader


class QueryError(ItmError):
    """An error in a query. Its message contains no local path, so a server may send it to any client."""


@dataclass(frozen=True)
class NameFilter:
    """The images that match a pattern of `within`, if there is one, and no pattern of `exclude` in any letter case."""

    within: tuple[Pattern, ...] = ()
    exclude: tuple[Pattern, ...] = ()

    @classmethod
    def from_patterns(cls, within: Patterns, exclude: Patterns) -> "NameFilter":
        """Parse the patterns of a query. They may come from the network, so the file system is not accessed."""
        return cls(parse_patterns(within, resolve_links=False), parse_patterns(exclude, resolve_links=False))

    def compile_predicate(self, images: ImageReader | None, image_directory: Path | None) -> Callable[[str], bool]:
        """Return a predicate that is true for the selected names. `image_directory` is the value of `--photos`."""
        is_within = _compile_for_store(self.within, images, image_directory, ignore_case=False)
        is_excluded = _compile_for_store(self.exclude, images, image_directory, ignore_case=True)
        return lambda name: (not self.within or is_within(name)) and not is_excluded(name)

    def resolve_exclusions(
        self, images: ImageReader | None, image_directory: Path | None, image_names: Collection[str]
    ) -> "NameFilter":
        """Apply `patterns.resolve_exclusions`. Only `image_names` are matched, and only they can appear in an error."""

        def has_match(pattern: Pattern) -> bool:
            return any(map(_compile_for_store([pattern], images, image_directory, ignore_case=True), image_names))

        try:
            return replace(self, exclude=resolve_exclusions(self.exclude, has_match, image_names))
        except PatternError as error:
            raise QueryError(str(error)) from None

    def build_empty_error(self) -> QueryError:
        """Return the error for a filter that selects no image."""
        conditions = " and ".join(
            f"{preposition} {format_list(repr(pattern.text) for pattern in patterns)}"
            for preposition, patterns in (("in", self.within), ("outside", self.exclude))
            if patterns
        )
        return QueryError(f"No image is {conditions}. Give a directory or a glob as it appears in the image names.")


NO_FILTER = NameFilter()


def _compile_for_store(
    patterns: Sequence[Pattern], images: ImageReader | None, image_directory: Path | None, ignore_case: bool
) -> Callable[[str], bool]:
    """Return a predicate that matches `patterns` against an image's name in the store and in each of its sources."""
    sources = images.sources if images and patterns else []
    source_roots = {source: source.list_candidates(images.store) for source in sources} if images else {}
    roots = [image_directory.absolute(), image_directory.resolve()] if image_directory else []
    if images is None or len(sources) < 2:
        roots += (root for candidates in source_roots.values() for root in candidates)
        return compile_patterns(patterns, roots, ignore_case=ignore_case)
    matches_name = compile_patterns(patterns, roots, ignore_case=ignore_case)
    matches_source_name = {
        source: compile_patterns(patterns, candidates, ignore_case=ignore_case, matches_root=True)
        for source, candidates in source_roots.items()
    }
    return lambda name: (
        matches_name(name)
        or any(matches_source_name[source](source_name) for source, source_name, _ in images.list_origins(name))
    )
