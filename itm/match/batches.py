"""Batches of features and of encodings: records of tensors that share their first dimension."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

PADDED_FIELDS = ("parts", "mask", "weights")  # The fields of `Encoded` whose shape is [n, L, ...].


class TensorRecord:
    """A frozen dataclass of tensors. A field named `lengths` stays on the host, so reading it never synchronizes."""

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to every tensor except `lengths`."""
        tensors = {name: function(tensor) for name, tensor in self.get_tensors().items() if name != "lengths"}
        return replace(self, **tensors)  # type: ignore[type-var]

    def to(self, device: torch.device) -> Self:
        return self.map_tensors(lambda tensor: copy_to_device(tensor, device))


@dataclass(frozen=True)
class ImageBatch(TensorRecord):
    features: Tensor  # [I, R, F]
    boxes: Tensor | None = None  # [I, R, 4]: x1, y1, x2, y2 in pixels.
    sizes: Tensor | None = None  # [I, 2]: width and height.
    pooled: Tensor | None = None  # [I, E]: a dual encoder's embeddings.
    keys: Tensor | None = None  # [I]: a hash of each image's content.
    # Only fine-tuned layers read these two, before the matcher does.
    hidden_states: Tensor | None = None  # [I, L, H]: the output of the frozen layers.
    region_indices: Tensor | None = None  # [I, R]: the regions that are left, if some were dropped.


@dataclass(frozen=True)
class CaptionBatch(TensorRecord):
    """Captions whose tokens are concatenated.

    If `valid_mask` is set, it defines the captions. `lengths` is then an upper bound, and `tokens` may end with filler
    rows. This lets batches of different captions have identical shapes.
    """

    tokens: Tensor  # [S, H] token states, or [S] word ids.
    lengths: Tensor  # [C], on the host.
    pooled: Tensor | None = None  # [C, E]: a dual encoder's embeddings.
    keys: Tensor | None = None  # [C]: a hash of each caption's text.
    word_counts: Tensor | None = None  # [C]
    valid_mask: Tensor | None = None  # [C, T], on the device of `tokens`.

    def to(self, device: torch.device) -> Self:
        return replace(self, valid_mask=self.mask()).map_tensors(lambda tensor: copy_to_device(tensor, device))

    def with_word_count(self, word_count: int) -> Self:
        """Return a copy that is scored as if every caption had `word_count` words."""
        return replace(self, word_counts=torch.full_like(self.lengths, word_count))

    def mask(self) -> Tensor:
        """Return the mask [C, T] that is True at the tokens of a padded batch."""
        if self.valid_mask is not None:
            return self.valid_mask
        return (torch.arange(int(self.lengths.max())) < self.lengths[:, None]).to(self.tokens.device)

    def get_start_indices(self) -> Tensor:
        """Return the index [C] of each caption's first token."""
        token_counts = self.mask().sum(1)
        return token_counts.cumsum(0) - token_counts

    def get_caption_indices(self) -> Tensor:
        """Return the index [S] of each token's caption. It is C for a filler row."""
        ends = self.mask().sum(1).cumsum(0)
        return torch.searchsorted(ends, torch.arange(len(self.tokens), device=ends.device), right=True)

    def pad(self, values: Tensor) -> Tensor:
        """Convert `values` [S, D] to [C, T, D], padded with zeros."""
        mask = self.mask()
        indices = self.get_start_indices()[:, None] + torch.arange(mask.shape[1], device=mask.device)
        with_zero_row = F.pad(values, (0, 0, 0, 1))
        return with_zero_row.index_select(0, indices.masked_fill(~mask, len(values)).flatten()).unflatten(0, mask.shape)

    def unpad(self, values: Tensor) -> Tensor:
        """Convert `values` [C, T, D] to [S, D]."""
        valid_first = (~self.mask()).flatten().byte().argsort(stable=True)
        return values.flatten(0, 1).index_select(0, valid_first[: len(self.tokens)])


type FeatureBatch = ImageBatch | CaptionBatch


@dataclass(frozen=True)
class Encoded(TensorRecord):
    """Images or captions in the joint space. L is R for images and T for captions."""

    parts: Tensor  # [n, L, D]: the regions or words, padded with zeros.
    whole: Tensor  # [n, D]: the global embedding.
    coarse: Tensor | None = None  # [n, K]: the retrieval embedding. Its dot product is the coarse score.
    mask: Tensor | None = None  # [n, L]: True at valid parts. None means that all are valid.
    lengths: Tensor | None = None  # [n], on the host: an upper bound on the number of valid parts.
    weights: Tensor | None = None  # [n, L]: a weight for each part, padded with zeros.
    offset: Tensor | None = None  # [n]: a value that is added to every score of the row.
    keyword_share: Tensor | None = None  # [n]: the weight, in [0, 1], with which a caption is scored as keywords.
    terms: Mapping[str, "Encoded"] = field(default_factory=dict)  # The same rows, as encoded by the terms of a sum.

    def __len__(self) -> int:
        return len(self.whole)

    def __getitem__(self, index: Any) -> "Encoded":
        """Index the rows like a tensor's. `images[:, None]` and `captions[None]` broadcast to all pairs."""
        if not isinstance(index, Tensor):
            return self._replace_fields(lambda node: {name: x[index] for name, x in node.get_tensors().items()})
        device_index = copy_to_device(index, self.whole.device)
        # On a CPU, index_select sums its gradient in a fixed order, and plain indexing does not.
        selected = self.map_tensors(lambda tensor: tensor.index_select(0, device_index))
        return selected._replace_fields(
            lambda node: {"lengths": node.lengths[index] if node.lengths is not None and index.is_cpu else None}
        )._replace_fields(_trim_padding)

    @property
    def max_part_dim(self) -> int:
        """The largest D in this encoding and its terms."""
        return max([self.parts.shape[-1], *(term.max_part_dim for term in self.terms.values())])

    @property
    def max_part_count(self) -> int:
        """The largest L in this encoding and its terms."""
        return max([self.parts.shape[-2], *(term.max_part_count for term in self.terms.values())])

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._replace_fields(
            lambda node: {name: function(x) for name, x in node.get_tensors().items() if name != "lengths"}
        )

    def _replace_fields(self, get_fields: Callable[["Encoded"], Mapping[str, Any]]) -> Self:
        """Replace the fields that `get_fields` returns, in this encoding and recursively in its terms."""
        terms = {name: term._replace_fields(get_fields) for name, term in self.terms.items()}
        return replace(self, **get_fields(self), terms=terms)

    def cast_parts(self, dtype: torch.dtype) -> "Encoded":
        return self._replace_fields(lambda node: {"parts": node.parts.to(dtype)})

    def to_flat_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Return all tensors by paths such as "head/parts"."""
        tensors = {prefix + name: tensor for name, tensor in self.get_tensors().items()}
        for name, term in self.terms.items():
            tensors |= term.to_flat_dict(f"{prefix}{name}/")
        return tensors

    @classmethod
    def from_flat_dict(cls, tensors: Mapping[str, Tensor]) -> "Encoded":
        by_term: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for path, tensor in tensors.items():
            term_name, _, subpath = path.partition("/") if "/" in path else ("", "", path)
            by_term[term_name][subpath] = tensor
        return cls(**by_term.pop(""), terms={name: cls.from_flat_dict(term) for name, term in by_term.items()})

    def split(self, sizes: Sequence[int]) -> list["Encoded"]:
        """Split the rows into consecutive groups of `sizes`, each trimmed to its longest row."""
        chunks = {path: tensor.split(list(sizes)) for path, tensor in self.to_flat_dict().items()}
        groups = (dict(zip(chunks, tensors, strict=True)) for tensors in zip(*chunks.values(), strict=True))
        return [Encoded.from_flat_dict(group)._replace_fields(_trim_padding) for group in groups]

    @staticmethod
    def concatenate(batches: Iterable["Encoded"], row_count: int) -> "Encoded":
        """Copy `batches` into one encoding of `row_count` rows, padded to the longest, one batch at a time."""
        tensors: dict[str, Tensor] = {}
        start = 0
        for batch in batches:
            for path, x in batch._replace_fields(lambda node: {"mask": node.get_mask()}).to_flat_dict().items():
                if path not in tensors:
                    tensors[path] = x.new_zeros(row_count, *x.shape[1:])
                if x.ndim > 1 and (extra_length := x.shape[1] - tensors[path].shape[1]) > 0:
                    tensors[path] = F.pad(tensors[path], (0, 0) * (x.ndim - 2) + (0, extra_length))
                tensors[path][(slice(start, start + len(x)), *map(slice, x.shape[1:2]))] = x
            start += len(batch)
        assert start == row_count
        return Encoded.from_flat_dict(tensors)._replace_fields(
            lambda node: {"mask": None} if node.get_mask().all() else {}
        )

    def get_mask(self) -> Tensor:
        """Return `mask`, or an all-True mask if it is None."""
        return self.parts.new_ones(self.parts.shape[:-1], dtype=torch.bool) if self.mask is None else self.mask


def _trim_padding(encoded: Encoded) -> dict[str, Tensor]:
    if encoded.lengths is None or encoded.mask is None:
        return {}
    max_length = int(encoded.lengths.max())
    return {name: tensor[:, :max_length] for name, tensor in encoded.get_tensors().items() if name in PADDED_FIELDS}


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`. A copy from the host to CUDA does not wait for the device's queue."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
