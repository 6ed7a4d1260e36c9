"""Encode a store's captions with a frozen text encoder. This is the part of extract-text that imports torch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from itm.config import Overrides, build_settings, check_keys, to_json_dict
from itm.device import DeviceConfig, select_device
from itm.distributed import ProcessGroup
from itm.errors import ItmError, format_count
from itm.extract.bert import BertSettings
from itm.extract.hub import to_portable_reference
from itm.extract.registry import get_encoder_class
from itm.extract.text import TextEncoder, encoder_kind
from itm.files.locking import DirectoryLockedError
from itm.progress import log
from itm.runs.encoders import Encoders
from itm.runs.features import FeatureReader
from itm.runs.run import Run
from itm.runs.training_data import MAX_VALIDATION_IMAGES, subsample_uniformly
from itm.search import cache_caption_encodings
from itm.store import Extractor, TextWriter
from itm.store.dataset import Dataset
from itm.store.defaults import (
    choose_encoder,
    find_dual_extractor,
    is_provisional,
    log_encoder_mismatch,
    needs_text_tower,
)
from itm.store.extraction import encode_captions
from itm.store.splits import update_splits
from itm.training.keywords import build_keyword_tasks

NO_ENCODER = "none"


@dataclass(frozen=True)
class TextJob:
    """The settings that do not affect the features."""

    shard_size: int = 4096  # Captions in each shard. A killed job repeats at most this many.

    def __post_init__(self) -> None:
        if not 1 <= self.shard_size <= 65536:
            raise ValueError(f"shard_size must be in [1, 65536], got {self.shard_size}")


def update_tables_and_encode(
    store: Path,
    update_tables: Callable[[TextWriter], None],
    encoder_name: str | None,
    run: str | Path | None,
    device: str | None,
    precision: str,
    settings: Overrides,
) -> dict[str, int]:
    """Call `update_tables` under the lock of `text/`, and encode the captions that have no token states.

    Return the numbers of captions that were `encoded`, `cut` and `cached` for `run`.
    """
    job, hardware = build_settings(TextJob, settings), select_device(device, precision)
    processes = ProcessGroup.join(hardware)
    provisional = not (encoder_name or run or settings.keys() - vars(job).keys()) and is_provisional(store)
    encoder, extractor = _load_encoder(store, encoder_name, run, settings, hardware)
    counts = _encode_missing_captions(store, encoder, extractor, processes, job, provisional, update_tables)
    processes.run_on_main_process(lambda: update_splits(store))  # extract-images may have run meanwhile.
    if encoder:
        counts = replace_provisional_states(store, device, precision) or counts
    if extractor and extractor == find_dual_extractor(store):
        processes.run_on_main_process(lambda: _encode_keywords(store, extractor, hardware))
    cached_count = cache_caption_encodings(run, store, hardware) if run and processes.is_main else 0
    if cached_count:
        log.info(f"The word vectors of {format_count(cached_count, 'caption')} are in the cache of {run}")
    return counts | {"cached": cached_count}


def replace_provisional_states(store: Path, device: str | None, precision: str) -> dict[str, int]:
    """Encode the captions again with a dual encoder's text tower if they were encoded before its images existed."""
    hardware = select_device(device, precision)
    processes, counts = ProcessGroup.join(hardware), {}
    if processes.run_on_main_process(lambda: needs_text_tower(store)):
        encoder, extractor = _load_encoder(store, None, None, {}, hardware)
        with suppress(DirectoryLockedError):  # The extract-text command that holds the lock does this when it ends.
            counts = _encode_missing_captions(store, encoder, extractor, processes, TextJob())
    log_encoder_mismatch(store)
    return counts


def _encode_keywords(store: Path, text: Extractor, hardware: DeviceConfig) -> None:
    """Encode the training keywords into the store's cache, so that training need not load the dual encoder."""
    dataset = Dataset(store)
    with suppress(ItmError):  # Training reports what is missing from the store.
        training, val = (dataset.split(name, allow_missing=True) for name in ("train", "val"))
        encoders = Encoders(text, text, hardware, store)
        build_keyword_tasks(training, subsample_uniformly(val, MAX_VALIDATION_IMAGES), encoders, FeatureReader(dataset))


def _encode_missing_captions(
    store: Path,
    encoder: TextEncoder | None,
    extractor: Extractor | None,
    processes: ProcessGroup,
    job: TextJob,
    provisional: bool = False,
    update_tables: Callable[[TextWriter], None] = lambda writer: None,
) -> dict[str, int]:
    def prepare_store() -> list[str]:
        writer = TextWriter(store)
        if extractor:
            writer.set_encoder(extractor, provisional, replacing=bool(find_dual_extractor(store)))
        update_tables(writer)
        return writer.find_missing_texts() if extractor else []

    with processes.lock(store / "text"):
        missing_texts = processes.run_on_main_process(prepare_store)
        truncated_texts = encode_captions(missing_texts, encoder, store, processes, job.shard_size) if encoder else []
    if truncated_texts and encoder and extractor:
        hint = " A new store with --set max_tokens=N keeps more." if "max_tokens" in extractor.settings else ""
        log.warning(
            f"{format_count(len(truncated_texts), 'caption')} truncated at max_tokens={encoder.max_tokens}, such as "
            f"{truncated_texts[0][:60]!r}...{hint}"
        )
    return {"encoded": len(missing_texts), "cut": len(truncated_texts)}


def _load_encoder(
    store: Path, name: str | None, run: str | Path | None, settings: Overrides, hardware: DeviceConfig
) -> tuple[TextEncoder, Extractor] | tuple[None, None]:
    """Load the encoder `name`, by default that of `run` or of `store`. For `NO_ENCODER`, return None twice."""
    default, reason = (Run(Path(run)).read_config().text, "the run's") if run else choose_encoder(store)
    weights = str(name or (default.weights if default else NO_ENCODER))
    if weights == NO_ENCODER:
        check_keys(settings, TextJob, BertSettings)
        return None, None
    revision = default.revision if default and not default.has_other_weights(weights) else None
    kind = encoder_kind(weights, revision)
    cls = get_encoder_class(kind)
    check_keys(settings, TextJob, cls.Settings)
    encoder_settings: Any = build_settings(cls.Settings, default.settings if default else {}, settings)
    log.info(f"Encoding with {weights} ({'as requested' if name else reason}) on {hardware}")
    encoder = cls(weights, encoder_settings, hardware, revision)
    return encoder, Extractor(
        kind, encoder.fingerprint, to_json_dict(encoder_settings), to_portable_reference(weights), encoder.revision
    )
