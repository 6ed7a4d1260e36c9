"""Prints what each of several training steps does on the simulated device. Run it through `simulate` with a store."""

import json
import sys

import simulated_device
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.match import InputSpec
from itm.runs.features import FeatureReader
from itm.store.dataset import Dataset
from itm.training.configuration import resolve_member
from itm.training.cuda_graphs import GraphTrainer
from itm.training.features import DeviceFeatures, StoredFeatures
from itm.training.objective import Objective
from itm.training.presets import DataSummary
from itm.training.sampler import Sampler
from itm.training.static_shapes import get_shape_key, pad_batch

DEVICE = DeviceConfig(torch.device("cuda:0"), torch.bfloat16)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((str(operator), *(tuple(x.shape) for x in tree_leaves(args) if torch.is_tensor(x))))
        return operator(*args, **(kwargs or {}))


def record_steps(dataset, name, recipe):
    settings = {"width": 8, "node_width": 4, "batch_size": 9, "captions_together": 3}
    member, tally = resolve_member(name, recipe, DataSummary(21, 63, True), settings), simulated_device.tally
    model = member.build_model(InputSpec(*dataset.images.index.shape, True, dataset.text.index.shape[0]))
    objective, stored = (
        Objective(member.build_loss(), member.build_miner()),
        StoredFeatures(FeatureReader(dataset), dataset.split("train")),
    )
    trainer = GraphTrainer(
        model.get_trainable_matcher(), objective, member.training, DEVICE, ProcessGroup(), compiles=False
    )
    features, sampler = DeviceFeatures(stored, DEVICE.device), Sampler(stored, member.training, 0, sorts_by_length=True)
    tally.uploaded = 0
    tally.waits.clear()
    for batch in sampler.iterate_batches(0, 3, features, 0, True):
        padded = pad_batch(batch, trainer.matcher).to(DEVICE.device)
        batch_bytes = tally.uploaded
        with OperatorRecorder() as recorder:
            trainer.run_static_step(padded, warm_up=True)
        yield {
            "shape": str(get_shape_key(padded)),
            "operators": hash(tuple(recorder.calls)),
            "batch_bytes": batch_bytes,
            "step_bytes": tally.uploaded - batch_bytes,
            "waits": dict(tally.waits),
        }
        tally.uploaded = 0


if __name__ == "__main__":
    cases = [("sgr", "paper"), ("saf", "paper"), ("dmrsn", "paper"), ("rcar", "paper"), ("dmrsn", "fast")]
    print(json.dumps([list(record_steps(Dataset(sys.argv[1]), *case)) for case in cases]))
