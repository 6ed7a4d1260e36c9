"""A toy dual encoder that embeds colors, and a dataset of drawn scenes with the box of each square."""

import functools
import itertools
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageColor, ImageDraw

from itm.extract.dual.text import TextTower
from itm.extract.dual.vision import Siglip
from tests.tiny import SMALL_MODEL_FLAGS, build_set_flags, make_dual_encoder

COLORS = {"red": "#d62828", "orange": "#f77f00", "yellow": "#f5d400"}
COLORS |= {"green": "#2a9d3f", "blue": "#1d5fd6", "purple": "#8e35b5"}
IMAGE_SIZE, CELL_SIZE = (300, 180), (50, 30)
PALETTE = np.array([*map(ImageColor.getrgb, COLORS.values()), (255, 255, 255)])


def build_embedding(fractions):
    """Return a vector of the color `fractions`, with one component that all vectors have in common."""
    return np.array([*fractions, 0.5, *[0] * (15 - len(fractions))], np.float32)


def draw_scene(path, boxes):
    """Write an image to `path` in which each color of `boxes` fills its box."""
    image = Image.new("RGB", IMAGE_SIZE, "white")
    for color, (x1, y1, x2, y2) in boxes.items():
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), COLORS[color])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def get_cell_box(cell_index):
    y, x = divmod(cell_index, 6)
    return [x * CELL_SIZE[0], y * CELL_SIZE[1], (x + 1) * CELL_SIZE[0], (y + 1) * CELL_SIZE[1]]


@pytest.fixture
def color_scenes(monkeypatch, tmp_path_factory, tmp_path, run_cli_json):
    """The dataset. `boxes` maps each image to the box of each color. `2021`, `2022` and `private` have every pair."""
    original_detect, original_encode = Siglip.detect, TextTower.encode

    def detect(self, prepared):
        detections = []
        for regions, (pixels, _) in zip(original_detect(self, prepared), prepared, strict=True):
            nearest = np.abs(pixels[:, :, None] - PALETTE).sum(-1).argmin(-1)
            fractions = np.eye(len(PALETTE))[nearest].reshape(6, 8, 6, 8, -1).mean((1, 3)).reshape(36, -1)[:, :-1]
            features = np.concatenate([list(map(build_embedding, fractions)), regions.features[:, 16:]], axis=1)
            detections.append(replace(regions, features=features, pooled=build_embedding(fractions.max(0) > 0.5)))
        return detections

    def encode(self, captions, *rest):
        mentions = ([color in re.findall(r"\w+", caption) for color in COLORS] for caption in captions)
        pairs = zip(original_encode(self, captions, *rest), mentions, strict=True)
        return [replace(tokens, pooled=build_embedding(fractions)) for tokens, fractions in pairs]

    monkeypatch.setattr(Siglip, "detect", detect)
    monkeypatch.setattr(TextTower, "encode", encode)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("itm.pipeline.directory_sync.MAX_UNTHROTTLED_LISTING_SECONDS", 1e9)
    return _build_dataset(tmp_path_factory.getbasetemp() / "color_scenes", run_cli_json)


@functools.cache
def _build_dataset(directory, run_cli_json):
    generator, boxes, rows = random.Random(0), {}, ["image,caption,split"]
    for subdirectory, pair in itertools.product(("2021", "2022", "private"), itertools.combinations(COLORS, 2)):
        name = f"{subdirectory}/{'-'.join(pair)}.png"
        boxes[name] = dict(zip(pair, map(get_cell_box, generator.sample(range(36), 2)), strict=True))
        draw_scene(directory / "photos" / name, boxes[name])
        caption = f"{'secret' if subdirectory == 'private' else 'a'} {pair[0]} square and a {pair[1]} square"
        rows.append(f"{name},{caption},{'val' if subdirectory == '2022' else 'train'}")
    (directory / "captions.csv").write_text(text := "\n".join(rows))
    weights, store = make_dual_encoder(directory / "siglip", text, seed=7), directory / "store"
    run_cli_json("extract-images", directory / "photos", "--out", store, "--detector", "siglip", "--weights", weights)
    run_cli_json("extract-text", directory / "captions.csv", "--out", store)

    @functools.cache
    def train_with_head():
        run_cli_json(
            "train",
            store,
            "--out",
            directory / "run",
            "--model",
            "dmrsn",
            *SMALL_MODEL_FLAGS,
            *build_set_flags(head_weight=0.05),
        )
        return directory / "run"

    return SimpleNamespace(
        image_directory=directory / "photos", weights=weights, store=store, boxes=boxes, train_with_head=train_with_head
    )
