"""A corrupt file either yields valid rows or raises ItmError."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from itm.convert import select_reader
from itm.convert.checkpoints import read_vocabulary
from itm.errors import ItmError
from tests.convert.sources import format_tsv_row, make_boxes, make_features, write_lines, write_scan_split

FRAGMENTS = st.binary(max_size=4) | st.sampled_from(
    [b"\t", b"\n", b"-1", b"0", b"9" * 20, b"\xff\xff\xff\x7f", b'"', b"[]"]
)
EDITS = st.lists(st.tuples(st.integers(0, 2**12), FRAGMENTS, st.booleans()), min_size=1, max_size=3)


def corrupt_bytes(data, edits):
    for seed, fragment, overwrite in edits:
        start = seed * 2654435761 % len(data)  # This spreads out Hypothesis's small integers.
        data = data[:start] + fragment + data[start + (len(fragment) if overwrite else 1) :] or b" "
    return data


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory, values = tmp_path_factory.mktemp("fuzz"), make_features(2, regions=2, width=2)
    write_scan_split(directory / "scan", "test", values, ids=[0, 1], with_boxes=True)
    np.save(directory / "scan/test_ims_bbx.npy", make_boxes(2, regions=2))
    (directory / "scan/id_mapping.json").write_text('{"0": "a.jpg", "1": "b.jpg"}')
    write_lines(directory / "six.tsv", [format_tsv_row(n, row) for n, row in enumerate(values)])
    write_lines(directory / "ten.tsv", [format_tsv_row(n, row, confidences=[1, 0]) for n, row in enumerate(values)])
    np.savez_compressed(directory / "a.npz", x=values[0], bbox=make_boxes(1, regions=2)[0], image_w=200, image_h=100)
    return directory


SCAN = ["test_ims.npy", "test_ims_bbx.npy", "test_ims_size.npy", "test_caps.txt", "test_ids.txt", "id_mapping.json"]


@pytest.mark.parametrize("name", ["six.tsv", "ten.tsv", "a.npz", *(f"scan/{name}" for name in SCAN)])
@given(edits=EDITS)
def test_corrupt_features_are_valid_or_rejected(samples, name, edits):
    file, source = samples / name, samples / name.split("/")[0]
    original = file.read_bytes()
    file.write_bytes(corrupt_bytes(original, edits))
    try:
        feature_source = select_reader(source)(source)
    except ItmError as error:
        assert str(source) in str(error)
    else:
        for values in (feature_source.load(image).features.astype(np.float16) for image in feature_source.items):
            assert list(values.shape) == feature_source.shape and np.isfinite(values).all()
        assert {image for image, _, _ in feature_source.captions} <= set(feature_source.items)
    finally:
        file.write_bytes(original)


@given(edits=EDITS)
def test_corrupt_vocabulary_is_valid_or_rejected(samples, edits):
    file, words = samples / "vocab.json", ["<pad>", "<start>", "<end>", "<unk>", "a long word to damage"]
    file.write_bytes(corrupt_bytes(json.dumps({"word2idx": {word: n for n, word in enumerate(words)}}).encode(), edits))
    try:
        vocabulary = read_vocabulary(file)
    except ItmError as error:
        assert str(file) in str(error)
    else:
        assert {word: n for n, word in enumerate(vocabulary)} == json.loads(file.read_bytes())["word2idx"]
