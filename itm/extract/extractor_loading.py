"""Load the detector or text encoder that a store or a run records."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from itm.config import build_settings
from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.detector import Detector
from itm.extract.text import TextEncoder


class ExtractorRecord(Protocol):
    """The fields that a store or a run records for an extractor."""

    @property
    def kind(self) -> str: ...
    @property
    def fingerprint(self) -> str | None: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...
    @property
    def weights(self) -> str | None: ...
    @property
    def revision(self) -> str | None: ...


def load_extractor[Loaded: Detector | TextEncoder](
    get_class: Callable[[str], type[Loaded]], recorded: ExtractorRecord, hardware: DeviceConfig, model_path: Path
) -> Loaded:
    """Return the model that extracted the features of `model_path`, in float32. `get_class` looks up its class."""
    cls: Any = get_class(recorded.kind)
    settings: Any = build_settings(cls.Settings, recorded.settings)
    loaded: Loaded = cls(str(recorded.weights), settings, hardware.with_float32(), recorded.revision)
    if loaded.fingerprint != recorded.fingerprint:
        raise ItmError(
            f"The weights at {recorded.weights} are not those that {model_path} was made for. Restore them. "
            f"If they have not changed, an earlier itm misread that model: delete {model_path}, and create it again."
        )
    return loaded
