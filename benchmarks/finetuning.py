"""A fine-tuning step, against a frozen step plus a plain transformers loop on the same layers. Weights are random."""

import tempfile
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from benchmarks.common import (
    FLICKR30K,
    Row,
    build_diagonal_targets,
    generate_batches,
    time_interleaved,
)
from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.extract.bert import Bert, BertSettings
from itm.extract.grid import Grid, GridSettings
from itm.extract.layers import find_layers
from itm.match import InputSpec
from itm.training.configuration import resolve_member
from itm.training.cuda_graphs import GraphTrainer
from itm.training.objective import Objective
from itm.training.sampler import TrainingBatch
from itm.training.tails import FinetunedMatcher, ImageTail, TextTail
from itm.training.trainer import Trainer

MODEL, WORDS = "sgr", [f"w{index}" for index in range(1000)]
WARMUP_STEP_COUNT = 4  # A CUDA graph is captured in the second step.


@dataclass(frozen=True)
class Workload:
    hidden_dim: int
    depth: int
    image_size: int
    batch_size: int
    layer_counts: tuple[int, ...]
    step_count: int  # In each timed round.
    matcher_settings: dict[str, int]


BASE_WORKLOAD = Workload(768, 12, 224, 128, (3, 12), 10, {})
SMALL_WORKLOAD = Workload(128, 6, 96, 16, (2, 6), 2, {"width": 64, "node_width": 16})


def build_extractor(modality: str, workload: Workload, directory: Path, hardware: DeviceConfig) -> Bert | Grid:
    """Save a BERT or a ViT of the sizes of `workload` in `directory`, and load it as training does."""
    from transformers import BertConfig, BertModel, ViTConfig, ViTModel

    sizes: dict[str, Any] = {
        "hidden_size": workload.hidden_dim,
        "num_hidden_layers": workload.depth,
        "num_attention_heads": workload.hidden_dim // 64,
        "intermediate_size": 4 * workload.hidden_dim,
    }
    torch.manual_seed(0)
    if modality == "text":
        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(directory)
        (directory / "vocab.txt").write_text("\n".join(vocabulary))
        return Bert(str(directory), BertSettings(), hardware.with_float32())
    ViTModel(ViTConfig(image_size=workload.image_size, **sizes)).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(f'{{"size": {workload.image_size}}}')
    return Grid(str(directory), GridSettings(), hardware.with_float32())


def build_text_batches(
    tail: TextTail, batch: TrainingBatch
) -> tuple[TrainingBatch, TrainingBatch, dict[str, torch.Tensor]]:
    """Return `batch` with stored token states, `batch` with the inputs of `tail`, and the model's own arguments."""
    generator, bert = np.random.default_rng(0), tail.extractor
    texts = [" ".join(generator.choice(WORDS, length - 2)) for length in batch.captions.lengths.tolist()]
    states = torch.from_numpy(np.concatenate([tokens.states for tokens in bert.encode(texts)]))
    inputs = dict(tail.compute_inputs(texts))
    frozen, tuned = (
        replace(batch, captions=replace(batch.captions, tokens=tokens.half()))
        for tokens in (states, torch.cat([inputs[text] for text in texts]))
    )
    return frozen, tuned, dict(bert.tokenizer(texts, padding=True, return_tensors="pt"))


def build_image_batches(
    tail: ImageTail, batch: TrainingBatch
) -> tuple[TrainingBatch, TrainingBatch, dict[str, torch.Tensor]]:
    """Return `batch` with stored regions, `batch` with the inputs of `tail`, and the model's own arguments."""
    grid, image_count = tail.extractor, len(batch.images.features)
    pixels = np.random.default_rng(0).integers(256, size=(image_count, grid.side, grid.side, 3), dtype=np.uint8)
    chunks = list(batched((grid.prepare(Image.fromarray(image)) for image in pixels), grid.batch_size))
    features = np.stack([regions.features for chunk in chunks for regions in grid.detect(chunk)])
    images = replace(batch.images, features=torch.from_numpy(features).half())
    tail_inputs = replace(images, hidden_states=torch.cat(list(map(tail.compute_inputs, chunks))).half())
    arguments = {"pixel_values": torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1}
    return replace(batch, images=images), replace(batch, images=tail_inputs), arguments


def build_step_trainer(
    batch: TrainingBatch, tails: nn.ModuleDict | None, workload: Workload, hardware: DeviceConfig
) -> Trainer:
    """Build the trainer that `itm train` uses on `hardware`, without compilation, for the frozen features `batch`."""
    member = resolve_member(MODEL, "paper", FLICKR30K, workload.matcher_settings)
    assert member.training is not None
    _, region_count, feature_dim = batch.images.features.shape
    inputs = InputSpec(region_count, feature_dim, False, token_width=batch.captions.tokens.shape[1])
    matcher = member.build_model(inputs).get_trainable_matcher()
    objective = Objective(member.build_loss(), member.build_miner())
    arguments = FinetunedMatcher(matcher, tails) if tails else matcher, objective, member.training, hardware
    if hardware.device.type == "cuda":
        return GraphTrainer(*arguments, ProcessGroup(), compiles=False)
    return Trainer(*arguments, ProcessGroup())


def build_plain_step(
    model: Any, layer_count: int, arguments: dict[str, torch.Tensor], hardware: DeviceConfig
) -> Callable[[], None]:
    """Return a step that trains the last `layer_count` layers of `model` on a trivial loss, with fused AdamW."""
    layers = nn.ModuleList(find_layers(model)[-layer_count:]).requires_grad_(True).train()
    optimizer = torch.optim.AdamW(layers.parameters(), lr=2e-5, fused=True)
    arguments = {name: tensor.to(hardware.device) for name, tensor in arguments.items()}

    def run_step() -> None:
        optimizer.zero_grad()
        with hardware.autocast():
            loss = model(**arguments).last_hidden_state[..., 0].float().square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(layers.parameters(), 2.0)
        optimizer.step()

    return run_step


def repeat_step(run_step: Callable[[], object], step_count: int) -> None:
    for _ in range(step_count):
        run_step()


def compare_steps(extractor: Bert | Grid, layer_count: int, workload: Workload, hardware: DeviceConfig) -> Row:
    batch_size = workload.batch_size
    batch = TrainingBatch(*generate_batches("dmrsn", batch_size, batch_size), build_diagonal_targets(batch_size))
    tail = TextTail(extractor, layer_count) if isinstance(extractor, Bert) else ImageTail(extractor, layer_count)
    tail.check_features()
    frozen_batch, tuned_batch, arguments = (
        build_text_batches(tail, batch) if isinstance(tail, TextTail) else build_image_batches(tail, batch)
    )
    frozen = build_step_trainer(frozen_batch, None, workload, hardware)
    tuned = build_step_trainer(frozen_batch, nn.ModuleDict({tail.modality: tail}), workload, hardware)
    plain_model = deepcopy(extractor.model)
    steps = [
        partial(tuned.run_step, move_features(tuned_batch, hardware), 2e-4, False),
        partial(frozen.run_step, move_features(frozen_batch, hardware), 2e-4, False),
        build_plain_step(plain_model, layer_count, arguments, hardware),
    ]
    for run_step in steps:
        repeat_step(run_step, WARMUP_STEP_COUNT)
    round_seconds = time_interleaved([partial(repeat_step, step, workload.step_count) for step in steps], hardware)
    tuned_ms, frozen_ms, plain_ms = (1000 * seconds / workload.step_count for seconds in round_seconds)
    mode = "as a CUDA graph" if isinstance(tuned, GraphTrainer) and tuned.is_enabled else "eager"
    return (
        f"A step of {MODEL} with `{tail.setting}`: {batch_size} pairs, {workload.depth} layers of width "
        f"{workload.hidden_dim}",
        f"{tuned_ms:.1f} ms ({mode}), {tuned_ms / (frozen_ms + plain_ms):.2f} of a frozen step ({frozen_ms:.1f} ms) "
        f"plus a plain transformers step ({plain_ms:.1f} ms)",
    )


def move_features(batch: TrainingBatch, hardware: DeviceConfig) -> TrainingBatch:
    """Put the features of `batch` on the device, as training does if they fit."""
    captions = replace(batch.captions, tokens=batch.captions.tokens.to(hardware.device))
    return replace(batch, images=batch.images.to(hardware.device), captions=captions)


def measure_finetuning(hardware: DeviceConfig, only_modality: str) -> Iterator[Row]:
    """Time both backbones, or that of `only_modality`, which is "text" or "image"."""
    workload = BASE_WORKLOAD if hardware.device.type == "cuda" else SMALL_WORKLOAD
    for modality in [only_modality] if only_modality else ["text", "image"]:
        with tempfile.TemporaryDirectory() as directory:
            extractor = build_extractor(modality, workload, Path(directory), hardware)
            for layer_count in workload.layer_counts:
                yield compare_steps(extractor, layer_count, workload, hardware)
