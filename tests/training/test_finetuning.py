"""Fine-tuning through the commands, on the tiny data set."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import itm
from itm.runs.run import Run, read_tensors, select_model_tensors, write_tensors
from itm.store.dataset import Dataset
from tests.tiny import FLOAT32_FLAGS, HEAD_FLAGS, SMALL_MODEL_FLAGS, build_set_flags, has_equal_checkpoints
from tests.training.test_processes import run_torchrun

# The learning rates are large, so that a frozen feature in place of a fine-tuned one changes a score visibly.
TEXT = build_set_flags(text_finetune_layers=1, text_finetune_learning_rate=0.01)
IMAGE = build_set_flags(image_finetune_layers=2, image_finetune_learning_rate=0.01)
FLAGS = ["--model", "sgr", "--recipe", "tuned", *SMALL_MODEL_FLAGS, *TEXT, *IMAGE]


@pytest.fixture(scope="module")
def finetuned_run(tiny_dataset, run_cli_json, tmp_path_factory):
    run = tmp_path_factory.mktemp("finetuned") / "run"
    run_cli_json("train", tiny_dataset.store, "--out", run, *FLAGS)
    return run


@pytest.fixture(scope="module")
def compute_scores(run_cli_json, tmp_path_factory):
    def compute(run, *flags):
        path = tmp_path_factory.mktemp("scores") / "scores.npz"
        run_cli_json("evaluate", run, "--split", "val", "--save-scores", path, *FLOAT32_FLAGS, *flags)
        with np.load(path) as arrays:
            return dict(arrays)

    return compute


@pytest.fixture(scope="module")
def val_scores(finetuned_run, compute_scores):
    return compute_scores(finetuned_run)


def read_finetuned_weights(run):
    return Run(run).read_weights(Run(run).read_config().members[0]).finetuned


def list_finetuned_layers(run):
    return {".".join(key.split(".")[:2]) for key in read_finetuned_weights(run)}


def test_run_contains_only_the_trained_layers(finetuned_run, tiny_dataset):
    assert list_finetuned_layers(finetuned_run) == {"text.1", "image.2", "image.3"}
    pretrained = load_file(tiny_dataset.bert / "model.safetensors")["encoder.layer.1.output.dense.weight"]
    assert not torch.equal(read_finetuned_weights(finetuned_run)["text.1.output.dense.weight"], pretrained)


def test_first_step_moves_a_layer_by_its_own_learning_rate(run_cli_json, tiny_dataset, tmp_path):
    flags = build_set_flags(text_finetune_layers=2, text_finetune_learning_rate=0.003, learning_rate=0.1)
    run_cli_json(
        "train", tiny_dataset.store, "--out", tmp_path, "--model", "sgr", *SMALL_MODEL_FLAGS, *flags, "--max-steps", 1
    )
    pretrained = load_file(tiny_dataset.bert / "model.safetensors")["encoder.layer.0.output.dense.weight"]
    change = read_finetuned_weights(tmp_path)["text.0.output.dense.weight"] - pretrained
    assert change.abs().max() == pytest.approx(0.003, rel=1e-2)  # Adam's first update has the size of its rate.


def test_scores_equal_a_frozen_run_on_a_store_of_the_finetuned_backbones(
    finetuned_run, val_scores, compute_scores, tiny_dataset, run_cli_json, tmp_path
):
    import transformers

    backbones = {"image": tmp_path / "vit", "text": tmp_path / "bert"}
    for modality, source in (("image", tiny_dataset.vit), ("text", tiny_dataset.bert)):
        model = transformers.AutoModel.from_pretrained(shutil.copytree(source, backbones[modality]))
        for key, tensor in read_finetuned_weights(finetuned_run).items():
            if key.startswith(modality):
                model.encoder.layer.get_parameter(key.partition(".")[2]).data = tensor
        model.save_pretrained(backbones[modality])
    store, run = tmp_path / "store", Run(shutil.copytree(finetuned_run, tmp_path / "run"))
    image_flags = ["--detector", "grid", "--weights", backbones["image"]]
    run_cli_json("extract-images", tiny_dataset.image_directory, "--out", store, *image_flags, *FLOAT32_FLAGS)
    run_cli_json("extract-text", tiny_dataset.captions, "--out", store, "--encoder", backbones["text"], *FLOAT32_FLAGS)
    config = json.loads((run.path / "run.json").read_text())
    config["members"][0]["training"] |= {"text_finetune_layers": 0, "image_finetune_layers": 0}
    write_tensors(run.get_best_path("sgr"), select_model_tensors(read_tensors(run.get_best_path("sgr"))[0]), {})
    (run.path / "run.json").write_text(json.dumps(config))
    assert np.abs(compute_scores(run.path, "--store", tiny_dataset.store)["scores"] - val_scores["scores"]).max() > 0.05
    config |= {key: json.loads((store / key / "index.json").read_text())["maker"] for key in ("images", "text")}
    (run.path / "run.json").write_text(json.dumps(config))
    np.testing.assert_allclose(compute_scores(run.path, "--store", store)["scores"], val_scores["scores"], atol=5e-3)


@pytest.mark.parametrize(
    "flags",
    [
        ["--model", "dmrsn", "--recipe", "fast", *HEAD_FLAGS, *TEXT, *IMAGE],
        ["--model", "saf", "--recipe", "paper", *IMAGE, *build_set_flags(text="bigru", image_finetune_layers=4)],
    ],
    ids=["fast", "paper-bigru"],
)
def test_validation_during_training_equals_evaluation(run_cli_json, tiny_dataset, tmp_path, flags):
    [progress] = run_cli_json("train", tiny_dataset.store, "--out", tmp_path, *SMALL_MODEL_FLAGS, *flags)["members"]
    assert run_cli_json("evaluate", tmp_path, "--split", "val", *FLOAT32_FLAGS)["rsum"] == pytest.approx(
        progress["best_rsum"]
    )


def test_search_score_and_explain_equal_evaluation(finetuned_run, val_scores, tiny_dataset, tmp_path):
    name, caption = str(val_scores["images"][0]), str(val_scores["captions"][0])
    expected = pytest.approx(float(val_scores["scores"][0, 0]), abs=1e-3)
    directory = tmp_path / "images"
    directory.mkdir()
    new_file = directory / "new.png"
    new_file.write_bytes(
        (tiny_dataset.image_directory / name).read_bytes() + b"\0"
    )  # The same pixels, with another digest.
    model = itm.load(finetuned_run, device="cpu", precision="float32")
    assert model.search(caption, top=30).to_dataframe().set_index("image").score[name] == expected
    assert model.search_captions(name, top=90).to_dataframe().set_index("caption").score[[caption]].iloc[0] == expected
    for image in (name, new_file):
        assert model.explain(image, caption).numbers()["score"] == expected
    directory_model = itm.load(finetuned_run, store=directory, device="cpu", precision="float32")
    assert directory_model.search(caption).to_dataframe().score[0] == expected
    (tmp_path / "pairs.csv").write_text(f'image,caption\n{name},"{caption}"\nimages/new.png,"{caption}"\n')
    table = itm.pipeline.score(finetuned_run, tmp_path / "pairs.csv", device="cpu", precision="float32")
    assert table.score.tolist() == [expected, expected]


def test_pack_scores_like_its_run(finetuned_run, val_scores, compute_scores, run_cli_json, tiny_dataset, tmp_path):
    run_cli_json("pack", finetuned_run, "--out", tmp_path / "pack", "--no-evaluate")
    assert "text_finetune_layers" in (tmp_path / "pack" / "README.md").read_text()
    scores = compute_scores(tmp_path / "pack", "--store", tiny_dataset.store)["scores"]
    np.testing.assert_array_equal(scores, val_scores["scores"])


def test_resumed_run_equals_an_uninterrupted_one(finetuned_run, run_cli_json, tiny_dataset, tmp_path):
    run_cli_json("train", tiny_dataset.store, "--out", tmp_path, *FLAGS, "--max-steps", 6)
    run_cli_json("train", tiny_dataset.store, "--out", tmp_path, *FLAGS)
    assert has_equal_checkpoints(finetuned_run, tmp_path)


def test_resuming_rejects_another_layer_count(finetuned_run, run_cli_expecting_error, tiny_dataset):
    flags = [*FLAGS, *build_set_flags(text_finetune_layers=2)]
    message = run_cli_expecting_error("train", tiny_dataset.store, "--out", finetuned_run, *flags)
    assert "text_finetune_layers is 1, not 2" in message


def test_init_inherits_the_layers_and_may_only_add_more(
    finetuned_run, run_cli_json, run_cli_expecting_error, tiny_dataset, tmp_path
):
    command = [
        "train",
        tiny_dataset.store,
        "--out",
        tmp_path,
        "--init",
        finetuned_run,
        *FLOAT32_FLAGS,
        "--max-steps",
        1,
    ]
    assert "image_finetune_layers=2" in run_cli_expecting_error(*command, *build_set_flags(image_finetune_layers=1))
    run_cli_json(*command, *build_set_flags(text_finetune_layers=2))
    assert list_finetuned_layers(tmp_path) == {"text.0", "text.1", "image.2", "image.3"}
    child, parent = read_finetuned_weights(tmp_path), read_finetuned_weights(finetuned_run)
    torch.testing.assert_close({key: child[key] for key in parent}, parent, atol=1e-4, rtol=0)


def test_two_processes_have_the_losses_of_one(run_cli_json, tiny_dataset, tmp_path):
    # BERT's own dropout would draw other masks in each process.
    flags = ["--model", "sgr", "--recipe", "fast", *SMALL_MODEL_FLAGS, *IMAGE, *build_set_flags(dropout=0, epochs=2)]
    run_torchrun("itm", "train", tiny_dataset.store, *flags, "--out", tmp_path / "two")
    run_cli_json("train", tiny_dataset.store, *flags, "--out", tmp_path / "one")
    two, one = ([line.get("loss", 0) for line in Run(tmp_path / name).read_metrics()] for name in ("two", "one"))
    assert two == pytest.approx(one, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "model", "expected"),
    [
        ({"text_finetune_layers": 1, "text": "bigru"}, "sgr", "text=bigru has no pretrained layers"),
        ({"text_finetune_layers": 3}, "sgr", "exceeds the 2 layers of the text backbone"),
        ({"image_finetune_layers": 1}, "sgraf", "share one backbone"),
        ({"image_finetune_learning_rate": 0.1}, "sgr", "'image_finetune_learning_rate' has no effect"),
    ],
)
def test_train_rejects_unusable_settings(run_cli_expecting_error, tiny_dataset, tmp_path, settings, model, expected):
    flags = ["--model", model, *build_set_flags(**settings)]
    assert expected in run_cli_expecting_error("train", tiny_dataset.store, "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", [TEXT, IMAGE], ids=["text", "image"])
def test_train_rejects_a_dual_encoder(run_cli_expecting_error, dual_encoder, tmp_path, flags):
    assert "has siglip" in run_cli_expecting_error("train", dual_encoder.store, "--out", tmp_path / "run", *flags)


def test_train_rejects_a_missing_image_file(run_cli_json, run_cli_expecting_error, tiny_dataset, tmp_path):
    directory, store = shutil.copytree(tiny_dataset.image_directory, tmp_path / "images"), tmp_path / "store"
    run_cli_json(*tiny_dataset.build_image_command(directory, store))
    run_cli_json(*tiny_dataset.build_text_command(tiny_dataset.captions, store))
    (directory / (name := Dataset(store).split("val").images[-1])).unlink()
    message = run_cli_expecting_error("train", store, "--out", tmp_path / "run", *IMAGE)
    assert f"{name} has moved or changed" in message and not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", [["--photos"], ["--store"], ["--exclude", "scene-001.png", "--photos"]])
def test_search_works_after_the_training_images_have_moved(run_cli, run_cli_json, tiny_dataset, tmp_path, flags):
    directory, store = shutil.copytree(tiny_dataset.image_directory, tmp_path / "images"), tmp_path / "store"
    run_cli_json(*tiny_dataset.build_image_command(directory, store))
    run_cli_json(*tiny_dataset.build_text_command(tiny_dataset.captions, store))
    run_cli_json("train", store, "--out", tmp_path / "run", *FLAGS, "--max-steps", 1)
    result = run_cli(
        "search", tmp_path / "run", "a red circle", "--top", 30, *flags, directory.rename(tmp_path / "moved")
    )
    assert result.exit_code == 0 and str(tmp_path / "moved") in result.stdout, result.output
    assert ("calibrated on the searched images" in result.stderr) == ("--store" in flags)
    assert "--exclude" not in flags or "scene-001.png" not in result.stdout
