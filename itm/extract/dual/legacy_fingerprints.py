"""The ways in which formats 1 and 2 misread a dual encoder. `itm.extract.legacy_fingerprints` says why they matter."""

from collections.abc import Sequence

import torch
from PIL import Image
from tokenizers import Tokenizer

from itm.errors import ItmError
from itm.extract.dual.model_spec import ResizeConfig, VisionSpec
from itm.extract.dual.transformers_backend import TransformersText
from itm.extract.hub import Snapshot, compute_files_fingerprint, list_weight_files
from itm.extract.legacy_fingerprints import (
    add_normalization,
    extend_fingerprint,
    read_legacy_image_settings,
    read_legacy_normalization,
)
from itm.extract.model_loading import read_tensors
from itm.extract.text_normalization import normalize_caption
from itm.files.reading import read_json


def compute_dual_fingerprint(
    snapshot: Snapshot, vision: VisionSpec | None, text: TransformersText | None, sample_texts: Sequence[str]
) -> str:
    """Return the hash of the weights in `snapshot`, extended by each part that the legacy reader misread."""
    was_misread = _has_misread_weights(snapshot)
    fingerprint = compute_files_fingerprint(list_weight_files(snapshot.path)) if was_misread else snapshot.fingerprint
    if vision:
        fingerprint = add_normalization(fingerprint, vision.normalization, read_legacy_normalization(snapshot))
        if vision.resize_config != _read_legacy_resize_config(snapshot, vision.architecture.is_clip):
            fingerprint = extend_fingerprint(fingerprint, list(vars(vision.resize_config).values()))
    if text and _has_misread_tokenizer(snapshot, text, sample_texts):
        fingerprint = extend_fingerprint(fingerprint, "tokenizer")
    return fingerprint


def _has_misread_weights(snapshot: Snapshot) -> bool:
    """The legacy reader loaded every file whose name matched the weights' pattern, and the last one prevailed."""
    if snapshot.fingerprinted_files == (paths := list_weight_files(snapshot.path)):
        return False
    tensors = read_tensors(paths)
    try:
        legacy_tensors = read_tensors(snapshot.fingerprinted_files)
    except ItmError:
        return True
    return not all(torch.equal(tensor, legacy_tensors[key]) for key, tensor in tensors.items())


def _read_legacy_resize_config(snapshot: Snapshot, is_clip: bool) -> ResizeConfig:
    settings = read_legacy_image_settings(snapshot)
    size = (settings.get("crop_size") if is_clip else None) or settings.get("size") or 0
    side = size if isinstance(size, int) else size.get("height") or size.get("shortest_edge")
    return ResizeConfig(side, is_clip, side, settings.get("resample", Image.Resampling.BICUBIC))


def _has_misread_tokenizer(snapshot: Snapshot, reference: TransformersText, sample_texts: Sequence[str]) -> bool:
    """The legacy reader used tokenizer.json unchanged. transformers takes only its vocabulary for a known class."""
    tokenizer_path, config_path = snapshot.path / "tokenizer.json", snapshot.path / "tokenizer_config.json"
    try:
        tokenizer, pad_token = Tokenizer.from_file(str(tokenizer_path)), read_json(config_path)["pad_token"]
        pad_id = tokenizer.token_to_id(pad_token["content"] if isinstance(pad_token, dict) else pad_token)
    except (
        Exception
    ):  # tokenizers raises plain exceptions. The legacy reader rejected such a model, so it has no store.
        return False
    tokenizer.no_padding()
    tokenizer.enable_truncation(reference.max_tokens)
    texts = [normalize_caption(text, lower=True) for text in sample_texts]
    pairs = zip(tokenizer.encode_batch(texts), reference.tokenize(texts), strict=True)
    return reference.pad_id not in (None, pad_id) or any(legacy.ids != expected.ids for legacy, expected in pairs)
