"""The patterns of `--in` and `--exclude`, parsed identically for every command, the Python API and the search page."""

import fnmatch
import glob
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path

from itm.errors import ItmError
from itm.progress import log

MIN_SIMILARITY = 0.76  # The lowest `SequenceMatcher.ratio` at which one name counts as a misspelling of another.


class PatternError(ItmError):
    """An exclusion matches no image, but resembles the name of one."""


@dataclass(frozen=True)
class Pattern:
    """A glob over image names, which may also be a file system path."""

    text: str  # As the user wrote it.
    absolute_paths: tuple[str, ...] = ()  # What `text` meant as a path when it was parsed.

    def get_globs(self, roots: Iterable[Path], matches_root: bool) -> Iterator[str]:
        """Yield each glob that the pattern can mean for names relative to `roots`, the paths of one directory.

        If `matches_root` is true, the directory's own name matches all of its images.
        """
        for spelling in _get_spellings(self.text):
            yield spelling
            for root in roots:
                top, slash, rest = spelling.removeprefix("./").partition("/")
                if top == root.name and (slash or matches_root):
                    yield f".{slash}{rest}"
        for root in roots:
            for path in (Path(path) for path in self.absolute_paths):
                if root in path.parents:
                    yield f"./{path.relative_to(root)}"
                elif root.is_relative_to(path) and (matches_root or self.text.startswith(("/", "~/"))):
                    yield "."


PatternLike = str | os.PathLike[str] | Pattern
Patterns = PatternLike | Iterable[PatternLike]


def parse_patterns(patterns: Patterns, resolve_links: bool = True) -> tuple[Pattern, ...]:
    """Parse one pattern or several. With `resolve_links=False` the file system is not accessed."""
    items = [patterns] if isinstance(patterns, str | os.PathLike | Pattern) else patterns
    return tuple(item if isinstance(item, Pattern) else _parse_pattern(item, resolve_links) for item in items)


def _parse_pattern(pattern: str | os.PathLike[str], resolve_links: bool) -> Pattern:
    text = os.fspath(pattern)
    if "/" not in text.rstrip("/"):
        return Pattern(text)
    path = Path(os.path.abspath(os.path.expanduser(text) if text.startswith("~/") else text))  # noqa: PTH100, PTH111
    # Any leading part of the path may be a link to the image directory, and the rest may be a link out of it.
    prefixes = filter(os.path.exists, (path, *path.parents)) if resolve_links else ()
    paths = [path, *(prefix.resolve() / path.relative_to(prefix) for prefix in prefixes)]
    return Pattern(text, tuple(dict.fromkeys(map(str, paths))))


def _get_spellings(text: str) -> set[str]:
    """Return `text`, and `text` without surrounding spaces and quotes, backslashes or a leading slash."""
    cleaned = text.strip().strip("\"'").replace("\\", "/").rstrip("/")
    return {text.rstrip("/"), f"./{posixpath.normpath(cleaned).lstrip('/')}" if "/" in cleaned else cleaned} - {""}


def compile_patterns(
    patterns: Iterable[Pattern], roots: Sequence[Path] = (), *, ignore_case: bool = False, matches_root: bool = False
) -> Callable[[str], bool]:
    """Return a predicate that is true for the image names that match any of `patterns`.

    A glob is matched against the full name, and `*` crosses directories. A directory matches everything under it:
    `private` is a directory or file of that name at any depth, and `./private` or `2021/private` starts at the top.
    `roots` and `matches_root` are as in `Pattern.get_globs`.
    """
    globs = set()
    for text in (text for pattern in patterns for text in pattern.get_globs(roots, matches_root)):
        path = "*" if text == "." else unicodedata.normalize("NFC", text).removeprefix("./")
        for form in (path, path.replace("**/", ""), glob.escape(path)):  # A directory may be named "[2021] Rome".
            globs |= {form, f"{form}/*"} if "/" in text else {form, f"{form}/*", f"*/{form}", f"*/{form}/*"}
    expression = "|".join(map(fnmatch.translate, sorted(globs))) or "(?!)"
    match = re.compile(expression, re.IGNORECASE if ignore_case else 0).match
    return lambda name: match(name) is not None


def resolve_exclusions(
    patterns: Iterable[Pattern], has_match: Callable[[Pattern], bool], image_names: Collection[str]
) -> tuple[Pattern, ...]:
    """Return `patterns`, followed by the items of each one that matches nothing and is a list such as `a, b`.

    Any other pattern that matches nothing raises `PatternError` if it resembles one of `image_names`, and is
    otherwise logged.
    """
    resolved = list(patterns)
    for pattern in resolved:  # The loop also visits the items that it appends.
        if has_match(pattern):
            continue
        items = parse_patterns(filter(None, map(str.strip, re.split("[,;|{}]", pattern.text))), resolve_links=False)
        words = parse_patterns(pattern.text.split(), resolve_links=False)
        if len(items) > 1:
            resolved += items
        elif len(words) > 1 and all(map(has_match, words)):
            resolved += words
        elif similar_name := _find_similar_name(pattern.text, image_names):
            raise PatternError(
                f"The exclusion {pattern.text!r} matches no image, but resembles {similar_name!r}, which would be "
                "included. Correct the pattern, or remove it."
            )
        else:
            log.warning(f"The exclusion {pattern.text[:200]!r} matches no image.")
    return tuple(resolved)


def _find_similar_name(text: str, image_names: Collection[str]) -> str | None:
    """Return a directory or an image whose last path components resemble those of the pattern `text`."""
    parts = [part for part in text.replace("\\", "/").split("/") if part.strip("*. ")]
    if text.startswith(("/", "~")):  # The directories above may be a different path to the image directory.
        parts = parts[-1:]
    if not parts:
        return None
    directories: set[str] = set()
    for name in image_names:
        while (name := name.rpartition("/")[0]) and name not in directories:
            directories.add(name)
    resembles_directory = cache(_resembles_directory)
    for names, resembles in ((sorted(directories), resembles_directory), (image_names, _resembles_file)):
        for name in names:
            *parents, last = name.split("/")
            # A wildcard alone says nothing about a name without the pattern's directories.
            is_informative = "*" not in parts[-1] or len(parents) >= min(1, len(parts) - 1)
            parents_agree = all(map(resembles_directory, reversed(parts[:-1]), reversed(parents)))
            if is_informative and parents_agree and resembles(parts[-1], last):
                return name
    return None


def _split_words(text: str) -> list[str]:
    """Return the runs of letters and of digits in `text`, without case or accents."""
    letters = text if text.isascii() else re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    return re.findall(r"\d+|[^\W\d_]+", letters.casefold())


def _is_misspelling(first: str, second: str) -> bool:
    """Return whether the two names differ only by a typing error. Names with different numbers never do."""
    first_words, second_words = _split_words(first), _split_words(second)
    if not first_words or list(filter(str.isdigit, first_words)) != list(filter(str.isdigit, second_words)):
        return False
    first, second = ("".join(word for word in words if not word.isdigit()) for words in (first_words, second_words))
    return sorted(first) == sorted(second) or SequenceMatcher(None, first, second).ratio() >= MIN_SIMILARITY


def _resembles_directory(part: str, directory: str) -> bool:
    words = set(_split_words(part))
    return (bool(words) and words <= set(_split_words(directory))) or _is_misspelling(part, directory)


def _resembles_file(part: str, file_name: str) -> bool:
    """Return whether `part` is the file's stem, its extension, or its name with a typing error."""
    stem, _, extension = file_name.lower().rpartition(".")
    part_stem, dot, part_extension = part.lower().rpartition(".")
    if not dot:
        return part_extension in (stem, extension)
    if not part_stem.strip("*"):
        return _is_misspelling(part_extension, extension)
    return fnmatch.fnmatchcase(stem, part_stem) or _is_misspelling(part_stem, stem)
