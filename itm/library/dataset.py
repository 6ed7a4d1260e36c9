"""One split of a store as a `torch.utils.data.Dataset`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.utils.data
from torch import Tensor

from itm.errors import ItmError
from itm.match import CaptionBatch, ImageBatch, InputSpec
from itm.match.score.query_length import MAX_KEYWORD_WORDS
from itm.runs.features import FeatureReader
from itm.runs.model import get_dual_extractor
from itm.store.dataset import Dataset
from itm.training.positive_pairs import PositivePairs


class Pair(NamedTuple):
    """One caption and its image. The ids are indices into the split's captions and images."""

    caption_id: int
    image_id: int
    text: str
    image_name: str


@dataclass(frozen=True)
class PairBatch:
    """C captions and their I distinct images, in order of first occurrence."""

    images: ImageBatch
    captions: CaptionBatch | None  # None if the store has no token states.
    positive_mask: Tensor  # [I, C]: True at the pairs that must not be negatives.
    image_indices: Tensor  # [C]: the index in `images` of each caption's image.
    image_ids: Tensor  # [I]: indices into the split's images.
    caption_ids: Tensor  # [C]: indices into the split's captions.
    image_names: list[str]
    texts: list[str]
    store: Path
    has_classes: bool = False  # The texts are class names.

    def to(self, device: torch.device | str | int) -> Self:
        """Return a copy on `device`. `captions.lengths` stays on the host."""
        target = torch.device(device)
        return self._map_fields(lambda value: value.to(target))

    def pin_memory(self) -> Self:
        """Return a copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._map_fields(lambda x: x.pin_memory() if isinstance(x, Tensor) else x.map_tensors(Tensor.pin_memory))

    def _map_fields(self, function: Callable[[Any], Any]) -> Self:
        tensor_types = Tensor, ImageBatch, CaptionBatch
        return replace(self, **{name: function(x) for name, x in vars(self).items() if isinstance(x, tensor_types)})


class FeatureDataset(torch.utils.data.Dataset[Pair]):
    """The pairs of `split` in `store`, one for each caption. Pass `collate` to a `DataLoader` as `collate_fn`.

    An item only identifies its pair. `collate` reads the features of a whole batch, and of each image once.
    `allow_missing` omits the images that the store lacks, as `--allow-missing` does.
    """

    def __init__(self, store: str | Path, split: str = "train", *, allow_missing: bool = False) -> None:
        dataset = Dataset(Path(store).absolute())
        self.split = dataset.split(split, allow_missing)
        self._reader, self._positive_pairs = FeatureReader(dataset), PositivePairs(self.split, dataset)
        has_token_states = bool(dataset.text.shards)
        if has_token_states:
            dataset.require_token_states(self.split.captions)
        region_count, region_dim = dataset.images.index.shape
        self.inputs = InputSpec(
            region_count,
            region_dim,
            dataset.images.has_boxes,
            token_width=dataset.text.index.shape[0] if has_token_states else 0,
            pooled_width=dataset.images.pooled_width if get_dual_extractor(dataset) else 0,
        )

    def __len__(self) -> int:
        return len(self.split.captions)

    def __getitem__(self, index: int) -> Pair:
        caption_id = range(len(self))[index]
        image_id = int(self.split.caption_image_indices[caption_id])
        return Pair(caption_id, image_id, self.split.captions[caption_id], self.split.images[image_id])

    def collate(self, pairs: Sequence[Pair]) -> PairBatch:
        """Read the features of `pairs`, which are items of this dataset."""
        if not pairs:
            raise ItmError("collate received no pairs. Pass at least one item of the dataset.")
        for pair in pairs:
            if not (isinstance(pair, Pair) and pair.caption_id < len(self) and pair == self[pair.caption_id]):
                raise ItmError(
                    f"{pair!r} is not an item of the {self.split.name} split of {self._reader.dataset.path}. "
                    "Pass the collate method of the dataset that the DataLoader reads."
                )
        batch_indices: dict[int, int] = {}
        image_indices = [batch_indices.setdefault(pair.image_id, len(batch_indices)) for pair in pairs]
        image_ids, caption_ids = np.array(list(batch_indices)), np.array([pair.caption_id for pair in pairs])
        image_names, texts = [self.split.images[i] for i in batch_indices], [pair.text for pair in pairs]
        has_classes = self.split.has_classes
        return PairBatch(
            images=self._reader.read_images(image_names),
            captions=read_captions(self._reader, texts, has_classes) if self.inputs.token_width else None,
            positive_mask=self._positive_pairs.build_mask(image_ids, caption_ids),
            image_indices=torch.tensor(image_indices),
            image_ids=torch.from_numpy(image_ids),
            caption_ids=torch.from_numpy(caption_ids),
            image_names=image_names,
            texts=texts,
            store=self._reader.dataset.path,
            has_classes=has_classes,
        )

    def read_all(self) -> PairBatch:
        """Read the full split as one batch, whose images and captions are in the order of `evaluate_scores`."""
        return self.collate([self[index] for index in range(len(self))])


def read_captions(reader: FeatureReader, texts: Sequence[str], has_classes: bool) -> CaptionBatch:
    """Read `texts`. With `has_classes`, mark all as keywords regardless of their length, as evaluation does."""
    captions = reader.read_captions(texts)
    return captions.with_word_count(MAX_KEYWORD_WORDS) if has_classes else captions
