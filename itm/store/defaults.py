"""The detector and the text encoder that a command uses when it names none."""

from dataclasses import replace
from pathlib import Path

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.registry import choose_default_detector, infer_detector_name, is_dual_detector
from itm.extract.text import DEFAULT_ENCODER
from itm.progress import log
from itm.store.index import Extractor, Index


def choose_detector(
    store: Path, stored_extractor: Extractor | None, name: str | None, weights: str | None, hardware: DeviceConfig
) -> tuple[Extractor, str]:
    """Return the detector to load, and the reason for choosing it. `stored_extractor` extracted the store's images."""
    if stored_extractor and (stored_extractor.imported or name not in (None, stored_extractor.kind)):
        raise ItmError(
            f"{store} contains {stored_extractor}, and this command would add those of {name or 'a detector'}. "
            "Features do not mix: write to a new store."
        )
    if stored_extractor:
        return (
            replace(stored_extractor, weights=weights, revision=None)
            if stored_extractor.has_other_weights(weights)
            else stored_extractor
        ), "the store's own"
    text_index = Index.read(store / "text")
    if (
        not weights
        and text_index.shards
        and text_index.extractor
        and is_dual_detector(text_index.extractor.kind)
        and name in (None, text_index.extractor.kind)
    ):
        return replace(text_index.extractor, settings={}), "the model that encoded the store's captions"
    if name:
        return Extractor(name, weights=weights), "as asked"
    if weights:
        return Extractor(infer_detector_name(weights), weights=weights), "the detector that these weights belong to"
    name, reason = choose_default_detector(hardware)
    return Extractor(name), reason


def choose_encoder(store: Path) -> tuple[Extractor, str]:
    """Return the default text encoder of `store`, and the reason for choosing it."""
    text_index, tower_extractor = Index.read(store / "text"), find_dual_extractor(store)
    if text_index.extractor and text_index.shards and not (text_index.provisional and tower_extractor):
        return text_index.extractor, "the store's own"
    if tower_extractor:
        return replace(tower_extractor, settings={}), "the text tower of the store's dual encoder"
    reason = "the default for these images' features"
    if not Index.read(store / "images").shards:
        reason = "the store has no images yet; if a dual encoder extracts them, it will encode the captions again"
    return Extractor("bert", weights=DEFAULT_ENCODER), reason


def find_dual_extractor(store: Path) -> Extractor | None:
    """Return the extractor of the images in `store` if it is a dual encoder."""
    extractor = Index.read(store / "images").extractor
    return extractor if extractor and is_dual_detector(extractor.kind) else None


def is_provisional(store: Path) -> bool:
    """Return whether the default text encoder of `store` is chosen before it has images, and so may be replaced."""
    text_index = Index.read(store / "text")
    return not find_dual_extractor(store) and (
        text_index.provisional or not (text_index.shards or Index.read(store / "images").shards)
    )


def needs_text_tower(store: Path) -> bool:
    """Return whether `store` has a dual encoder's images and provisional token states."""
    return Index.read(store / "text").provisional and find_dual_extractor(store) is not None


def log_encoder_mismatch(store: Path) -> None:
    """Log a hint if the images of `store` come from a dual encoder, and its token states from another model."""
    text_index, tower_extractor = Index.read(store / "text"), find_dual_extractor(store)
    if (
        tower_extractor
        and text_index.extractor
        and text_index.shards
        and not text_index.provisional
        and text_index.extractor.fingerprint != tower_extractor.fingerprint
    ):
        log.info(
            f"The captions of {store} are encoded by {text_index.extractor.weights}, so it cannot score without "
            f"training. For the images' own text tower, move {store / 'text'} away and run extract-text with no "
            "--encoder."
        )
