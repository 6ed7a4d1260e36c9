import json
import os

import numpy as np
import pytest

from itm.store.dataset import Dataset
from tests.convert.sources import make_boxes, make_features, write_lines, write_scan_directory, write_scan_split
from tests.tiny import SMALL_MODEL_FLAGS


def test_repeated_rows_are_merged_and_caption_order_is_kept(tmp_path, import_features, store):
    result, rows = import_features(write_scan_directory(tmp_path / "scan"))
    assert (result["images"], result["folded"], result["captions"], result["notes"]) == (11, 20, 55, [])
    assert np.array_equal(rows.features, np.concatenate([make_features(6), make_features(2, 6), make_features(3, 8)]))
    val = Dataset(store).split("val")
    assert val.images == ["dev-000000", "dev-000001"]
    assert val.captions == (tmp_path / "scan/dev_caps.txt").read_text().splitlines()
    assert val.caption_image_indices.tolist() == [0] * 5 + [1] * 5


def test_real_ids_boxes_and_sizes_are_imported(
    test_data_directory, tmp_path, import_features, read_import_error, store
):
    real, directory = test_data_directory / "formats/scan-f30k", tmp_path / "scan"
    assert "is missing dev_ims.npy" in read_import_error(real)
    directory.mkdir()
    for file in real.iterdir():
        (directory / file.name).symlink_to(file)
    np.save(directory / "dev_ims.npy", make_features(1014, width=2).repeat(5, 0))
    result, rows = import_features(directory)
    assert (result["images"], result["captions"], result["boxes"], result["notes"]) == (1014, 5070, True, [])
    assert rows.names[0] == json.loads((real / "id_mapping.json").read_text())["67"]
    assert rows.sizes[:2].tolist() == [[500, 333], [500, 334]]
    assert np.array_equal(rows.boxes, np.load(real / "dev_ims_bbx.npy")[::5])
    assert Dataset(store).split("val").captions[4] == "Workers load sheared wool onto a truck ."


def test_testall_becomes_the_test_split(tmp_path, import_features, store):
    directory = write_scan_split(tmp_path / "coco", "testall", make_features(10), repeat=5, ids=range(100, 110))
    write_scan_split(directory, "test", make_features(10)[:2], repeat=5, ids=range(100, 102))
    result, _ = import_features(directory)
    test = Dataset(store).split("test")
    assert test.images == [str(i) for i in range(100, 110)] and len(test.captions) == 50
    assert "test_ims.npy is skipped" in result["notes"][1]


def test_missing_testall_features_are_reported(tmp_path, import_features):
    directory = write_scan_split(tmp_path / "coco", "test", make_features(2))
    write_lines(directory / "testall_caps.txt", ["a"] * 50)
    assert "neither 1K nor 5K" in import_features(directory)[0]["notes"][0]


@pytest.mark.parametrize(
    ("rows", "ids", "image_indices"),
    [
        ([0, 1, 2, 3, 4], None, [0, 1, 2, 3, 4]),  # With one caption each, five rows are five images.
        ([0] * 10 + [1] * 5, None, [0] * 5 + [1] * 5 + [2] * 5),  # Duplicate images remain distinct.
        ([0, 0, 1, 2, 2], None, [0, 0, 1, 2, 2]),
        ([0, 1, 0], "aba", [0, 1, 0]),
        ([0] * 5 + [1] * 5, "ab", [0] * 5 + [1] * 5),  # The ids are per image.
        ([0] * 5 + [1] * 5, "abcdefghij", [0] * 5 + [1] * 5),  # The ids are per caption.
    ],
)
def test_only_identical_rows_are_merged(tmp_path, import_features, store, rows, ids, image_indices):
    np.save(tmp_path / "test_ims.npy", make_features(5)[rows])
    write_lines(tmp_path / "test_caps.txt", range(len(rows)))
    if ids:
        write_lines(tmp_path / "test_ids.txt", ids)
    _, stored = import_features(tmp_path)
    assert Dataset(store).split("test").caption_image_indices.tolist() == image_indices
    assert np.array_equal(stored.features[image_indices], make_features(5)[rows])


def test_ids_and_boxes_may_have_a_row_per_caption(tmp_path, import_features):
    directory = write_scan_split(tmp_path / "scan", "test", make_features(3), repeat=5, ids=[7, 8, 9], with_boxes=True)
    np.save(directory / "test_ims.npy", make_features(3))
    _, rows = import_features(directory)
    assert rows.names == ["7", "8", "9"] and np.array_equal(rows.boxes, make_boxes(3))


def test_ids_reused_across_splits_get_a_prefix(tmp_path, import_features):
    directory = write_scan_split(tmp_path / "scan", "train", make_features(2), ids=[0, 1])
    write_scan_split(directory, "test", np.stack([make_features(2)[1], make_features(1, 9)[0]]), ids=[0, 1])
    result, rows = import_features(directory)
    assert rows.names == ["0", "1", "test-0", "test-1"]
    assert "test shares the features of 1 image" in result["notes"][0]


def test_splits_without_boxes_are_reported(tmp_path, import_features):
    directory = write_scan_split(tmp_path / "scan", "train", make_features(2))
    result, rows = import_features(write_scan_split(directory, "test", make_features(2, 1), with_boxes=True))
    assert len(rows.names) == 4 and not result["boxes"] and "2 images without boxes" in result["notes"][0]


def test_region_count_is_kept_for_any_numeric_dtype(tmp_path, import_features):
    _, rows = import_features(write_scan_split(tmp_path / "scan", "test", make_features(2, regions=49).astype(">f8")))
    assert np.array_equal(rows.features, make_features(2, regions=49))


def test_windows_caption_file_is_read(tmp_path, import_features, store):
    directory = write_scan_split(tmp_path / "scan", "test", make_features(1))
    (directory / "test_caps.txt").write_bytes('\ufeffNone\r\n 007 \r\n一只狗\r\na\u2028b\r\n"e\r\n\r\n'.encode())
    import_features(directory)
    assert Dataset(store).table.captions == ["None", "007", "一只狗", "a\u2028b", '"e']


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def truncate_file(path, count):
    path.write_bytes(path.read_bytes()[:-count])


def set_feature_value(path, row, value):
    array = np.load(path)
    array[row, 0, 0] = value
    np.save(path, array)


def write_false_shape(path, shape):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.write(bytes(16))


CORRUPTIONS = {
    "test_ims.npy is truncated": lambda f: truncate_file(f / "test_ims.npy", 4),
    "expected 4,000,000,000,000,128": lambda f: write_false_shape(f / "test_ims.npy", (10**9, 1000, 1000)),
    "test_ims.npy is corrupt:": lambda f: write_false_shape(f / "test_ims.npy", (-1, -2, 2)),
    "Git LFS pointer": lambda f: (f / "dev_ims.npy").write_text("version https://git-lfs.github.com/spec/v1\n"),
    "contains pickled objects": lambda f: np.save(f / "test_ims.npy", np.array([MaliciousPickle()])),
    "runs no pickled code": lambda f: np.save(f / "test_ims_size.npy", np.array([MaliciousPickle()])),
    "dicts with image_w": lambda f: np.save(f / "test_ims_size.npy", np.ones((15, 2))),
    "has shape [15, 4096]": lambda f: np.save(f / "test_ims.npy", np.ones((15, 4096))),
    "Fortran order": lambda f: np.save(f / "test_ims.npy", np.asfortranarray(make_features(15))),
    "need two directories": lambda f: np.save(f / "test_ims.npy", make_features(15, width=4)),
    "train_ims.npy, row 4: the features": lambda f: set_feature_value(f / "train_ims.npy", 4, np.nan),
    "beyond ±65,504": lambda f: set_feature_value(f / "train_ims.npy", 4, 7e4),
    "row 7: photo9.jpg is also in": lambda f: set_feature_value(f / "test_ims.npy", 7, 0.5),
    "has 14 lines, and test_ims.npy 15 rows": lambda f: write_lines(f / "test_caps.txt", ["a"] * 14),
    "test_caps.txt, line 2: the line is empty": lambda f: write_lines(f / "test_caps.txt", ["a", ""] + ["a"] * 13),
    "test_ids.txt is empty": lambda f: write_lines(f / "test_ids.txt", []),
    "line 2: this is not UTF-8": lambda f: (f / "test_caps.txt").write_bytes(b"a\ncaf\xe9\n"),
    "limit of 20,000 characters": lambda f: write_lines(f / "test_caps.txt", ["a" * 20_001] * 15),
    "test_ids.txt has 4 rows": lambda f: write_lines(f / "test_ids.txt", range(4)),
    "train_ids.txt, line 2: the id differs": lambda f: write_lines(f / "train_ids.txt", range(30)),
    "line 1: '0' is not in id_mapping.json": lambda f: (f / "id_mapping.json").write_text("{}"),
    "id_mapping.json is not valid JSON": lambda f: (f / "id_mapping.json").write_text("[" * 100_000),
    "test_ims_bbx.npy has 4 rows": lambda f: np.save(f / "test_ims_bbx.npy", make_boxes(4)),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_corruption_is_reported_and_nothing_is_imported(tmp_path, monkeypatch, read_import_error, store, message):
    monkeypatch.chdir(tmp_path)
    directory = write_scan_directory(tmp_path / "scan", with_ids=True)
    CORRUPTIONS[message](directory)
    assert message in read_import_error(directory)
    assert not list(store.rglob("*.h5")) and not (tmp_path / "ran").exists()


def test_incorrect_path_error_names_the_expected_one(tmp_path, read_import_error):
    write_scan_directory(tmp_path / "data/f30k_precomp")
    assert "f30k_precomp" in read_import_error(tmp_path / "data")
    assert "give its directory" in read_import_error(tmp_path / "data/f30k_precomp/dev_ims.npy")
    assert "does not exist" in read_import_error(tmp_path / "nowhere")


def test_imported_store_trains_with_bigru_and_bert(
    tmp_path, import_features, run_cli, run_cli_json, tiny_dataset, store
):
    import_features(write_scan_directory(tmp_path / "scan"))
    flags = [*SMALL_MODEL_FLAGS, "--max-steps", 1]
    result = run_cli("train", store, "--out", tmp_path / "bigru", "--set", "text=bigru", *flags)
    assert result.exit_code == 0 and "dmrsn trains with no box encoding" in result.stderr
    assert run_cli_json("extract-text", store, "--out", store, "--encoder", tiny_dataset.bert)["encoded"] == 55
    run_cli_json("train", store, "--out", tmp_path / "bert", *flags)
    assert run_cli_json("evaluate", tmp_path / "bert")["captions"] == 15


def test_caption_tsv_supplies_ids(test_data_directory, import_features, store):
    case = test_data_directory / "cases/precomp-tsv"
    result, rows = import_features(case / "precomp")
    expected = json.loads((case / "expected.json").read_text())["right"]["captions_by_image"]
    assert rows.names == list(expected) and result["captions"] == 8
    assert np.array_equal(rows.features[:4, 0], np.load(case / "precomp/train_ims.npy")[:, 0].astype(np.float16))
    val = Dataset(store).split("val")
    assert (val.images, val.captions) == (["12", "640"], expected["12"] + expected["640"])


def test_caption_tsv_supports_several_captions_per_row(tmp_path, import_features, read_import_error, store):
    directory = write_scan_split(tmp_path / "scan", "test", make_features(2))
    (directory / "test_caps.txt").unlink()
    for lines, message in [
        (["7\tA dog", "A cat"], "test_caps.tsv, line 2: found 1 cell"),
        (["id\tcaption", "7\tA dog", "9\tA cat"], "check for a header"),
        (["7\tA dog", "9\tA cat", "7\tA pup", "9\tA kit"], "test_caps.tsv, line 2: the id differs"),
    ]:
        write_lines(directory / "test_caps.tsv", lines)
        assert message in read_import_error(directory)
    write_lines(directory / "test_caps.tsv", ["7\tA dog", '7\t"A ""big"" pup"', '"9"\tA cat', "9\tA kit"])
    import_features(directory)
    test = Dataset(store).split("test")
    assert (test.images, test.caption_image_indices.tolist(), test.captions[1]) == (
        ["7", "9"],
        [0, 0, 1, 1],
        'A "big" pup',
    )


def test_score_never_substitutes_imported_features_for_files_or_crops(
    tmp_path, import_features, run_cli_json, run_cli_expecting_error, store
):
    import_features(write_scan_directory(tmp_path / "scan"))
    run_cli_json("train", store, "--out", tmp_path / "run", "--set", "text=bigru", *SMALL_MODEL_FLAGS, "--max-steps", 1)
    write_lines(
        table := tmp_path / "pairs.csv", ["image,caption,box_x,box_y,box_w,box_h", "dev-000000,a photo,0,0,9,9"]
    )
    assert "cannot be cropped" in run_cli_expecting_error("score", tmp_path / "run", table)
    assert "cannot read image files" in run_cli_expecting_error("score", tmp_path / "run", table, "--photos", tmp_path)
    assert run_cli_json("score", tmp_path / "run", table, "--box-column", "none")["unscored"] == 0
