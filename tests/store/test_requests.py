"""Repeating an extract-text command does no work, unless something that it depends on has changed."""

import subprocess
import sys
import time

import pytest

from itm import pipeline
from itm.pipeline import text_extraction
from itm.store.dataset import Dataset


@pytest.fixture
def run_extract_text(tiny_dataset, store, tmp_path, monkeypatch):
    """Run extract-text on `captions.csv` with `val.txt`, and return whether it read them."""
    (tmp_path / "captions.csv").write_text("image,caption\na.png,a star\nb.png,a ring\nc.png,a cross\n")
    (tmp_path / "val.txt").write_text("a.png")
    calls, read_manifest = [], text_extraction.read_manifest
    monkeypatch.setattr(
        text_extraction, "read_manifest", lambda *args, **kwargs: calls.append(1) or read_manifest(*args, **kwargs)
    )

    def run(source="captions.csv", **options):
        time.sleep(0.03)  # The stat signature of a file that was just written is not trusted.
        calls.clear()
        defaults = {"encoder": str(tiny_dataset.bert), "splits": [f"val={tmp_path / 'val.txt'}"]}
        pipeline.extract_text(tmp_path / source, store, **defaults | options)
        return bool(calls)

    return run


def test_repeated_command_returns_the_same_counts_without_torch(tiny_dataset, store):
    time.sleep(0.03)
    expected = pipeline.extract_text(tiny_dataset.captions, store, encoder=str(tiny_dataset.bert)) | {"encoded": 0}
    program = (
        "import sys; from itm import pipeline\n"
        f"assert pipeline.extract_text(sys.argv[1], sys.argv[2], encoder=sys.argv[3]) == {expected!r}\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tiny_dataset.captions, store, tiny_dataset.bert], check=True)


def test_every_change_of_an_input_or_of_the_store_repeats_the_work(run_extract_text, extract_images, store, tmp_path):
    changes = [
        lambda: (tmp_path / "captions.csv").write_text("image,caption\na.png,a moon\nb.png,a ring\nc.png,a cross\n"),
        lambda: (tmp_path / "val.txt").write_text("b.png"),
        extract_images,
        lambda: next(store.glob("text/*.h5")).write_bytes(b"corrupt"),
        lambda: pipeline.forget(store, tmp_path / "captions.csv"),
    ]
    assert [run_extract_text(), run_extract_text()] == [True, False]
    for change in changes:
        change()
        assert [run_extract_text(), run_extract_text()] == [True, False]
    assert run_extract_text(prune=True)
    dataset = Dataset(store)
    assert dataset.table.split_of["b.png"] == "val" and "a moon" in dataset.text and "a star" not in dataset.text


def test_edited_sidecar_file_repeats_the_work(run_extract_text, image_directory, store):
    for path in list(image_directory.iterdir()):
        path.with_suffix(".txt").write_text("a red star")
    assert [run_extract_text("photos", splits=[]), run_extract_text("photos", splits=[])] == [True, False]
    (image_directory / "scene-000.txt").write_text("a big moon")
    assert run_extract_text("photos", splits=[]) and "a big moon" in Dataset(store).table.captions
