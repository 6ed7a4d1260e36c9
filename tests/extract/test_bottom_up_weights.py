"""Locating, identifying and rejecting weights files."""

import os
import pickle
import sys

import numpy as np
import pytest
import torch

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.bottom_up import BottomUp
from itm.extract.bottom_up.variants import CheckpointVariant
from itm.extract.bottom_up.weights import ANCHORS_KEY, DetectorWeights, locate_weights, read_weights
from tests.extract.synthetic_weights import read_shapes

OBJECTNESS = "proposal_generator.rpn_head.objectness_logits.weight"
CLASSIFIER = "roi_heads.box_predictor.cls_score.weight"
VARIANCE = "backbone.res3.1.conv2.norm.running_var"


@pytest.fixture
def golden_directory(test_data_directory):
    return test_data_directory / "detector-golden"


def write_pickle(path, arrays):
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "tests"}, protocol=2))
    return path


def make_expanded_tensors(golden_directory, name):
    """Return the published layout `name` as stride-0 tensors, which use almost no memory."""
    return {key: torch.ones(()).expand(shape) for key, shape in read_shapes(golden_directory, name).items()}


@pytest.fixture
def allow_expanded_tensors(monkeypatch):
    """Disable the size bound, so that a test can save a full-size checkpoint as stride-0 tensors."""
    monkeypatch.setattr("itm.unpickle._count_tensor_elements", lambda _: 0)


def build_network(checkpoint):
    pytest.importorskip("detectron2")
    from itm.extract.bottom_up.network import Network

    return Network.from_checkpoint(checkpoint)


@pytest.mark.parametrize(("row_count", "variant"), [(12, CheckpointVariant.AIRSPLAY), (24, CheckpointVariant.CAFFE)])
def test_variant_and_fingerprint_are_independent_of_the_file_format(tmp_path, row_count, variant):
    tensors = {OBJECTNESS: torch.rand(row_count, 2, 1, 1), ANCHORS_KEY: torch.rand(12, 4)}
    write_pickle(tmp_path / "a.pth", {key: tensor.numpy() for key, tensor in tensors.items()})
    torch.save({"model": tensors, "iteration": 7}, tmp_path / "b.pkl")
    tensors_with_counter = {**tensors, "backbone.stem.conv1.norm.num_batches_tracked": torch.tensor(0)}
    torch.save(tensors_with_counter, tmp_path / "c", _use_new_zipfile_serialization=False)
    checkpoints = [read_weights(path) for path in tmp_path.iterdir()]
    assert [checkpoint.variant for checkpoint in checkpoints] == [variant] * 3
    assert len({checkpoint.compute_fingerprint() for checkpoint in checkpoints}) == 1
    other = DetectorWeights(tmp_path, variant, {**tensors, ANCHORS_KEY: tensors[ANCHORS_KEY] + 1})
    assert other.compute_fingerprint() != checkpoints[0].compute_fingerprint()


@pytest.mark.usefixtures("allow_expanded_tensors")
def test_hub_checkpoint_loads_with_its_stored_anchors(golden_directory, tmp_path):
    anchors = torch.rand(12, 4)
    torch.save({**make_expanded_tensors(golden_directory, "unc-nlp"), ANCHORS_KEY: anchors}, tmp_path / "f")
    loaded = build_network(read_weights(tmp_path / "f"))
    assert loaded.variant is CheckpointVariant.AIRSPLAY and torch.equal(loaded.anchors, anchors)


@pytest.mark.parametrize(("name", "row_count"), [("airsplay", 12), ("milvlg-caffe", 24)])
def test_missing_anchors_use_the_defaults_and_log_a_warning(golden_directory, tmp_path, name, row_count, monkeypatch):
    warnings = []
    monkeypatch.setattr("itm.progress.log.warning", warnings.append)
    checkpoint = read_weights(write_pickle(tmp_path / "f", {OBJECTNESS: np.zeros((row_count, 1))}))
    np.testing.assert_allclose(
        checkpoint.tensors[ANCHORS_KEY], np.load(golden_directory / f"{name}.npz")["cell_anchors"], atol=1e-4
    )
    assert "has no anchors" in warnings[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({VARIANCE: None}, rf"1 tensor missing \({VARIANCE}\)"),
        ({"backbone.res4.23.conv1.weight": torch.ones(1)}, r"1 tensor unknown \(backbone\.res4\.23"),
        ({CLASSIFIER: torch.ones(81, 2048)}, r"is \[81, 2048\], expected \[1601, 2048\]"),
        ({ANCHORS_KEY: torch.ones(9, 4)}, r"is \[9, 4\], expected \[12, 4\]"),
        ({VARIANCE: torch.full((128,), torch.nan)}, "1 tensor not finite"),
    ],
)
def test_network_rejects_missing_unknown_or_invalid_tensors(golden_directory, tmp_path, change, message):
    tensors = {
        key: tensor
        for key, tensor in (make_expanded_tensors(golden_directory, "airsplay") | change).items()
        if tensor is not None
    }
    with pytest.raises(ItmError, match=message):
        build_network(DetectorWeights(tmp_path, CheckpointVariant.AIRSPLAY, tensors))


@pytest.mark.usefixtures("allow_expanded_tensors")
def test_bua_d2_weights_are_rejected_by_name(golden_directory, tmp_path):
    torch.save({"model": make_expanded_tensors(golden_directory, "milvlg-d2")}, tmp_path / "f")
    with pytest.raises(ItmError, match=r"bua-d2.*other detectors"):
        read_weights(tmp_path / "f")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is corrupt"),
        (b"<html>Sign in</html>", "is corrupt"),
        (b"PK\x03\x04 cut short", "is corrupt"),
        (pickle.dumps([1, 2]), "does not contain a bottom-up detector"),
        (pickle.dumps({"model": {"fc.weight": np.zeros(3)}}), "does not contain a bottom-up detector"),
        (pickle.dumps({OBJECTNESS: "text"}), "not an array of numbers"),
        (pickle.dumps({OBJECTNESS: np.zeros((3, 256))}), "contains another detector"),
        (pickle.dumps(os.getcwd), "runs no pickled code"),
    ],
    ids=range(8),
)
def test_reading_weights_rejects_invalid_files(tmp_path, content, message):
    (tmp_path / "wrong.pkl").write_bytes(content)
    with pytest.raises(ItmError, match=rf"(?s)wrong\.pkl.*{message}"):
        read_weights(tmp_path / "wrong.pkl")


def test_directory_resolves_to_its_pytorch_model_file(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert locate_weights(str(tmp_path)) == (tmp_path / "pytorch_model.bin", None)


@pytest.mark.parametrize("weights", ["absent.pkl", "models/absent.pth", "/absent"])
def test_missing_local_path_is_not_requested_from_the_hub(weights):
    with pytest.raises(ItmError, match=r"(?s)There is no weights file.*k36\.pth.*--detector siglip"):
        BottomUp.download(weights)


def test_missing_detectron2_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "detectron2.modeling", None)
    with pytest.raises(ItmError, match=r"pip install \./tools/detectron2.*facebookresearch.*--detector siglip"):
        BottomUp(BottomUp.default_weights, BottomUp.Settings(), DeviceConfig(torch.device("cpu")))


@pytest.mark.parametrize(
    "invalid_setting", [{"short_side": 0}, {"short_side": 1200}, {"long_side": 10**6}, {"proposals": 0}]
)
def test_settings_reject_out_of_range_values(invalid_setting):
    ((key, value),) = invalid_setting.items()
    with pytest.raises(ItmError, match=f"{key}={value}"):
        BottomUp.Settings(**invalid_setting)
