"""Import of .npz and HDF5 features in the layouts of common extractors."""

import json
import pickle

import h5py
import numpy as np
import pytest

from itm.convert import limits
from tests.convert.sources import make_boxes, make_features

FEATURES, BOXES = make_features(2), make_boxes(2)


def read_expected(directory):
    return json.loads((directory / "expected.json").read_text())["right"]


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_npz_keeps_the_most_confident_regions_and_their_relative_boxes(test_data_directory, import_features):
    directory = test_data_directory / "cases/npz-confidences"
    result, rows = import_features(directory / "features")
    assert (
        dict(zip(rows.names, rows.features[..., 0].tolist(), strict=True)) == read_expected(directory)["regions_kept"]
    )
    expected_boxes = np.load(directory / "features/shapes_001.npz")["norm_bb"][rows.features[0, :, 0].astype(int), :4]
    np.testing.assert_allclose(rows.boxes[0] / np.tile(rows.sizes[0], 2), expected_boxes, atol=1e-6)
    assert result["boxes"] and "reduced to the most confident" in result["notes"][0]


@pytest.mark.parametrize("source", ["data", "data/shapesbu_att"])
def test_npz_takes_boxes_and_sizes_from_siblings(test_data_directory, import_features, source):
    directory = test_data_directory / "cases/box-folder"
    expected = read_expected(directory)
    result, rows = import_features(directory / source)
    assert dict(zip(rows.names, rows.boxes[:, 0].tolist(), strict=True)) == expected["first_box"]
    assert (rows.sizes.tolist(), result["notes"]) == ([expected["sizes"]] * 3, [])


def test_npz_parent_of_several_feature_directories_raises(tmp_path, read_import_error):
    for prefix in ("coco", "flickr"):
        for suffix in ("att", "box"):
            (tmp_path / f"data/{prefix}_{suffix}").mkdir(parents=True)
        np.savez(tmp_path / f"data/{prefix}_att/1.npz", feat=FEATURES[0])
    assert "Give one feature directory" in read_import_error(tmp_path / "data")


@pytest.mark.parametrize("source", ["features", "features/val36.hdf5"])
def test_hdf5_rows_are_named_by_the_pickled_index(test_data_directory, import_features, source):
    directory = test_data_directory / "cases/hdf5-features"
    expected = read_expected(directory)
    result, rows = import_features(directory / source)
    assert (rows.names, result["shape"]) == (list(expected["row_of_photo"]), expected["features"])
    assert dict(zip(rows.names, rows.boxes[:, 0].tolist(), strict=True)) == expected["first_box"]
    assert "with boxes but no size" in result["notes"][0]


RELATIVE_BOXES = np.concatenate([BOXES / [200, 100, 200, 100], np.ones((2, 36, 2))], -1)
SIZES = {"image_w": [200, 200], "image_h": [100, 100]}
HDF5_LAYOUTS = {
    "stacked": {"image_features": FEATURES, "image_bb": BOXES, "spatial_features": RELATIVE_BOXES, "ids": [7, 9]},
    "relative": {"features": FEATURES, "norm_bb": RELATIVE_BOXES, "image_ids": ["7", "9"], **SIZES},
    "concatenated": {
        "image_features": FEATURES.reshape(72, -1),
        "image_bb": BOXES.reshape(72, 4),
        "pos_boxes": [[0, 36], [36, 72]],
        "ids": [7, 9],
        **SIZES,
    },
    "groups": {
        f"{name}/{key}": value
        for index, name in enumerate("79")
        for key, value in {"features": FEATURES[index], "boxes": BOXES[index], "img_w": 200, "img_h": 100}.items()
    },
}


@pytest.mark.parametrize("layout", HDF5_LAYOUTS)
def test_hdf5_layouts_give_the_same_store(tmp_path, import_features, layout):
    result, rows = import_features(write_hdf5(tmp_path / "a.h5", HDF5_LAYOUTS[layout]))
    assert (rows.names, rows.sizes.tolist(), result["notes"]) == (["7", "9"], [[200, 100]] * 2, [])
    assert np.array_equal(rows.features, FEATURES) and np.allclose(rows.boxes, BOXES)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "has no features"),
        ({"features": FEATURES}, "has no image ids"),
        ({"features": FEATURES, "ids": [7]}, "one id for each of 2 rows"),
        ({"features": FEATURES[:, 0], "ids": [7, 9]}, "the features have shape [8]"),
        ({"features": ["a", "b"], "ids": [7, 9]}, "not an array of numbers"),
        ({"features": FEATURES, "boxes": BOXES[:1], "ids": [7, 9]}, "not HDF5 features"),
        ({"features": FEATURES[0], "pos_boxes": [[0, 37]], "ids": [7]}, "a range outside [0, 36]"),
        ({"features": h5py.ExternalLink("other.h5", "features"), "ids": [7, 9]}, "refers to another file"),
        ({"7": h5py.ExternalLink("other.h5", "/")}, "refers to another file"),
    ],
)
def test_invalid_hdf5_raises(tmp_path, read_import_error, arrays, message):
    write_hdf5(tmp_path / "other.h5", {"features": FEATURES})
    assert message in read_import_error(write_hdf5(tmp_path / "a.h5", arrays))


def test_hdf5_external_storage_is_not_read(tmp_path, read_import_error):
    (tmp_path / "raw").write_bytes(FEATURES.tobytes())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", FEATURES.shape, "f4", external=[(str(tmp_path / "raw"), 0, FEATURES.nbytes)])
        file["ids"] = [7, 9]
    assert "refers to another file" in read_import_error(tmp_path / "a.h5")


def test_hdf5_size_is_checked_before_reading(tmp_path, read_import_error):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("7/features", (limits.MAX_ARRAY_BYTES, 2048), "f4", chunks=(1, 2048))
    assert "over the limit" in read_import_error(tmp_path / "a.h5")


def test_hdf5_index_must_match_the_rows(tmp_path, import_features, read_import_error):
    path = write_hdf5(tmp_path / "a.h5", {"features": FEATURES})
    (tmp_path / "a_imgid2idx.pkl").write_bytes(pickle.dumps({7: 2}))
    assert "rows in [0, 2)" in read_import_error(path)
    (tmp_path / "a_imgid2idx.pkl").write_bytes(pickle.dumps({7: 1}))
    result, rows = import_features(path)
    assert np.array_equal(rows.features, FEATURES[1:]) and "1 row without an image id" in result["notes"][0]
    path.write_bytes(path.read_bytes()[:-100])
    assert "truncated" in read_import_error(path)
