import pytest

from itm.errors import ItmError
from itm.manifests import read_manifest


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="captions"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def read_content(write_file):
    """Read text or bytes from a file that has no extension."""
    return lambda content, splits=(), **columns: read_manifest(write_file(content), splits, columns)


@pytest.fixture
def read_caption_pairs(read_content):
    def read_caption_pairs(content, **columns):
        manifest = read_content(content, **columns)
        return list(zip(manifest.images, manifest.captions, strict=True))

    return read_caption_pairs


@pytest.fixture
def read_error(read_content):
    """Return the message of the error that reading the content raises."""

    def read_error(content, splits=(), **columns):
        with pytest.raises(ItmError) as error_info:
            read_content(content, splits, **columns)
        return str(error_info.value)

    return read_error
