"""Scores many pairs in bounded memory: in blocks of captions of similar length, divided among the processes."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from operator import neg
from typing import Protocol

import torch
from torch import Tensor

from itm.device import is_out_of_memory
from itm.match.batches import Encoded, copy_to_device
from itm.match.execution.cpu import use_fast_products
from itm.match.execution.data_parallel import SINGLE_PROCESS, Communicator, gather_rows
from itm.match.execution.threads import map_blocks

# The size of a block is counted in rows. One row is the working memory of one word of one pair, at D = 1024.
CPU_ROWS, MPS_ROWS, CUDA_ROWS = 2048, 1 << 15, 1 << 19
FREE_BYTES_PER_ROW = 120_000  # On CUDA. Without gradients, a row uses at most a fifth of this.
MIN_FILL_FRACTION = 0.7  # The length of a block's shortest caption, relative to its longest.

type PairFunction = Callable[[Encoded, Encoded], Tensor]


class PairModel(Protocol):
    @property
    def regions_are_queries(self) -> bool: ...

    @property
    def couples_pairs(self) -> bool: ...

    training: bool

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor: ...


@dataclass
class Blocks:
    """Every process passes the same inputs, and receives the full result."""

    max_rows: int = CPU_ROWS
    process_group: Communicator = SINGLE_PROCESS
    thread_count: int = 1
    is_presorted: bool = False  # The captions come in runs of equal `lengths`, so grouping them uploads no indices.

    @classmethod
    def from_device(cls, device: torch.device, process_group: Communicator = SINGLE_PROCESS) -> "Blocks":
        """Size the blocks for a CPU's cache, or for a GPU's free memory."""
        if device.type == "cpu":
            return cls(CPU_ROWS, process_group, torch.get_num_threads())
        if device.type != "cuda":
            return cls(MPS_ROWS, process_group)
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return cls(max(CPU_ROWS, min(CUDA_ROWS, free_bytes // FREE_BYTES_PER_ROW)), process_group)

    def score_all_pairs(
        self, model: PairModel, images: Encoded, captions: Encoded, function: PairFunction | None = None
    ) -> Tensor:
        """Return `function`, by default `model.score_pairs`, of all pairs: [I, C, ...]."""
        function, is_coupled = function or model.score_pairs, model.training and model.couples_pairs
        regions_are_queries = model.regions_are_queries
        if not torch.is_grad_enabled():
            images, captions = cast_for_autocast(images), cast_for_autocast(captions)

        def score_block(image_block: Encoded, caption_block: Encoded) -> Tensor:
            """Return [C, I, ...]. With the context's rows first, attention is one batched product with no copy."""
            with use_fast_products(images.whole.device):
                if regions_are_queries:
                    return function(image_block[None], caption_block[:, None])
                return function(image_block[:, None], caption_block[None]).transpose(0, 1)

        def score_partition(local_captions: Encoded) -> Tensor:
            # Nearly square blocks read the fewest vectors per pair.
            typical_rows = float(_estimate_rows(model, images, captions, torch.tensor(8)))
            side = max(1, round((self.max_rows / typical_rows) ** 0.5))
            height = len(images) if is_coupled else min(len(images), side)
            image_blocks = images.split([len(block) for block in batched(range(len(images)), height)])
            # Each group of captions adds a gradient to all images, so tall blocks must not make the groups small.
            rows = _estimate_rows(model, images, captions, _get_lengths(local_captions)) * min(height, 2 * side)
            groups = local_captions.split(self._compute_group_sizes(rows))
            pairs = [(image_block, group) for group in groups for image_block in image_blocks]
            scores = map_blocks(score_block, pairs, 1 if is_coupled else self.thread_count)
            return torch.cat([torch.cat(group_scores, dim=1) for group_scores in batched(scores, len(image_blocks))])

        return self._map_partitions(score_partition, captions).transpose(0, 1)

    def map_caption_groups(self, function: Callable[[Encoded], Tensor], captions: Encoded) -> Tensor:
        """Return `function`, which maps n captions to [n, ...], of all `captions`, computed with little padding."""

        def map_partition(local_captions: Encoded) -> Tensor:
            groups = local_captions.split(self._compute_group_sizes(4 * _get_lengths(local_captions)))
            return torch.cat([function(group) for group in groups])

        return self._map_partitions(map_partition, captions)

    def score_listed_pairs(
        self,
        model: PairModel,
        images: Encoded,
        captions: Encoded,
        image_indices: Tensor,
        caption_indices: Tensor,
        function: PairFunction | None = None,
    ) -> Tensor:
        """Return `function` of the pairs at the indices [P]: [P, ...]. Host indices let blocks trim their padding."""
        function, pair_count = function or model.score_pairs, len(image_indices)
        if not pair_count:
            return images.whole[:0].sum(1)

        def score_block(block_image_indices: Tensor, block_caption_indices: Tensor) -> Tensor:
            pair = images[block_image_indices], captions[block_caption_indices]
            with use_fast_products(images.whole.device):
                return function(*map(cast_for_autocast, pair))

        def score_pairs(lengths: Tensor, *indices: Tensor) -> Tensor:
            sizes = self._compute_group_sizes(_estimate_rows(model, images, captions, lengths))
            blocks = list(zip(*(index.split(sizes) for index in indices), strict=True))
            return torch.cat(map_blocks(score_block, blocks, self.thread_count))

        lengths = _get_lengths(captions)
        lengths = lengths[caption_indices] if caption_indices.is_cpu else lengths.max().expand(pair_count)
        if self.is_presorted:
            return self._retry_on_oom(lambda: score_pairs(lengths, image_indices, caption_indices))
        order = lengths.argsort(descending=True, stable=True)
        order = order[_select_balanced_partition(lengths[order], self.process_group)]
        scored = order if len(order) else torch.arange(1)  # One pair gives an empty partition a shape and a gradient.
        indices = [index[copy_to_device(scored, index.device)] for index in (image_indices, caption_indices)]
        scores = self._retry_on_oom(lambda: score_pairs(lengths[scored], *indices))
        return gather_rows(scores[: len(order)], order, pair_count, self.process_group)

    def _map_partitions(self, function: Callable[[Encoded], Tensor], captions: Encoded) -> Tensor:
        """Apply `function` to this process's `captions`, longest first, and gather the rows of all processes."""
        if self.is_presorted:
            return self._retry_on_oom(lambda: function(captions))
        group = self.process_group
        order = _get_lengths(captions).argsort(descending=True, stable=True)[group.rank :: group.world_size]
        rows = self._retry_on_oom(lambda: function(captions[order if len(order) else torch.arange(1)]))
        return gather_rows(rows[: len(order)], order, len(captions), group)

    def _compute_group_sizes(self, row_counts: Tensor) -> list[int]:
        # Tensors that are saved for the backward pass leave the cache anyway, so those blocks are larger.
        max_rows = self.max_rows * (3 if torch.is_grad_enabled() else 1)
        if not self.is_presorted:
            return compute_group_sizes(row_counts.tolist(), max_rows)
        return [size for _, run in groupby(row_counts.tolist()) for size in compute_group_sizes(list(run), max_rows)]

    def _retry_on_oom(self, function: Callable[[], Tensor]) -> Tensor:
        while True:
            try:
                return function()
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.max_rows == 1:
                    raise
                self.max_rows //= 2


def cast_for_autocast(encoded: Encoded) -> Encoded:
    """Cast `parts` to autocast's dtype once, instead of in every product of every block."""
    device_type = encoded.whole.device.type
    is_enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return encoded.cast_parts(torch.get_autocast_dtype(device_type)) if is_enabled else encoded


def compute_group_sizes(row_counts: Sequence[float], max_rows: float) -> list[int]:
    """Split descending `row_counts` into groups of about `max_rows` padded rows, or fewer to avoid padding."""
    sizes: list[int] = []
    start = 0
    while start < len(row_counts):
        max_size = max(1, int(max_rows / row_counts[start]))
        similar_count = bisect_right(row_counts, -MIN_FILL_FRACTION * row_counts[start], key=neg) - start
        sizes.append(min(max_size, max(similar_count, max_size // 4), len(row_counts) - start))
        start += sizes[-1]
    return sizes


def _get_lengths(captions: Encoded) -> Tensor:
    return torch.full((len(captions),), captions.parts.shape[1]) if captions.lengths is None else captions.lengths


def _estimate_rows(model: PairModel, images: Encoded, captions: Encoded, lengths: Tensor) -> Tensor:
    """Estimate the working memory of pairs whose captions have `lengths`."""
    part_dim = captions.max_part_dim
    query_counts = lengths + model.regions_are_queries * images.max_part_count
    return query_counts * (max(part_dim / 1024, 1 / 8) if part_dim else 1 / 16)


def _select_balanced_partition(sorted_lengths: Tensor, process_group: Communicator) -> Tensor:
    """Return a mask of this process's pairs. The partitions are consecutive, and cost about the same."""
    costs = 2 * sorted_lengths + sorted_lengths.sum() // len(sorted_lengths)  # A pair also has a fixed cost.
    return (costs.cumsum(0) - costs) * process_group.world_size // costs.sum() == process_group.rank
