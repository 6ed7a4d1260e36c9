"""The backend that runs a dual encoder's towers through transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tokenizers import Encoding
from torch import Tensor

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.detector import REGION_COUNT
from itm.extract.dual.backend import TextBackend, VisionBackend
from itm.extract.hub import Snapshot
from itm.extract.model_loading import load_image_processor, load_model, load_tokenizer

_SIGLIP_TYPES = ("siglip", "siglip2")
_MAX_TOKENS = 512  # RoBERTa has two more position embeddings than its maximum number of tokens.


def load_transformers_model(snapshot: Snapshot, hardware: DeviceConfig) -> Any:
    from transformers import AutoModel

    return load_model(AutoModel, snapshot).to(hardware.device)


class TransformersVision(VisionBackend):
    """Only the pooled embedding is known to be in the joint space, so each region repeats it, with the image's box."""

    def __init__(self, model: Any, snapshot: Snapshot, hardware: DeviceConfig) -> None:
        self.model, self.processor, self.hardware = model, load_image_processor(snapshot), hardware

    def prepare(self, image: Image.Image) -> tuple[Mapping[str, Tensor], np.ndarray]:
        boxes = np.tile(np.array([0, 0, *image.size], np.float32), (REGION_COUNT, 1))
        return self.processor(images=[image], return_tensors="pt"), boxes

    @torch.inference_mode()
    def encode_batch(self, inputs: Sequence[Mapping[str, Tensor]]) -> tuple[Tensor, Tensor]:
        batch = {
            key: torch.cat([image_inputs[key] for image_inputs in inputs]).to(self.hardware.device) for key in inputs[0]
        }
        with self.hardware.autocast():
            pooled = self.model.get_image_features(**batch).pooler_output.float()
        return pooled[:, None].repeat(1, REGION_COUNT, 1), pooled


class TransformersText(TextBackend):
    def __init__(self, model: Any, snapshot: Snapshot, hardware: DeviceConfig) -> None:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        config, is_siglip = model.config.text_config, model.config.model_type in _SIGLIP_TYPES
        try:
            self.tokenizer = load_tokenizer(AutoTokenizer, snapshot)
        except ItmError:  # SigLIP 1 names a class that needs sentencepiece, but it also has a tokenizer.json.
            if not (is_siglip and (snapshot.path / "tokenizer.json").is_file()):
                raise
            self.tokenizer = load_tokenizer(PreTrainedTokenizerFast, snapshot)
        if is_siglip and self.tokenizer.pad_token_id is None:
            raise ItmError(
                f"The tokenizer in {snapshot.path} names no padding token. Copy the complete model directory."
            )
        self.model, self.hardware = model, hardware
        self.width = config.hidden_size
        self.max_tokens = min(getattr(config, "max_position_embeddings", _MAX_TOKENS), _MAX_TOKENS)
        self.lowercases = is_siglip or model.config.model_type == "clip"
        self.pad_id = self.tokenizer.pad_token_id if is_siglip else None

    def tokenize(self, texts: list[str]) -> list[Encoding]:
        return list(self.tokenizer(texts, truncation=True, max_length=self.max_tokens).encodings) if texts else []

    def encode_batch(self, ids: Tensor, max_length: int) -> tuple[Tensor, Tensor]:
        ids = ids.to(self.hardware.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        with self.hardware.autocast():
            output = self.model.get_text_features(**inputs, output_hidden_states=True)
        layers = (output.hidden_states or ())[1:-1] or [output.last_hidden_state]
        states = torch.stack([F.layer_norm(x[:, :max_length].float(), x.shape[-1:]) for x in layers]).mean(0)
        return states, output.pooler_output
