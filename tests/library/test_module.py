"""The module of `load_module` returns the scores of `evaluate`, with gradients."""

import copy
import shutil
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

import itm
from itm import pipeline
from tests.tiny import SMALL_MODEL_FLAGS, build_set_flags


def assert_scores_equal_evaluation(run, store):
    """Return the module of `run`, after a backward pass through its scores if it has parameters."""
    module, batch = itm.load_module(run), itm.FeatureDataset(store, "test").read_all()
    expected = pipeline.evaluate(run, store=store, precision="float32").scores
    with torch.no_grad():
        torch.testing.assert_close(module(batch), expected, atol=1e-5, rtol=1e-4)
    scores = module(batch)
    torch.testing.assert_close(scores.detach(), expected, atol=1e-5, rtol=1e-4)
    if list(module.parameters()):
        scores.square().sum().backward()
    return module


def has_gradient(module):
    return any(parameter.grad is not None and parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("model", "recipe", "text"),
    [
        ("dmrsn", "fast", "bert"),
        ("dmrsn", "paper", "bigru"),
        ("sgraf", "paper", "bert"),
        ("sgraf", "fast", "bigru"),
        ("saf", "tuned", "bert"),
        ("scan", "paper", "bert"),
        ("rcar", "paper", "bert"),
        ("vse", "paper", "bigru"),
    ],
)
def test_module_matches_evaluate_and_trains(model, recipe, text, tiny_dataset, tmp_path):
    settings = {"width": 16, "text": text} | ({"head_weight": 0.3} if recipe == "fast" else {})
    pipeline.train(tiny_dataset.store, tmp_path, model=model, recipe=recipe, epochs=1, settings=settings)
    module = assert_scores_equal_evaluation(tmp_path, tiny_dataset.store)
    assert all(has_gradient(term) for name, term in module.model.terms.items() if list(term.parameters()))
    batch, optimizer = itm.FeatureDataset(tiny_dataset.store, "val").read_all(), torch.optim.Adam(module.parameters())
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        torch.manual_seed(0)  # Every step has the same dropout.
        scores = module.train()(batch)
        losses.append(scores[~batch.positive_mask].mean() - scores[batch.positive_mask].mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


def test_module_of_dual_encoder_store_and_run(dual_encoder):
    assert not list(assert_scores_equal_evaluation(dual_encoder.store, dual_encoder.store).parameters())
    assert_scores_equal_evaluation(dual_encoder.run(), dual_encoder.store)


def test_module_has_adapters_as_parameters(scenes):
    assert has_gradient(assert_scores_equal_evaluation(scenes.run, scenes.store).model.terms["adapter"])


@pytest.mark.parametrize("modality", ["text", "image"])
def test_module_computes_finetuned_features(modality, tiny_dataset, run_cli_json, tmp_path):
    settings = {f"{modality}_finetune_layers": 1, f"{modality}_finetune_learning_rate": 0.01, "epochs": 1}
    run_cli_json(
        "train",
        tiny_dataset.store,
        "--out",
        tmp_path,
        "--model",
        "saf",
        *SMALL_MODEL_FLAGS,
        *build_set_flags(**settings),
    )
    module = assert_scores_equal_evaluation(tmp_path, tiny_dataset.store)
    batch = itm.FeatureDataset(tiny_dataset.store, "test").read_all()
    frozen_scores = module.score_all_pairs(module.model.encode(batch.images), module.model.encode(batch.captions))
    assert has_gradient(module) and not torch.allclose(module(batch), frozen_scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("text", ["bert", "bigru"])
def test_module_encodes_large_batch_in_chunks(text, train_run, tiny_dataset, monkeypatch):
    module = itm.load_module(train_run("dmrsn", "paper" if text == "bigru" else "fast", text))
    batch = itm.FeatureDataset(tiny_dataset.store, "train").read_all().to("cpu")
    expected = module(batch).detach()
    monkeypatch.setattr("itm.library.module.ENCODE_BATCH_SIZE", 8)
    with torch.no_grad():
        torch.testing.assert_close(module(batch), expected, atol=1e-5, rtol=1e-4)


def test_module_supports_deepcopy_state_dict_and_input_gradients(train_run, tiny_dataset):
    module, batch = itm.load_module(train_run()), itm.FeatureDataset(tiny_dataset.store, "val").read_all()
    expected, clone = module(batch), copy.deepcopy(module)
    for parameter in clone.parameters():
        parameter.data.mul_(0.5)
    assert torch.equal(module(batch), expected) and not torch.allclose(clone(batch), expected)
    clone.load_state_dict(module.state_dict())
    assert torch.equal(clone(batch), expected)
    features = batch.images.features.float().requires_grad_()
    module(replace(batch, images=replace(batch.images, features=features)))[0].sum().backward()
    assert features.grad[0].any() and not features.grad[1:].any()


def test_module_rejects_other_features(train_run, dual_encoder, tiny_dataset):
    module = itm.load_module(train_run())
    with pytest.raises(itm.ItmError, match="was made for"):
        module(itm.FeatureDataset(dual_encoder.store, "val").read_all())
    with pytest.raises(itm.ItmError, match=r"collate_fn=dataset\.collate"):
        module(next(iter(DataLoader(itm.FeatureDataset(tiny_dataset.store, "val"), 4))))


def test_store_without_token_states_suits_only_bigru(train_run, tiny_dataset, tmp_path):
    shutil.copytree(tiny_dataset.store / "images", tmp_path / "images")
    pipeline.extract_text(tiny_dataset.captions, tmp_path, encoder="none")
    assert_scores_equal_evaluation(train_run("dmrsn", "paper", "bigru"), tmp_path)
    with pytest.raises(itm.ItmError, match="reads token states"):
        itm.load_module(train_run())(itm.FeatureDataset(tmp_path, "val").read_all())


def test_module_scores_class_names_as_keywords(scenes, tmp_path):
    shutil.copytree(scenes.store / "images", tmp_path / "store" / "images")
    for index, path in enumerate(sorted(scenes.image_directory.iterdir())[:6]):
        class_directory = tmp_path / "images" / ("a red star above a large blue circle", "a square")[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, class_directory)
    pipeline.extract_images(tmp_path / "images", tmp_path / "store")
    pipeline.extract_text(tmp_path / "images", tmp_path / "store", from_folders=True)
    expected = pipeline.evaluate(scenes.run, store=tmp_path / "store", split="all", precision="float32").scores
    batch = itm.FeatureDataset(tmp_path / "store", "all").read_all()
    assert batch.has_classes
    torch.testing.assert_close(itm.load_module(scenes.run)(batch).detach(), expected, atol=1e-5, rtol=1e-4)


def test_score_pairs_matches_score_matrix(train_run, tiny_dataset):
    module, batch = itm.load_module(train_run()), itm.FeatureDataset(tiny_dataset.store, "val").read_all()
    image_indices, caption_indices = torch.tensor([2, 0, 0]), torch.tensor([1, 8, 3])
    images, captions = module.encode_images(batch)[image_indices], module.encode_captions(batch)[caption_indices]
    torch.testing.assert_close(module.score_pairs(images, captions), module(batch)[image_indices, caption_indices])
