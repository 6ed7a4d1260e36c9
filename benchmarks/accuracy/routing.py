"""Measure whether DMRSN's paths depend on the pair, and whether that dependence improves recall."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.accuracy.measures import VAL_SHORTLIST, compute_paired_gain
from itm.device import select_device
from itm.distributed import ProcessGroup
from itm.evaluation.benchmark import Benchmark
from itm.runs.model import Model
from itm.store.dataset import Dataset


@contextmanager
def _record_outputs(layer: nn.Module) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output.flatten(0, -3))):
        yield outputs


def measure_routing(run: Path) -> dict:
    """Return statistics of the path weights of `run` on shortlisted `val` pairs, and the rSum gain over their mean."""
    model = Model(run, select_device(precision="float32"))
    dataset, layers = (
        Dataset(model.find_training_store()),
        [layer.routers for layer in model.members["dmrsn"].stored_module.scorer.layers],
    )
    benchmark = Benchmark(dataset, dataset.split("val"), 1, VAL_SHORTLIST, ProcessGroup())
    with ExitStack() as stack:
        records = [stack.enter_context(_record_outputs(layer)) for layer in layers]
        routed = benchmark.evaluate([model])
    confidences = [torch.cat(outputs) for outputs in records]  # [pairs, cell, path]

    def measure_gain_over_mean_paths(layer_count: int) -> dict:
        with ExitStack() as stack:
            for layer, mean in zip(layers[:layer_count], (x.mean(0) for x in confidences), strict=False):
                stack.enter_context(layer.register_forward_hook(lambda _, __, y, m=mean: m.expand_as(y)))
            return compute_paired_gain(routed, benchmark.evaluate([model]))

    layer_statistics = [
        {
            "mean": float(x.mean()),
            "deviation": float(x.std(0).mean()),
            "paths": x[0].numel(),
            "switching": int((((x > 0).float().mean(0) - 0.5).abs() < 0.49).sum()),  # open for 1 to 99 % of the pairs
            "shut": int(((x > 0).float().mean(0) <= 0.01).sum()),
        }
        for x in confidences
    ]
    return {
        "layers": layer_statistics,
        "between_layers": measure_gain_over_mean_paths(len(layers) - 1),
        "all": measure_gain_over_mean_paths(len(layers)),
    }
