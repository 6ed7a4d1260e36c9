"""The term weights that `fast` selects on val, and the definition of positive pairs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from itm.runs.features import compute_content_keys
from itm.runs.training_data import subsample_uniformly
from itm.store.dataset import Split
from itm.training.positive_pairs import PositivePairs, sample_bank_queries
from itm.training.weight_selection import Candidates, select_weights
from tests.match.samples import build_positive_mask

NAME_DIGEST_DATASET = SimpleNamespace(images=SimpleNamespace(get_digest=lambda name: name.removesuffix(" copy")))


def build_positive_pairs(image_indices):
    images, captions = (list(map(str, range(count))) for count in (int(image_indices.max()) + 1, len(image_indices)))
    return PositivePairs(Split("val", images, captions, image_indices.numpy()), NAME_DIGEST_DATASET)


def select_sample_weights(image_count, seed=0, base=2.5, **initial_weights):
    """Select the weights of three terms on `image_count` images: two noisy signals and one of pure noise."""
    torch.manual_seed(seed)
    image_indices = torch.arange(image_count).repeat(2)
    positive_mask = build_positive_mask(image_count, image_indices)
    matrices = {
        name: 0.03 * (signal * positive_mask + torch.randn(positive_mask.shape))
        for name, signal in (("base", base), ("useful", 1.25), ("noise", 0))
    }
    candidates = Candidates(matrices["base"], build_positive_pairs(image_indices))
    terms = {name: matrix[candidates.rows, candidates.columns] for name, matrix in matrices.items()}
    return select_weights(
        candidates, terms, {"base": 1, "useful": 0, "noise": 0} | initial_weights, ["useful", "noise"]
    )


@pytest.mark.parametrize("noise", [0, 0.7])
def test_select_weights_weights_a_useful_term_and_omits_noise(noise):
    weights = select_sample_weights(400, noise=noise)
    assert weights["base"] == 1 and weights["useful"] == pytest.approx(0.5, abs=0.1) and weights["noise"] < 0.1


def test_select_weights_keeps_the_initial_weights_for_a_small_val():
    assert select_sample_weights(10) == {"base": 1, "useful": 0, "noise": 0}


@pytest.mark.parametrize("seed", range(8))
def test_select_weights_keeps_the_initial_weights_when_val_is_saturated(seed):
    assert select_sample_weights(50, seed, base=5) == {"base": 1, "useful": 0, "noise": 0}


def test_candidate_losses_equal_the_negative_log_likelihood():
    scores, image_indices = torch.tensor([[1.0, 2.0, 0.0], [0.0, 1.0, 3.0]]), torch.tensor([0, 0, 1])
    candidates = Candidates(scores, build_positive_pairs(image_indices))
    i2t, t2i = scores.softmax(1), scores.softmax(0).log()
    expected = [i2t[0, :2].sum().log() + t2i[0, :2].mean(), i2t[1, 2].log() + t2i[1, 2]]
    assert_close(candidates.compute_losses(scores[candidates.rows, candidates.columns]), -torch.stack(expected))


def test_positive_pairs_include_groups_duplicates_and_repeated_captions():
    images, captions = ["a", "b", "c", "c copy", "d"], ["man", "hat", "dog", "cat", "Hat", "sea"]
    split = Split("train", images, captions, np.array([0, 1, 2, 3, 4, 4]), groups=np.array([0, 0, 1, 2, 3]))
    positives = [{captions[c] for c in row.nonzero()} for row in PositivePairs(split, NAME_DIGEST_DATASET).full_mask]
    assert positives == [{"man", "hat", "Hat"}] * 2 + [{"dog", "cat"}] * 2 + [{"hat", "Hat", "sea"}]


def test_duplicate_image_merges_the_groups_of_both_names():
    split = Split(
        "train", ["a", "b", "b copy", "c", "d"], list("vwxyz"), np.arange(5), groups=np.array([0, 0, 1, 1, 2])
    )
    assert PositivePairs(split, NAME_DIGEST_DATASET).group.tolist() == [0, 0, 0, 0, 4]


def test_explicit_negative_caption_adds_a_loss_only_for_its_image():
    scores, image_indices = torch.tensor([[1.0, 0.0, 4.0], [0.0, 3.0, 2.0]]), torch.tensor([0, 1])
    split = Split(
        "val",
        ["0", "1"],
        ["0", "1"],
        image_indices.numpy(),
        wrong_captions=["x"],
        wrong_caption_image_indices=np.array([1]),
    )
    without_negatives, with_negatives = (
        Candidates(scores[:, :2], build_positive_pairs(image_indices)),
        Candidates(scores, PositivePairs(split, NAME_DIGEST_DATASET)),
    )
    added = with_negatives.compute_losses(with_negatives.select_scores(scores)) - without_negatives.compute_losses(
        without_negatives.select_scores(scores)
    )
    assert_close(added, torch.tensor([0, -scores[1, 1:].log_softmax(0)[0]]))


def test_bank_records_the_positive_queries_of_each_candidate():
    captions = ["red", "a photo", "blue", "a photo", "green"]
    split = Split("train", ["a", "b", "c"], captions, np.array([0, 0, 1, 1, 2]), groups=np.array([0, 1, 0]))

    def list_positive_queries(bank, candidates):
        group_of = dict(zip(bank.positives.keys.tolist(), bank.positives.key_groups.tolist(), strict=True))
        return [
            bank.indices[bank.positives.groups == group_of.get(key, -1)].tolist()
            for key in compute_content_keys(candidates).tolist()
        ]

    image_bank, caption_bank = sample_bank_queries(split, NAME_DIGEST_DATASET, 5, 5)
    assert list_positive_queries(image_bank, ["red", "blue", "green", "a photo"]) == [[0, 2], [1], [0, 2], []]
    assert list_positive_queries(caption_bank, "abcd") == [[0, 1, 4], [2, 3], [0, 1, 4], []]


def test_subsample_uniformly_selects_evenly_spaced_images():
    split = Split("val", list(map(str, range(10))), list("abcdefghij"), np.arange(10))
    assert subsample_uniformly(split, 5).images == ["0", "2", "4", "6", "8"] and subsample_uniformly(split, 10) is split
