"""Trains each member of a run, from its initial weights to its last checkpoint."""

import time
import zlib
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.match import Loss, Matcher
from itm.match.score.weighted_sum import WeightedSum
from itm.runs.config import MemberConfig, RunConfig, TrainSettings
from itm.runs.features import FeatureReader
from itm.runs.model import Model
from itm.runs.run import LOSS_PREFIX, Run, load_weights, read_checkpoint, write_tensors
from itm.training.configuration import JobSettings
from itm.training.cuda_graphs import GraphTrainer
from itm.training.features import FeatureSource, StoredFeatures, move_features_if_they_fit
from itm.training.finetuning import TailInputReader
from itm.training.keywords import KeywordTask
from itm.training.loop import Initialization, TrainingLoop, seed_generators
from itm.training.metrics_log import Callback, MetricsLog, build_validation_record
from itm.training.objective import Objective
from itm.training.presets import ADAPTER_LOSS_SETTINGS
from itm.training.sampler import Sampler
from itm.training.tails import FinetunedMatcher
from itm.training.term_trainer import TermTrainer
from itm.training.trainer import Trainer
from itm.training.validation import Validation

MIN_COMPILED_STEPS = 10_000  # Compiling takes up to a minute, and saves several milliseconds per step.


@dataclass
class TrainingJob:
    run: Run
    config: RunConfig
    parent: Model | None
    features: StoredFeatures  # Of the `train` split.
    keywords: KeywordTask | None  # Of the `train` split.
    validation: Validation | None
    hardware: DeviceConfig
    process_group: ProcessGroup
    settings: JobSettings
    callback: Callback | None
    tail_inputs: TailInputReader | None = None  # If the run fine-tunes. `features` then come from its tails.

    def train_member(self, member: MemberConfig, max_steps: int | None) -> dict[str, Any]:
        """Start or resume `member`, and return its progress."""
        seed_generators(self.hardware.device, self.config.seed, member.name)
        group = self.process_group
        stored_keys = group.run_on_main_process(partial(self._read_checkpoint_keys, member))
        model, loss = member.build_model(self.config.inputs, stored_keys), self._build_loss(member)
        if member.training is None:
            return group.run_on_main_process(partial(self._train_adapters, member, model, loss))
        term_trainer, matcher = self._build_term_trainer(member, model), model.get_trainable_matcher()
        if self.tail_inputs:
            matcher = FinetunedMatcher(matcher, self.tail_inputs.tails)
        uses_graphs = self.hardware.device.type == "cuda" and group.world_size == 1
        # Members that see different batches make different errors, which is what an ensemble gains from.
        seed = zlib.crc32(f"{self.config.seed} {member.name}".encode())
        sampler = Sampler(self.features, member.training, seed, group, sorts_by_length=uses_graphs)
        initialization = Initialization(term_weights=model.weights if term_trainer else None)
        if stored_keys is None:
            if self.tail_inputs:  # Otherwise the other processes would wait for the first before they begin.
                self.tail_inputs.fill_cache()
            initialization = group.run_on_main_process(partial(self._initialize_weights, member, model, loss, sampler))
        model.to(self.hardware.device)
        step_count = min(member.training.epochs * sampler.steps_per_epoch, max_steps or float("inf"))
        trainer = self._build_trainer(
            matcher, Objective(loss, member.build_miner()), member.training, uses_graphs, step_count
        )
        refit_terms = term_trainer.refit if term_trainer else None
        loop = TrainingLoop(
            self.run,
            member,
            model,
            trainer,
            sampler,
            self._get_features,
            self.validation,
            self.settings,
            refit_terms,
            self.callback,
        )
        return loop.train(max_steps, initialization)

    def _read_checkpoint_keys(self, member: MemberConfig) -> list[str] | None:
        path = self.run.get_last_path(member.name)
        return list(read_checkpoint(path, member)[0]) if path.is_file() else None

    def _build_trainer(
        self, matcher: Matcher, objective: Objective, settings: TrainSettings, uses_graphs: bool, step_count: float
    ) -> Trainer:
        arguments = matcher, objective, settings, self.hardware, self.process_group
        if not uses_graphs:
            return Trainer(*arguments)
        compiles = step_count >= MIN_COMPILED_STEPS if self.settings.compile is None else self.settings.compile
        return GraphTrainer(*arguments, compiles=compiles)

    def _get_features(self, caption_count: int) -> FeatureSource:
        """Return the features for steps that will read `caption_count` captions. Less than an epoch streams them."""
        if self.tail_inputs and caption_count > 0:
            self.tail_inputs.fill_cache()
        return self._resident_features if caption_count >= len(self.features.split.captions) else self._step_features

    @property
    def _step_features(self) -> StoredFeatures:
        return replace(self.features, reader=self.tail_inputs or self.features.reader)

    @property
    def _initial_features(self) -> StoredFeatures:
        """Tails that have their pretrained weights need not run, since they give the stored features."""
        if self.parent and self.parent.config.finetuned_layer_counts:
            return self.features
        return replace(
            self.features, reader=FeatureReader(self.features.reader.dataset, self.features.reader.vocabulary)
        )

    @cached_property
    def _resident_features(self) -> FeatureSource:
        return move_features_if_they_fit(self._step_features, self.hardware.device)

    def _build_loss(self, member: MemberConfig, *overrides: dict[str, Any]) -> Loss:
        loss, split = member.build_loss(*overrides), self.features.split
        loss.allocate_state(len(split.images), len(split.captions))
        return loss.to(self.hardware.device)

    def _train_adapters(self, member: MemberConfig, model: WeightedSum, loss: Loss) -> dict[str, Any]:
        """Train a member that has no head. This takes seconds, so an interrupted run starts again."""
        best_path, start_time = self.run.get_best_path(member.name), time.monotonic()
        if not best_path.is_file():
            assert self.validation is not None
            initialization = self._initialize_weights(member, model, loss, None)
            metrics = self.validation.compute_metrics(model, 0)
            record = build_validation_record(metrics, model.get_weight_settings(), initialization.metrics)
            with closing(MetricsLog(self.run, member.name, 0, self.callback)) as metrics_log:
                metrics_log.write({"step": 0, "epoch": 0, "seconds": round(time.monotonic() - start_time, 1), **record})
            write_tensors(
                best_path, model.prune_inactive_terms().state_dict() | loss.state_dict(prefix=LOSS_PREFIX), {}
            )
        [line] = self.run.read_metrics()
        progress = {"step": 0, "steps": 0, "best_epoch": 0, "best_rsum": line["val"]["rsum"]}
        return {"model": member.name, **progress, "seconds": line["seconds"]}

    def _initialize_weights(
        self, member: MemberConfig, model: WeightedSum, loss: Loss, sampler: Sampler | None
    ) -> Initialization:
        """Set the weights before the first step. Only the main process calls this."""
        inherited = {}
        if self.parent and (parent_member := self.parent.config.find_parent_member(member.name)):
            inherited = self.parent.members[parent_member.name].stored_module.state_dict()
        # A parent contains only its active terms, so its child may need new towers or a new head.
        if sampler and not inherited.keys() >= model.stored_module.state_dict().keys():
            model.get_trainable_matcher().prime(
                replace(sampler, stored=self._initial_features).iterate_priming_batches()
            )
        if term_trainer := self._build_term_trainer(member, model):
            has_default_temperature = not {"temperature", "loss.temperature"} & set(self.config.departures or ())
            if member.loss and member.loss.name == "infonce" and has_default_temperature:
                loss = self._build_loss(member, ADAPTER_LOSS_SETTINGS)
            return term_trainer.start(inherited, loss, self.keywords)
        if self.parent:
            load_weights(model.stored_module, inherited, self.parent.path)
        return Initialization(is_candidate=bool(inherited))

    def _build_term_trainer(self, member: MemberConfig, model: WeightedSum) -> TermTrainer | None:
        if member.terms is None:
            return None
        features, overrides = self.features, member.get_weight_overrides()
        return TermTrainer(model, overrides, features.reader, features.split, self.validation, self.hardware.device)
