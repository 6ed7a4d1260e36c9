"""The files of a store's images, for models that cannot use the stored features."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from itm.errors import ItmError
from itm.extract.image_decoding import ReducedImage
from itm.files.reading import read_stat_signature
from itm.store.image_scan import NewImage
from itm.store.images import ImageReader
from itm.store.sources import compute_file_digest, find_image_file


class MissingImageFileError(ItmError):
    """No file has the content of a stored image."""


def _list_source_files(images: ImageReader, name: str) -> Iterator[tuple[Path | None, int]]:
    for source, source_name, stat_signature in images.list_origins(name):
        for directory in dict.fromkeys(source.list_candidates(images.store)):
            yield find_image_file(directory, source_name), stat_signature


def require_image_file(images: ImageReader, name: str, fallback_path: Path | None = None) -> Path:
    """Return a file with the content of the image `name`: one in the store's sources, or `fallback_path`."""
    for path, stat_signature in (*_list_source_files(images, name), (fallback_path, None)):
        with suppress(OSError):
            if path and (
                read_stat_signature(path) == stat_signature or compute_file_digest(path) == images.get_digest(name)
            ):
                return path
    raise MissingImageFileError(
        f"image_finetune_layers needs the image files, and {name} has moved or changed since it was extracted. "
        f"Run `itm extract-images DIR --out {images.store}` with the directory that contains the images now."
    )


def load_stored_image(
    images: ImageReader, name: str, min_side: int | None, fallback_path: Path | None = None
) -> ReducedImage:
    """Decode the image `name` as its extraction did, from bytes that have its digest."""
    return NewImage(name, require_image_file(images, name, fallback_path), images.get_digest(name)).decode(min_side)
