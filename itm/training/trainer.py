"""A matcher, its objective and its optimizer: one training step, and the state that resumes it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.errors import ItmError
from itm.match import Matcher
from itm.match.composition import ComposableScorer, ComposedMatcher
from itm.match.encoders.retrieval_projection import RetrievalProjection
from itm.match.execution.blocks import Blocks
from itm.match.execution.cpu_layers import replace_cpu_layers
from itm.match.execution.data_parallel import SINGLE_PROCESS, EncodingGatherer, synchronize_batch_norms
from itm.runs.config import TrainSettings
from itm.runs.migrations import list_format_3_parameter_order
from itm.runs.run import FINETUNED_PREFIX, LOSS_PREFIX, OPTIMIZER_PREFIX, load_weights, select_by_prefix
from itm.training.objective import Objective
from itm.training.sampler import TrainingBatch
from itm.training.tails import FinetunedMatcher

# For float16. The loss is a sum over the batch, so torch's default of 65,536 overflows, and each halving costs a step.
INITIAL_LOSS_SCALE = 16.0


class Trainer:
    def __init__(
        self,
        matcher: Matcher,
        objective: Objective,
        settings: TrainSettings,
        hardware: DeviceConfig,
        process_group: ProcessGroup,
    ) -> None:
        self.matcher, self.objective, self.settings = matcher, objective, settings
        self.hardware, self.process_group = hardware, process_group
        self.modules = nn.ModuleList([matcher, objective.loss]).to(hardware.device)
        self.tails = matcher.tails if isinstance(matcher, FinetunedMatcher) else nn.ModuleDict()
        self.blocks = Blocks.from_device(hardware.device, process_group)
        replace_cpu_layers(matcher, hardware.device)
        named_parameters = [*matcher.named_parameters(), *objective.loss.named_parameters(prefix="loss")]
        self.parameters = {name: parameter for name, parameter in named_parameters if parameter.requires_grad}
        projections = [module for module in matcher.modules() if isinstance(module, RetrievalProjection)]
        detached = {parameter for module in projections for parameter in module.parameters()}
        self.clip_groups = [
            [p for p in self.parameters.values() if (p in detached) == value] for value in (False, True)
        ]
        self.optimizer = torch.optim.AdamW(self._group_parameters(), fused=hardware.device.type in ("cpu", "cuda"))
        self.scaler = torch.amp.GradScaler(
            hardware.device.type, INITIAL_LOSS_SCALE, enabled=hardware.dtype == torch.float16
        )

    def _group_parameters(self) -> list[dict[str, Any]]:
        """Exempt biases and norms from weight decay, and apply the learning rates of pair scorers and tails."""
        scorers = [module for module in self.matcher.modules() if isinstance(module, ComposableScorer)]
        lr_multipliers = {p: scorer.settings.reasoning_rate for scorer in scorers for p in scorer.parameters()}
        for modality, tail in self.tails.items():
            learning_rate = getattr(self.settings, f"{modality}_finetune_learning_rate")
            lr_multipliers |= dict.fromkeys(tail.parameters(), learning_rate / self.settings.learning_rate)
        groups = defaultdict(list)
        for name, parameter in self.parameters.items():
            is_exempt = parameter.ndim <= 1 or parameter in set(self.objective.loss.parameters())
            groups[is_exempt, lr_multipliers.get(parameter, 1.0)].append((name, parameter))
        return [
            {
                "params": params,
                "weight_decay": 0.0 if is_exempt else self.settings.weight_decay,
                "lr_multiplier": multiplier,
            }
            for (is_exempt, multiplier), params in sorted(groups.items())
        ]

    def compute_gradients(self, batch: TrainingBatch, warm_up: bool) -> Tensor:
        """Set the parameters' gradients. Return the ranking loss and the extra loss per caption.

        The processes partition the rows of `batch`, gather the encodings, and then partition the pairs.
        """
        self.optimizer.zero_grad()
        self.modules.train()
        gatherer = EncodingGatherer(self.process_group) if batch.is_partitioned else None
        losses = self.compute_losses(batch.to(self.hardware.device), warm_up, self.blocks, gatherer)
        self.scaler.scale(losses.sum()).backward()
        if gatherer:
            gatherer.propagate_gradients()
        if self.process_group.world_size > 1:
            self._average_gradients()
        return losses.detach() / len(batch.targets.image_indices)

    def compute_losses(
        self, batch: TrainingBatch, warm_up: bool, blocks: Blocks, gatherer: EncodingGatherer | None = None
    ) -> Tensor:
        """Return the ranking loss and the extra loss of `batch`, which is on the device."""
        matcher = self.matcher
        with (
            self.hardware.autocast(),
            synchronize_batch_norms(matcher, self.process_group if gatherer else SINGLE_PROCESS),
        ):
            images, captions = matcher.encode_images(batch.images), matcher.encode_captions(batch.captions)
        if gatherer:
            images, captions = gatherer.gather_encoding(images), gatherer.gather_encoding(captions)
        with self.hardware.autocast():
            return torch.stack(self.objective.compute_loss(matcher, images, captions, batch.targets, blocks, warm_up))

    def _average_gradients(self) -> None:
        parameters = list(self.parameters.values())
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        averages = (self.process_group.all_reduce(flat) / self.process_group.world_size).split(
            [p.numel() for p in parameters]
        )
        for parameter, gradient in zip(parameters, averages, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def run_step(self, batch: TrainingBatch, learning_rate: float, warm_up: bool) -> Tensor:
        """Train on `batch`, and return the losses of `compute_gradients`."""
        losses = self.compute_gradients(batch, warm_up)
        self.scaler.unscale_(self.optimizer)
        for parameters in filter(None, self.clip_groups):
            nn.utils.clip_grad_norm_(parameters, self.settings.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_multiplier"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return losses

    def get_auxiliary_tensors(self) -> dict[str, Tensor]:
        """Return the trained tensors that are not the model's: those of the loss and of the tails."""
        return self.objective.loss.state_dict(prefix=LOSS_PREFIX) | self.tails.state_dict(prefix=FINETUNED_PREFIX)

    def get_optimizer_tensors(self) -> dict[str, Tensor]:
        states = {name: self.optimizer.state.get(parameter, {}) for name, parameter in self.parameters.items()}
        return {f"{OPTIMIZER_PREFIX}{name}/{key}": x for name, state in states.items() for key, x in state.items()}

    def restore_state(self, tensors: Mapping[str, Tensor], scaler_state: dict[str, Any], source: object) -> None:
        """Load the `tensors` of the loss, the tails and the optimizer. `source` names them in an error."""
        load_weights(self.objective.loss, select_by_prefix(tensors, LOSS_PREFIX), source)
        load_weights(self.tails, select_by_prefix(tensors, FINETUNED_PREFIX), source)
        groups = [group["param_names"] for group in self.optimizer.param_groups]
        indices = {name: index for index, name in enumerate(name for group in groups for name in group)}
        indices |= {
            str(number): indices[name]
            for number, name in enumerate(
                list_format_3_parameter_order(groups, isinstance(self.matcher, ComposedMatcher))
            )
        }
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        states: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            if key.startswith(OPTIMIZER_PREFIX):
                _, name, state_key = key.split("/")
                if name not in indices or (tensor.ndim and tensor.shape != parameters[indices[name]].shape):
                    raise ItmError(f"{key} in {source} fits no parameter of the model. Start a new run with --init.")
                states[indices[name]][state_key] = tensor.clone()
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": states})
        if scaler_state:
            self.scaler.load_state_dict(scaler_state)
