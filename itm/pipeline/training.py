"""Stage 3: trains a run on a store."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from itm.config import Overrides, build_settings, flatten_sections
from itm.device import DeviceConfig, select_device
from itm.distributed import ProcessGroup
from itm.errors import ItmError, format_count
from itm.extract.vocabulary import Vocabulary
from itm.files.outputs import check_output_directory
from itm.files.reading import compute_sha256
from itm.progress import log
from itm.runs.config import PluginRecord, RunConfig
from itm.runs.encoders import Encoders
from itm.runs.features import FeatureReader
from itm.runs.model import Model, check_store, get_dual_extractor
from itm.runs.plugins import inspect_plugins, report_changed_plugins
from itm.runs.run import Run
from itm.runs.training_data import compute_data_fingerprint, find_validation_samples
from itm.store import Location
from itm.store.dataset import Dataset, Split
from itm.training.configuration import JobSettings, check_keys_are_used, choose_model_and_recipe, resolve_members
from itm.training.features import StoredFeatures
from itm.training.finetuning import TailInputReader, TailOutputReader, check_finetuning, load_tails
from itm.training.job import TrainingJob
from itm.training.keywords import build_keyword_tasks
from itm.training.metrics_log import Callback, summarize_training
from itm.training.plan import (
    RunMismatchError,
    archive_run,
    get_input_spec,
    read_training_splits,
    resume_config,
    sample_validation_split,
)
from itm.training.presets import DataSummary
from itm.training.validation import Validation


def train(
    store: str | Path,
    out: str | Path,
    *,
    model: str | None = None,
    recipe: str | None = None,
    init: str | Path | None = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    allow_missing: bool = False,
    keep_existing: bool = False,
    device: str | None = None,
    precision: str = "auto",
    settings: Overrides | None = None,
    callback: Callback | None = None,
) -> dict[str, Any]:
    """Train the run `out` on `store`, or resume it. `callback` receives each record of `metrics.jsonl`.

    The default is the fast recipe without a head on a dual encoder's store, and otherwise DMRSN by the paper recipe.
    With `keep_existing`, a run at `out` that this call cannot resume is renamed, and a new one is trained.
    """
    run, dataset, hardware = Run(Path(out)), Dataset(store), select_device(device, precision)
    check_output_directory(run.path, "run", "run.json")
    overrides = flatten_sections(settings or {}) | ({} if epochs is None else {"epochs": epochs})
    job_settings, parent = build_settings(JobSettings, overrides), _open_parent(init)
    if parent and parent.path.resolve() == run.path.resolve():
        raise ItmError(f"--init and --out are both {run.path}. Choose a new --out, or omit --init to resume.")
    train_split, full_val = read_training_splits(dataset, allow_missing)
    process_group = ProcessGroup.join(hardware)
    plan = partial(
        _plan_run, run, dataset, train_split, full_val, parent, model, recipe, overrides, seed, precision, hardware
    )
    config, vocabulary, val, tails = _plan_or_archive(plan, run, keep_existing, process_group)

    reader, tail_inputs = FeatureReader(dataset, vocabulary), None
    if tails:
        splits = list(filter(None, (train_split, val)))
        tail_inputs = TailInputReader(dataset, vocabulary, tails=tails, splits=splits, directory=run.path)
        reader = TailOutputReader(dataset, vocabulary, inputs=tail_inputs, hardware=hardware)
    with process_group.lock(run.path):
        seen_digests = set(map(dataset.images.get_digest, train_split.images)) | (
            parent.read_seen_digests() if parent else set()
        )
        process_group.run_on_main_process(partial(_write_run, run, config, vocabulary, seen_digests, plan))
        sizes = (
            f"{format_count(len(train_split.images), 'image')} and {format_count(len(train_split.captions), 'caption')}"
        )
        log.info(f"Training {config.model} by the {config.recipe} recipe on {sizes}, on {hardware}")
        train_keywords, val_keywords = None, None
        if val and _has_dual_encoder_adapters(config):
            encoders = Encoders(config.images, config.text, hardware, dataset.path)
            train_keywords, val_keywords = process_group.run_on_main_process(
                partial(build_keyword_tasks, train_split, val, encoders, reader)
            )
        validation = Validation(val, reader, hardware, val_keywords) if val else None
        features = StoredFeatures(reader, train_split)
        job = TrainingJob(
            run,
            config,
            parent,
            features,
            train_keywords,
            validation,
            hardware,
            process_group,
            job_settings,
            callback,
            tail_inputs,
        )
        progress = [job.train_member(member, max_steps) for member in config.members]
        return process_group.run_on_main_process(lambda: summarize_training(run, progress))


class _Plan(NamedTuple):
    config: RunConfig
    vocabulary: Vocabulary | None
    val: Split | None  # The validation sample.
    tails: nn.ModuleDict  # The fine-tuned layers, by modality.


def _plan_run(
    run: Run,
    dataset: Dataset,
    train_split: Split,
    full_val: Split | None,
    parent: Model | None,
    model: str | None,
    recipe: str | None,
    overrides: Overrides,
    seed: int,
    precision: str,
    hardware: DeviceConfig,
    stored: RunConfig | None,
) -> _Plan:
    """Return the plan of a new run, or of resuming the run whose configuration is `stored`."""
    is_dual, parent_config = get_dual_extractor(dataset) is not None, parent.config if parent else None
    model, recipe = choose_model_and_recipe(model, recipe, is_dual, overrides, parent, stored)
    data = DataSummary(len(train_split.images), len(train_split.captions), dataset.images.has_boxes, is_dual)
    members, departures = resolve_members(model, recipe, data, overrides, parent_config)
    check_finetuning(members, overrides, dataset)
    if not stored or stored.departures is not None:  # An earlier release may have accepted keys that have no effect.
        check_keys_are_used([key for key in overrides if not (stored and key in (stored.departures or ()))], members)
    parent_digests = parent.read_seen_digests() if parent else set()
    samples = (
        find_validation_samples(dataset, train_split, full_val, parent_digests, stored.data)
        if stored and stored.data
        else []
    )
    val = samples[0] if samples else sample_validation_split(dataset, full_val, parent_digests)
    vocabulary = None
    if members[0].training and members[0].training.text == "bigru":
        vocabulary = (
            parent.vocabulary if parent else Vocabulary.from_captions(train_split.captions + train_split.wrong_captions)
        )
    else:
        splits = filter(None, (train_split, val))
        dataset.require_token_states([text for split in splits for text in split.captions + split.wrong_captions])
    if parent:
        check_store(parent.config, dataset, parent.path)
    assert dataset.images.index.extractor is not None
    config = RunConfig(
        model=model,
        recipe=recipe,
        members=members,
        inputs=get_input_spec(dataset, vocabulary, members, parent_config),
        images=dataset.images.index.extractor,
        text=None if vocabulary else dataset.text.index.extractor,
        seed=seed,
        init=_hash_weights(parent) if parent else None,
        data=compute_data_fingerprint(dataset, train_split, val),
        precision=precision,
        store=Location.from_path(dataset.path, run.path),
        store_id=dataset.id,
        parent=parent.path.resolve().name if parent else None,
        departures=departures,
    )
    if val is None and _has_dual_encoder_adapters(config):
        raise ItmError(
            f"{dataset.path} has no val split of unseen images, and only that can show where training beats the "
            "zero-shot score. Add one with `extract-text --split val=LIST`."
        )
    config = resume_config(run, stored, config, overrides) if stored else config
    tails = load_tails(config, dataset, list(filter(None, (train_split, val))), parent, hardware)
    return _Plan(config, vocabulary, val, tails)


def _plan_or_archive(
    plan: Callable[[RunConfig | None], _Plan], run: Run, keep_existing: bool, process_group: ProcessGroup
) -> _Plan:
    stored = process_group.run_on_main_process(lambda: run.read_config() if run.exists() else None)
    try:
        return plan(stored)
    except RunMismatchError:
        if not keep_existing:
            raise
    new_plan = plan(None)
    with process_group.lock(run.path):
        process_group.run_on_main_process(partial(archive_run, run))
    return new_plan


def _write_run(
    run: Run,
    config: RunConfig,
    vocabulary: Vocabulary | None,
    seen_digests: set[str],
    plan: Callable[[RunConfig], _Plan],
) -> None:
    if run.exists() and (stored := run.read_config()) != config:  # Another command may have started it meanwhile.
        config = plan(stored).config
    config = replace(config, plugins=_update_plugin_records(run, config))
    run.write_config(config, vocabulary.words if vocabulary else None)
    run.write_seen_digests(seen_digests)


def _update_plugin_records(run: Run, config: RunConfig) -> list[PluginRecord]:
    """Return the records of all plug-in code that has trained `run`, or is about to. Warn if that code has changed."""
    if not any(run.get_last_path(m.name).is_file() or run.get_best_path(m.name).is_file() for m in config.members):
        return inspect_plugins(config)
    stored = run.read_config()
    if stored.members == config.members and not run.describe_unfinished():
        report_changed_plugins(stored.plugins, run.path, "Training has finished, and is not repeated.")
        return stored.plugins
    report_changed_plugins(stored.plugins, run.path, "Training resumes from weights that the earlier code produced.")
    return list(dict.fromkeys([*stored.plugins, *inspect_plugins(config)]))


def _has_dual_encoder_adapters(config: RunConfig) -> bool:
    return bool(config.inputs.pooled_width) and config.recipe == "fast"


def _open_parent(init: str | Path | None) -> Model | None:
    parent = Model(init, select_device("cpu")) if init else None
    if parent and not parent.run:
        raise ItmError(f"{init} is a store, and --init takes a run. Training on a dual encoder starts from it anyway.")
    return parent


def _hash_weights(model: Model) -> str:
    return "+".join(compute_sha256(Run(model.path).find_weights_path(name))[:16] for name in model.members)
