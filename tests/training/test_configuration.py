"""Settings are either used or rejected, and a run resumes from its stored configuration."""

import json
import shutil

import pytest
import torch
from torch import nn

from itm import pipeline
from itm.config import MAX_CONFIG_BYTES, read_overrides
from itm.errors import ItmError
from itm.match import Loss
from itm.match.registry import LOSSES, MATCHERS
from itm.runs.migrations import list_format_3_parameter_order
from itm.runs.run import Run, read_tensors
from itm.store.dataset import Dataset
from itm.training import presets
from itm.training.configuration import check_keys_are_used, resolve_members
from itm.training.presets import DataSummary
from itm.training.schedule import compute_learning_rate
from tests.tiny import has_equal_checkpoints

DATA = DataSummary(1000, 5000, has_boxes=True)
EXACT = {"device": "cpu", "precision": "float32"}
SMALL = {"width": 8, "node_width": 4, "batch_size": 18, "epochs": 2}


def resolve_checked(model, recipe, overrides):
    members, departures = resolve_members(model, recipe, DATA, overrides)
    check_keys_are_used(overrides, members)
    return members[0], departures


def copy_store_with_rows(tiny_dataset, directory, rows):
    shutil.copytree(tiny_dataset.store / "images", directory / "store" / "images", dirs_exist_ok=True)
    (directory / "captions.csv").write_text("\n".join(["image,caption,split", *rows]))
    pipeline.extract_text(directory / "captions.csv", directory / "store", encoder=str(tiny_dataset.bert))
    return directory / "store"


@pytest.mark.parametrize(
    ("model", "recipe", "overrides"),
    [
        *(
            ("sgr", "paper", {key: 1})
            for key in ("temperature", "global_scale", "cca_start", "negatives", "hub_weight")
        ),
        ("sgr", "paper", {"word_width": 8}),
        ("sgr", "paper", {"text": "bigru", "phrase_share": 0.5}),
        ("sgr", "paper", {"box_spread": 4}),
        ("sgr", "paper", {"loss": "infonce", "margin": 0.1}),
        ("sgr", "fast", {"shortlists": False}),
        ("sgr", "tuned", {"standardise": True}),
        ("scan", "paper", {"pooling_sharpness": 3}),
        ("rcar", "paper", {"cosine_start": True}),
        ("vse", "paper", {"towers": True}),
        ("adapters", "fast", {"epochs": 3}),
    ],
)
def test_unused_key_is_rejected(model, recipe, overrides):
    with pytest.raises(ItmError, match=f"'{list(overrides)[-1]}' has no effect"):
        resolve_checked(model, recipe, overrides)


def test_misspelled_key_gets_a_suggestion():
    with pytest.raises(ItmError, match="Did you mean 'learning_rate'"):
        resolve_checked("sgr", "paper", {"lerning_rate": 1})


def test_dotted_key_and_toml_table_set_only_their_section(tmp_path):
    (tmp_path / "config.toml").write_text('dropout = 0.1\n[scorer]\ndropout = 0.2\n[loss]\nname = "infonce"')
    member, departures = resolve_checked(
        "rcar", "paper", read_overrides(tmp_path / "config.toml", ["loss.temperature=0.1"])
    )
    assert (member.encoder.settings["dropout"], member.scorer["dropout"]) == (0.1, 0.2)
    assert departures == {
        "dropout": 0.1,
        "scorer.dropout": 0.2,
        "loss": "infonce",
        "miner": "coarse",
        "temperature": 0.1,
    }


def test_scorer_width_that_differs_from_the_encoders_is_rejected():
    with pytest.raises(ItmError, match="must equal the encoder's width of 256"):
        resolve_checked("sgr", "tuned", {"scorer.width": 128})


def test_format_3_optimizer_order_puts_a_reasoners_own_parameters_first():
    names = [
        "encoder.regions.weight",
        "encoder.image_retrieval.weight",
        "scorer.query",
        "scorer.nodes.weight",
        "scorer.out.weight",
    ]
    assert list_format_3_parameter_order([names], is_composed=True) == [names[index] for index in (2, 0, 3, 1, 4)]
    assert list_format_3_parameter_order([names], is_composed=False) == names


def test_reasoner_is_initialized_from_training_batches(tiny_dataset, tmp_path, monkeypatch):
    image_counts = []
    monkeypatch.setattr(
        MATCHERS["sgr"], "prime", lambda _, batches: image_counts.extend(len(x[0].features) for x in batches)
    )
    pipeline.train(tiny_dataset.store, tmp_path, model="sgr", max_steps=1, settings=SMALL, **EXACT)
    assert image_counts == [21]


def test_run_cannot_be_its_own_parent(tiny_dataset, train_run):
    with pytest.raises(ItmError, match="--init and --out are both"):
        pipeline.train(tiny_dataset.store, train_run(), init=train_run(), keep_existing=True)


def test_oversized_config_file_is_rejected_unread(tmp_path):
    with (tmp_path / "config.toml").open("wb") as file:
        file.truncate(3000 * MAX_CONFIG_BYTES)
    with pytest.raises(ItmError, match="exceeds the limit"):
        read_overrides(tmp_path / "config.toml", [])


def test_paper_recipe_has_no_learning_rate_warmup_unless_requested():
    member, _ = resolve_checked("sgr", "paper", {"loss": "infonce", "epochs": 4})
    assert compute_learning_rate(member.training, 0, 100) == 2e-4
    member, _ = resolve_checked("sgr", "paper", {"loss": "infonce", "warmup_epochs": 1})
    assert compute_learning_rate(member.training, 49, 100) == pytest.approx(1e-4)
    member, _ = resolve_checked("sgr", "paper", {"warmup_epochs": 3, "lr_warmup_epochs": 1})
    assert (member.miner.settings["warmup_epochs"], member.training.lr_warmup_epochs) == (3, 1)


def test_miner_is_chosen_independently_of_the_loss():
    member, _ = resolve_checked("sgr", "paper", {"loss": "infonce", "miner": "all"})
    assert (member.loss.name, member.miner.name) == ("infonce", "all")


@pytest.mark.parametrize("recipe", presets.PRESETS)
@pytest.mark.parametrize("model", MATCHERS)
def test_every_model_resumes_with_its_default_settings(model, recipe, tiny_dataset, tmp_path):
    configs = []
    for max_steps in (1, 2):
        result = pipeline.train(tiny_dataset.store, tmp_path, model=model, recipe=recipe, max_steps=max_steps, **EXACT)
        configs.append((tmp_path / "run.json").read_text())
    assert result["members"][0]["step"] == 2 and configs[0] == configs[1]
    shutil.rmtree(tmp_path)  # A checkpoint of the papers' size takes 200 MB.


def test_resuming_ignores_a_changed_preset(tiny_dataset, tmp_path, monkeypatch):
    options = {"model": "sgr", "recipe": "tuned", "settings": SMALL, **EXACT}
    pipeline.train(tiny_dataset.store, tmp_path / "unbroken", **options)
    pipeline.train(tiny_dataset.store, tmp_path / "resumed", max_steps=3, **options)
    changes = {"training.learning_rate": 1.0, "scorer.reasoning_rate": 0.5}
    monkeypatch.setitem(presets.PRESETS, "tuned", lambda *args: presets.get_tuned_preset(*args) | changes)
    pipeline.train(tiny_dataset.store, tmp_path / "resumed", **options)
    assert has_equal_checkpoints(tmp_path / "resumed", tmp_path / "unbroken")


def test_loss_parameters_are_trained_saved_and_resumed(tiny_dataset, tmp_path, monkeypatch):
    split, epochs = Dataset(tiny_dataset.store).split("train"), set()

    class LearnedTemperature(Loss):
        on_logits = needs_context = True

        def allocate_state(self, image_count, caption_count):
            self.log_scale = nn.Parameter(torch.tensor(2.0))
            self.register_buffer("visit_counts", torch.zeros(caption_count))

        def forward(self, scores, positive_weights, negative_mask, context):
            is_own_image = torch.from_numpy(split.caption_image_indices)[context.caption_ids] == context.image_ids
            assert not (is_own_image & negative_mask).any() and is_own_image[positive_weights == 1].all()
            epochs.add(int(context.epoch))
            self.visit_counts[context.caption_ids.unique()] += 1
            return -(positive_weights * (self.log_scale.exp() * scores).log_softmax(1)).sum()

    monkeypatch.setitem(LOSSES, "learned", LearnedTemperature)
    options = {"model": "sgr", "settings": SMALL | {"loss": "learned"}, **EXACT}
    pipeline.train(tiny_dataset.store, tmp_path / "unbroken", **options)
    for max_steps in (3, None):
        pipeline.train(tiny_dataset.store, tmp_path / "resumed", max_steps=max_steps, **options)
    tensors, _ = read_tensors(Run(tmp_path / "resumed").get_last_path("sgr"))
    assert tensors["loss/log_scale"] != 2 and tensors["loss/visit_counts"].all() and epochs == {0, 1}
    assert has_equal_checkpoints(tmp_path / "resumed", tmp_path / "unbroken")


def test_changed_caption_is_reported_and_keep_existing_trains_a_new_run(tiny_dataset, run_cli, tmp_path):
    rows = tiny_dataset.captions.read_text().splitlines()[1:]
    store, run = copy_store_with_rows(tiny_dataset, tmp_path, rows), tmp_path / "run"
    options = {"model": "sgr", "settings": SMALL, "keep_existing": True, **EXACT}
    for _ in range(2):
        pipeline.train(store, run, **options)
    assert not pipeline.evaluate(run).summary["protocol"]["data_changed"] and not (tmp_path / "run.1").exists()
    old_config = (run / "run.json").read_text()
    copy_store_with_rows(tiny_dataset, tmp_path, [*rows, "scene-005.png,a star,train"])
    assert "OUTDATED" in run_cli("evaluate", run).stdout
    pipeline.train(store, run, **options)
    assert (tmp_path / "run.1" / "run.json").read_text() == old_config
    assert [pipeline.evaluate(path).summary["protocol"]["data_changed"] for path in (run, tmp_path / "run.1")] == [
        False,
        True,
    ]


@pytest.mark.parametrize(("unseen_count", "expected_chance"), [(2, 500), (0, None)])
def test_init_never_validates_on_the_parents_images(tiny_dataset, train_run, tmp_path, unseen_count, expected_chance):
    dataset = Dataset(tiny_dataset.store)
    val_images = dataset.split("train").images[:8] + dataset.split("test").images[:unseen_count]
    rows = [
        f"{name},a scene {index},{'val' if name in val_images else 'train'}"
        for index, name in enumerate(dataset.images.names)
    ]
    store = copy_store_with_rows(
        tiny_dataset,
        tmp_path,
        [row.replace("a scene", "a red star" if index % 2 else "a circle") for index, row in enumerate(rows)],
    )
    for max_steps in (2, None):
        [member] = pipeline.train(
            store, tmp_path / "run", init=train_run("dmrsn", "paper"), epochs=2, max_steps=max_steps, **EXACT
        )["members"]
    assert (member["val"] and member["val"]["chance"]) == expected_chance


def test_stored_keys_are_pinned(train_run):
    run = Run(train_run("dmrsn", "fast"))
    config = json.loads((run.path / "run.json").read_text())
    [member] = config["members"]
    expected = "model recipe members inputs images text seed init data precision store store_id parent departures"
    expected += " plugins format"
    assert list(config) == expected.split()
    assert list(member) == ["name", "encoder", "scorer", "terms", "loss", "miner", "training"]
    assert " ".join(config["inputs"]) == "regions region_width boxes token_width vocabulary pooled_width"
    tensors, metadata = read_tensors(run.get_last_path("dmrsn"))
    expected = "step epochs_closed best_rsum best_epoch seconds lines scaler start_weights start_figures keeps_start"
    assert list(metadata["standing"]) == expected.split()
    prefixes = {".".join(key.split(".")[:2]) for key in tensors if not key.startswith("optimiser/")}
    assert prefixes == {"towers.images", "towers.captions", "terms.global", "terms.word", "terms.head", "terms.hub"}
