import base64
import zipfile

import numpy as np
import pytest
from PIL import Image

from itm.convert import limits
from tests.convert.sources import encode_base64, format_tsv_row, make_boxes, make_features, write_lines, write_tsv

FIRST, SECOND = make_features(2)


def test_real_tsv_is_imported(test_data_directory, import_features):
    directory = test_data_directory / "formats/bottom-up-tsv"
    result, rows = import_features(directory)
    assert (result["images"], result["shape"], result["notes"]) == (10, [36, 2048], [])
    for name, size in zip(rows.names, rows.sizes.tolist(), strict=True):
        with Image.open(directory / "images" / f"{name}.jpg") as image:
            assert list(image.size) == size
    last = (directory / "train2014_obj36.tsv").read_text().split()[-1]
    assert np.array_equal(rows.features[-1].ravel(), np.frombuffer(base64.b64decode(last), "<f4").astype(np.float16))
    assert rows.classes.max() < 1600 and 0 < rows.confidences.min() < rows.confidences.max() <= 1


def test_real_npz_is_imported(test_data_directory, import_features):
    directory = test_data_directory / "formats/bottom-up-npz"
    result, rows = import_features(directory)
    real = np.load(directory / "COCO_val2014_000000058350.jpg.npz")
    assert (result["images"], result["notes"], rows.names[0]) == (4, [], "COCO_val2014_000000058350.jpg")
    assert np.array_equal(rows.features[0], real["x"].astype(np.float16)) and np.array_equal(
        rows.boxes[0], real["boxes"]
    )
    assert rows.sizes[0].tolist() == [real["image_w"], real["image_h"]]


def test_directory_may_mix_tsv_layouts(tmp_path, import_features):
    write_lines(tmp_path / "a.tsv.0", [format_tsv_row("007", FIRST), format_tsv_row("007", FIRST)])
    write_lines(tmp_path / "b.tsv", [format_tsv_row("é", SECOND, confidences=np.ones(36))])
    (tmp_path / "._b.tsv").write_bytes(b"\0\5")
    result, rows = import_features(tmp_path)
    assert (rows.names, rows.sizes.tolist(), result["folded"]) == (["007", "é"], [[200, 100]] * 2, 1)
    assert np.array_equal(rows.features, make_features(2))


BOXES = encode_base64(make_boxes(1)[0])


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{format_tsv_row('a', FIRST)}\r\n\r\n",
        f"a\t200\t100\t36\tb'{BOXES}'\tb'{encode_base64(FIRST)}'",
        f'"a"\t"200.0"\t"100"\t"36"\t"{BOXES}"\t"{encode_base64(FIRST)}"\t\n',
        f"img_id\timg_h\timg_w\tnote\tnum_boxes\tboxes\tfeatures\na\t100\t200\t\t36\t{BOXES}\t{encode_base64(FIRST)}\n",
    ],
    ids=["windows", "python3-bytes", "quoted", "header"],
)
def test_tsv_variants_give_the_same_rows(tmp_path, import_features, text):
    (tmp_path / "features").write_bytes(text.encode())
    _, rows = import_features(tmp_path / "features")
    assert (rows.names, rows.sizes.tolist()) == (["a"], [[200, 100]]) and np.array_equal(rows.features[0], FIRST)


def test_region_count_is_adjusted_and_reported(tmp_path, import_features):
    few_regions, many_regions = make_features(1, regions=10)[0], make_features(1, regions=50)[0]
    write_lines(tmp_path / "a.tsv", [format_tsv_row("few", few_regions), format_tsv_row("many", many_regions)])
    write_lines(tmp_path / "b.tsv", [format_tsv_row("ranked", many_regions, confidences=np.arange(50))])
    result, rows = import_features(tmp_path)
    assert np.array_equal(rows.features, [few_regions[np.arange(36) % 10], many_regions[:36], many_regions[14:]])
    assert np.array_equal(rows.boxes[2], make_boxes(1, regions=50)[0, 14:])
    for note, text in zip(result["notes"], ("under 36", "to the first", "to the most confident"), strict=True):
        assert text in note


def test_swapped_sizes_are_reported_and_relative_boxes_are_scaled(tmp_path, import_features):
    lines = [
        format_tsv_row("swapped", FIRST, size=(100, 200)),
        format_tsv_row("relative", FIRST, np.float32(make_boxes(1)[0] / [200, 100, 200, 100])),
        format_tsv_row("c", FIRST),
    ]
    write_lines(tmp_path / "a.tsv", lines)
    result, rows = import_features(tmp_path)
    assert result["notes"][0].endswith(": swapped.") and np.allclose(rows.boxes[1], rows.boxes[2])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (format_tsv_row("b", SECOND)[:-7], "line 2: features is not base64"),
        (format_tsv_row("b", SECOND)[:-192], "line 2: a region has 7 values"),
        (format_tsv_row("b", SECOND)[:100], "line 2: the row has 5 columns, not 6"),
        (format_tsv_row("b", SECOND, make_boxes(1, regions=35)), "line 2: boxes is not base64"),
        (format_tsv_row("b", SECOND, size=("wide", 1)), "line 2: image_w is 'wide'"),
        (format_tsv_row("a", SECOND), "line 2: a is also in"),
        (format_tsv_row("", SECOND), "line 2: '' is not a valid image name"),
        ("x" * 10_001, "line 2: the row is over the limit"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_tsv_row_error_names_the_line(tmp_path, monkeypatch, read_import_error, row, message):
    monkeypatch.setattr(limits, "MAX_TSV_ROW_BYTES", 10_000)
    write_lines(tmp_path / "a.tsv", [format_tsv_row("a", FIRST), row])
    assert message in read_import_error(tmp_path / "a.tsv")


def test_caption_and_empty_tsv_files_raise(tmp_path, read_import_error):
    write_lines(tmp_path / "captions.tsv", ["a.jpg\tA dog"])
    assert "itm extract-text" in read_import_error(tmp_path / "captions.tsv")
    assert "has no rows" in read_import_error(write_tsv(tmp_path / "empty.tsv", []))


def test_npz_array_aliases_and_transposed_features_are_read(tmp_path, import_features):
    (tmp_path / "val").mkdir()
    size = {"image_w": 200, "image_h": 100}
    np.savez_compressed(tmp_path / "a.npz", x=FIRST, bbox=make_boxes(1)[0], info={"pickled": print}, **size)
    np.savez(tmp_path / "val/a.jpg.npz", x=SECOND.T, boxes=make_boxes(1)[0], **size)
    _, rows = import_features(tmp_path)
    assert rows.names == ["a", "val/a.jpg"] and rows.sizes.tolist() == [[200, 100]] * 2
    assert np.array_equal(rows.features, make_features(2))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pooled": FIRST}, "has no features: its arrays are pooled"),
        ({"x": np.array([print])}, "array 'x' contains pickled objects"),
        ({"x": FIRST[0]}, "the features have shape [8]"),
        ({"x": FIRST, "boxes": np.ones((3, 4))}, "and the boxes [3, 4]"),
        ({"x": FIRST, "image_w": 0, "image_h": 1}, "width and height must be"),
        ({"x": np.zeros(limits.MAX_ARRAY_BYTES, np.uint8)}, "over the limit"),
    ],
)
def test_invalid_npz_error_names_the_file(tmp_path, read_import_error, arrays, message):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    stderr = read_import_error(tmp_path)
    assert message in stderr and "a.npz" in stderr


def test_npz_with_unbounded_compression_raises(tmp_path, read_import_error):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", bytes(100))
    assert "a compression that NumPy does not" in read_import_error(tmp_path)


def test_npz_listing_follows_symlinks_and_skips_hidden_directories(tmp_path, import_features):
    for name in ("npz/train/a.npz", "disk/b.npz", "npz/.trash/c.npz"):
        (tmp_path / name).parent.mkdir(parents=True)
        np.savez(tmp_path / name, x=FIRST)
    (tmp_path / "npz/val").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/loop").symlink_to(tmp_path / "npz")
    assert list(import_features(tmp_path / "npz")[1].names) == ["train/a", "val/b"]
