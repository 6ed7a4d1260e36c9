"""Imported SCAN, VSE∞ and RCAR checkpoints, compared with the output of the authors' code."""

import json

import numpy as np
import pytest
import torch

from itm.convert.checkpoints.codebases import CODEBASES
from itm.device import DeviceConfig
from itm.match.execution.blocks import Blocks
from itm.runs.model import Model
from itm.store.dataset import Dataset
from itm.unpickle import load_torch
from tests.match.samples import HINGE, build_targets

NAMES = ["scan-t2i", "scan-i2t", "vse", "rcar-t2i", "rcar-i2t"]


@pytest.fixture(scope="module")
def golden_directory(test_data_directory):
    return test_data_directory / "baselines-golden"


@pytest.fixture(scope="module")
def expected(golden_directory):
    return dict(np.load(golden_directory / "expected.npz"))


@pytest.fixture(scope="module")
def build_import_command(test_data_directory):
    return lambda file, output_path: [
        "import",
        "checkpoint",
        file,
        "--vocab",
        test_data_directory / "sgraf-golden/vocab.json",
        "--out",
        output_path,
    ]


@pytest.fixture(scope="module")
def imported_directory(test_data_directory, golden_directory, build_import_command, run_cli_json, tmp_path_factory):
    directory = tmp_path_factory.mktemp("baselines")
    run_cli_json("import", "features", test_data_directory / "sgraf-golden/precomp", "--out", directory / "store")
    for name in NAMES:
        run_cli_json(*build_import_command(golden_directory / f"{name}.pth.tar", directory / name))
    return directory


@pytest.mark.parametrize("name", NAMES)
def test_imported_baseline_matches_the_reference_scores_and_recalls(
    golden_directory, imported_directory, expected, run_cli_json, tmp_path, name
):
    result = run_cli_json(
        "evaluate",
        imported_directory / name,
        "--store",
        imported_directory / "store",
        "--save-scores",
        tmp_path / "s.npz",
    )
    assert np.abs(np.load(tmp_path / "s.npz")["scores"] - expected[f"{name}_scores"]).max() < 1e-5
    for key, metrics in json.loads((golden_directory / "expected.json").read_text())[name].items():
        assert result[key] == pytest.approx(metrics)


@pytest.mark.parametrize("name", NAMES)
def test_imported_baseline_matches_the_reference_training_loss_and_gradients(imported_directory, expected, name):
    model, dataset = (
        Model(imported_directory / name, DeviceConfig(torch.device("cpu"))),
        Dataset(imported_directory / "store"),
    )
    [(model_name, member)], reader, split = model.members.items(), model.open_reader(dataset), dataset.split("test")
    matcher = member.stored_module
    for module in matcher.requires_grad_().modules():  # Use batch statistics, but no dropout or noise.
        module.training = isinstance(module, torch.nn.BatchNorm1d)
    images = matcher.encode_images(reader.read_images(split.images[:16]))
    captions = matcher.encode_captions(reader.read_captions(split.captions[:80:5]))
    with torch.no_grad():
        scores = Blocks().score_all_pairs(matcher, images, captions)
    loss = HINGE.compute_loss(matcher, images, captions, build_targets(torch.arange(16)), Blocks(), False).ranking
    loss.backward()

    assert np.abs(scores.numpy() - expected[f"{name}_train_scores"]).max() < 1e-5
    assert loss.item() == pytest.approx(float(expected[f"{name}_train_loss"]), abs=1e-5)
    [map_name] = [codebase.map_parameter_name for codebase in CODEBASES if codebase.model == model_name]
    reference = {key.split(".", 1)[1]: float(x) for key, x in expected.items() if key.startswith(f"{name}_grad_norm.")}
    actual = {
        key: float(matcher.get_parameter(map_name(key).removeprefix("encoder." * (model_name == "vse"))).grad.norm())
        for key in reference
    }
    assert len(reference) >= 3 and actual == pytest.approx(reference, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("scan-t2i", {"raw_feature_norm": "softmax"}, "raw_feature_norm=softmax"),
        ("scan-t2i", {"bi_gru": False}, "a unidirectional GRU"),
        ("scan-t2i", {"agg_func": "Max"}, "pooling=max"),
        ("scan-t2i", {"cross_attn": "both"}, "'both'"),
        ("scan-i2t", {"lambda_softmax": float("nan")}, "sharpness"),
        ("vse", {"precomp_enc_type": "backbone"}, "another image encoder"),
        ("rcar-t2i", {"self_regulator": "only_rar"}, "self_regulator=only_rar"),
        ("rcar-t2i", {"rcar_step": 3}, "align.2"),
        ("rcar-t2i", {"rcar_step": 10**9}, "less than or equal to 16"),
    ],
)
def test_baseline_import_rejects_unsupported_options(
    golden_directory, build_import_command, run_cli_expecting_error, tmp_path, name, options, message
):
    checkpoint = load_torch(golden_directory / f"{name}.pth.tar")
    vars(checkpoint["opt"]).update(options)
    torch.save(checkpoint, tmp_path / "other.pth")
    error_message = run_cli_expecting_error(*build_import_command(tmp_path / "other.pth", tmp_path / "run"))
    assert message in error_message and "other.pth" in error_message and not (tmp_path / "run").exists()


def test_region_count_is_configurable_only_if_no_weight_depends_on_it(
    test_data_directory, golden_directory, build_import_command, run_cli_json, run_cli_expecting_error, tmp_path
):
    assert run_cli_json(*build_import_command(golden_directory / "vse.pth.tar", tmp_path / "vse"), "--regions", 50)[
        "shape"
    ] == [50, 96]
    error_message = run_cli_expecting_error(
        *build_import_command(test_data_directory / "sgraf-golden/sgr.pth.tar", tmp_path / "sgr"), "--regions", 50
    )
    assert "exactly 36 regions" in error_message
