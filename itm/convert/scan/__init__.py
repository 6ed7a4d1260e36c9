"""SCAN's `precomp` layout, which most codebases in the field read."""

from itm.convert.scan.layout import CAPTIONS_SUFFIX, FEATURES_SUFFIX, find_splits
from itm.convert.scan.reader import read, recognises

__all__ = ["CAPTIONS_SUFFIX", "FEATURES_SUFFIX", "find_splits", "read", "recognises"]
