import functools
import json
import os
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import settings

from itm.cli import main
from tests.tiny import FLOAT32_FLAGS, HEAD_FLAGS, SMALL_MODEL_FLAGS, TinyDataset, draw_scenes, make_dual_encoder

os.environ["ITM_BOTTOM_UP_URLS"] = ""  # No test or subprocess may send a request to the authors' servers.

IN_CI = os.environ.get("CI", "").lower() in ("true", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def _fail_if_skipped(report):
    if IN_CI and report.skipped:
        report.outcome, report.longrepr = "failed", f"No test may be skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.fixture(scope="session")
def test_data_directory():
    """The directory of external test data."""
    directory = Path(os.environ.get("ITM_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not directory.is_dir():
        pytest.skip(f"no test data at {directory}; set ITM_TEST_DATA")
    return directory.resolve()


@pytest.fixture(scope="session")
def run_cli():
    """Run a command in this process, and return click's result. A traceback fails the test."""
    return lambda *args: CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


@pytest.fixture(scope="session")
def run_cli_json(run_cli):
    """Run a command that must succeed, and return what its --json prints."""

    def run_command(*args):
        result = run_cli(*args, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run_command


@pytest.fixture(scope="session")
def run_cli_expecting_error(run_cli):
    """Run a command that must fail, and return its message."""

    def run_command(*args):
        result = run_cli(*args)
        assert result.exit_code != 0, result.output
        return result.stderr[result.stderr.index("Error:") :]

    return run_command


@pytest.fixture(scope="session")
def tiny_dataset(tmp_path_factory, run_cli_json):
    """Thirty synthetic scenes, a toy vision transformer and BERT, and their store. Copy before modifying."""
    return TinyDataset.make(tmp_path_factory.mktemp("tiny"), run_cli_json)


@pytest.fixture(scope="session")
def dual_encoder(tiny_dataset, run_cli_json):
    """A toy SigLIP's `weights`, its `store` of the tiny dataset, and `run()`, which trains on it.

    Copy before modifying.
    """
    weights, store = (
        make_dual_encoder(tiny_dataset.directory / "siglip", tiny_dataset.captions.read_text()),
        tiny_dataset.directory / "dual-store",
    )
    run_cli_json(
        "extract-images", tiny_dataset.image_directory, "--out", store, "--detector", "siglip", "--weights", weights
    )
    run_cli_json("extract-text", tiny_dataset.captions, "--out", store)

    @functools.cache
    def train_run(model="dmrsn"):
        run_cli_json(
            "train",
            store,
            "--out",
            tiny_dataset.directory / f"dual-{model}",
            "--model",
            model,
            "--recipe",
            "fast",
            *SMALL_MODEL_FLAGS,
        )
        return tiny_dataset.directory / f"dual-{model}"

    return SimpleNamespace(weights=weights, store=store, run=train_run)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory, run_cli_json):
    """500 scenes in a toy SigLIP's `store`, enough for the adapters to get a weight, and its default `run`."""
    directory = tmp_path_factory.mktemp("scenes")
    (image_directory, captions), store, run = draw_scenes(directory, 500), directory / "store", directory / "run"
    weights = make_dual_encoder(directory / "siglip", captions.read_text(), noise=0.25)
    run_cli_json(
        "extract-images", image_directory, "--out", store, "--detector", "siglip", "--weights", weights, *FLOAT32_FLAGS
    )
    run_cli_json("extract-text", captions, "--out", store, *FLOAT32_FLAGS)
    trained = run_cli_json("train", store, "--out", run)
    return SimpleNamespace(
        image_directory=image_directory, captions=captions, store=store, run=run, train_result=trained
    )


@pytest.fixture(scope="session")
def unpack_release(tmp_path_factory):
    """`unpack_release(version)` unpacks a new copy of the stores and runs that tests/fixtures/README.md describes."""

    def unpack(version):
        name = f"format-{version}"
        directory = tmp_path_factory.mktemp("released") / name
        with tarfile.open(Path(__file__).with_name("fixtures") / f"{name}.tar.xz") as archive:
            archive.extractall(directory.parent, filter="data")
        # Make the recorded paths refer to this copy.
        for path in (*directory.glob("*/run.json"), *directory.glob("*/*/index.json")):
            path.write_text(path.read_text().replace(f"/tmp/{name}", str(directory)))
        return directory

    return unpack


@pytest.fixture(scope="session")
def train_run(tiny_dataset, run_cli_json):
    """Return a function of `(model, recipe, text)` that trains a small run once. Copy the run before modifying it."""

    @functools.cache
    def train(model="dmrsn", recipe="fast", text="bert"):
        run_directory = tiny_dataset.directory / f"{model}-{recipe}-{text}"
        flags = [
            "--model",
            model,
            "--recipe",
            recipe,
            "--set",
            f"text={text}",
            *(HEAD_FLAGS if recipe == "fast" else []),
        ]
        run_cli_json("train", tiny_dataset.store, "--out", run_directory, *flags, *SMALL_MODEL_FLAGS)
        return run_directory

    return train
