"""Imported SGRAF checkpoints, compared with the output of the authors' code."""

import argparse
import json
import os

import numpy as np
import pytest
import torch

from itm.convert.checkpoints.codebases import CODEBASES
from itm.device import DeviceConfig
from itm.match.execution.blocks import Blocks
from itm.runs.model import Model
from itm.store.dataset import Dataset
from itm.unpickle import load_torch
from tests.convert.sources import write_scan_directory
from tests.match.samples import HINGE, build_targets

MODELS = ["sgr", "saf"]


@pytest.fixture(scope="module")
def golden_directory(test_data_directory):
    return test_data_directory / "sgraf-golden"


@pytest.fixture(scope="module")
def expected(golden_directory):
    return dict(np.load(golden_directory / "expected.npz"))


@pytest.fixture(scope="module")
def build_import_command(golden_directory):
    return lambda file, output_path, vocab=golden_directory / "vocab.json": [
        "import",
        "checkpoint",
        file,
        "--vocab",
        vocab,
        "--out",
        output_path,
    ]


@pytest.fixture(scope="module")
def imported_directory(golden_directory, build_import_command, run_cli_json, tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    run_cli_json("import", "features", golden_directory / "precomp", "--out", directory / "store")
    for name in MODELS:
        run_cli_json(*build_import_command(golden_directory / f"{name}.pth.tar", directory / name))
    return directory


@pytest.mark.parametrize(("name", "runs"), [("sgr", ["sgr"]), ("saf", ["saf"]), ("sgraf", MODELS)])
def test_imported_sgraf_matches_the_reference_recalls(golden_directory, imported_directory, run_cli_json, name, runs):
    result = run_cli_json(
        "evaluate", *(imported_directory / run for run in runs), "--store", imported_directory / "store"
    )
    for key, metrics in json.loads((golden_directory / "expected.json").read_text())[name].items():
        assert result[key] == pytest.approx(metrics)


@pytest.mark.parametrize("name", MODELS)
def test_imported_sgraf_matches_the_reference_scores(imported_directory, expected, run_cli_json, tmp_path, name):
    run_cli_json(
        "evaluate",
        imported_directory / name,
        "--store",
        imported_directory / "store",
        "--precision",
        "float32",
        "--save-scores",
        tmp_path / "s.npz",
    )
    assert np.abs(np.load(tmp_path / "s.npz")["scores"] - expected[f"{name}_scores"]).max() < 1e-5


def test_imported_vocabulary_matches_the_reference_token_ids(imported_directory, expected):
    vocabulary = Model(imported_directory / "sgr", DeviceConfig(torch.device("cpu"))).vocabulary
    actual = [vocabulary.encode(caption) for caption in Dataset(imported_directory / "store").split("test").captions]
    assert actual == [row[row > 0].tolist() for row in expected["token_ids"]]


@pytest.mark.parametrize("name", MODELS)
def test_imported_sgraf_matches_the_reference_training_loss_and_gradients(imported_directory, expected, name):
    model, dataset = (
        Model(imported_directory / name, DeviceConfig(torch.device("cpu"))),
        Dataset(imported_directory / "store"),
    )
    matcher, reader, split = (
        model.members[name].stored_module.train().requires_grad_(),
        model.open_reader(dataset),
        dataset.split("test"),
    )
    for module in matcher.modules():
        if isinstance(module, torch.nn.Dropout):
            module.eval()
    images = matcher.encode_images(reader.read_images(split.images[:16]))
    captions = matcher.encode_captions(reader.read_captions(split.captions[:80:5]))
    with torch.no_grad():
        scores = Blocks().score_all_pairs(matcher, images, captions)
    loss = HINGE.compute_loss(matcher, images, captions, build_targets(torch.arange(16)), Blocks(), False).ranking
    loss.backward()

    assert np.abs(scores.numpy() - expected[f"{name}_train_scores"]).max() < 1e-5
    assert loss.item() == pytest.approx(float(expected[f"{name}_train_loss"]), abs=1e-5)
    gradients = {key.split(".", 1)[1]: value for key, value in expected.items() if key.startswith(f"{name}_grad.")}
    [map_name] = [codebase.map_parameter_name for codebase in CODEBASES if codebase.model == name]
    errors = [
        np.abs(matcher.get_parameter(map_name(key)).grad.numpy() - value).max() for key, value in gradients.items()
    ]
    assert len(errors) == 5 and max(errors) < 1e-4


class CreatesDirectoryOnLoad:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def make_option_edit(**values):
    return lambda checkpoint: vars(checkpoint["opt"]).update(values)


EDITS_BY_ERROR_MESSAGE = {
    "no_imgnorm=True": make_option_edit(no_imgnorm=True),
    "no_txtnorm=True": make_option_edit(no_txtnorm=True),
    "a unidirectional GRU": make_option_edit(bi_gru=False),
    "several layers": make_option_edit(num_layers=2),
    "sgr_step=4": make_option_edit(sgr_step=4),
    "module_name is AVE": make_option_edit(module_name="AVE"),
    "state dicts under": lambda checkpoint: checkpoint["model"].append({}),
    "nodes.local_projection.weight": lambda checkpoint: checkpoint["model"].pop(),
    "not in sgr (sim_enc.extra.weight)": lambda checkpoint: checkpoint["model"][2].update(
        {"extra.weight": torch.ones(1)}
    ),
    "out.bias": lambda checkpoint: checkpoint["model"][2].pop("sim_eval_w.bias"),
    "regions.project.weight": lambda checkpoint: checkpoint["model"][0].pop("fc.weight"),
    "not finite, in img_enc.fc.bias": lambda checkpoint: checkpoint["model"][0]["fc.bias"].fill_(torch.nan),
    "more values than": lambda checkpoint: checkpoint["model"][0].update(
        {"fc.weight": torch.ones(1).expand(64, 2**30)}
    ),
    "runs no pickled code": lambda checkpoint: checkpoint.update(opt=argparse.Namespace(hook=CreatesDirectoryOnLoad())),
}


@pytest.mark.parametrize("message", EDITS_BY_ERROR_MESSAGE)
def test_checkpoint_import_rejects_unsupported_or_invalid_checkpoints(
    golden_directory, build_import_command, run_cli_expecting_error, tmp_path, monkeypatch, message
):
    monkeypatch.chdir(tmp_path)
    checkpoint = load_torch(golden_directory / "sgr.pth.tar")
    EDITS_BY_ERROR_MESSAGE[message](checkpoint)
    torch.save(checkpoint, "other.pth")
    error_message = run_cli_expecting_error(*build_import_command("other.pth", "run"))
    assert message in error_message and "other.pth" in error_message
    assert [path.name for path in tmp_path.iterdir()] == ["other.pth"]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ({"<start>": 0, "<end>": 1, "<unk>": 2}, "has 3 words, and"),
        ({"<start>": 0, "<end>": 1, "<unk>": 1}, "each once"),
        ({"<start>": 0, "<end>": 1}, "is missing <unk>"),
        (None, "no word2idx"),
    ],
)
def test_checkpoint_import_rejects_an_invalid_vocabulary(
    golden_directory, build_import_command, run_cli_expecting_error, tmp_path, ids, message
):
    (tmp_path / "vocab.json").write_text(json.dumps({"word2idx": ids}))
    assert message in run_cli_expecting_error(
        *build_import_command(golden_directory / "sgr.pth.tar", tmp_path / "run", tmp_path / "vocab.json")
    )


def test_checkpoint_import_never_overwrites_a_different_run(
    golden_directory, imported_directory, build_import_command, run_cli_json, run_cli_expecting_error, tmp_path
):
    weights = (imported_directory / "sgr/sgr/best.safetensors").read_bytes()
    checkpoint = load_torch(golden_directory / "sgr.pth.tar")
    checkpoint["model"][0]["fc.bias"] += 1
    torch.save(checkpoint, tmp_path / "later.pth")
    (tmp_path / "vocab.json").write_text((golden_directory / "vocab.json").read_text().replace('"dog"', '"hund"'))
    assert "another run" in run_cli_expecting_error(
        *build_import_command(tmp_path / "later.pth", imported_directory / "sgr")
    )
    assert "another run" in run_cli_expecting_error(
        *build_import_command(golden_directory / "sgr.pth.tar", imported_directory / "sgr", tmp_path / "vocab.json")
    )
    assert (
        run_cli_json(*build_import_command(golden_directory / "sgr.pth.tar", imported_directory / "sgr"))["words"]
        == 935
    )
    assert (imported_directory / "sgr/sgr/best.safetensors").read_bytes() == weights
    (imported_directory / "sgr/vocabulary.json").unlink()  # Simulate a killed import.
    assert (
        run_cli_json(*build_import_command(golden_directory / "sgr.pth.tar", imported_directory / "sgr"))["words"]
        == 935
    )


def test_checkpoint_import_rejects_a_non_empty_output_directory(
    golden_directory, build_import_command, run_cli_expecting_error, tmp_path
):
    (tmp_path / "vocabulary.json").write_text("mine")
    assert "not empty" in run_cli_expecting_error(*build_import_command(golden_directory / "sgr.pth.tar", tmp_path))
    assert (tmp_path / "vocabulary.json").read_text() == "mine"


def test_imported_run_requires_its_features_id_and_supports_fine_tuning(
    golden_directory, build_import_command, run_cli_json, run_cli_expecting_error, tmp_path
):
    run, source = tmp_path / "run", write_scan_directory(tmp_path / "scan", width=96)
    run_cli_json(*build_import_command(golden_directory / "saf.pth.tar", run), "--features-id", "caffe")
    for name in ("caffe", "other"):
        run_cli_json("import", "features", source, "--out", tmp_path / name, "--features-id", name)
    assert "'other'" in run_cli_expecting_error("evaluate", run, "--store", tmp_path / "other")
    assert run_cli_json("info", run)["recipe"] == "imported"
    run_cli_json("train", tmp_path / "caffe", "--out", tmp_path / "tuned", "--init", run, "--max-steps", 1)
    assert run_cli_json("evaluate", tmp_path / "tuned")["protocol"]["text"] == "bigru"
