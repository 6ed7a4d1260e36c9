"""BERT and similar text encoders. A token's state is its mean over the selected layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.hub import fetch_model
from itm.extract.model_loading import check_layers, load_model, load_tokenizer
from itm.extract.text import DEFAULT_ENCODER, Advance, TextEncoder, Tokens, batch_by_length
from itm.extract.text_normalization import map_spans_to_original, normalize_caption


@dataclass(frozen=True)
class BertSettings:
    layers: tuple[int, ...] = ()  # the layers to average: 1 is the first and -1 the last; none means all
    max_tokens: int = 128  # [CLS] and [SEP] count

    def __post_init__(self) -> None:
        if not 3 <= self.max_tokens <= 512:
            raise ItmError(f"max_tokens must be in [3, 512], got {self.max_tokens}.")


class Bert(TextEncoder):
    Settings = BertSettings

    def __init__(
        self, encoder: str, settings: BertSettings, hardware: DeviceConfig, revision: str | None = None
    ) -> None:
        from transformers import AutoModel, AutoTokenizer

        snapshot = fetch_model(encoder, revision)
        self.model = load_model(AutoModel, snapshot).to(hardware.device)
        config = self.model.config
        if self.model.main_input_name != "input_ids" or config.is_encoder_decoder or not hasattr(config, "vocab_size"):
            raise ItmError(f"{encoder} is not a text encoder of BERT's kind. Try {DEFAULT_ENCODER}.")
        check_layers(settings.layers, config.num_hidden_layers, encoder)
        self.tokenizer = load_tokenizer(AutoTokenizer, snapshot)
        self.layers = settings.layers or tuple(range(1, config.num_hidden_layers + 1))
        self.max_tokens, self.width, self.hardware = settings.max_tokens, config.hidden_size, hardware
        self.batch_tokens = 2048 if hardware.device.type == "cpu" else 16384
        self.fingerprint, self.revision = snapshot.fingerprint, snapshot.revision

    def tokenize(self, captions: Sequence[str]) -> Any:
        return self.tokenizer(list(map(normalize_caption, captions)), truncation=True, max_length=self.max_tokens)

    @torch.inference_mode()
    def encode(self, captions: Sequence[str], advance: Advance = lambda _: None) -> list[Tokens]:
        batch = self.tokenize(captions)
        states: dict[int, np.ndarray] = {}
        for rows, ids in batch_by_length(batch["input_ids"], self.batch_tokens):
            with self.hardware.autocast():
                hidden = self.model(input_ids=ids.to(self.hardware.device), output_hidden_states=True).hidden_states
            mean = torch.stack([hidden[layer].float() for layer in self.layers]).mean(0)
            states.update(zip(rows, mean.cpu().numpy(), strict=True))
            advance(len(rows))
        return [
            Tokens(states[row], map_spans_to_original(captions[row], encoding.offsets), bool(encoding.overflowing))
            for row, encoding in enumerate(batch.encodings)
        ]
