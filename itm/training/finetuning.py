"""Loads the tails that a run fine-tunes, and caches the output of the frozen layers before them."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itm.config import Overrides, build_settings
from itm.device import DeviceConfig
from itm.errors import ItmError, format_list
from itm.extract.layers import load_layer_weights
from itm.match import CaptionBatch, ImageBatch
from itm.progress import create_progress_bar, log
from itm.runs.config import MemberConfig, RunConfig, TrainSettings, select_section
from itm.runs.encoders import Encoders
from itm.runs.features import FeatureReader, as_caption_batch
from itm.runs.finetuned_features import iterate_prepared_batches
from itm.runs.model import Model
from itm.store.dataset import Dataset, Split
from itm.store.image_files import require_image_file
from itm.store.shard import to_half
from itm.training.tails import BACKBONE_HINT, ImageTail, TextTail

FINETUNABLE_KINDS = {"image": "grid", "text": "bert"}
CAPTION_CHUNK_SIZE = 4096  # The captions that are grouped by length together.


def check_finetuning(members: Sequence[MemberConfig], overrides: Overrides, dataset: Dataset) -> None:
    """Raise if `members` cannot fine-tune the extractors of `dataset`. Adapters' request is only in `overrides`."""
    settings = members[0].training or build_settings(TrainSettings, *select_section([overrides], "training"))
    for modality, layer_count in settings.finetuned_layer_counts.items():
        extractor = (dataset.images if modality == "image" else dataset.text).index.extractor
        if modality == "text" and settings.text == "bigru":
            problem = "text=bigru has no pretrained layers, and is always trained. Remove one of the two settings."
        elif extractor and extractor.imported:
            problem = f"{dataset.path} has imported features, whose network is unknown. {BACKBONE_HINT}"
        elif extractor and extractor.kind != (kind := FINETUNABLE_KINDS[modality]):
            problem = f"it trains the extractor {kind}, and {dataset.path} has {extractor.kind}. {BACKBONE_HINT}"
        elif len(members) > 1:
            problem = (
                f"the members {format_list([member.name for member in members])} share one backbone. Train each with "
                "its own --model and --out, and pass all of the runs to `itm evaluate`."
            )
        else:
            continue
        raise ItmError(f"{modality}_finetune_layers={layer_count} cannot be used: {problem}")


def load_tails(
    config: RunConfig, dataset: Dataset, splits: Sequence[Split], parent: Model | None, hardware: DeviceConfig
) -> nn.ModuleDict:
    """Return the tails of `config` by modality, with the weights of `parent`. Raise if they cannot be trained."""
    tails, layer_counts = nn.ModuleDict(), config.finetuned_layer_counts
    encoders = Encoders(config.images, config.text, hardware, dataset.path)
    if "image" in layer_counts:
        for name in (name for split in splits for name in split.images):
            require_image_file(dataset.images, name)
        tails["image"] = ImageTail(encoders.detector, layer_counts["image"])
    if "text" in layer_counts:
        tails["text"] = TextTail(encoders.text_encoder, layer_counts["text"])
    for modality, tail in tails.items():
        assert isinstance(tail, ImageTail | TextTail)
        tail.check_features()
        if parent and parent.encoders.is_finetuned(modality):
            load_layer_weights(tail.extractor.model, parent.encoders.get_layer_weights(modality), parent.path)
    return tails


class ArrayFile:
    """Float16 matrices by key, in a file without a name. The system deletes it when the process ends."""

    def __init__(self, directory: Path) -> None:
        self._file, self._lock = tempfile.TemporaryFile(dir=directory), threading.Lock()  # noqa: SIM115
        self._entries: dict[str, tuple[int, tuple[int, ...]]] = {}  # The offset and the shape.
        weakref.finalize(self, self._file.close)

    def append(self, key: str, tensor: Tensor) -> None:
        self._entries[key] = self._file.seek(0, 2), tuple(tensor.shape)
        self._file.write(to_half(tensor.numpy(), key).tobytes())

    def read(self, key: str) -> np.ndarray:
        offset, shape = self._entries[key]
        array = np.empty(shape, np.float16)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array.data)
        return array


@dataclass(frozen=True, kw_only=True)
class TailInputReader(FeatureReader):
    """Reads the inputs of `tails` for the rows of `splits`, from a temporary file in `directory`."""

    tails: Any  # An `nn.ModuleDict`.
    splits: Sequence[Split]
    directory: Path

    def read_images(self, names: Sequence[str]) -> ImageBatch:
        images = super().read_images(names)
        if "image" not in self.tails:
            return images
        return replace(images, hidden_states=torch.from_numpy(np.stack(list(map(self._files["image"].read, names)))))

    def read_captions(self, texts: Sequence[str]) -> CaptionBatch:
        if "text" not in self.tails:
            return super().read_captions(texts)
        return as_caption_batch(texts, list(map(self._files["text"].read, texts)))

    def fill_cache(self) -> None:
        """Run the frozen layers now, instead of at the first read."""
        self._files  # noqa: B018

    @cached_property
    def _files(self) -> dict[str, ArrayFile]:
        """The batches depend only on the splits, so a resumed run computes the same values."""
        return {modality: self._write_file(modality) for modality in self.tails}

    def _write_file(self, modality: str) -> ArrayFile:
        is_image, file = modality == "image", ArrayFile(self.directory)
        keys_by_split = (split.images if is_image else split.captions + split.wrong_captions for split in self.splits)
        keys = list(dict.fromkeys(key for split_keys in keys_by_split for key in split_keys))
        with create_progress_bar("Frozen layers", len(keys), "images" if is_image else "captions") as bar:
            for index, (key, tensor) in enumerate((self._compute_images if is_image else self._compute_texts)(keys)):
                if index == 0:
                    token_count = len(keys) * len(tensor) if is_image else sum(map(self.get_token_count, keys))
                    self._check_free_space(modality, 2 * token_count * tensor.shape[1])
                file.append(key, tensor)
                bar.update()
        return file

    def _check_free_space(self, modality: str, byte_count: int) -> None:
        if byte_count > (free_byte_count := shutil.disk_usage(self.directory).free):
            raise ItmError(
                f"{modality}_finetune_layers needs {byte_count / 1e9:.1f} GB of temporary space in {self.directory}, "
                f"which has {free_byte_count / 1e9:.1f} GB. Free some space, or choose an --out on another disk."
            )
        log.info(f"Caching the frozen {modality} layers' output: {byte_count / 1e9:.2f} GB, until this command ends")

    def _compute_images(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        tail = self.tails["image"]
        batches = iterate_prepared_batches(tail.extractor, self.dataset.images, names)
        return zip(names, (row for batch in batches for row in tail.compute_inputs(batch).cpu()), strict=True)

    def _compute_texts(self, texts: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        for chunk in batched(texts, CAPTION_CHUNK_SIZE):
            yield from self.tails["text"].compute_inputs(chunk)


@dataclass(frozen=True, kw_only=True)
class TailOutputReader(FeatureReader):
    """Reads the features that the tails give with their current weights, as evaluation will compute them."""

    is_constant = False

    inputs: TailInputReader
    hardware: DeviceConfig

    def read_images(self, names: Sequence[str]) -> ImageBatch:
        images = self.inputs.read_images(names)
        if "image" not in self.inputs.tails:
            return images
        return replace(images, features=self._run_tail("image", images).features.half().cpu(), hidden_states=None)

    def read_captions(self, texts: Sequence[str]) -> CaptionBatch:
        captions = self.inputs.read_captions(texts)
        if "text" not in self.inputs.tails:
            return captions
        return replace(captions, tokens=self._run_tail("text", captions).tokens.half().cpu())

    @torch.no_grad()
    def _run_tail[Batch: ImageBatch | CaptionBatch](self, modality: str, batch: Batch) -> Batch:
        with self.hardware.with_float32().autocast():
            output: Batch = self.inputs.tails[modality].eval()(batch.to(self.hardware.device))
        return output
