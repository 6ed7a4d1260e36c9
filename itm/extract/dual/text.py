"""A dual encoder's text tower as a text encoder, which returns a pooled embedding and token states."""

from collections.abc import Sequence
from dataclasses import dataclass

from itm.device import DeviceConfig
from itm.extract.dual.backend import TextBackend
from itm.extract.dual.native_backend import NativeText
from itm.extract.dual.spec_cache import load_model_spec
from itm.extract.dual.transformers_backend import TransformersText, load_transformers_model
from itm.extract.hub import fetch_model
from itm.extract.text import Advance, TextEncoder, Tokens


@dataclass(frozen=True)
class TextTowerSettings:
    pass


class TextTower(TextEncoder):
    Settings = TextTowerSettings

    def __init__(
        self, weights: str, settings: TextTowerSettings, hardware: DeviceConfig, revision: str | None = None
    ) -> None:
        snapshot = fetch_model(weights, revision)
        spec, cache_directory = load_model_spec(snapshot, weights, verify_tokenizer=True)
        self.text: TextBackend
        if spec.text:
            self.text = NativeText(snapshot, spec.text, cache_directory, hardware)
        else:
            self.text = TransformersText(load_transformers_model(snapshot, hardware), snapshot, hardware)
        self.max_tokens, self.width = self.text.max_tokens, self.text.width
        self.batch_tokens = 1536 if hardware.device.type == "cpu" else 32768
        self.fingerprint, self.revision = spec.fingerprint, snapshot.revision

    def encode(self, captions: Sequence[str], advance: Advance = lambda _: None) -> list[Tokens]:
        return self.text.encode(captions, self.batch_tokens, advance)
