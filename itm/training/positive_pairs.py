"""The positive pairs of a split, and samples of it for the adapters and the hubness banks."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from itm.evaluation.relevance import get_first_occurrence_indices
from itm.graph import find_connected_components
from itm.match.score.hubness import BankPositives
from itm.match.score.query_length import MAX_KEYWORD_WORDS, count_words
from itm.runs.features import compute_content_keys
from itm.store.dataset import Dataset, Split
from itm.training.objective import Targets


class PositivePairs:
    """A caption is never a negative of its image, of its duplicates or group, or of an image with the same caption."""

    def __init__(self, split: Split, dataset: Dataset) -> None:
        self.caption_image_indices, self.wrong_caption_image_indices = (
            split.caption_image_indices,
            split.wrong_caption_image_indices,
        )
        key_lists = (split.groups.tolist(), map(dataset.images.get_digest, split.images))
        edges = (edge for keys in key_lists for edge in enumerate(get_first_occurrence_indices(keys, 0).tolist()))
        components = find_connected_components(edges)
        self.group = np.array([components[index] for index in range(len(split.images))])  # [I]
        self.text_ids = get_first_occurrence_indices(map(str.lower, split.captions), 0).numpy()  # [C]
        self.is_repeated = np.bincount(self.text_ids)[self.text_ids] > 1
        self.pair_ids = np.unique(self.group[self.caption_image_indices] * len(self.text_ids) + self.text_ids)

    def build_mask(self, image_ids: np.ndarray, caption_ids: np.ndarray) -> Tensor:
        """Return the mask [len(image_ids), len(caption_ids)] of the positive pairs."""
        groups, is_repeated = self.group[image_ids, None], self.is_repeated[caption_ids]
        mask = groups == self.group[self.caption_image_indices[caption_ids]]
        pair_ids = groups * len(self.text_ids) + self.text_ids[caption_ids[is_repeated]]
        mask[:, is_repeated] = self.pair_ids[np.searchsorted(self.pair_ids, pair_ids) % len(self.pair_ids)] == pair_ids
        return torch.from_numpy(mask)

    @cached_property
    def full_mask(self) -> Tensor:
        return self.build_mask(np.arange(len(self.group)), np.arange(len(self.text_ids)))

    def build_targets(
        self, caption_ids: np.ndarray, generator: np.random.Generator, epoch: int
    ) -> tuple[np.ndarray, np.ndarray, Targets]:
        """Return the image ids, the caption ids and the targets of a batch of `caption_ids`.

        One wrong caption is appended for each image that has any. Their ids follow those of the positive captions.
        """
        image_ids, first_indices, image_indices = np.unique(
            self.caption_image_indices[caption_ids], return_index=True, return_inverse=True
        )
        wrong_ids = generator.permutation(np.flatnonzero(np.isin(self.wrong_caption_image_indices, image_ids)))
        wrong_image_ids, first_wrong_indices = np.unique(self.wrong_caption_image_indices[wrong_ids], return_index=True)
        paired_indices = first_indices[image_ids.searchsorted(wrong_image_ids)]
        targets = Targets(
            torch.from_numpy(image_indices),
            self.build_mask(image_ids, caption_ids),
            torch.from_numpy(paired_indices) if len(paired_indices) else None,
            torch.from_numpy(image_ids),
            torch.from_numpy(np.concatenate([caption_ids, np.full(len(paired_indices), -1)])),
            torch.tensor(epoch),
        )
        return (
            image_ids,
            np.concatenate([caption_ids, len(self.caption_image_indices) + wrong_ids[first_wrong_indices]]),
            targets,
        )


def select_sentences(split: Split) -> Split:
    """Remove the captions that are scored only as keywords, and the images that have no other caption."""
    indices = np.flatnonzero([count_words(caption) > MAX_KEYWORD_WORDS for caption in split.captions])
    captions, shared = [split.captions[i] for i in indices], None if split.shared is None else split.shared[indices]
    sentences = replace(
        split, captions=captions, caption_image_indices=split.caption_image_indices[indices], shared=shared
    )
    return sentences.take(np.unique(sentences.caption_image_indices))


def shuffle_captions_by_image(
    image_indices: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the caption indices sorted by image and shuffled within each, and the rank of each within its image."""
    order = np.lexsort((generator.random(len(image_indices)), image_indices))
    return order, np.arange(len(order)) - np.searchsorted(image_indices[order], image_indices[order])


@dataclass(frozen=True)
class BankQueries:
    indices: np.ndarray  # [N], into the split.
    positives: BankPositives


def sample_bank_queries(
    split: Split, dataset: Dataset, image_count: int, caption_count: int
) -> tuple[BankQueries, BankQueries]:
    """Sample training images, and captions of as many different images as possible, with a fixed seed."""
    generator, groups = np.random.default_rng(0), PositivePairs(split, dataset).group
    order, ranks = shuffle_captions_by_image(split.caption_image_indices, generator)
    caption_indices = np.sort(order[np.lexsort((generator.random(len(ranks)), ranks))[:caption_count]])
    image_indices = np.sort(generator.permutation(len(split.images))[:image_count])
    groups_by_text: dict[str, set[int]] = defaultdict(set)
    for text, group in zip(split.captions, groups[split.caption_image_indices].tolist(), strict=True):
        groups_by_text[text].add(group)
    # A text that occurs in several groups is generic. It could describe a new image too, so it is no one's positive.
    text_groups = {text: min(members) for text, members in groups_by_text.items() if len(members) == 1}
    digest_groups = dict(zip(map(dataset.images.get_digest, split.images), groups.tolist(), strict=True))
    return (
        BankQueries(image_indices, _build_bank_positives(groups[image_indices], text_groups)),
        BankQueries(
            caption_indices, _build_bank_positives(groups[split.caption_image_indices[caption_indices]], digest_groups)
        ),
    )


def _build_bank_positives(query_groups: np.ndarray, candidate_groups: dict[str, int]) -> BankPositives:
    """List only the candidates that are a positive of some query. The key 0 belongs to no candidate."""
    groups = set(query_groups.tolist())
    listed = {candidate: group for candidate, group in candidate_groups.items() if group in groups}
    keys, order = torch.tensor([0, *compute_content_keys(listed).tolist()]).sort()
    return BankPositives(torch.from_numpy(query_groups), keys, torch.tensor([-1, *listed.values()])[order])


def find_sample_ids(subset: Split, split: Split) -> tuple[Tensor, Tensor]:
    """Return the indices in `split` of the images and the captions of `subset`."""
    image_ids = {name: index for index, name in enumerate(split.images)}
    caption_ids = {
        pair: index for index, pair in enumerate(zip(split.caption_image_indices.tolist(), split.captions, strict=True))
    }
    subset_image_ids = np.array([image_ids[name] for name in subset.images])
    pairs = zip(subset_image_ids[subset.caption_image_indices].tolist(), subset.captions, strict=True)
    return torch.from_numpy(subset_image_ids), torch.tensor([caption_ids[pair] for pair in pairs])
