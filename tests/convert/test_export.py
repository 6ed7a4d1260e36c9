import numpy as np
import pytest

from itm.convert.scan import writer
from itm.store import exporting
from itm.store.dataset import Dataset
from tests.convert.sources import make_features, write_lines, write_scan_directory, write_scan_split, write_tsv


@pytest.mark.parametrize("with_boxes", [True, False])
def test_scan_directory_round_trips(tmp_path, import_features, run_cli_json, store, with_boxes):
    source = write_scan_directory(tmp_path / "scan", with_ids=True, with_boxes=with_boxes)
    import_features(source)
    result = run_cli_json("export", store, "--out", tmp_path / "out")
    assert sorted(result["files"]) == sorted(path.name for path in source.iterdir())
    for name in set(result["files"]) - {"id_mapping.json"}:
        actual, expected = tmp_path / "out" / name, source / name
        if name.endswith("_size.npy"):
            assert np.load(actual, allow_pickle=True).tolist() == np.load(expected, allow_pickle=True).tolist()
            assert b"numpy._core" not in actual.read_bytes()  # which numpy 1 cannot load
        else:
            assert actual.read_bytes() == expected.read_bytes()


def test_extracted_store_round_trips(tiny_dataset, tmp_path, import_features, run_cli, run_cli_expecting_error, store):
    out = tmp_path / "out"
    assert (
        "--repeat-captions" in run_cli_expecting_error("export", tiny_dataset.store, "--out", out) and not out.exists()
    )
    assert "repeated in turn" in run_cli("export", tiny_dataset.store, "--out", out, "--repeat-captions").stderr
    _, rows = import_features(out)
    before = Dataset(tiny_dataset.store).images.read(rows.names)
    assert len(rows.names) == 30
    assert all(np.array_equal(getattr(rows, key), getattr(before, key)) for key in ("features", "boxes", "sizes"))
    for name in ("train", "val", "test"):
        old, new = Dataset(tiny_dataset.store).split(name), Dataset(store).split(name)
        assert new.images == old.images
        assert new.captions == [old.captions[3 * row + n % 3] for row in range(len(old.images)) for n in range(5)]


def test_export_groups_captions_by_image_and_keeps_five(
    tmp_path, import_features, run_cli, run_cli_json, run_cli_expecting_error, store
):
    import_features(write_tsv(tmp_path / "a.tsv", make_features(3), "abc"))
    assert "no captions" in run_cli_expecting_error("export", store, "--out", tmp_path / "out")
    write_lines(tmp_path / "c.csv", ["image,caption", *(f"{name},{name} {n}" for n in range(6) for name in "ba")])
    run_cli_json("extract-text", tmp_path / "c.csv", "--out", store, "--encoder", "none", "--split", "train")
    stderr = run_cli("export", store, "--out", tmp_path / "out").stderr
    assert "Only the first five" in stderr and "1 image without captions or a split: c" in stderr
    assert (tmp_path / "out/train_caps.txt").read_text().splitlines() == [f"{x} {n}" for x in "ba" for n in range(5)]
    assert np.array_equal(np.load(tmp_path / "out/train_ims.npy"), make_features(3)[[1, 0]])


def test_export_warns_about_groups(tmp_path, import_features, run_cli, run_cli_json, store):
    import_features(write_tsv(tmp_path / "a.tsv", make_features(2), "ab"))
    write_lines(tmp_path / "c.csv", ["image,caption,person", "a,a man,1", "b,the same man,1"])
    run_cli_json(
        "extract-text",
        tmp_path / "c.csv",
        "--out",
        store,
        "--encoder",
        "none",
        "--group-column",
        "person",
        "--split",
        "train",
    )
    assert "has no groups" in run_cli("export", store, "--out", tmp_path / "out", "--repeat-captions").stderr


def test_coco_test_split_is_also_written_as_testall(tmp_path, monkeypatch, import_features, run_cli_json, store):
    monkeypatch.setattr(exporting, "COCO_TEST_IMAGE_COUNT", 10)
    import_features(write_scan_split(tmp_path / "scan", "testall", make_features(10)))
    splits = run_cli_json("export", store, "--out", tmp_path / "out")["splits"]
    assert {name: counts["captions"] for name, counts in splits.items()} == {"test": 10, "testall": 50}
    assert np.array_equal(np.load(tmp_path / "out/test_ims.npy"), make_features(10)[:2].repeat(5, 0))


def test_export_replaces_only_an_earlier_export(
    tmp_path, monkeypatch, import_features, run_cli, run_cli_json, run_cli_expecting_error, store
):
    source, out = write_scan_directory(tmp_path / "scan", with_boxes=True), tmp_path / "out"
    import_features(source)
    assert "not empty" in run_cli_expecting_error("export", store, "--out", source)
    files = run_cli_json("export", store, "--out", out)["files"]
    (out / "notes.txt").write_text("mine")

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(writer, "_write_objects", raise_interrupt)
        assert run_cli("export", store, "--out", out).exit_code == 130
    assert not list(out.glob("*.npy")) and not list(out.glob(".*.partial"))
    run_cli_json("export", store, "--out", out)
    assert {path.name for path in out.glob("[!.]*")} == {*files, "notes.txt", "itm-export.json"}
