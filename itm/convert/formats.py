"""Feature format detection. A format is a module in FORMATS with the functions `recognises` and `read`."""

from collections.abc import Callable
from pathlib import Path

from itm.convert import hdf5, npz, scan, tsv
from itm.convert.feature_source import FeatureSource
from itm.errors import ItmError, format_list

FORMATS = (scan, npz, tsv, hdf5)  # The first format that recognizes a path reads it.


def select_reader(path: Path) -> Callable[[Path], FeatureSource]:
    """Return the reader for `path` without scanning its data."""
    if not path.exists():
        raise ItmError(f"{path} does not exist. Check the path, and that its disk is mounted.")
    for module in FORMATS:
        if module.recognises(path):
            read: Callable[[Path], FeatureSource] = module.read
            return read
    raise ItmError(f"{path} contains no features that itm can import. {_build_hint(path)}")


def _build_hint(path: Path) -> str:
    if not path.is_dir():
        return "Unpack an archive first; for a .npy file in SCAN's layout, give its directory."
    if subdirectories := [child for child in sorted(path.iterdir()) if scan.recognises(child)]:
        return f"Give one of its subdirectories: {format_list(subdirectories)}."
    if splits := scan.find_splits(path, scan.CAPTIONS_SUFFIX):
        return f"It has SCAN's layout, but is missing {format_list(split + scan.FEATURES_SUFFIX for split in splits)}."
    return "Give a SCAN precomp directory (with SPLIT_ims.npy), bottom-up .tsv files, .npz files or HDF5 files."
