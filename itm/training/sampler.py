"""The batches of each epoch. They depend only on the seed and the step, so a resumed run sees the same ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from itm.match import CaptionBatch, ImageBatch
from itm.match.execution.data_parallel import SINGLE_PROCESS, Communicator, get_partition
from itm.match.matcher import SampleBatches
from itm.prefetch import prefetch
from itm.runs.config import TrainSettings
from itm.training.features import DeviceFeatures, FeatureSource, StoredFeatures, drop_regions
from itm.training.objective import Targets
from itm.training.positive_pairs import PositivePairs, shuffle_captions_by_image

MAX_PRIMING_IMAGES, PRIMING_BATCH_SIZE = 8192, 128


@dataclass(frozen=True)
class TrainingBatch:
    images: ImageBatch  # Without duplicates.
    captions: CaptionBatch  # The positive captions, followed by any wrong captions.
    targets: Targets
    is_partitioned: bool = False  # `images` and `captions` are this process's partition. `targets` are complete.

    def to(self, device: torch.device) -> Self:
        return replace(
            self, images=self.images.to(device), captions=self.captions.to(device), targets=self.targets.to(device)
        )


@dataclass(frozen=True)
class Sampler:
    stored: StoredFeatures
    settings: TrainSettings
    seed: int
    process_group: Communicator = SINGLE_PROCESS
    sorts_by_length: bool = False  # Order the positive captions of a batch from longest to shortest.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.stored.split.captions) / self.settings.batch_size)

    @cached_property
    def positive_pairs(self) -> PositivePairs:
        return PositivePairs(self.stored.split, self.stored.reader.dataset)

    def compute_epoch_order(self, epoch: int) -> np.ndarray:
        """Return every caption index once. The captions of each image are shuffled and bundled, then the bundles."""
        generator = np.random.default_rng([self.seed, epoch])
        caption_indices, ranks = shuffle_captions_by_image(self.stored.split.caption_image_indices, generator)
        bundles = np.cumsum(ranks % self.settings.captions_together == 0) - 1
        return caption_indices[np.argsort(generator.permutation(bundles[-1] + 1)[bundles], kind="stable")]

    def iterate_batches(
        self, start: int, stop: int, features: FeatureSource, worker_count: int, pins_memory: bool
    ) -> Iterator[TrainingBatch]:
        """Yield the batches of the steps from `start` to `stop`, which must be in one epoch."""
        order, batch_size = self.compute_epoch_order(start // self.steps_per_epoch), self.settings.batch_size
        is_on_device = isinstance(features, DeviceFeatures)

        def read_step(step: int) -> TrainingBatch:
            batch = self._read_batch(order[step % self.steps_per_epoch * batch_size :][:batch_size], features, step)
            if is_on_device or not pins_memory:
                return batch
            images, captions = (
                batch.images.map_tensors(Tensor.pin_memory),
                batch.captions.map_tensors(Tensor.pin_memory),
            )
            return replace(batch, images=images, captions=captions)

        return prefetch(read_step, range(start, stop), 0 if is_on_device else worker_count, depth=2 * worker_count)

    def iterate_priming_batches(self) -> SampleBatches:
        """Yield up to `MAX_PRIMING_IMAGES` random images, with all of their regions and captions."""
        split = self.stored.split
        sample = np.random.default_rng(self.seed).permutation(len(split.images))[:MAX_PRIMING_IMAGES]
        for start in range(0, len(sample), PRIMING_BATCH_SIZE):
            caption_ids = np.flatnonzero(
                np.isin(split.caption_image_indices, sample[start : start + PRIMING_BATCH_SIZE])
            )
            image_ids, image_indices = np.unique(split.caption_image_indices[caption_ids], return_inverse=True)
            images, captions = self.stored.read_images(image_ids), self.stored.read_captions(caption_ids)
            yield images, captions, torch.from_numpy(image_indices)

    def _read_batch(self, caption_ids: np.ndarray, features: FeatureSource, step: int) -> TrainingBatch:
        if self.sorts_by_length:
            caption_ids = caption_ids[np.argsort(-features.get_token_counts(caption_ids), kind="stable")]
        generator = np.random.default_rng([self.seed, step, 2])
        image_ids, caption_ids, targets = self.positive_pairs.build_targets(
            caption_ids, generator, step // self.steps_per_epoch
        )
        # The last batch of an epoch may have too few images to partition.
        group = self.process_group if self.process_group.world_size <= len(image_ids) else SINGLE_PROCESS
        image_partition = get_partition(len(image_ids), group)
        images = features.read_images(image_ids[image_partition])
        if drop_fraction := self.settings.drop_regions:
            region_count = images.features.shape[1]
            draws = np.random.default_rng([self.seed, step, 1]).random((len(image_ids), region_count))[image_partition]
            images = drop_regions(images, draws.argsort(1)[:, : math.ceil(region_count * (1 - drop_fraction))])
        captions = features.read_captions(caption_ids[get_partition(len(caption_ids), group)])
        return TrainingBatch(images, captions, targets, group.world_size > 1)
