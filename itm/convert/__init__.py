"""Import of other projects' features and checkpoints as plain arrays, and export to SCAN's layout."""

from itm.convert.feature_source import FeatureSource
from itm.convert.formats import select_reader
from itm.convert.regions import ImportedRegions

__all__ = ["FeatureSource", "ImportedRegions", "select_reader"]
