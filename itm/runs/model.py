"""A run, or a dual encoder's store, as a model. Evaluation, search, explanations and the Python API all start here."""

import hashlib
import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from itm.config import Overrides, build_settings, to_json_dict
from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.vocabulary import Vocabulary
from itm.match import InputSpec
from itm.match.score.factory import TermWeights
from itm.match.score.weighted_sum import ZERO_SHOT, WeightedSum
from itm.progress import log, suppress_warnings
from itm.runs.config import MemberConfig, RunConfig
from itm.runs.encoders import Encoders
from itm.runs.features import FeatureReader
from itm.runs.finetuned_features import FileFinder, FinetunedReader
from itm.runs.overrides import apply_overrides, check_override_keys
from itm.runs.paths import resolve_model_path
from itm.runs.plugins import report_changed_plugins
from itm.runs.run import FINETUNED_PREFIX, Run, load_weights
from itm.runs.scorer import Scorer
from itm.runs.training_data import find_validation_samples
from itm.store import Extractor, ImageReader, Index, Location, is_store
from itm.store.dataset import Dataset
from itm.store.defaults import find_dual_extractor


def is_training_store(run: Run, config: RunConfig, path: Path) -> bool:
    """Return whether `path` is the store of `run`, by its id. Format 1 has none, so its images are compared."""
    if not is_store(path):
        return False
    if config.store_id:
        return Dataset(path).id == config.store_id
    return _contains_training_images(run, ImageReader(path))


def _contains_training_images(run: Run, images: ImageReader) -> bool:
    seen = run.read_seen_digests()
    return 2 * len(seen & set(map(images.get_digest, images.names))) > min(len(seen), len(images.names))


def check_store(config: RunConfig, dataset: Dataset, run: Path) -> None:
    """Raise unless `dataset` has the kind of features that `config` was trained on."""
    index, inputs = dataset.images.index, config.inputs
    expected, actual = config.images, index.extractor
    assert actual is not None
    unnamed = expected.imported and actual.imported and None in (expected.fingerprint, actual.fingerprint)
    if expected != actual and not unnamed:
        raise ItmError(
            f"{run} was made for {expected}, and {dataset.path} contains {actual}. "
            "Its scores would mean nothing: use a store made in the same way."
        )
    if index.shape != [inputs.regions, inputs.region_width]:
        raise ItmError(
            f"{run} takes {inputs.regions} x {inputs.region_width} features, "
            f"and {dataset.path} contains {index.shape[0]} x {index.shape[1]}. Use the features that it was trained on."
        )
    if inputs.boxes and not dataset.images.has_boxes:
        raise ItmError(f"{run} was trained with boxes, and {dataset.path} has none. Import them with the features.")
    if unnamed and not _contains_training_images(Run(run), dataset.images):
        if config.store_id == dataset.id:
            raise ItmError(
                f"Other features have replaced those of {dataset.path} that {run} was trained on. Train again."
            )
        log.warning(
            f"Only the shapes show that {run} fits {dataset.path}: nothing records what made imported features."
        )
    if config.text and dataset.text.shards and config.text != dataset.text.index.extractor:
        raise ItmError(
            f"{run} was made for {config.text}, and {dataset.path} contains {dataset.text.index.extractor}. "
            "Use a store made with the same --encoder and settings."
        )


def get_dual_extractor(dataset: Dataset) -> Extractor | None:
    """Return the image extractor of `dataset` if it is a dual encoder, and no other model encoded the captions."""
    extractor, text = find_dual_extractor(dataset.path), Index.read(dataset.path / "text")
    return extractor if not text.shards or text.extractor == extractor else None


def _build_zero_shot_config(store: Path) -> RunConfig:
    """Describe the dual encoder's `store` as a run without weights."""
    dataset = Dataset(store)
    extractor = dataset.images.index.extractor
    if extractor is None or not dataset.images.pooled_width:
        raise ItmError(
            f"{store} is a store of {extractor}, which cannot score without training. "
            f"Run `itm train {store} --out RUN` and give that run, or extract with --detector siglip."
        )
    regions, width = dataset.images.index.shape
    inputs = InputSpec(regions, width, boxes=False, pooled_width=dataset.images.pooled_width)
    members = [MemberConfig(ZERO_SHOT, terms=TermWeights())]
    return RunConfig(
        ZERO_SHOT, ZERO_SHOT, members, inputs, extractor, extractor, store=Location.from_path(store, store)
    )


class Model:
    """A run, or a dual encoder's store as it is, ready to encode and score. `settings` override stored ones."""

    def __init__(self, path: str | Path, hardware: DeviceConfig, settings: Overrides | None = None) -> None:
        self.path, self.hardware, self.settings = resolve_model_path(path), hardware, dict(settings or {})
        self.run = None if is_store(self.path) else Run(self.path)
        self.config = self.run.read_config() if self.run else _build_zero_shot_config(self.path)
        self.changed_plugins = report_changed_plugins(self.config.plugins, self.path, "Results may differ.")
        self.vocabulary = Vocabulary(self.run.read_vocabulary()) if self.run and not self.config.text else None
        self.encoders = Encoders(self.config.images, self.config.text, hardware, self.path)
        self.steps: dict[str, int | None] = {}  # The training step of each member's weights.
        self._saved: dict[str, dict[str, Tensor]] = {}  # Each member's state dict, without `settings`.
        check_override_keys(self.settings, self.config.members)
        self.members = {member.name: self._load_member(member) for member in self.config.members}
        [first, *others] = self.members.values()
        self.scorer = Scorer(WeightedSum.from_members(self.members) if others else first, hardware)

    def _load_member(self, member: MemberConfig) -> WeightedSum:
        if self.run:
            weights, self.encoders.finetuned_weights, self.steps[member.name] = self.run.read_weights(member)
            if not all(map(self.encoders.is_finetuned, self.config.finetuned_layer_counts)):
                raise ItmError(
                    f"The weights of {self.path} are missing its fine-tuned layers. Restore them from a copy."
                )
            overridden = apply_overrides(member, self.settings)
            model = overridden.build_model(self.config.inputs, weights.keys())
            try:
                load_weights(model.stored_module, weights, self.path / member.name)
            except ItmError as error:
                if overridden == member:
                    raise
                assignments = " ".join(f"--set {key}={value}" for key, value in self.settings.items())
                raise ItmError(
                    f"{assignments} changes the names or shapes of the weights of {self.path}. "
                    "Remove that setting, or train a new run with it."
                ) from error
        else:
            model = member.build_model(self.config.inputs).prune_inactive_terms()
        self._saved[member.name] = model.stored_module.state_dict()
        if member.terms:
            model.override_weights(
                member.get_weight_overrides() | build_settings(TermWeights, self.settings).get_overrides()
            )
        return model.prune_inactive_terms().to(self.hardware.device).requires_grad_(False)

    def get_checkpoint_tensors(self, member_name: str) -> dict[str, Tensor]:
        """Return the tensors that scoring needs of the checkpoint of `member_name`."""
        finetuned = {FINETUNED_PREFIX + key: tensor for key, tensor in self.encoders.finetuned_weights.items()}
        return self.members[member_name].stored_module.state_dict() | finetuned

    @cached_property
    def weights_hash(self) -> str:
        """The hash of the loaded weights, since training may have replaced their files. It excludes `settings`."""
        text = self.config.text
        words = self.vocabulary.words if self.vocabulary else text and [text.fingerprint, text.settings]
        images = [self.config.images.fingerprint, self.config.images.settings]
        digest = hashlib.sha256(json.dumps([to_json_dict(self.config.members), images, words]).encode())
        states = *self._saved.values(), self.encoders.finetuned_weights
        for tensor in (tensor for state in states for tensor in state.values()):
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @property
    def titles(self) -> dict[str, str]:
        """The display name of each member, which names only the active terms."""
        titles = {name: member.get_title(name) for name, member in self.members.items()}
        untrained = [name for name, step in self.steps.items() if step == 0 and not self.config.init]
        return titles | {name: f"untrained {name}" for name in untrained if "head_weight" in self.weights[name]}

    @property
    def name(self) -> str:
        if all(name == title for name, title in self.titles.items()):
            return self.config.model
        return " + ".join(dict.fromkeys(self.titles.values()))

    @property
    def weights(self) -> dict[str, dict[str, float]]:
        """The weights of each member's active terms."""
        return {name: member.get_weight_settings() for name, member in self.members.items()}

    def load_baselines(self, store: Path) -> dict[str, "Model"]:
        """Return the baseline models by label. The first is the one that training started from."""
        baselines = {}
        if self.run and self.config.inputs.pooled_width:
            baselines[ZERO_SHOT] = Model(store, self.hardware)
        if any(
            "head_weight" in weights and weights.keys() - {"head_weight", "hub_weight"}
            for weights in self.weights.values()
        ):
            with suppress_warnings():  # Loading this model has already logged them.
                baselines["without the head"] = Model(self.path, self.hardware, self.settings | {"head_weight": 0})
        return baselines

    def read_seen_digests(self) -> set[str]:
        """Return the digests of the training images."""
        return self.run.read_seen_digests() if self.run else set()

    def get_non_default_settings(self) -> dict[str, Any]:
        """Return the settings that differ from the recipe and have an effect."""
        if self.config.departures is None:
            return {"settings": "unchecked (format 1)"} | self.settings
        members = self.config.members
        used_keys = {"extended_from", "warmup_epochs"}.union(*(member.to_flat_dict() for member in members))
        departures = {key: value for key, value in self.config.departures.items() if key in used_keys} | self.settings
        return departures | ({"changed_plugins": ", ".join(self.changed_plugins)} if self.changed_plugins else {})

    def has_training_data_changed(self, dataset: Dataset) -> bool:
        """Return whether `dataset` is this run's store, and its `train` or `val` changed after training began."""
        if not (self.run and self.config.data) or self.config.store_id not in (None, dataset.id):
            return False
        try:
            with suppress_warnings():
                train = dataset.split("train", True)
                val = dataset.split("val", True) if "val" in dataset.table.splits else None
        except ItmError:  # The split is empty.
            return self.config.store_id is not None
        is_changed = not find_validation_samples(dataset, train, val, self.read_seen_digests(), self.config.data)
        return is_changed and is_training_store(self.run, self.config, dataset.path)

    def describe_unfinished(self) -> str | None:
        """Describe the progress of training, or return None if it has finished."""
        return self.run.describe_unfinished() if self.run else None

    def find_training_store(self) -> Path:
        """Return the store that the run was trained on. Raise if its recorded path has no store with that id."""
        location = self.config.store
        if self.run is None:
            return self.path
        if location is None:
            raise ItmError(f"{self.path} was imported or packed, and has no store. Point to one with --store.")
        hints = location.list_candidates(self.path)
        if store := next((path for path in hints if is_training_store(self.run, self.config, path)), None):
            return store
        mismatch = "".join(f", and {path} is another store" for path in hints[:1] if is_store(path))
        raise ItmError(
            f"{self.path}: its store is no longer at {location.absolute}{mismatch}. Point to one with --store."
        )

    def open_reader(self, dataset: Dataset, stored_text: bool = True) -> FeatureReader:
        """Check `dataset`, and return its reader. Without `stored_text`, its text encoder is not checked."""
        check_store(self.config if stored_text else replace(self.config, text=None), dataset, self.path)
        self.encoders.register_store(dataset)
        return self.build_reader(dataset)

    def build_reader(self, dataset: Dataset, find_file: FileFinder | None = None) -> FeatureReader:
        """Return the reader of this model's features for `dataset`, which `reader` must have checked.

        With fine-tuned image layers, it reads image files. `find_file` locates those that have left their source.
        """
        if not self.config.finetuned_layer_counts:
            return FeatureReader(dataset, self.vocabulary)
        return FinetunedReader(dataset, self.vocabulary, encoders=self.encoders, find_file=find_file)
