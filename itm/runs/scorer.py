"""The one way in which a trained model encodes and scores. Evaluation, search, `score` and `label` all call it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.match import CaptionBatch, Encoded, ImageBatch
from itm.match.execution.blocks import Blocks
from itm.match.execution.compilation import ScorerAccelerator
from itm.match.execution.cpu import use_fast_products
from itm.match.execution.cpu_layers import replace_cpu_layers
from itm.match.execution.data_parallel import SINGLE_PROCESS, Communicator
from itm.match.score.weighted_sum import WeightedSum

DOT_PRODUCT_BATCH_SIZE = 2048


class Scorer:
    """Returns scores on the host. Encodings are computed in float32, and so are scores unless a precision was named.

    With `compiles`, all pairs in half precision on CUDA are scored by compiled pair scorers.
    """

    def __init__(
        self,
        model: WeightedSum,
        hardware: DeviceConfig,
        process_group: Communicator = SINGLE_PROCESS,
        compiles: bool = False,
    ) -> None:
        self.model, self.hardware = model, hardware
        self.blocks = Blocks.from_device(hardware.device, process_group)
        self.accelerator = ScorerAccelerator(model, compiles) if compiles and hardware.device.type == "cuda" else None
        replace_cpu_layers(model, hardware.device)

    @torch.no_grad()
    def encode(self, batch: ImageBatch | CaptionBatch) -> Encoded:
        with self.hardware.with_float32().autocast(), use_fast_products(self.hardware.device):
            return self.model.encode(batch.to(self.hardware.device))

    def encode_all(self, batches: Iterable[ImageBatch] | Iterable[CaptionBatch], row_count: int) -> Encoded:
        return Encoded.concatenate(map(self.encode, batches), row_count)

    def compute_coarse_scores(self, images: Encoded, captions: Encoded) -> Tensor:
        """Compute the scores [I, C] that select a shortlist."""
        assert images.coarse is not None and captions.coarse is not None
        return (images.coarse @ captions.coarse.T).cpu()

    @torch.no_grad()
    def score_all_pairs(self, images: Encoded, captions: Encoded, half: bool = False) -> Tensor:
        """Compute the scores [I, C]. With `half`, use the device's half precision even if it was not requested."""
        mask = self.model.needs_pair_scores(captions)
        scores = torch.empty(len(images), len(captions)) if mask.all() else self.compute_coarse_scores(images, captions)
        if len(indices := mask.nonzero()[:, 0]):
            with self._use_precision(self.hardware if half else self.hardware.with_evaluation_precision()):
                scores[:, indices] = self.blocks.score_all_pairs(self.model, images, captions[indices]).cpu()
        return scores

    @contextmanager
    def _use_precision(self, hardware: DeviceConfig) -> Iterator[None]:
        with (
            hardware.autocast(),
            self.accelerator.activate() if self.accelerator and hardware.is_mixed_precision else nullcontext(),
        ):
            yield

    @torch.no_grad()
    def score_listed_pairs(
        self, images: Encoded, captions: Encoded, image_indices: Tensor, caption_indices: Tensor
    ) -> Tensor:
        """Compute the scores [P] of the pairs at the host indices `image_indices` and `caption_indices` [P]."""
        mask, scores = self.model.needs_pair_scores(captions)[caption_indices], torch.empty(len(image_indices))
        for batch in () if mask.all() else (~mask).nonzero()[:, 0].split(DOT_PRODUCT_BATCH_SIZE):
            assert images.coarse is not None and captions.coarse is not None
            scores[batch] = (
                (images.coarse[image_indices[batch]] * captions.coarse[caption_indices[batch]]).sum(-1).cpu()
            )
        if mask.any():
            with self.hardware.with_evaluation_precision().autocast():
                indices = image_indices[mask], caption_indices[mask]
                scores[mask] = self.blocks.score_listed_pairs(self.model, images, captions, *indices).cpu()
        return scores


def require_finite(scores: Tensor) -> Tensor:
    if scores.numel() and not torch.stack(scores.aminmax()).isfinite().all():
        raise ItmError("The model gave a score that is not finite: its training diverged, or float16 overflowed.")
    return scores
