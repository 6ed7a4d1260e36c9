import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from itm import pipeline
from itm.files.locking import lock_directory
from itm.match import get_scorer_class
from itm.runs.config import TrainSettings
from itm.runs.run import Run, read_tensors
from itm.store.dataset import Dataset
from itm.training import loop
from itm.training.configuration import resolve_member
from itm.training.features import StoredFeatures
from itm.training.presets import DataSummary
from itm.training.sampler import Sampler
from itm.training.schedule import compute_learning_rate
from itm.training.trainer import Trainer
from tests.tiny import FLOAT32_FLAGS, HEAD_FLAGS, SMALL_MODEL_FLAGS, build_set_flags, has_equal_checkpoints


@pytest.fixture
def command(tiny_dataset, tmp_path):
    return ["train", tiny_dataset.store, "--out", tmp_path / "run", *SMALL_MODEL_FLAGS]


def build_store_with_rows(run_cli_json, tiny_dataset, directory, rows):
    store = directory / "store"
    shutil.copytree(tiny_dataset.store / "images", store / "images")
    (directory / "c.csv").write_text("image,caption,split\n" + "\n".join(rows))
    run_cli_json(*tiny_dataset.build_text_command(directory / "c.csv", store))
    return store


@pytest.mark.parametrize(("model", "recipe", "text"), [("dmrsn", "fast", "bert"), ("sgraf", "paper", "bigru")])
def test_paused_run_resumes_to_bitwise_equal_weights(run_cli_json, train_run, command, tmp_path, model, recipe, text):
    command += [
        "--model",
        model,
        "--recipe",
        recipe,
        *build_set_flags(text=text),
        *(HEAD_FLAGS if recipe == "fast" else []),
    ]
    assert {member["step"] for member in run_cli_json(*command, "--max-steps", 3)["members"]} == {3}
    assert run_cli_json("evaluate", tmp_path / "run")["images"] == 6
    run_cli_json(*command, "--max-steps", 8, *build_set_flags(workers=0))
    run_cli_json(*command, *build_set_flags(workers=3))
    assert has_equal_checkpoints(tmp_path / "run", train_run(model, recipe, text))


def test_different_seed_gives_different_weights(run_cli_json, train_run, command, tmp_path):
    run_cli_json(*command, "--recipe", "fast", *HEAD_FLAGS, "--seed", 1)
    assert not has_equal_checkpoints(tmp_path / "run", train_run())


def test_best_epoch_is_saved_and_metrics_are_logged_to_jsonl_and_tensorboard(train_run):
    run = Run(train_run())
    validated = [line for line in run.read_metrics() if "val" in line]
    # The head has a fixed weight, so epoch 0 is not a candidate.
    assert [line["epoch"] for line in validated] == [1, 2, 3]
    best = max(reversed(validated), key=lambda line: line["val"]["rsum"])
    assert read_tensors(run.get_best_path("dmrsn"))[1]["step"] == best["step"]
    events = EventAccumulator(str(run.path / "tensorboard/dmrsn")).Reload().Scalars("val/rsum")
    assert [event.value for event in events] == pytest.approx([line["val"]["rsum"] for line in validated])


def test_epoch_0_checkpoint_has_no_head(run_cli_json, run_cli, command, tmp_path):
    [member] = run_cli_json(*command, "--recipe", "fast", "--max-steps", 1)["members"]
    assert (member["model"], member["best_epoch"]) == ("towers", 0) and member["start"] == member["val"]
    assert not any("head" in key for key in read_tensors(Run(tmp_path / "run").get_best_path("dmrsn"))[0])
    assert "\ntowers " in run_cli("evaluate", tmp_path / "run").stdout


def test_init_validates_the_unchanged_parent_at_epoch_0(run_cli_json, tiny_dataset, train_run, tmp_path):
    [member] = run_cli_json(
        "train", tiny_dataset.store, "--out", tmp_path, "--init", train_run(), "--max-steps", 1, *FLOAT32_FLAGS
    )["members"]
    assert member["model"] == "dmrsn" and member["best_epoch"] == 0
    scores = (pipeline.evaluate(run, precision="float32").scores for run in (tmp_path, train_run()))
    torch.testing.assert_close(*scores)


def test_resume_rejects_changed_settings_without_modifying_the_run(
    run_cli_expecting_error, train_run, command, tmp_path
):
    shutil.copytree(train_run(), tmp_path / "run")
    for flags, expected_message in [(["--seed", 2], "seed is 0, not 2"), (["--epochs", 2], "epochs is 3, not 2")]:
        assert expected_message in run_cli_expecting_error(*command, "--recipe", "fast", *HEAD_FLAGS, *flags)
    assert "precision is float32, not bfloat16" in run_cli_expecting_error(
        *command, "--recipe", "fast", "--precision", "bfloat16"
    )
    assert "recipe is fast, not paper" in run_cli_expecting_error(*command)
    with lock_directory(tmp_path / "run"):
        assert "Another itm command" in run_cli_expecting_error(*command, "--recipe", "fast", *HEAD_FLAGS)
    assert has_equal_checkpoints(tmp_path / "run", train_run())


def test_changed_store_blocks_resuming_but_not_evaluation(
    run_cli_json, run_cli_expecting_error, tiny_dataset, tmp_path
):
    rows = tiny_dataset.captions.read_text().splitlines()[1:]
    store = build_store_with_rows(run_cli_json, tiny_dataset, tmp_path, rows)
    command = ["train", store, "--out", tmp_path / "run", *SMALL_MODEL_FLAGS]
    run_cli_json(*command, "--max-steps", 2)
    (tmp_path / "c.csv").write_text("\n".join(["image,caption,split", *rows, "scene-005.png,a star,train"]))
    run_cli_json(*tiny_dataset.build_text_command(tmp_path / "c.csv", store))
    assert "cannot resume" in run_cli_expecting_error(*command)
    assert run_cli_json("evaluate", tmp_path / "run")["captions"] == 18


def test_init_copies_weights_architecture_and_vocabulary(
    run_cli_json, run_cli_expecting_error, tiny_dataset, train_run, tmp_path
):
    parent, child = Run(train_run("sgraf", "paper", "bigru")), Run(tmp_path / "run")
    command = ["train", tiny_dataset.store, "--init", parent.path, "--epochs", 1, "--out"]
    run_cli_json(*command, child.path, *build_set_flags(learning_rate=1e-9))
    assert child.read_vocabulary() == parent.read_vocabulary() and child.read_config().model == "sgraf"
    assert child.read_config().parent == parent.path.name
    key = "scorer.nodes.local_projection.weight"
    torch.testing.assert_close(*(read_tensors(run.get_best_path("saf"))[0][key] for run in (child, parent)))
    assert "width cannot be set" in run_cli_expecting_error(*command, tmp_path / "other", *build_set_flags(width=8))
    assert "cannot start dmrsn" in run_cli_expecting_error(*command, tmp_path / "other", "--model", "dmrsn")


@pytest.mark.parametrize(
    ("model", "recipe"), [("dmrsn", "paper"), ("sgraf", "paper"), ("dmrsn", "fast"), ("sgraf", "fast")]
)
def test_training_supports_three_images_without_val(run_cli_json, run_cli, tiny_dataset, tmp_path, model, recipe):
    store = build_store_with_rows(
        run_cli_json,
        tiny_dataset,
        tmp_path,
        [f"scene-00{n}.png,{word},train" for n, word in enumerate(["a", "red", "star"])],
    )
    result = run_cli(
        "train", store, "--out", tmp_path / "run", "--model", model, "--recipe", recipe, *SMALL_MODEL_FLAGS
    )
    assert result.exit_code == 0 and "keeps its last weights" in result.stderr
    assert not list(tmp_path.glob("run/*/best.safetensors"))
    assert run_cli_json("evaluate", tmp_path / "run", "--split", "all", "--shortlist", 50)["t2i"]["r5"] == 100


def test_missing_images_are_logged_in_train_and_rejected_in_val(
    run_cli_json, run_cli, run_cli_expecting_error, tiny_dataset, tmp_path
):
    rows = [*tiny_dataset.captions.read_text().splitlines()[1:], "lost.png,a star,train", "gone.png,a star,val"]
    command = [
        "train",
        build_store_with_rows(run_cli_json, tiny_dataset, tmp_path, rows),
        "--out",
        tmp_path / "run",
        "--max-steps",
        1,
        *SMALL_MODEL_FLAGS,
    ]
    assert "gone.png" in run_cli_expecting_error(*command)
    result = run_cli(*command, "--allow-missing")
    assert result.exit_code == 0 and "1 image of train: lost.png" in result.stderr


def test_nan_loss_stops_training_and_preserves_the_checkpoints(
    run_cli_json, run_cli_expecting_error, command, tmp_path, monkeypatch
):
    run_cli_json(*command, "--max-steps", 4)
    before, step = shutil.copytree(tmp_path / "run", tmp_path / "before"), Trainer.run_step
    monkeypatch.setattr(Trainer, "run_step", lambda self, batch, lr, warm_up: step(self, batch, torch.inf, warm_up))
    assert "NaN" in run_cli_expecting_error(*command)
    assert has_equal_checkpoints(tmp_path / "run", before)


def test_training_stops_on_a_hinge_loss_plateau(run_cli_expecting_error, command, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "MAX_PLATEAU_LOGS", 2)
    monkeypatch.setattr(get_scorer_class("sgr"), "reason", lambda self, nodes, mask: 0 * nodes.sum((-1, -2)))
    assert "stuck on the hinge's plateau" in run_cli_expecting_error(*command, "--model", "sgr")
    assert "paused after 2 of 3" in Run(tmp_path / "run").describe_unfinished()


def test_training_stops_when_most_images_are_missing(run_cli_json, run_cli_expecting_error, tiny_dataset, tmp_path):
    rows = [*tiny_dataset.captions.read_text().splitlines()[1:], *(f"lost-{n}.png,a star,train" for n in range(30))]
    command = [
        "train",
        build_store_with_rows(run_cli_json, tiny_dataset, tmp_path, rows),
        "--out",
        tmp_path / "run",
        "--max-steps",
        1,
        *SMALL_MODEL_FLAGS,
    ]
    assert "is missing 30 of the 51 images" in run_cli_expecting_error(*command)
    assert run_cli_json(*command, "--allow-missing")["members"][0]["step"] == 1


@pytest.mark.parametrize("name", ["metrics.jsonl", "vocabulary.json"])
def test_train_rejects_a_non_run_directory_without_modifying_it(run_cli_expecting_error, command, tmp_path, name):
    (tmp_path / "run").mkdir()
    (foreign_file := tmp_path / "run" / name).write_text("mine")
    assert "is no run" in run_cli_expecting_error(*command)
    assert [*foreign_file.parent.iterdir()] == [foreign_file] and foreign_file.read_text() == "mine"


def test_fewer_epochs_scale_the_decay_and_slow_training_logs_a_hint(run_cli, command, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "MIN_SLOW_MINUTES", 0)
    assert "--recipe fast is made for a CPU" in run_cli(*command, "--epochs", 2).stderr
    run = Run(tmp_path / "run")
    assert [line["rate"] for line in run.read_metrics() if "rate" in line] == pytest.approx([2e-4, 2e-5])
    assert run.read_config().departures.items() >= {"epochs": 2, "width": 16}.items()
    assert "decay_every" not in run.read_config().departures


def test_finished_run_is_extended_with_more_epochs(run_cli_json, train_run, command, tmp_path):
    run = Run(shutil.copytree(train_run("dmrsn", "paper"), tmp_path / "run"))
    for _ in range(2):
        assert run_cli_json(*command, "--epochs", 5)["members"][0]["step"] == 20
    assert [line["epoch"] for line in run.read_metrics() if "val" in line] == [1, 2, 3, 4, 5]
    assert (
        run.read_config().departures.items() >= {"epochs": 5, "extended_from": 3}.items()
        and not run.describe_unfinished()
    )


def test_float16_training_skips_few_steps(run_cli_json, command, tmp_path):
    run_cli_json(*command, "--recipe", "fast", "--precision", "float16")
    assert (
        read_tensors(Run(tmp_path / "run").get_last_path("dmrsn"))[0]["optimiser/towers.images.project.weight/step"]
        >= 10
    )  # of 12


def test_flags_override_the_config_file_which_overrides_the_recipe(
    run_cli_json, run_cli_expecting_error, command, tmp_path
):
    (config := tmp_path / "c.toml").write_text('margin = 0.3\nwidth = 99\ncells = ["rrc", "src"]')
    assert "cells" in run_cli_expecting_error(*command, *build_set_flags(cells="rrc,xyz"))
    assert "Unknown model" in run_cli_expecting_error(*command, "--model", "clip")
    run_cli_json(*command, "--config", config, "--max-steps", 1)
    [member] = json.loads((tmp_path / "run/run.json").read_text())["members"]
    settings = member["training"] | member["scorer"] | member["loss"]["settings"]
    assert [settings[key] for key in ("learning_rate", "margin", "cells", "width")] == [2e-4, 0.3, ["rrc", "src"], 16]


@pytest.mark.parametrize(
    ("model", "image_count", "batch_size", "epochs", "decay_epoch"),
    [
        ("sgr", 29_000, 128, 40, 30),
        ("saf", 29_000, 128, 30, 20),
        ("sgr", 113_287, 128, 20, 10),
        ("dmrsn", 29_000, 64, 30, 15),
    ],
)
def test_paper_recipes_match_the_published_settings(model, image_count, batch_size, epochs, decay_epoch):
    member = resolve_member(model, "paper", DataSummary(image_count, 5 * image_count))
    settings = member.training
    assert (settings.batch_size, settings.epochs, member.loss.name, settings.clip) == (batch_size, epochs, "hinge", 2)
    assert member.loss.settings == {"margin": 0.2} and member.miner.name == "hardest"
    learning_rates = [
        compute_learning_rate(settings, step, 10)
        for step in (0, 10 * decay_epoch - 1, 10 * decay_epoch, 10 * epochs - 1)
    ]
    assert learning_rates == pytest.approx([2e-4, 2e-4, 2e-5, 2e-5])


def test_epoch_order_contains_each_caption_once_grouped_by_image(tiny_dataset):
    split = Dataset(tiny_dataset.store).split("train")
    sampler = Sampler(StoredFeatures(None, split), TrainSettings(captions_together=3), seed=0)
    order = sampler.compute_epoch_order(0)
    assert sorted(order) == list(range(63)) and order.tolist() != sampler.compute_epoch_order(1).tolist()
    assert all(len(set(image_indices)) == 1 for image_indices in split.caption_image_indices[order].reshape(21, 3))
