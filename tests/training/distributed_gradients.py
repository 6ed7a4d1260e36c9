"""Under torchrun, print each model's gradient error relative to a single process, and the gradient's norm."""

import atexit
import json
import os
import weakref

import torch

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.match import CaptionBatch
from itm.match.execution.data_parallel import get_partition
from itm.runs.config import TrainSettings
from itm.training.sampler import TrainingBatch
from itm.training.trainer import Trainer
from tests.match.samples import (
    FAST,
    HINGE,
    IMAGE_INDICES,
    INFO_NCE,
    PAPERS,
    build_batch,
    build_matcher,
    build_targets,
)

CPU = DeviceConfig(torch.device("cpu"))
# The last caption is an explicit negative.
TARGETS = build_targets(torch.arange(4), paired_positive_indices=torch.tensor([1]))


def partition_batch(images, captions, process_group):
    rows, columns = get_partition(len(images.features), process_group), get_partition(len(IMAGE_INDICES), process_group)
    tokens = torch.cat(captions.tokens.split(captions.lengths.tolist())[columns])
    return TrainingBatch(
        images.map_tensors(lambda x: x[rows]),
        CaptionBatch(tokens, captions.lengths[columns]),
        TARGETS,
        is_partitioned=True,
    )


def compute_flat_gradient(name, settings, process_group, is_partitioned=False):
    """Return the gradients and batch norm statistics of `name`, without dropout or noise, which vary by process."""
    model = build_matcher(name, **{"dropout": 0, **settings})
    trainer = Trainer(model, INFO_NCE if settings.get("fast") else HINGE, TrainSettings(), CPU, process_group)
    trainer.compute_gradients(
        partition_batch(*build_batch(), process_group) if is_partitioned else TrainingBatch(*build_batch(), TARGETS),
        warm_up=False,
    )
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    statistics = [
        x for key, x in model.named_buffers() if "running" in key and not key.startswith("scorer.norm.")
    ]  # SAF's norm is computed per caption.
    return torch.cat([x.flatten() for x in gradients + statistics])


def check_group_is_destroyed():
    """Exit with an error if the group still exists, because a thread that outlives Python can abort the process."""
    if group() is not None:
        os._exit(3)


if __name__ == "__main__":
    atexit.register(check_group_is_destroyed)
    process_group = ProcessGroup.join(CPU)
    group = weakref.ref(torch.distributed.group.WORLD)
    for name, settings in [
        *PAPERS,
        *FAST,
        ("scan", {}),
        ("vse", {"word_noise": 0, "region_noise": 0}),
        ("rcar", {"word_noise": 0}),
    ]:
        single_process = compute_flat_gradient(name, settings, ProcessGroup())
        distributed = torch.stack(
            [compute_flat_gradient(name, settings, process_group, is_partitioned) for is_partitioned in (False, True)]
        )
        for result in process_group.all_gather(
            [float((single_process - distributed).abs().max()), float(single_process.norm())]
        ):
            if process_group.is_main:
                print(json.dumps(result))
