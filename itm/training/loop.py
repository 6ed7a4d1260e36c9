"""The training loop of one member: steps, validation after each epoch, and checkpoints."""

import math
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from itm.errors import ItmError, format_count
from itm.match.miners import CoarseMiner
from itm.match.score.weighted_sum import WeightedSum
from itm.progress import create_progress_bar, log
from itm.runs.config import MemberConfig
from itm.runs.run import Run, load_weights, read_checkpoint, read_tensors, select_model_tensors, write_tensors
from itm.training.configuration import JobSettings
from itm.training.features import FeatureSource
from itm.training.metrics_log import Callback, MetricsLog, build_validation_record
from itm.training.sampler import Sampler
from itm.training.schedule import compute_learning_rate, describe_schedule
from itm.training.trainer import Trainer
from itm.training.validation import Validation

LOG_INTERVAL_STEPS = 20  # The host waits for the device only when it logs.
MIN_SLOW_MINUTES = 15  # A longer run on a CPU gets advice.
MAX_PLATEAU_LOGS = 10


@dataclass
class TrainState:
    """The progress of training. The field names are keys in `last.safetensors`."""

    step: int = 0
    epochs_closed: int = 0  # -1 until the initial weights have been validated, if they are a candidate.
    best_rsum: float | None = None
    best_epoch: int | None = None
    seconds: float = 0.0
    lines: int = 0  # The number of its lines in `metrics.jsonl`.
    scaler: dict[str, Any] = field(default_factory=dict)
    start_weights: dict[str, float] | None = None  # The term weights from which each epoch's fit starts.
    start_figures: dict[str, Any] | None = None
    keeps_start: bool = False


@dataclass(frozen=True)
class Initialization:
    """Describes the weights before the first step."""

    is_candidate: bool = False  # They are validated, and may be kept as the best.
    is_final: bool = False  # `val` cannot evaluate what the epochs train, so no epoch may replace them.
    term_weights: dict[str, float] | None = None
    metrics: dict[str, Any] | None = None  # On `val`, before a dual encoder's terms were trained.


def seed_generators(device: torch.device, *parts: object) -> None:
    """Seed the CPU and `device` with `parts`. Every step does so, which leaves no random state to save."""
    seed = zlib.crc32(repr(parts).encode())
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":  # `torch.manual_seed` also visits the absent device types, which takes a millisecond.
        getattr(torch, device.type).manual_seed(seed)


@contextmanager
def _defer_signals() -> Iterator[threading.Event]:
    """Make Ctrl-C and SIGTERM set an event, so that the current step can finish and be saved."""
    interrupted = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = [signal.signal(number, lambda *_: interrupted.set()) for number in signals]
    try:
        yield interrupted
    finally:
        for number, handler in zip(signals, handlers, strict=True):
            signal.signal(number, handler)


@dataclass
class TrainingLoop:
    """Resumes from the last checkpoint of `member`, if there is one."""

    run: Run
    member: MemberConfig
    model: WeightedSum
    trainer: Trainer
    sampler: Sampler
    get_features: Callable[[int], FeatureSource]  # Takes the number of captions that the remaining steps will read.
    validation: Validation | None
    job: JobSettings
    refit_terms: Callable[[Mapping[str, float]], None] | None = None  # Called after each epoch with `start_weights`.
    callback: Callback | None = None

    def __post_init__(self) -> None:
        self.name, self.settings, self.process_group = (
            self.member.name,
            self.trainer.settings,
            self.trainer.process_group,
        )
        self.last_path, self.best_path = self.run.get_last_path(self.name), self.run.get_best_path(self.name)
        self.state, self.is_resumed = TrainState(), self.last_path.is_file()
        if self.is_resumed:
            tensors, metadata = read_checkpoint(self.last_path, self.member)
            self.state = TrainState(**metadata["standing"])
            load_weights(self.model.stored_module, select_model_tensors(tensors), self.last_path)
            self.trainer.restore_state(tensors, self.state.scaler, self.last_path)
        elif self.best_path.is_file() and read_tensors(self.best_path)[1].get("step") != 0:
            raise ItmError(
                f"{self.last_path} is missing, so training cannot resume. Start a new run with --init {self.run.path}."
            )
        self._broadcast_weights()
        is_main = self.process_group.is_main
        self.metrics_log = MetricsLog(self.run, self.name, self.state.lines, self.callback) if is_main else None
        self.losses: list[Tensor] = []
        self.plateau_log_count = 0
        self.estimates_duration = self.member.terms is None and self.trainer.hardware.device.type == "cpu"
        self.save_time = self.tick_time = time.monotonic()

    def train(self, max_steps: int | None, initialization: Initialization) -> dict[str, Any]:
        """Train until the schedule or `max_steps` ends, and return the progress."""
        state = self.state
        if state.start_weights is None:
            state.start_weights, state.start_figures = initialization.term_weights, initialization.metrics
        if initialization.is_candidate and not self.is_resumed:
            state.epochs_closed, state.keeps_start = -1, initialization.is_final
        step_count = self.settings.epochs * self.sampler.steps_per_epoch
        try:
            self._run_epochs(step_count if max_steps is None else min(step_count, max_steps))
        finally:
            if self.metrics_log:
                self.metrics_log.close()
        summary = {key: getattr(state, key) for key in ("step", "best_epoch", "best_rsum", "seconds")}
        return {"model": self.name, **summary, "steps": step_count}

    def _run_epochs(self, stop: int) -> None:
        state, steps_per_epoch = self.state, self.sampler.steps_per_epoch
        if state.step < stop:
            resumed = f"; resuming at step {state.step:,}" if state.step else ""
            log.info(f"{self.name}: {describe_schedule(self.settings, steps_per_epoch)}{resumed}")
        features = self.get_features((stop - state.step) * self.settings.batch_size)
        with create_progress_bar(self.name, stop, "steps", min(stop, state.step)) as bar:
            while state.step < stop or state.epochs_closed < state.step // steps_per_epoch:
                if state.epochs_closed < state.step // steps_per_epoch:
                    self._finish_epoch()
                else:
                    self._run_steps(min(stop, (state.epochs_closed + 1) * steps_per_epoch), features, bar)

    def _run_steps(self, stop: int, features: FeatureSource, bar: Any) -> None:
        state, steps_per_epoch, group = self.state, self.sampler.steps_per_epoch, self.process_group
        device, step_times = self.trainer.hardware.device, [time.monotonic()]
        is_cuda = device.type == "cuda"
        with _defer_signals() as interrupted:
            for batch in self.sampler.iterate_batches(state.step, stop, features, self.job.workers, is_cuda):
                seed_generators(
                    device, self.sampler.seed, self.name, state.step, *([] if group.is_main else [group.rank])
                )
                warm_up = self.trainer.objective.miner.is_warming_up(state.step / steps_per_epoch)
                learning_rate = compute_learning_rate(self.settings, state.step, steps_per_epoch)
                self.losses.append(self.trainer.run_step(batch, learning_rate, warm_up))
                state.step += 1
                bar.update()
                if self.estimates_duration:
                    step_times.append(time.monotonic())
                    self._log_duration_estimate(step_times)
                if is_log_step := state.step % LOG_INTERVAL_STEPS == 0:
                    self._log_losses()
                if (group.world_size == 1 or not is_cuda or is_log_step) and any(
                    group.all_gather(interrupted.is_set())
                ):
                    break
                if time.monotonic() - self.save_time > 60 * self.job.save_minutes:
                    self._save_checkpoint()
            self._log_losses()
            # A GPU validates in less time than a save takes. A best checkpoint must never exist without a last one.
            if state.step % steps_per_epoch or not is_cuda or not self.last_path.is_file():
                self._save_checkpoint()
            if any(group.all_gather(interrupted.is_set())):
                self._save_checkpoint()
                raise KeyboardInterrupt

    def _log_duration_estimate(self, step_times: list[float]) -> None:
        if len(step_times) == 4:  # The first step is slower than the others.
            remaining_steps = self.settings.epochs * self.sampler.steps_per_epoch - self.state.step
            minutes = remaining_steps * (step_times[3] - step_times[1]) / 120
            duration = (
                f"{minutes / 60:.1f} hours" if minutes > 90 else format_count(max(1, math.ceil(minutes)), "minute")
            )
            advice = " --recipe fast is made for a CPU." if minutes > MIN_SLOW_MINUTES else ""
            log.warning(f"{self.name} will take about {duration}.{advice}")
            self.estimates_duration = False

    def _log_losses(self) -> None:
        if not self.losses:
            return
        loss, extra_loss = torch.stack(self.losses).mean(0).tolist()
        self.losses.clear()
        if not math.isfinite(loss + extra_loss):
            raise self._build_divergence_error()
        learning_rate = compute_learning_rate(self.settings, self.state.step - 1, self.sampler.steps_per_epoch)
        self._log_metrics({"loss": loss, "extra_loss": extra_loss, "rate": learning_rate})
        plateau = self.trainer.objective.loss.plateau
        is_on_plateau = plateau is not None and abs(loss / plateau - 1) < 0.01
        self.plateau_log_count = self.plateau_log_count + 1 if is_on_plateau else 0

    def _build_divergence_error(self) -> ItmError:
        return ItmError(
            f"The loss of {self.name} is NaN or infinite by step {self.state.step:,}. The checkpoints in "
            f"{self.run.path} are from before that. Start again with a lower --set learning_rate, "
            "or with --precision float32."
        )

    def _log_metrics(self, metrics: dict[str, Any]) -> None:
        state = self.state
        self._update_elapsed_time()
        state.lines += 1
        if self.metrics_log:
            epoch = round(state.step / self.sampler.steps_per_epoch, 3)
            self.metrics_log.write({"step": state.step, "epoch": epoch, "seconds": round(state.seconds, 2), **metrics})

    def _update_elapsed_time(self) -> None:
        previous_time, self.tick_time = self.tick_time, time.monotonic()
        self.state.seconds += self.tick_time - previous_time

    def _save_checkpoint(self) -> None:
        self._log_losses()
        self._update_elapsed_time()
        trainer = self.trainer
        self.state.scaler = trainer.scaler.state_dict()
        tensors = self.model.stored_module.state_dict() | trainer.get_auxiliary_tensors()
        tensors |= trainer.get_optimizer_tensors()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise self._build_divergence_error()
        if self.process_group.is_main:
            write_tensors(self.last_path, tensors, {"standing": asdict(self.state)})
        self.save_time = time.monotonic()

    def _broadcast_weights(self) -> None:
        """Copy the first process's weights and statistics to the others."""
        if self.process_group.world_size > 1:
            modules = nn.ModuleList([self.model, self.trainer.objective.loss])
            state = self.process_group.run_on_main_process(
                lambda: {key: x.cpu() for key, x in modules.state_dict().items()}
            )
            load_weights(modules, state, "the first process")

    def _finish_epoch(self) -> None:
        state = self.state
        epoch, previous_best, is_best = state.epochs_closed + 1, state.best_rsum, False
        if self.refit_terms and epoch:
            self.process_group.run_on_main_process(partial(self.refit_terms, state.start_weights or {}))
        self._broadcast_weights()  # Running statistics differ too, since the processes scored different pairs.
        if self.validation:
            metrics, weights = self._run_validation(self.validation), self.model.get_weight_settings()
            is_best = previous_best is None or (metrics["rsum"] >= previous_best and not state.keeps_start)
            if is_best:
                state.best_rsum, state.best_epoch = metrics["rsum"], epoch
            self._log_metrics(build_validation_record(metrics, weights, state.start_figures))
            log.info(
                f"{self.name}: epoch {epoch} of {self.settings.epochs}, val rSum {metrics['rsum']:.1f}{' *' * is_best}"
                + "".join(f", {name} {weight:.3g}" for name, weight in weights.items())
            )
        if is_best and self.process_group.is_main:
            tensors = (
                self.model.prune_inactive_terms().stored_module.state_dict() | self.trainer.get_auxiliary_tensors()
            )
            write_tensors(self.best_path, tensors, {"step": state.step})
        state.epochs_closed = epoch
        self._save_checkpoint()
        # The hinge can stay on its plateau while the recalls rise, so both must have stalled.
        if self.plateau_log_count >= MAX_PLATEAU_LOGS and state.best_rsum == previous_best:
            raise ItmError(
                f"{self.name} is stuck on the hinge's plateau: for {self.plateau_log_count * LOG_INTERVAL_STEPS} steps "
                "the loss of a pair has been 2 x margin, so all scores are nearly equal. Check that the captions "
                "belong to the images, and start again with --set miner=hardest and a larger --set warmup_epochs, "
                "or with --recipe fast."
            )

    def _run_validation(self, validation: Validation) -> dict[str, Any]:
        """Spend at most a tenth of an epoch. The cost is counted in pairs, so that it is the same on every machine."""
        miner = self.trainer.objective.miner
        # A pair with a gradient costs as much as three without.
        cost = 3 * (1 + 2 * miner.negatives) if isinstance(miner, CoarseMiner) else self.settings.batch_size + 9
        return validation.compute_metrics(
            self.model, cost * len(self.sampler.stored.split.captions) / 10, self.process_group
        )
