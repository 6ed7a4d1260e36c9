"""Compare the extractors with the scripts that a user would otherwise write."""

import random
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.common import Row, describe_matmul_utilization, get_peak_gb, time_interleaved
from itm import pipeline
from itm.device import DeviceConfig
from itm.extract.bert import Bert, BertSettings
from itm.extract.dual.text import TextTower, TextTowerSettings
from itm.extract.dual.vision import Siglip, SiglipSettings
from itm.extract.grid import Grid, GridSettings
from itm.extract.hub import fetch_model
from itm.extract.image_decoding import load_reduced_image
from itm.extract.model_loading import load_model
from itm.extract.text import DEFAULT_ENCODER
from itm.scenes import build_scenes, write_scenes

PROPOSALS = 300


@torch.inference_mode()
def measure_bottom_up(hardware: DeviceConfig, _: str) -> Iterator[Row]:
    """Time one 600 x 800 image. The reference is given its proposals, and selects no boxes."""
    if not find_spec("detectron2"):
        yield "bottom-up", "not run: it needs detectron2"
        return
    from benchmarks import detector
    from itm.extract.bottom_up.model import FasterRcnn

    image = detector.prepare_random_image(600)
    mean_feature = detector.compute_mean_feature(image, hardware)
    model = FasterRcnn(detector.build_random_network(mean_feature), hardware)
    function = partial(model.detect_regions, [image], PROPOSALS)
    [regions] = function()
    memory = get_peak_gb(hardware)
    network, pixels = detector.build_random_network().to(hardware.device), image.to_network_input(hardware.device)
    proposals = detector.compute_proposals(model, image, PROPOSALS)[1].to(hardware.device)

    def run_reference() -> None:
        network.classify(detector.compute_reference_features(network, pixels.contiguous(), proposals))

    reference_seconds, elapsed = time_interleaved([run_reference, function], hardware)
    comparison = (
        f"{elapsed:.3g} s and {memory:.2f} GB against {reference_seconds:.3g} s and {get_peak_gb(hardware):.1f} GB"
    )
    yield f"bottom-up, {len(proposals)} proposals", f"{comparison}: {reference_seconds / elapsed:.1f} x"
    if hardware.is_mixed_precision:
        float32_model = FasterRcnn(detector.build_random_network(mean_feature), hardware.with_float32())
        run_float32 = partial(float32_model.detect_regions, [image], PROPOSALS)
        equal_count = (np.abs(run_float32()[0].boxes - regions.boxes).max(1) < 0.1).sum()
        reference_seconds, elapsed = time_interleaved([run_float32, function], hardware)
        yield (
            "bottom-up, against float32",
            f"{elapsed:.3g} s against {reference_seconds:.3g} s; {equal_count} of 36 boxes are the same",
        )


def _compare_with_model_only(
    command: Callable[[], object],
    store: Path,
    run_model: Callable[[], object],
    count: int,
    unit: str,
    hardware: DeviceConfig,
) -> str:
    """Time `command` and `run_model` on `count` items. The time of a repeated `command` is subtracted."""

    def reset_and_run_model() -> None:
        shutil.rmtree(store, ignore_errors=True)
        with torch.inference_mode(), hardware.autocast():
            run_model()

    model_seconds, first_seconds, noop_seconds = time_interleaved(
        [reset_and_run_model, command, command], hardware, round_count=5
    )
    elapsed = first_seconds - noop_seconds
    rates = (
        f"{count / elapsed:,.1f} {unit}/s, {model_seconds / elapsed:.0%} of the model's {count / model_seconds:,.1f}"
    )
    return f"{rates}; {describe_matmul_utilization(reset_and_run_model, elapsed, hardware)}"


def measure_grid(hardware: DeviceConfig, _: str) -> Iterator[Row]:
    count = 128 if hardware.device.type == "cpu" else 448
    with tempfile.TemporaryDirectory() as directory:
        images, store = write_scenes(Path(directory), build_scenes()[:count])[0], Path(directory, "store")
        for path in list(images.iterdir()):  # as large as COCO's
            load_reduced_image(path).image.resize((640, 480)).save(path.with_suffix(".jpg"), quality=90)
            path.unlink()
        detector = Grid(Grid.default_weights, GridSettings(), hardware)
        pixels = torch.randn(count, 3, detector.side, detector.side, device=hardware.device)

        def run_model() -> None:
            for batch in pixels.split(detector.batch_size):
                detector.model(pixel_values=batch)

        command = partial(pipeline.extract_images, images, store, detector="grid", device=str(hardware.device))
        yield "grid", _compare_with_model_only(command, store, run_model, count, "images", hardware)


def _write_phone_images(directory: Path, count: int) -> list[Path]:
    """Write `count` scenes with sensor noise, as JPEGs of 12 megapixels and about 2.5 MB."""
    noise = np.random.default_rng(0).integers(-6, 7, (3024, 4032, 1), np.int16)
    paths = []
    for scene in sorted(write_scenes(directory, build_scenes()[:count])[0].iterdir()):
        pixels = np.asarray(load_reduced_image(scene).image.resize((4032, 3024))) + noise
        paths.append(scene.with_suffix(".jpg"))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(paths[-1], quality=90)
        scene.unlink()
    return paths


def measure_siglip(hardware: DeviceConfig, _: str) -> Iterator[Row]:
    """Compare with the loop in transformers' documentation, run in batches and in the fastest precision."""
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    count, snapshot = 16 if hardware.device.type == "cpu" else 256, fetch_model(Siglip.default_weights)
    detector = Siglip(Siglip.default_weights, SiglipSettings(), hardware)
    peer_model = load_model(AutoModel, snapshot).to(hardware.device, hardware.dtype)
    processor, tokenizer = (kind.from_pretrained(snapshot.path) for kind in (AutoImageProcessor, AutoTokenizer))

    def compare_with_peer(
        peer: Callable[[], object], function: Callable[[], object], item_count: int, unit: str
    ) -> str:
        reference_seconds, elapsed = time_interleaved([torch.inference_mode()(peer), function], hardware)
        peer_rate = f"{item_count / reference_seconds:.1f} for transformers on {hardware}"
        return f"{item_count / elapsed:.1f} {unit}/s against {peer_rate}: {reference_seconds / elapsed:.2f} x"

    def encode_images_with_peer(images: list[Image.Image]) -> None:
        pixels = processor(images, return_tensors="pt")["pixel_values"].to(hardware.device, hardware.dtype)
        peer_model.get_image_features(pixel_values=pixels).pooler_output.cpu()

    with tempfile.TemporaryDirectory() as directory:
        paths, store = _write_phone_images(Path(directory), count), Path(directory, "store")
        decoders = [partial(load_reduced_image, paths[0], side) for side in (None, detector.min_side)]
        reference_seconds, elapsed = time_interleaved(decoders, hardware, round_count=9)
        full, reduced = detector.detect([detector.prepare(decode().image) for decode in decoders])
        cosine = torch.cosine_similarity(torch.tensor(full.pooled), torch.tensor(reduced.pooled), dim=0)
        yield (
            "Decoding 12 megapixels",
            f"{elapsed * 1e3:.0f} ms against {reference_seconds * 1e3:.0f} ms at full size; cosine {cosine:.4f}",
        )

        def index_with_peer() -> None:
            shutil.rmtree(store, ignore_errors=True)
            for start in range(0, count, detector.batch_size):
                encode_images_with_peer(
                    [Image.open(path).convert("RGB") for path in paths[start : start + detector.batch_size]]
                )

        precision = str(hardware.dtype).removeprefix("torch.")
        options = {"detector": "siglip", "device": str(hardware.device), "precision": precision}
        command = partial(pipeline.extract_images, paths[0].parent, store, **options)
        yield "siglip, indexing 12 megapixels", compare_with_peer(index_with_peer, command, count, "images")
        small_images = [decoders[1]().image.resize((224, 224))] * detector.batch_size

    def encode_images() -> None:
        detector.detect(list(map(detector.prepare, small_images)))

    yield (
        "siglip, the image tower",
        compare_with_peer(partial(encode_images_with_peer, small_images), encode_images, len(small_images), "images"),
    )

    encoder = TextTower(Siglip.default_weights, TextTowerSettings(), hardware)
    captions = ["a brown dog runs along the beach with a red ball"] * (encoder.batch_tokens // encoder.max_tokens)

    def encode_captions_with_peer() -> None:
        inputs = tokenizer(captions, padding="max_length", max_length=encoder.max_tokens, return_tensors="pt")
        peer_model.get_text_features(input_ids=inputs["input_ids"].to(hardware.device)).pooler_output.cpu()

    encode_captions = partial(encoder.encode, captions)
    yield (
        "siglip, the text tower",
        compare_with_peer(encode_captions_with_peer, encode_captions, len(captions), "captions"),
    )


def measure_text(hardware: DeviceConfig, _: str) -> Iterator[Row]:
    count, generator = 1024 if hardware.device.type == "cpu" else 32768, random.Random(0)
    bert = Bert(DEFAULT_ENCODER, BertSettings(), hardware)
    words = sorted(word for word in bert.tokenizer.vocab if word.isalpha() and word.isascii())
    captions = [" ".join(generator.choices(words, k=generator.randint(6, 18))) for _ in range(count)]
    tokens = sum(map(len, bert.tokenizer(captions)["input_ids"]))
    ids = torch.ones(round(tokens / 14), 14, dtype=torch.long, device=hardware.device)

    def run_model() -> None:
        for batch in ids.split(bert.batch_tokens // 14):
            bert.model(input_ids=batch)

    with tempfile.TemporaryDirectory() as directory:
        table, store = Path(directory, "captions.csv"), Path(directory, "store")
        table.write_text("image,caption\n" + "".join(f"{n}.jpg,{caption}\n" for n, caption in enumerate(captions)))
        command = partial(pipeline.extract_text, table, store, splits=["train"], device=str(hardware.device))
        yield "extract-text", _compare_with_model_only(command, store, run_model, tokens, "tokens", hardware)
