"""Compare scoring and training with the reference implementation on the same device."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import reference
from benchmarks.common import (
    Row,
    build_diagonal_targets,
    build_paper_matcher,
    build_trainer,
    describe_matmul_utilization,
    disable_onednn_products,
    generate_batches,
    get_peak_gb,
    time_call,
    time_interleaved,
)
from itm.device import DeviceConfig
from itm.match.execution.blocks import Blocks
from itm.match.execution.cpu_layers import replace_cpu_layers
from itm.training.sampler import TrainingBatch


@torch.inference_mode()
def measure_scoring(hardware: DeviceConfig, name: str) -> Iterator[Row]:
    """Score one of `evaluate`'s chunks. The reference costs the same for each caption, so it scores a sample."""
    is_cpu = hardware.device.type == "cpu"
    image_count, caption_count = 400 if is_cpu else 1000, 64 if is_cpu and name == "dmrsn" else 256
    model = build_paper_matcher(name).to(hardware.device).eval()
    replace_cpu_layers(model, hardware.device)
    image_batch, captions = (batch.to(hardware.device) for batch in generate_batches(name, image_count, caption_count))
    encoded_images, encoded_captions, blocks = (
        model.encode_images(image_batch),
        model.encode_captions(captions),
        Blocks.from_device(hardware.device),
    )
    sample_indices = torch.arange(8, caption_count, 16)
    sampled_captions = encoded_captions[sample_indices]

    def run_reference() -> None:
        with disable_onednn_products():  # the authors' evaluation takes 100 images at a time
            reference.score_all_pairs(
                model, encoded_images.parts[:100], sampled_captions.parts, captions.lengths[sample_indices]
            )

    def run_itm(precision: DeviceConfig) -> None:
        with precision.autocast():
            blocks.score_all_pairs(model, encoded_images, encoded_captions)

    precisions = [hardware, hardware.with_float32()] if hardware.is_mixed_precision else [hardware]
    functions = [partial(run_itm, precision) for precision in precisions]
    reference_seconds, *times = time_interleaved([run_reference, *functions], hardware, round_count=3)
    baseline = 100 * len(sample_indices) / reference_seconds
    for precision, function, elapsed in zip(precisions, functions, times, strict=True):
        rate = image_count * caption_count / elapsed
        rates = f"{rate:,.0f} pairs/s against {baseline:,.0f}: {rate / baseline:.1f} x"
        yield f"Scoring, {name}, {precision}", f"{rates}; {describe_matmul_utilization(function, elapsed, precision)}"


def measure_step(hardware: DeviceConfig, name: str) -> Iterator[Row]:
    """Time steps on captions of varying lengths, as in training, where new shapes cost time and memory."""
    batch_size = 64 if name == "dmrsn" else 128
    trainer, times = build_trainer(name, hardware), []
    for seed in range(5):  # the heap takes a few steps to reach its size
        batch = TrainingBatch(*generate_batches(name, batch_size, batch_size, seed), build_diagonal_targets(batch_size))
        times.append(time_call(run_itm := partial(trainer.run_step, batch, 2e-4, warm_up=False), hardware))
    yield (
        f"Eager step, {name}, batch {batch_size}",
        f"{statistics.median(times[1:]):.3g} s and {get_peak_gb(hardware):.1f} GB",
    )

    model, device_batch = build_paper_matcher(name).to(hardware.device).train(), batch.to(hardware.device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-4)

    def run_reference() -> None:
        optimizer.zero_grad()
        reference.compute_hinge_loss(model, device_batch.images, device_batch.captions).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
        optimizer.step()

    reference_seconds, elapsed = time_interleaved([run_reference, run_itm], hardware)
    description = (
        f"{reference_seconds:.3g} s and {get_peak_gb(hardware):.1f} GB: {reference_seconds / elapsed:.1f} x itm's"
    )
    yield (
        "The reference's step",
        f"{description}, which reaches {describe_matmul_utilization(run_itm, elapsed, hardware)}",
    )
