"""Timers, and models and data of the papers' sizes. Nothing is downloaded."""

import math
import resource
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.match import CaptionBatch, ImageBatch, InputSpec
from itm.match.execution.cpu import compute_linear
from itm.runs.config import MemberConfig, RunConfig
from itm.runs.run import Run, write_tensors
from itm.store import CaptionTable, Extractor, ImageRows, ImageWriter, Location, TextRows, TextWriter
from itm.store.dataset import Dataset
from itm.training.configuration import resolve_member
from itm.training.objective import Objective, Targets
from itm.training.presets import DataSummary
from itm.training.trainer import Trainer

Row = tuple[str, str]
MODELS = ("sgr", "saf", "dmrsn")
WORD_COUNT, OBJECT_CLASS_COUNT, OBJECTS_PER_IMAGE = 8000, 256, 6
WORDS = ["<pad>", "<start>", "<end>", "<unk>", *(f"w{n}" for n in range(WORD_COUNT))]
IMAGE_EXTRACTOR, TEXT_EXTRACTOR = Extractor("imported", "generated"), Extractor("bert", "generated")
FLICKR30K = DataSummary(image_count=29_000, caption_count=145_000, has_boxes=True)
CLOCK: Callable[[], float] = time.perf_counter


def time_call(function: Callable[[], object], hardware: DeviceConfig) -> float:
    start = CLOCK()
    function()
    if hardware.device.type != "cpu":
        torch.accelerator.synchronize()
    return CLOCK() - start


def time_interleaved(
    functions: Sequence[Callable[[], object]], hardware: DeviceConfig, round_count: int = 3
) -> list[float]:
    """Return the median seconds of each of `functions`. They alternate, so that a drift in speed affects all."""
    times = [[time_call(function, hardware) for function in functions] for _ in range(round_count)]
    return np.median(times, axis=0).tolist()


def get_peak_gb(hardware: DeviceConfig) -> float:
    """Return the peak memory of a CUDA device, or otherwise of this process."""
    if hardware.device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return get_resident_gb(resource.getrusage(resource.RUSAGE_SELF))


def get_resident_gb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


@torch.no_grad()
def measure_matmul_rate(hardware: DeviceConfig) -> float:
    """Return the highest FLOP/s of a large matrix product on `hardware`."""
    size = 2048 if hardware.device.type == "cpu" else 8192
    x = torch.randn(size, size, device=hardware.device, dtype=hardware.dtype)
    return 2 * size**3 / min(time_call(lambda: compute_linear(x, x), hardware) for _ in range(12))


def describe_matmul_utilization(function: Callable[[], object], elapsed: float, hardware: DeviceConfig) -> str:
    """Compare the FLOP/s of `function`, which takes `elapsed` seconds, with `measure_matmul_rate`."""
    single_thread = patch("itm.match.execution.threads.MIN_BLOCKS_PER_THREAD", math.inf)  # The counter sees one thread.
    with FlopCounterMode(display=False) as counter, single_thread, disable_onednn_products():
        function()
    return f"{counter.get_total_flops() / elapsed / measure_matmul_rate(hardware):.0%} of the matrix-product rate"


def disable_onednn_products() -> AbstractContextManager[Any]:
    return patch("itm.match.execution.cpu.ONEDNN_IS_FASTER", False)


def get_paper_inputs(name: str) -> InputSpec:
    """Return the published inputs: word ids for SGR and SAF, and BERT's token states and boxes for DMRSN."""
    if name == "dmrsn":
        return InputSpec(36, 2048, True, token_width=768)
    return InputSpec(36, 2048, False, vocabulary=len(WORDS))


def resolve_paper_member(name: str, **settings: Any) -> MemberConfig:
    text = "bigru" if get_paper_inputs(name).vocabulary else "bert"
    return resolve_member(name, "paper", FLICKR30K, {"text": text}, settings)


def build_paper_matcher(name: str, **settings: Any) -> Any:
    torch.manual_seed(0)
    return resolve_paper_member(name, **settings).build_model(get_paper_inputs(name)).get_trainable_matcher()


def build_objective(name: str) -> Objective:
    member = resolve_paper_member(name)
    return Objective(member.build_loss(), member.build_miner())


def build_trainer(name: str, hardware: DeviceConfig) -> Trainer:
    """Build the eager trainer. The `train` case measures CUDA graphs."""
    settings = resolve_paper_member(name).training
    return Trainer(build_paper_matcher(name), build_objective(name), settings, hardware, ProcessGroup())


def build_diagonal_targets(batch_size: int) -> Targets:
    return Targets(torch.arange(batch_size), torch.eye(batch_size, dtype=torch.bool))


def sample_caption_lengths(count: int, seed: int = 0) -> np.ndarray:
    """Return `count` lengths with a mean of 14 tokens, distributed like Flickr's."""
    return np.random.default_rng(seed).gamma(12, 14 / 12, count).round().clip(4, 60).astype(int)


def generate_batches(name: str, image_count: int, caption_count: int, seed: int = 0) -> tuple[ImageBatch, CaptionBatch]:
    torch.manual_seed(1)
    corner = 300 * torch.rand(image_count, 36, 2)
    boxes = torch.cat([corner, corner + 20 + 180 * torch.rand_like(corner)], dim=-1)
    image_batch = ImageBatch(torch.randn(image_count, 36, 2048).relu().half(), boxes, torch.full((image_count, 2), 500))
    lengths = torch.from_numpy(sample_caption_lengths(caption_count, seed)).sort(descending=True).values
    total = int(lengths.sum())
    return image_batch, CaptionBatch(
        torch.randn(total, 768) if name == "dmrsn" else torch.randint(len(WORDS), (total,)), lengths
    )


def write_store(
    store: Path, image_counts: dict[str, int], shape: tuple[int, int] = (36, 2048), token_dim: int = 0
) -> None:
    """Write `image_counts` images by split, with boxes, five captions each, and token states if `token_dim` is set.

    Half of a caption's words name the objects in its image. On unrelated pairs, training would stop at the plateau.
    """
    generator, source = np.random.default_rng(0), Location.from_path(store, store)
    splits = [split for split, image_count in image_counts.items() for _ in range(image_count)]
    names = [f"{index}.jpg" for index in range(len(splits))]
    objects = generator.integers(OBJECT_CLASS_COUNT, size=(len(names), OBJECTS_PER_IMAGE))
    object_features = generator.random((OBJECT_CLASS_COUNT, shape[1]), np.float32).astype(np.float16)
    (store / "images").mkdir(parents=True)
    image_writer = ImageWriter(store)
    image_writer.claim(IMAGE_EXTRACTOR)
    for start in range(0, len(names), 256):
        shard_names = names[start : start + 256]
        features = object_features[objects[start : start + 256, np.arange(shape[0]) % OBJECTS_PER_IMAGE]]
        corners = 300 * generator.random((len(features), shape[0], 2), np.float32)
        boxes = np.concatenate([corners, corners + 20 + 180 * generator.random(corners.shape, np.float32)], axis=-1)
        rows = ImageRows(shard_names, shard_names, features, boxes, np.full((len(features), 2), 500))
        image_writer.add([image_writer.write(rows, source)], shape)
    word_ids = [generator.integers(WORD_COUNT, size=length) for length in sample_caption_lengths(5 * len(names))]
    for index, ids in enumerate(word_ids):
        ids[1::2] = objects[index // 5, ids[1::2] % OBJECTS_PER_IMAGE]
    captions = [" ".join(f"w{n}" for n in ids[1:-1]) for ids in word_ids]  # Without the start and end tokens.
    text_writer = TextWriter(store)
    table = CaptionTable(np.repeat(names, 5).tolist(), captions, np.repeat(splits, 5).tolist())
    text_writer.stage_table(table, source, ())
    text_writer.commit()
    if token_dim:
        text_writer.claim(TEXT_EXTRACTOR)
        word_states = generator.random((WORD_COUNT, token_dim), np.float32).astype(np.float16)
        for start in range(0, len(captions), 4096):
            tokens = [word_states[ids] for ids in word_ids[start : start + 4096]]
            shard = TextRows(captions[start : start + 4096], tokens, [np.zeros((len(row), 2)) for row in tokens])
            text_writer.add([text_writer.write(shard)], token_dim)


def write_run(path: Path, store: Path, name: str = "sgr") -> None:
    """Write a run of the untrained model `name` at its published size."""
    run, inputs = Run(path), get_paper_inputs(name)
    text_extractor, words = (None, WORDS) if inputs.vocabulary else (TEXT_EXTRACTOR, None)
    config = RunConfig(
        name,
        "paper",
        [resolve_paper_member(name)],
        inputs,
        IMAGE_EXTRACTOR,
        text_extractor,
        store=Location.from_path(store, path),
        store_id=Dataset(store).id,
    )
    run.write_config(config, words)
    write_tensors(run.get_best_path(name), build_paper_matcher(name).state_dict(), {})
