"""A trainer for one GPU, which records the forward and backward pass of each batch shape as a CUDA graph.

Launching kernels from Python takes several times as long as running them. A replay launches all of them at once.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from itm.match.execution.compilation import ScorerAccelerator, compute_relative_error
from itm.match.execution.overrides import preserve_state
from itm.progress import log
from itm.training.sampler import TrainingBatch
from itm.training.static_shapes import get_shape_key, list_device_tensors, pad_batch
from itm.training.trainer import Trainer

MAX_SHAPE_COUNT = 96  # Each shape keeps one batch on the device. Further shapes run without a graph.
MAX_REPLAY_ERROR = 0.02  # A replay runs the same kernels, but atomic additions round in no fixed order.
MAX_PADDING_ERROR = 1e-3  # In float32.

warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype", UserWarning)

type StepResult = tuple[Tensor, tuple[bool, ...]]  # The losses, and whether each parameter has a gradient.


class GraphRecorder:
    """The calls to CUDA. Eager steps and captures share one stream, since autograd ties a parameter to its stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.memory_pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run_eagerly(self, step: Callable[[], StepResult], may_synchronize: bool) -> StepResult:
        current_stream, debug_mode = torch.cuda.current_stream(self.device), torch.cuda.get_sync_debug_mode()
        self.stream.wait_stream(current_stream)
        torch.cuda.set_sync_debug_mode(debug_mode if may_synchronize else "error")
        try:
            with torch.cuda.stream(self.stream):
                return step()
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
            current_stream.wait_stream(self.stream)

    def capture_step(self, step: Callable[[], StepResult]) -> Callable[[], StepResult]:
        """Record `step` without running it, and return the function that replays it."""
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self.device.index]
        generator_state, current_stream = generator.clone_state(), torch.cuda.current_stream(self.device)
        try:
            with torch.cuda.graph(graph, self.memory_pool, self.stream, capture_error_mode="thread_local"):
                result = step()
        except Exception:  # A failed capture leaves its stream current, and the generator in capture mode.
            torch.cuda.set_stream(current_stream)
            generator.graphsafe_set_state(generator_state)
            raise

        def replay_step() -> StepResult:
            graph.replay()
            return result

        return replay_step


@dataclass
class _Recording:
    batch: TrainingBatch  # The inputs of the graph. They contain the first batch of this shape until it is captured.
    replay_step: Callable[[], StepResult] | None = None


class GraphTrainer(Trainer):
    """Runs a shape eagerly on its first batch, and captures and verifies a graph on its second.

    If anything fails, it logs the reason once and continues as a plain `Trainer`.
    """

    def __init__(self, *args: Any, compiles: bool) -> None:
        super().__init__(*args)
        self.accelerator = ScorerAccelerator(self.matcher, compiles)
        self.static_blocks = replace(self.blocks, is_presorted=True)
        self.gradients = [torch.zeros_like(parameter) for parameter in self.parameters.values()]
        self.recordings: dict[tuple[object, ...], _Recording] = {}
        self.is_enabled = True

    @cached_property
    def recorder(self) -> GraphRecorder:
        return GraphRecorder(self.hardware.device)

    def compute_gradients(self, batch: TrainingBatch, warm_up: bool) -> Tensor:
        if self.is_enabled:
            try:
                return self._compute_static_gradients(batch, warm_up)
            except Exception as error:
                reason = str(error).strip().partition("\n")[0]
                log.warning(f"Training continues without CUDA graphs, which is slower: {reason}")
                self.is_enabled, self.recordings, self.gradients = False, {}, []
        return super().compute_gradients(batch, warm_up)

    def _compute_static_gradients(self, batch: TrainingBatch, warm_up: bool) -> Tensor:
        padded = pad_batch(batch, self.matcher).to(self.hardware.device)
        if not self.recordings:
            self.check_padding(batch.to(self.hardware.device), padded)
        key = warm_up, *get_shape_key(padded)
        if (recording := self.recordings.get(key)) is None:
            losses, has_gradient = self.recorder.run_eagerly(partial(self.run_static_step, padded, warm_up), True)
            if len(self.recordings) < MAX_SHAPE_COUNT:
                self.recordings[key] = _Recording(padded)
        else:
            if recording.replay_step is None:
                self._capture_and_verify(recording, padded, warm_up)
            losses, has_gradient = _replay_recording(recording, padded)
        for parameter, gradient, is_used in zip(self.parameters.values(), self.gradients, has_gradient, strict=True):
            parameter.grad = gradient if is_used else None
        return losses / len(batch.targets.image_indices)

    def run_static_step(self, padded: TrainingBatch, warm_up: bool) -> StepResult:
        """Write the gradients of `padded` to `self.gradients`. Return its losses, and which parameters have one."""
        self.modules.train()
        with self.accelerator.activate(), _allow_tf32(self.hardware.is_mixed_precision):
            losses = self.compute_losses(padded, warm_up, self.static_blocks)
            parameters = list(self.parameters.values())
            gradients = torch.autograd.grad(self.scaler.scale(losses.sum()), parameters, allow_unused=True)
        pairs = [pair for pair in zip(self.gradients, gradients, strict=True) if pair[1] is not None]
        torch._foreach_copy_([buffer for buffer, _ in pairs], [gradient.contiguous() for _, gradient in pairs])
        return losses.detach(), tuple(gradient is not None for gradient in gradients)

    @torch.no_grad()
    def check_padding(self, batch: TrainingBatch, padded: TrainingBatch) -> None:
        """Raise unless `padded` gets the scores of `batch`, with batch statistics and without dropout."""
        matcher, scores = self.matcher.eval(), []
        for module in matcher.modules():
            module.training = isinstance(module, nn.modules.batchnorm._BatchNorm)
        for inputs in (batch, padded):
            with preserve_state(matcher, self.hardware.device):
                images, captions = matcher.encode_images(inputs.images), matcher.encode_captions(inputs.captions)
                positives = inputs.targets.select_positives(captions)
                image_indices = inputs.targets.image_indices
                extra_loss = images.whole.new_zeros(()) + matcher.extra_loss(images, positives, image_indices)
                direct_scores = matcher.compute_direct_scores(images, captions)
                scores.append([matcher(images[image_indices], positives).logits, extra_loss, *direct_scores])
        for expected, actual in zip(*scores, strict=True):
            if not (error := compute_relative_error([actual], [expected])) <= MAX_PADDING_ERROR:
                raise ArithmeticError(f"padding the captions changes the model's scores by {error:.2g} of their norm")

    def _capture_and_verify(self, recording: _Recording, padded: TrainingBatch, warm_up: bool) -> None:
        """Capture on the batch of `recording`, and raise unless a replay on `padded` equals the eager step."""
        device = self.hardware.device
        with preserve_state(self.modules, device):  # A synchronization raises here, before it can break the capture.
            expected_losses, _ = self.recorder.run_eagerly(partial(self.run_static_step, padded, warm_up), False)
        expected_gradients = [gradient.clone() for gradient in self.gradients]
        recording.replay_step = self.recorder.capture_step(partial(self.run_static_step, recording.batch, warm_up))
        torch._foreach_zero_(self.gradients)
        with preserve_state(self.modules, device):
            losses, _ = _replay_recording(recording, padded)
        is_finite = bool(nn.utils.get_total_norm(expected_gradients).isfinite())  # Loss scaling can overflow.
        errors = {"losses": compute_relative_error([losses], [expected_losses])}
        errors["gradients"] = compute_relative_error(self.gradients, expected_gradients) if is_finite else 0
        for name, error in errors.items():
            if not error <= MAX_REPLAY_ERROR:
                raise ArithmeticError(f"the replayed {name} differ from the eager ones by {error:.2g} of their norm")


def _replay_recording(recording: _Recording, padded: TrainingBatch) -> StepResult:
    assert recording.replay_step is not None
    for static_input, tensor in zip(list_device_tensors(recording.batch), list_device_tensors(padded), strict=True):
        static_input.copy_(tensor)
    return recording.replay_step()


@contextmanager
def _allow_tf32(is_allowed: bool) -> Iterator[None]:
    """Let cuDNN use tensor cores for the GRUs, which autocast leaves in float32."""
    previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, is_allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous
