import pytest

from itm.store import ImageReader


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def import_features(run_cli_json, store):
    """Import a source, and return the command's result with all the rows of the store."""

    def run(source, *flags):
        result = run_cli_json("import", "features", source, "--out", store, *flags)
        reader = ImageReader(store)
        return result, reader.read(reader.names)

    return run


@pytest.fixture
def read_import_error(run_cli_expecting_error, store):
    return lambda source, *flags: run_cli_expecting_error("import", "features", source, "--out", store, *flags)
