"""Readers of caption files, which return either the captions to train on or the rows to score."""

from itm.manifests.classes import normalize_class_name, read_labels
from itm.manifests.manifest import Manifest, read_manifest
from itm.manifests.name_matching import match_names
from itm.manifests.pairs import Pairs, read_pairs
from itm.manifests.rows import Row
from itm.manifests.splits import get_hashed_split, normalize_split_name

__all__ = [
    "Manifest",
    "Pairs",
    "Row",
    "get_hashed_split",
    "match_names",
    "normalize_class_name",
    "normalize_split_name",
    "read_labels",
    "read_manifest",
    "read_pairs",
]
