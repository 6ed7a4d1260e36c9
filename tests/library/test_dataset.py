"""`FeatureDataset` returns a store's features and positives, with and without `DataLoader` workers."""

import shutil

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import itm
from itm import pipeline
from itm.store.dataset import Dataset


@pytest.fixture(scope="module")
def dataset(tiny_dataset):
    return itm.FeatureDataset(tiny_dataset.store, "train")


def test_collate_returns_stored_features_of_distinct_images(dataset, tiny_dataset):
    pairs = [dataset[index] for index in (7, 0, 8, -1)]
    batch, store = dataset.collate(pairs), Dataset(tiny_dataset.store)
    assert len(dataset) == 63 and batch.caption_ids.tolist() == [7, 0, 8, 62]
    assert batch.image_ids.tolist() == [2, 0, 20] and batch.image_indices.tolist() == [0, 1, 0, 2]
    assert batch.positive_mask.int().tolist() == [[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    padded_tokens = batch.captions.pad(batch.captions.tokens)
    for index, pair in enumerate(pairs):
        expected_image, [expected_tokens] = store.images.read([pair.image_name]), store.text.read([pair.text]).states
        assert (batch.images.features[batch.image_indices[index]].numpy() == expected_image.features[0]).all()
        assert (batch.images.boxes[batch.image_indices[index]].numpy() == expected_image.boxes[0]).all()
        assert (padded_tokens[index, batch.captions.mask()[index]].numpy() == expected_tokens).all()
    assert batch.images.features.shape[1:] == (dataset.inputs.regions, dataset.inputs.region_width)
    assert batch.captions.tokens.shape[1] == dataset.inputs.token_width


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_loader_workers_return_same_batches(start_method, dataset):
    expected_batches = list(DataLoader(dataset, 16, collate_fn=dataset.collate))  # This opens the files before a fork.
    loader = DataLoader(dataset, 16, collate_fn=dataset.collate, num_workers=2, multiprocessing_context=start_method)
    for actual, expected in zip(loader, expected_batches, strict=True):
        assert actual.texts == expected.texts and torch.equal(actual.positive_mask, expected.positive_mask)
        assert torch.equal(actual.images.features, expected.images.features)
        assert torch.equal(actual.captions.tokens, expected.captions.tokens)


def test_positive_mask_includes_groups_and_repeated_captions(tiny_dataset, tmp_path):
    shutil.copytree(tiny_dataset.store / "images", tmp_path / "store" / "images")
    rows = {
        "image": [f"scene-00{index}.png" for index in (0, 1, 2, 3, 3)],
        "caption": ["a star", "a circle", "a square", "a ring", "A Square"],
        "group": ["a", "a", "b", "c", "c"],
        "split": "train",
    }
    pipeline.extract_text(pd.DataFrame(rows), tmp_path / "store", columns={"group": "group"}, encoder="none")
    batch = itm.FeatureDataset(tmp_path / "store", "train").read_all()
    assert batch.positive_mask.int().tolist() == [[1, 1, 0, 0, 0], [1, 1, 0, 0, 0], [0, 0, 1, 0, 1], [0, 0, 1, 1, 1]]
    assert batch.captions is None and batch.texts == rows["caption"]


def test_read_all_preserves_split_order(dataset):
    batch = dataset.read_all()
    assert (batch.image_names, batch.texts) == (dataset.split.images, dataset.split.captions)


def test_subset_uses_collate_of_full_dataset(dataset):
    [batch] = DataLoader(Subset(dataset, [5, 30]), 2, collate_fn=dataset.collate)
    assert batch.caption_ids.tolist() == [5, 30]


def test_batch_to_moves_all_tensors_except_lengths(dataset):
    batch = dataset.read_all().to("meta")
    assert batch.images.features.is_meta and batch.captions.mask().is_meta and batch.positive_mask.is_meta
    assert batch.captions.lengths.is_cpu


def test_dataset_rejects_invalid_input(dataset, tiny_dataset):
    with pytest.raises(itm.ItmError, match="is not an item of the train split"):
        dataset.collate([itm.FeatureDataset(tiny_dataset.store, "val")[0]])
    with pytest.raises(itm.ItmError, match="no pairs"):
        dataset.collate([])
    with pytest.raises(itm.ItmError, match="has no other split"):
        itm.FeatureDataset(tiny_dataset.store, "other")
