"""Compare a device's results with the CPU's in float32. Nothing is downloaded, and a disagreement fails the command."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import reference
from benchmarks.common import (
    Row,
    build_diagonal_targets,
    build_objective,
    build_paper_matcher,
    generate_batches,
    write_store,
)
from itm import pipeline
from itm.device import DeviceConfig
from itm.match.execution.blocks import Blocks
from itm.match.execution.cpu_layers import replace_cpu_layers
from itm.training.presets import PRESETS

LOSS_SCALE = 64  # keeps float16's gradients from vanishing
SMALL_SETTINGS = {"width": 64, "batch_size": 32}
MODEL_SETTINGS: dict[str, dict[str, object]] = {
    "sgraf": {"text": "bigru", "node_width": 16},
    "dmrsn": {"node_width": 16},
    "scan": {},
    "rcar": {"text": "bigru", "node_width": 16},
    "vse": {"text": "bigru"},
}


def check_device(hardware: DeviceConfig, name: str) -> Iterator[Row]:
    compare = _compare_detector if name == "bottom-up" else _compare_pipeline if name in PRESETS else _compare_matcher
    for description, agrees in compare(hardware, name):
        yield f"Check, {name}", description
        if not agrees:
            raise SystemExit(f"{name} on {hardware} disagrees with the CPU.")


def _compute_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.cpu() - expected).norm() / expected.norm())


def _flatten_gradients(model: torch.nn.Module) -> Tensor:
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def _compare_matcher(hardware: DeviceConfig, name: str) -> Iterator[tuple[str, bool]]:
    """Compare the float32 scores and gradients of the model `name` with the reference implementation's."""
    model, (images, captions) = build_paper_matcher(name, dropout=0.0).train(), generate_batches(name, 16, 16)
    reference.compute_hinge_loss(model, images, captions).backward()
    expected = _flatten_gradients(model)
    with torch.no_grad():
        matrix = reference.compute_scores(model, images, captions)
    model.to(hardware.device).zero_grad()
    replace_cpu_layers(model, hardware.device)
    encoded = model.encode_images(images.to(hardware.device)), model.encode_captions(captions.to(hardware.device))
    blocks = Blocks.from_device(hardware.device)
    targets = build_diagonal_targets(16).to(hardware.device)
    build_objective(name).compute_loss(model, *encoded, targets, blocks, warm_up=False).ranking.backward()
    with torch.no_grad():
        scores = float((blocks.score_all_pairs(model, *encoded).cpu() - matrix).abs().max())
    gradient = _compute_error(_flatten_gradients(model), expected)
    yield f"scores within {scores:.0e}, gradient within {gradient:.0e} of its norm", scores < 1e-4 and gradient < 1e-2
    if hardware.is_mixed_precision:
        yield from _compare_half_precision(hardware, name)


def _compare_half_precision(hardware: DeviceConfig, name: str) -> Iterator[tuple[str, bool]]:
    """Compare half precision with float32 on all pairs, since the hinge could select different negatives."""
    model = build_paper_matcher(name, dropout=0.0).to(hardware.device).train()
    images, captions = (batch.to(hardware.device) for batch in generate_batches(name, 8, 8))

    def compute_outputs(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        model.zero_grad()
        with replace(hardware, dtype=dtype).autocast():
            encoded = model.encode_images(images), model.encode_captions(captions)
            with torch.no_grad():
                scores = Blocks.from_device(hardware.device).score_all_pairs(model, *encoded)
            total = model.score_pairs(*encoded).sum()
        (LOSS_SCALE * total).backward()
        return scores.cpu(), _flatten_gradients(model).cpu()

    exact = compute_outputs(torch.float32)
    for dtype in dict.fromkeys([hardware.dtype, torch.float16]):
        approximate = compute_outputs(dtype)
        scores, gradient = float((approximate[0] - exact[0]).abs().max()), _compute_error(approximate[1], exact[1])
        yield f"{dtype}: scores within {scores:.0e}, gradient within {gradient:.0e}", scores < 1e-2 and gradient < 0.1


def _compare_pipeline(hardware: DeviceConfig, recipe: str) -> Iterator[tuple[str, bool]]:
    """Train every model for five steps of `recipe`, and compare the ensemble's evaluation with the CPU's."""
    device = str(hardware.device)
    with tempfile.TemporaryDirectory() as directory:
        store, runs = Path(directory, "store"), [Path(directory, model) for model in MODEL_SETTINGS]
        write_store(store, {"train": 150}, shape=(12, 64), token_dim=32)  # enough pairs for half precision
        for run in runs:
            settings = {**SMALL_SETTINGS, **MODEL_SETTINGS[run.name]}
            pipeline.train(store, run, model=run.name, recipe=recipe, max_steps=5, device=device, settings=settings)
        for shortlist in (None, 20):
            actual = pipeline.evaluate(runs, split="train", shortlist=shortlist, device=device)
            expected = pipeline.evaluate(runs, split="train", shortlist=shortlist, device="cpu", precision="float32")
            error = max(float((actual.scores.amax(dim) - expected.scores.amax(dim)).abs().max()) for dim in (0, 1))
            rsums = [result.summary["rsum"] for result in (actual, expected)]
            description = f"rSum {rsums[0]:.2f} against {rsums[1]:.2f}, best scores within {error:.0e}"
            agrees = error < 1e-4 and abs(rsums[0] - rsums[1]) < 1  # two devices' float32 can swap one close pair
            yield f"{'shortlist' if shortlist else 'all pairs'}: {description}", agrees


@torch.inference_mode()
def _compare_detector(hardware: DeviceConfig, _: str) -> Iterator[tuple[str, bool]]:
    """Compare the features of the device's proposals with those of the reference layers."""
    if not find_spec("detectron2"):
        raise SystemExit("bottom-up was not checked: it needs detectron2. Install it, or name the other checks.")
    from benchmarks.detector import compare_with_reference

    features, expected, region_count = compare_with_reference(hardware)
    error = _compute_error(features, expected)
    yield (
        f"features within {error:.0e} of their norm",
        error < (3e-2 if hardware.is_mixed_precision else 1e-4) and region_count == 36,
    )
