import json
import os
import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from itm.errors import ItmError
from itm.runs.features import FeatureReader
from itm.store import Extractor, ImageReader, ImageRows, ImageWriter, Index, Location, TextReader, TextRows, TextWriter
from itm.store.dataset import Dataset
from itm.store.tables import ImageTable

EXTRACTOR = Extractor("grid", "abc")
NAMES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), min_size=1, unique=True)


def build_rows(names):
    random = np.random.default_rng(len(names))
    boxes, sizes = random.random((len(names), 3, 4), np.float32), np.full((len(names), 2), 9)
    return ImageRows(names, [f"d{n}" for n in range(len(names))], random.normal(size=(len(names), 3, 5)), boxes, sizes)


def write_store(store, *shards):
    writer = ImageWriter(store)
    writer.claim(EXTRACTOR)
    for shard in shards:
        writer.add([writer.write(shard, None)], shard.features.shape[1:])
    return writer


@settings(max_examples=15)
@given(NAMES, st.data())
def test_images_round_trip_after_any_removal(tmp_path_factory, names, data):
    store, written = tmp_path_factory.mktemp("store"), build_rows(names)
    removed_names = data.draw(st.sets(st.sampled_from(names)))
    retained_indices = [row for row, name in enumerate(names) if name not in removed_names]
    writer = write_store(store, written)
    writer.write_tables(
        {
            None: ImageTable(
                [names[n] for n in retained_indices], [f"d{n}" for n in retained_indices], [0] * len(retained_indices)
            )
        }
    )
    writer.rewrite_stale_shards(prune=True)
    assert sum(entry.rows for entry in writer.index.shards) == len(retained_indices)
    reader = pickle.loads(pickle.dumps(ImageReader(store)))
    assert reader.names == [name for name in names if name not in removed_names]
    for name in reader.names:
        result, row = reader.read([name]), names.index(name)
        assert (result.features[0] == written.features[row].astype(np.float16)).all()
        assert (result.boxes[0] == written.boxes[row]).all()


@settings(max_examples=15)
@given(NAMES)
def test_captions_of_any_length_round_trip(tmp_path_factory, texts):
    store = tmp_path_factory.mktemp("store")
    states = [np.full((len(text), 4), n, np.float32) for n, text in enumerate(texts)]
    writer = TextWriter(store)
    writer.claim(EXTRACTOR)
    writer.add([writer.write(TextRows(texts, states, [np.ones((len(text), 2)) for text in texts]))], 4)
    result = TextReader(store).read(texts[::-1])
    assert [row.tolist() for row in result.states] == [row.tolist() for row in states[::-1]]


def test_shard_is_opened_once_for_any_number_of_reads(tmp_path, monkeypatch):
    names, opened, original = [f"{n}.jpg" for n in range(20)], [], os.open
    write_store(tmp_path, build_rows(names[:10]), build_rows(names[10:]))
    monkeypatch.setattr(os, "open", lambda path, *flags: opened.append(path.name) or original(path, *flags))
    reader = ImageReader(tmp_path)
    first = reader.read(names)
    assert (reader.read(names[::-1]).features == first.features[::-1]).all() and sorted(opened) == [
        "00000.h5",
        "00001.h5",
    ]
    assert (pickle.loads(pickle.dumps(reader)).read(names).features == first.features).all()


def test_reading_a_column_subset_still_verifies_the_full_row(tmp_path, monkeypatch):
    names, reads, original = [f"{n}.jpg" for n in range(20)], [], os.preadv
    write_store(tmp_path, written := build_rows(names))
    reader = ImageReader(tmp_path)
    result = reader.read(names[::-1], ["boxes"])
    assert (result.boxes == written.boxes[::-1]).all() and result.sizes is None and result.features.shape == (20, 0, 5)
    monkeypatch.setattr(os, "preadv", lambda *args: reads.append(args) or original(*args))
    assert (reader.read(names[3:9], ["boxes"]).boxes == written.boxes[3:9]).all() and len(reads) == 1
    with h5py.File(tmp_path / "images/00000.h5", "r+") as file:
        file["features"][0, 0, 0] += 1
    with pytest.raises(ItmError, match="altered"):
        ImageReader(tmp_path).read(names[:1], ["boxes"])


def test_batch_needs_two_reads_for_each_image(tmp_path, monkeypatch):
    names, reads, original = [f"{n}.jpg" for n in range(20)], [], os.preadv
    write_store(tmp_path, written := build_rows(names))
    reader = FeatureReader(Dataset(tmp_path))
    reader.read_images(names)  # which compares the rows with their checksums
    monkeypatch.setattr(os, "preadv", lambda *args: reads.append(args) or original(*args))
    assert (reader.read_images(names[::-1]).sizes.numpy() == written.sizes[::-1]).all() and len(reads) == 2 * len(names)


def test_altered_digests_raise_an_error(tmp_path):
    write_store(tmp_path, replace(build_rows(["a.jpg"]), digests=["7" * 32]))
    assert ImageReader(tmp_path).get_digest("a.jpg") == "7" * 32
    path = tmp_path / "images/00000.h5"
    path.write_bytes(path.read_bytes().replace(b"7" * 32, b"8" * 32))
    with pytest.raises(ItmError, match="altered"):
        ImageReader(tmp_path)


def test_shard_is_plain_hdf5(tmp_path):
    write_store(tmp_path, build_rows(["a.jpg", "é.jpg"]))
    with h5py.File(tmp_path / "images/00000.h5") as file:
        assert file["names"].asstr()[:].tolist() == ["a.jpg", "é.jpg"]
        assert (file["features"].dtype, file["boxes"].dtype, file["sizes"].shape) == (np.float16, np.float32, (2, 2))
        assert (file.attrs["format"], json.loads(file.attrs["maker"])["kind"]) == (4, "grid")


def test_features_that_overflow_float16_raise_an_error(tmp_path):
    with pytest.raises(ItmError, match=r"features of a\.jpg are not finite"):
        write_store(tmp_path, replace(build_rows(["a.jpg"]), features=np.full((1, 3, 5), 70_000.0)))


@pytest.mark.parametrize("column", ["features", "boxes", "names"])
def test_altered_value_raises_an_error(tmp_path, column):
    write_store(tmp_path, build_rows(["a.jpg", "b.jpg"]))
    path = tmp_path / "images/00000.h5"
    if column == "names":
        path.write_bytes(path.read_bytes().replace(b"b.jpg", b"c.jpg"))
    else:
        with h5py.File(path, "r+") as file:
            file[column][0, 0, 0] += 1
    with pytest.raises(ItmError, match=r"00000\.h5 .*altered"):
        ImageReader(tmp_path).read(["a.jpg"])


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_shard_that_references_another_file_is_rejected(tmp_path, kind):
    write_store(tmp_path, build_rows(["a.jpg"]))
    path, other = tmp_path / "images/00000.h5", tmp_path / "other.h5"
    other.write_bytes(path.read_bytes())
    with h5py.File(path, "r+") as file:
        del file["features"]
        if kind == "link":
            file["features"] = h5py.ExternalLink(str(other), "features")
        elif kind == "storage":
            file.create_dataset("features", (1, 3, 5), np.float16, external=[(str(other), 0, 30)])
        else:
            layout = h5py.VirtualLayout((1, 3, 5), np.float16)
            layout[:] = h5py.VirtualSource(str(other), "features", (1, 3, 5))
            file.create_virtual_dataset("features", layout)
    index = Index.read(path.parent)
    index.shards = [replace(index.shards[0], bytes=path.stat().st_size)]
    index.write(path.parent)
    with pytest.raises(ItmError, match="link to data elsewhere"):
        ImageReader(tmp_path).read(["a.jpg"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"00000.h5"', '"../../x.h5"', "is corrupt"),
        ('"format": 4', '"format": 5', "Upgrade itm"),
        ("{", "", "is corrupt"),
    ],
)
def test_invalid_index_raises_an_error(tmp_path, old, new, message):
    write_store(tmp_path, build_rows(["a.jpg"]))
    path = tmp_path / "images/index.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ItmError, match=message):
        ImageReader(tmp_path)


def test_shards_without_an_index_are_not_overwritten(tmp_path):
    write_store(tmp_path, build_rows(["a.jpg"]))
    (tmp_path / "images/index.json").unlink()
    with pytest.raises(ItmError, match=r"no index\.json"):
        ImageWriter(tmp_path)


def test_location_resolves_by_relative_or_absolute_path(tmp_path):
    (tmp_path / "a/photos").mkdir(parents=True)
    location = Location.from_path(tmp_path / "a/photos", tmp_path / "a/store")
    assert location.find(tmp_path / "far/away/store") == tmp_path / "a/photos"
    (tmp_path / "a").rename(tmp_path / "b")
    assert location.find(tmp_path / "b/store") == tmp_path / "b/photos"
