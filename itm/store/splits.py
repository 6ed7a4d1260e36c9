"""Assign images to splits: an explicit split wins, then an existing one, then the hash of the name.

An image keeps its split under any name. An image without one joins its duplicates, near-duplicates and group.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from itm.errors import ItmError, format_count, format_list
from itm.files.locking import DirectoryLockedError, lock_directory
from itm.graph import find_connected_components
from itm.manifests import match_names
from itm.manifests.splits import STANDARD_SPLITS
from itm.progress import log
from itm.store.holdout import select_holdout_images
from itm.store.images import ImageReader
from itm.store.index import Index
from itm.store.near_duplicates import find_near_duplicates
from itm.store.tables import ORIGINS, Assignment, CaptionTable
from itm.store.text import TextWriter

MAX_COMPONENT_FRACTION = 0.1  # A larger set of related images would dominate val or test, so it goes to train.

Node = tuple[str, str]  # A kind ("image", "digest", "group" or "caption") and a value.


def open_images(store: Path) -> ImageReader | None:
    """Return None if `images/` is corrupt, which does not prevent work on the captions."""
    try:
        return ImageReader(store)
    except ItmError:
        return None


def get_images_version(images: ImageReader | None) -> str:
    return images.index.content_hash if images else ""


def find_digests(image_names: Iterable[str], images: ImageReader | None) -> dict[str, str]:
    """Return the digest of each of `image_names`, as captions spell them, that names an image of the store."""
    matches = match_names(dict.fromkeys(image_names), images.names) if images else {}
    return {name: images.get_digest(stored_name) for name, stored_name in matches.items() if images}


def index_assignments(tables: Iterable[CaptionTable]) -> dict[str, Assignment]:
    """Return the assignment of each image that has a split. Among several, the first of the highest origin wins."""
    assignments: dict[str, Assignment] = {}
    for row in (row for table in tables for row in table.assignments if row.image and row.split):
        if ORIGINS.index(row.origin) < ORIGINS.index(assignments.setdefault(row.image, row).origin):
            assignments[row.image] = row
    return assignments


def update_splits(store: Path) -> None:
    """Resolve the splits against the store's current images. A running extract-text does so itself when it ends."""
    text_index = Index.read(store / "text")
    if not text_index.tables or text_index.settled_for == Index.read(store / "images").content_hash:
        return
    with suppress(DirectoryLockedError), lock_directory(store / "text"):
        writer, images = TextWriter(store), open_images(store)
        errors_by_file, entries = writer.find_corrupt_files(), writer.index.tables
        if images is None or any(entry.file in errors_by_file for entry in entries):
            return
        old_tables = [writer.read_table(entry) for entry in entries]
        new_tables = resolve_splits(old_tables, images)
        for entry, old_table, new_table in zip(entries, old_tables, new_tables, strict=True):
            if new_table != old_table:
                writer.stage_table(new_table, entry.source, [entry])
        writer.index.settled_for = get_images_version(images)
        writer.commit()
        if [table.splits for table in old_tables] != [table.splits for table in new_tables]:
            log_splits(old_tables, new_tables)


def merge_assignments(
    table: CaptionTable, replaced_tables: Collection[CaptionTable], other_tables: Collection[CaptionTable]
) -> CaptionTable:
    """Return `table`, which was just read from a source, with the splits that the store already has for its images.

    `replaced_tables` are the earlier versions of that source, and `other_tables` belong to the other sources.
    """
    stored_tables = [*other_tables, *replaced_tables]
    # A source does not state what only another source states.
    existing = {
        image: Assignment(image, row.digest, row.split, "existing", row.is_held_out) if row.origin != "hash" else row
        for image, row in index_assignments(other_tables).items()
    } | index_assignments(replaced_tables)
    old_groups = {image: group for old_table in stored_tables for image, group in old_table.groups.items()}
    group_splits = {
        group: existing[image].base_split for image, group in (old_groups | table.groups).items() if image in existing
    }

    def merge_row(new: Assignment) -> Assignment:
        old, group = existing.get(new.image), table.groups.get(new.image, "")
        if old is None:
            return new._replace(split=group_splits.get(group, new.split)) if new.origin == "hash" else new
        if new.origin == "hash":
            is_regrouped = old.origin != "explicit" and group not in ("", old_groups.get(new.image))
            return new._replace(split=old.base_split) if is_regrouped else old
        is_unchanged_in_file = not new.file_split and new.split in ("", old.file_split)
        return old if old.origin == "explicit" and is_unchanged_in_file else new

    rows = list(map(merge_row, table.assignments))
    if any(
        new.image in existing and new.split != row.base_split for new, row in zip(table.assignments, rows, strict=True)
    ):
        log.info("The images that the store already has keep their splits. --split NAME=LIST moves them.")
    old_rows = [row for old_table in replaced_tables for row in old_table.assignments if row.digest]
    return table.with_assignments([*rows, *map(_remove_name, old_rows)])


def _remove_name(row: Assignment) -> Assignment:
    """Return the assignment by which the store remembers the split of `row.digest` under any later name."""
    return Assignment("", row.digest, row.split, "existing")


def resolve_splits(tables: Sequence[CaptionTable], images: ImageReader | None) -> list[CaptionTable]:
    """Return `tables` with each assignment bound to its image's digest, and with a val held out if one is needed."""
    assignments = index_assignments(tables)
    graph = RelatedImageGraph(tables, assignments, images)
    digests = graph.digests
    splits = {image: row.base_split for image, row in assignments.items()}
    held_out_images = {image for image, row in assignments.items() if row.is_held_out}
    if images:
        chosen_splits = _choose_splits(assignments, graph)
        if moved_images := [image for image, split in chosen_splits.items() if split != splits[image]]:
            log.warning(
                f"{format_count(len(moved_images), 'image')} moved to the split of a duplicate, "
                "a near-duplicate, a group "
                f"or an earlier name: {format_list((f'{image} ({chosen_splits[image]})' for image in moved_images), 3)}"
            )
        splits |= chosen_splits
        explicit_images = {image for image, row in assignments.items() if row.origin == "explicit"}
        previous_splits = {image: graph.digest_splits.get(digest, "") for image, digest in digests.items()}
        held_out_images = select_holdout_images(tables, splits, explicit_images, previous_splits, graph.list_components)

    def resolve_row(row: Assignment) -> Assignment:
        image = row.image
        if not row.split:
            return row
        is_held_out = image in held_out_images
        is_final = image in digests or assignments[image].origin != "hash"
        origin = "existing" if row.origin == "hash" and is_final else row.origin
        split = "val" if is_held_out else splits[image]
        digest = digests.get(image, row.digest if split == row.split else "")  # Missing content keeps its old split.
        return Assignment(image, digest, split, origin, is_held_out, row.file_split)

    resolved_tables = []
    for table in tables:
        rows = [resolve_row(row) for row in table.assignments if row.image]
        current_digests = {"", *(row.digest for row in rows)}
        former_rows = {row.digest: _remove_name(row) for row in table.assignments if row.digest not in current_digests}
        resolved_tables.append(table.with_assignments([*rows, *former_rows.values()]))
    return resolved_tables


def _choose_splits(assignments: Mapping[str, Assignment], graph: "RelatedImageGraph") -> dict[str, str]:
    """Return the split of each image that has only a hashed split, or whose content has changed.

    All such images of one component get the split of the component's first candidate.
    """
    hashed, changed, fixed = list[Assignment](), list[Assignment](), list[Assignment]()
    for image, row in assignments.items():
        has_changed = row.origin == "existing" and row.digest not in ("", graph.digests.get(image, row.digest))
        (hashed if row.origin == "hash" else changed if has_changed else fixed).append(row)
    if not (pending_images := [row.image for row in changed + hashed]):
        return {}
    components = graph.find_components(pending_images)
    hashed_splits = defaultdict(list)
    for row in hashed:
        hashed_splits[components["image", row.image]].append(row.base_split)

    fixed.sort(key=lambda row: (ORIGINS.index(row.origin), row.base_split != "train"))  # A run may have seen train.
    candidates = [(("image", row.image), row.base_split) for row in fixed]
    candidates += [(("digest", digest), split) for digest, split in graph.digest_splits.items()]
    candidates += [(("image", row.image), row.base_split) for row in changed]
    for component, splits in hashed_splits.items():
        is_large = len(set(splits)) > 1 and len(splits) > MAX_COMPONENT_FRACTION * len(assignments)
        candidates.append((component, "train" if is_large else splits[0]))
    component_splits = {components.get(node): split for node, split in reversed(candidates)}
    return {image: component_splits[components["image", image]] for image in pending_images}


class RelatedImageGraph:
    """Connects the images that must share a split: duplicates, near-duplicates, groups and those of one caption."""

    def __init__(
        self, tables: Sequence[CaptionTable], assignments: Mapping[str, Assignment], images: ImageReader | None
    ) -> None:
        self.tables, self.assignments, self.images = tables, assignments, images
        self.digests = find_digests(assignments, images)  # The current digest of each image.
        # The split that each digest had, including the digests that no source has any more.
        self.digest_splits = {row.digest: row.split for table in tables for row in table.assignments if row.digest}

    def find_components(self, query_images: Collection[str]) -> dict[Node, Node]:
        """Return the component of each node. Only the near-duplicates of `query_images` are searched for."""
        edges = [(("image", image), ("image", image)) for image in self.assignments.keys() - self.digests.keys()]
        edges += [(("image", image), ("digest", digest)) for image, digest in self.digests.items()]
        for table in self.tables:
            edges += [(("image", image), ("group", group)) for image, group in table.groups.items()]
            # The reader has already given one hash to the other images that share a caption.
            explicit_images = {row.image for row in table.assignments if row.origin == "explicit"}
            edges += [
                (("image", table.images[row_index]), ("caption", table.captions[row_index]))
                for row_index in (() if table.has_classes else table.shared)
                if table.images[row_index] in explicit_images
            ]
        if self.images and (query_digests := {self.digests[image] for image in query_images if image in self.digests}):
            digests, thumbnails = self.images.read_thumbnails(
                dict.fromkeys([*self.digests.values(), *self.digest_splits])
            )
            pairs = find_near_duplicates(thumbnails, [digest in query_digests for digest in digests])
            edges += [(("digest", digests[first]), ("digest", digests[second])) for first, second in pairs]
        return find_connected_components(edges)

    def list_components(self, query_images: Collection[str]) -> list[list[str]]:
        """Return the images of each component that has one of `query_images`.

        Once the store has any of the captions' images, the missing ones are omitted.
        """
        components, members = self.find_components(query_images), defaultdict(list)
        for image in filter(self.digests.get, self.assignments) if self.digests else self.assignments:
            members[components["image", image]].append(image)
        query_components = {components["image", image] for image in query_images}
        return [images for component, images in members.items() if component in query_components]


def log_splits(old_tables: Sequence[CaptionTable], new_tables: Sequence[CaptionTable]) -> None:
    """Log any change of the held-out images, and the size of each split unless all splits are explicit."""
    old_held_out, held_out = (
        {row.image for table in tables for row in table.assignments if row.is_held_out}
        for tables in (old_tables, new_tables)
    )
    if held_out and held_out != old_held_out:
        log.warning(
            f"No val is stated, so {format_count(len(held_out), 'image')} of train are held out as val. "
            "With extract-text, "
            "--split val=LIST states a val, and --split val=none keeps all images in train."
        )
    elif old_held_out and not held_out:
        log.info(f"No longer held out as val: {format_count(len(old_held_out), 'image')}.")
    assignments = index_assignments(new_tables).values()
    if held_out or any(row.origin != "explicit" for row in assignments):
        counts = Counter(row.split for row in assignments)
        sizes = (f"{counts[split]:,} {split}" for split in dict.fromkeys([*STANDARD_SPLITS, *counts]))
        log.info(f"Images by split: {', '.join(sizes)}.")
