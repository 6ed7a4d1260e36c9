"""Synthetic scenes for tests. The stores in `fixtures/` contain these images and captions, so they must not change."""

import csv
import io
import itertools
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

from itm.files.writing import open_atomically, write_bytes

IMAGE_SIZE = 224
COLORS = {
    "red": "#d62828",
    "orange": "#f77f00",
    "yellow": "#f5d400",
    "green": "#2a9d3f",
    "blue": "#1d5fd6",
    "purple": "#8e35b5",
}
BACKGROUNDS = {"white": "#f4f1ea", "black": "#1c1c22"}
# Each shape's vertex count, and the radii that its vertices alternate between.
SHAPES = {"circle": (48, [0.85]), "square": (4, [1.05]), "triangle": (3, [1.1]), "star": (10, [1.1, 0.45])}
CAPTION_TEMPLATES = [
    "{a} and {b} on a {ground} background",
    "there is {b} with {a}, against {ground}",
    "a {ground} picture that shows {a} next to {b}",
]


def draw_scenes(directory: Path, count: int) -> tuple[Path, Path]:
    """Write `count` distinct scenes and their caption file to `directory`. Return the image directory and that file."""
    generator = random.Random(0)
    objects = list(itertools.product(COLORS, SHAPES))
    scenes = generator.sample(list(itertools.product(itertools.combinations(objects, 2), BACKGROUNDS)), count)
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["image", "caption", "split"])
    for index, (pair, background) in enumerate(scenes):
        name, split = f"scene-{index:03d}.png", {0: "test", 1: "val", 2: "test"}.get(index % 10, "train")
        with open_atomically(directory / "photos" / name) as file:
            _draw_scene(generator.sample(pair, 2), background, generator).save(file, "PNG")
        for template in CAPTION_TEMPLATES:
            a, b = (
                f"{'an' if color == 'orange' else 'a'} {color} {shape}" for color, shape in generator.sample(pair, 2)
            )
            writer.writerow([name, template.format(a=a, b=b, ground=background), split])
    write_bytes(directory / "captions.csv", table.getvalue().encode())
    return directory / "photos", directory / "captions.csv"


def _draw_scene(objects: list[tuple[str, str]], background: str, generator: random.Random) -> Image.Image:
    canvas_size = 2 * IMAGE_SIZE  # Drawn at twice the size and downscaled, for antialiasing.
    image = Image.new("RGB", (canvas_size, canvas_size), BACKGROUNDS[background])
    for (color, shape), x_fraction in zip(objects, (0.26, 0.74), strict=True):
        x, y, size = (
            canvas_size * x_fraction,
            canvas_size * generator.uniform(0.27, 0.73),
            canvas_size * generator.uniform(0.17, 0.21),
        )
        vertex_count, radii = SHAPES[shape]
        start_angle = math.pi / 4 if shape == "square" else 0
        polar = [
            (size * radii[n % len(radii)], start_angle + 2 * math.pi * n / vertex_count) for n in range(vertex_count)
        ]
        ImageDraw.Draw(image).polygon([(x + r * math.sin(t), y - r * math.cos(t)) for r, t in polar], COLORS[color])
    return image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.LANCZOS)
