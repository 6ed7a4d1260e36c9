"""A run's model as a plain `nn.Module` that scores the batches of a `FeatureDataset`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from itm.config import Overrides
from itm.device import select_device
from itm.errors import ItmError
from itm.library.dataset import PairBatch, read_captions
from itm.match import CaptionBatch, Encoded, ImageBatch, PairScorer
from itm.match.execution.blocks import Blocks
from itm.match.functional import compute_dot_product
from itm.match.score.dual import Adapter, QueryAdapter
from itm.runs.features import FeatureReader
from itm.runs.model import Model
from itm.store.dataset import Dataset

ENCODE_BATCH_SIZE = 256  # Images or captions that are encoded at once without gradients.


def load_module(run: str | Path, *, device: str = "cpu", settings: Overrides | None = None) -> "RunModule":
    """Load the model of `run` on `device`, in evaluation mode and with trainable parameters.

    `run` is a run, a pack, an `hf://` name or a dual encoder's store. `settings` are those of `itm evaluate --set`.
    """
    return RunModule(Model(run, select_device(device, "float32"), settings))


class RunModule(nn.Module):
    """Maps a `PairBatch` to scores [I, C]. In evaluation mode they are the scores of `itm evaluate`.

    A store does not contain word ids or the output of fine-tuned layers. A run that needs those computes them from the
    batch's `texts` and `image_names`. Fine-tuned layers are not parameters of this module.
    """

    _device_marker: Tensor

    def __init__(self, source: Model) -> None:
        super().__init__()
        self.model, self._source = source.scorer.model, source
        self._readers: dict[Path, FeatureReader] = {}
        # A zero-shot model has no other tensor that follows `to`.
        self.register_buffer("_device_marker", torch.empty(0, device=source.hardware.device), persistent=False)
        for module in self.model.modules():
            _remove_method_overrides(module)
            if isinstance(module, Adapter | QueryAdapter) and module.is_trained:  # `itm train` fits these as buffers.
                module.weight = nn.Parameter(module.weight)
        self.regions_are_queries = self.model.regions_are_queries
        self.couples_pairs = any(isinstance(module, PairScorer) and module.couples_pairs for module in self.modules())
        self.requires_grad_().eval()

    def train(self, mode: bool = True) -> Self:
        """Set the mode. An RNN without dropout stays in training mode, which cuDNN requires for its gradient."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.RNNBase) and not module.dropout:
                module.training = True
        return self

    def forward(self, batch: PairBatch) -> Tensor:
        """Compute the scores [I, C] of all pairs of `batch`, which may be on any device."""
        return self.score_all_pairs(self.encode_images(batch), self.encode_captions(batch))

    def encode_images(self, batch: PairBatch) -> Encoded:
        reader, is_finetuned = self._get_reader(batch), self._source.encoders.is_finetuned("image")
        return self._encode_features(reader.read_images(batch.image_names) if is_finetuned else batch.images)

    def encode_captions(self, batch: PairBatch) -> Encoded:
        reader, captions = self._get_reader(batch), batch.captions
        if reader.vocabulary or self._source.encoders.is_finetuned("text"):
            captions = read_captions(reader, batch.texts, batch.has_classes)
        if captions is None:
            raise ItmError(
                f"{self._source.path} reads token states, and {batch.store} has none. "
                f"Run `itm extract-text {batch.store} --out {batch.store}`."
            )
        return self._encode_features(captions)

    def score_all_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        """Compute the scores [I, C] of encoded `images` and `captions`, in blocks of captions of similar length."""
        if self.model.coarse_is_score and not self.model.needs_pair_scores(captions).any():
            assert images.coarse is not None and captions.coarse is not None
            return compute_dot_product(images.coarse[:, None], captions.coarse[None])
        return Blocks.from_device(self._device_marker.device).score_all_pairs(self, images, captions)

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        """Compute the scores [P] of P encoded `images` with P encoded `captions`."""
        return self.model.score_pairs(images, captions)

    def _encode_features(self, features: ImageBatch | CaptionBatch) -> Encoded:
        device = self._device_marker.device
        row_count = len(features.features if isinstance(features, ImageBatch) else features.lengths)
        if self.training or torch.is_grad_enabled() or row_count <= ENCODE_BATCH_SIZE:
            return self.model.encode(features.to(device))
        return Encoded.concatenate((self.model.encode(chunk.to(device)) for chunk in _split_rows(features)), row_count)

    def _get_reader(self, batch: PairBatch) -> FeatureReader:
        """Return the run's reader of the store of `batch`. Raise if that store has other features than the run's."""
        if not isinstance(batch, PairBatch):
            raise ItmError(
                f"The module expects a PairBatch, got {type(batch).__name__}. "
                "Pass collate_fn=dataset.collate to the DataLoader."
            )
        if batch.store not in self._readers:
            self._readers[batch.store] = self._source.open_reader(Dataset(batch.store))
        return self._readers[batch.store]


def _remove_method_overrides(module: nn.Module) -> None:
    """Remove the CPU-only methods that `Scorer` installs, so that `module` works on every device."""
    for name, value in list(vars(module).items()):
        if isinstance(value, partial) and hasattr(type(module), name):
            del vars(module)[name]


def _split_rows(features: ImageBatch | CaptionBatch) -> Iterator[ImageBatch | CaptionBatch]:
    """Split `features` into consecutive batches of `ENCODE_BATCH_SIZE` images or captions."""
    chunks = {name: tensor.split(ENCODE_BATCH_SIZE) for name, tensor in features.get_tensors().items()}
    if isinstance(features, CaptionBatch):
        chunks["tokens"] = features.tokens.split([int(lengths.sum()) for lengths in chunks["lengths"]])
        chunks.pop("valid_mask", None)
        features = replace(features, valid_mask=None)
    for tensors in zip(*chunks.values(), strict=True):
        yield replace(features, **dict(zip(chunks, tensors, strict=True)))
