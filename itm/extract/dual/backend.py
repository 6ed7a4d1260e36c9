"""The interfaces of a dual encoder's towers, which the native backend and the transformers backend implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Encoding
from torch import Tensor

from itm.extract.text import Advance, Tokens, batch_by_length
from itm.extract.text_normalization import map_spans_to_original, normalize_caption


class VisionBackend(ABC):
    image_size: int | None = None  # The side of the model's square input in pixels, if it is known.

    @abstractmethod
    def prepare(self, image: Image.Image) -> tuple[Any, np.ndarray]:
        """Return the model's input for `image`, and the regions' boxes [36, 4]."""

    @abstractmethod
    def encode_batch(self, inputs: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Return the regions [N, 36, F] and the embeddings [N, E], in whose space the first E features are."""


class TextBackend(ABC):
    """A token's state is the mean of its normalized hidden states, except the last, which pretraining did not use."""

    width: int
    max_tokens: int
    lowercases: bool  # SigLIP and CLIP were trained on lowercase text, but SigLIP 2's tokenizer keeps the case.
    pad_id: int | None  # SigLIP attends to padding and pools at the last index, so it needs all `max_tokens`.

    @abstractmethod
    def tokenize(self, texts: list[str]) -> list[Encoding]:
        """Tokenize `texts`, truncated to `max_tokens` and without padding."""

    @abstractmethod
    def encode_batch(self, ids: Tensor, max_length: int) -> tuple[Tensor, Tensor]:
        """Map `ids` [N, L] to the first token states [N, max_length, H] and the pooled embeddings [N, E]."""

    @torch.inference_mode()
    def encode(self, captions: Sequence[str], batch_tokens: int, advance: Advance = lambda _: None) -> list[Tokens]:
        encodings = self.tokenize([normalize_caption(caption, self.lowercases) for caption in captions])
        ids = [encoding.ids for encoding in encodings]
        if self.pad_id is not None:
            ids = [row + [self.pad_id] * (self.max_tokens - len(row)) for row in ids]
        tokens_by_row: dict[int, Tokens] = {}
        for rows, batch in batch_by_length(ids, batch_tokens):
            states, pooled = self.encode_batch(batch, max(len(encodings[row]) for row in rows))
            for row, row_states, vector in zip(rows, states.cpu().numpy(), pooled.float().cpu().numpy(), strict=True):
                encoding = encodings[row]
                offsets = map_spans_to_original(captions[row], encoding.offsets, self.lowercases)
                tokens_by_row[row] = Tokens(row_states[: len(encoding)], offsets, bool(encoding.overflowing), vector)
            advance(len(rows))
        return [tokens_by_row[row] for row in range(len(captions))]
