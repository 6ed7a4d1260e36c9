"""`itm extract-images` as a whole command, on generated JPEG files and random weights. Nothing is downloaded."""

import io
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.common import Row
from itm.device import DeviceConfig

IMAGE_SIZES = [(640, 480), (640, 427), (640, 480), (480, 640), (500, 375)]  # common in COCO
DISTINCT_PICTURE_COUNT = 40
POLL_SECONDS = 0.01
# The detector, the precision, and the number of images on CUDA and on other devices.
ROWS = [
    ("siglip", "auto", 8192, 32),
    ("bottom-up", "auto", 512, 2),
    ("bottom-up", "float16", 1024, 0),
    ("grid", "auto", 8192, 64),
    ("bottom-up", "float32", 128, 0),
]


def generate_image(index: int) -> Image.Image:
    """Return smooth color patches with noise, which take about 150 kB as a JPEG."""
    generator, (width, height) = np.random.default_rng(index), IMAGE_SIZES[index % len(IMAGE_SIZES)]
    patches = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((width, height))
    pixels = np.asarray(patches) + generator.integers(-20, 21, (height, width, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_images(directory: Path, image_count: int) -> Path:
    """Write `image_count` files to `directory`. A trailer gives each its own digest, so that each is extracted."""
    directory.mkdir()
    contents = []
    for index in range(min(image_count, DISTINCT_PICTURE_COUNT)):
        generate_image(index).save(buffer := io.BytesIO(), "JPEG", quality=90)
        contents.append(buffer.getvalue())
    for index in range(image_count):
        (directory / f"{index:06d}.jpg").write_bytes(contents[index % len(contents)] + index.to_bytes(4))
    return directory


def save_siglip_weights(directory: Path, hardware: DeviceConfig) -> None:
    """Write a model with SigLIP 2 Base's vision tower, and complete its first-use check."""
    import transformers
    from tokenizers import Tokenizer, models

    from itm.extract.dual.vision import Siglip

    text_config = {"vocab_size": 2, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 1}
    transformers.SiglipModel(transformers.SiglipConfig(text_config=text_config)).save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, "<unk>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)
    settings = {"size": {"height": 224, "width": 224}, "resample": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    Siglip.download(str(directory))


def save_grid_weights(directory: Path, hardware: DeviceConfig) -> None:
    """Write a model of DINOv2 Small's size."""
    import transformers

    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14)
    transformers.Dinov2Model(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"crop_size": {"height": 224, "width": 224}}))


def save_bottom_up_weights(path: Path, hardware: DeviceConfig) -> None:
    from benchmarks.detector import save_random_weights

    save_random_weights(path, generate_image(0), hardware)


WEIGHT_WRITERS = {"bottom-up": save_bottom_up_weights, "siglip": save_siglip_weights, "grid": save_grid_weights}


def time_extraction(image_directory: Path, store: Path, *flags: object) -> tuple[float, float]:
    """Return the command's total seconds, and those after start-up, which ends when it creates the store."""
    command = [sys.executable, "-m", "itm", "extract-images", *map(str, (image_directory, "--out", store, *flags))]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        while process.poll() is None and not (store / "images").exists():
            time.sleep(POLL_SECONDS)
        startup_end = time.perf_counter()
        if process.wait():
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
    end = time.perf_counter()
    return end - start, end - startup_end


def measure_extraction(hardware: DeviceConfig, only_detector: str) -> Iterator[Row]:
    """Time each of `ROWS`, or those of `only_detector`. The time after start-up includes hashing and the exit."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for detector, precision, cuda_count, other_count in ROWS:
            image_count = cuda_count if hardware.device.type == "cuda" else other_count
            if not image_count or only_detector not in ("", detector):
                continue
            if not (weights := root / detector).exists():
                WEIGHT_WRITERS[detector](weights, hardware)
            if not (image_directory := root / f"images-{image_count}").exists():
                write_images(image_directory, image_count)
            flags = ["--detector", detector, "--weights", weights, "--precision", precision]
            total, working = time_extraction(image_directory, root / "store", *flags, "--device", hardware.device)
            shutil.rmtree(root / "store")
            rate = f"{1000 * working / image_count:,.2f} ms an image, or {image_count / working:,.1f} a second"
            yield (
                f"`extract-images --detector {detector} --precision {precision}`, {image_count:,} images",
                f"{rate}, after {total - working:.0f} s of start-up; {total:.0f} s in all",
            )
