"""A synthetic dataset of drawn scenes of two colored shapes, with captions that state their relative position.

Scenes come in sets of four that have the same two shapes, so only the positions distinguish the scenes of a set.
"""

import csv
import io
import itertools
import math
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from itm.files.writing import open_atomically, write_bytes

IMAGE_SIZE = 224
BACKGROUND_COLOR = "#f4f1ea"
COLORS = {"red": "#d62828", "yellow": "#f5c400", "green": "#2a9d3f", "blue": "#1d5fd6", "purple": "#8e35b5"}
# Each shape's vertex count, and the radii that its vertices alternate between.
SHAPES = {"circle": (48, [0.85]), "square": (4, [1.05]), "triangle": (3, [1.1]), "star": (10, [1.1, 0.45])}
RELATIONS = [("left of", "right of"), ("above", "below")]  # Along the x axis and the y axis.
SPLITS = ["test", "val", "train", "train"]  # The sets are assigned to these in rotation.


@dataclass(frozen=True)
class Shape:
    colour: str
    shape: str
    x: float  # The center and the size are fractions of the image size.
    y: float
    size: float

    def __str__(self) -> str:
        return f"a {self.colour} {self.shape}"

    def get_vertices(self, image_size: float) -> list[tuple[float, float]]:
        """Return the polygon's vertices in a square image of `image_size` pixels."""
        vertex_count, radii = SHAPES[self.shape]
        start_angle = math.pi / 4 if self.shape == "square" else 0
        polar = [
            (self.size * radii[index % len(radii)], start_angle + 2 * math.pi * index / vertex_count)
            for index in range(vertex_count)
        ]
        return [
            (image_size * (self.x + radius * math.sin(angle)), image_size * (self.y - radius * math.cos(angle)))
            for radius, angle in polar
        ]


@dataclass(frozen=True)
class Scene:
    name: str
    split: str
    things: tuple[Shape, Shape]
    captions: tuple[str, str]

    def render_image(self) -> Image.Image:
        canvas_size = 2 * IMAGE_SIZE  # Supersampling gives smooth edges.
        image = Image.new("RGB", (canvas_size, canvas_size), BACKGROUND_COLOR)
        for thing in self.things:
            ImageDraw.Draw(image).polygon(thing.get_vertices(canvas_size), COLORS[thing.colour])
        return image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.LANCZOS)


def build_scenes() -> list[Scene]:
    """Return four arrangements of every pair of shapes that differ in color and type. A pair is in one split."""
    generator = random.Random(0)
    kinds = itertools.product(COLORS, SHAPES)
    pairs = [(a, b) for a, b in itertools.combinations(kinds, 2) if a[0] != b[0] and a[1] != b[1]]
    generator.shuffle(pairs)

    def create_shape(kind: tuple[str, str], axis: int, along: float) -> Shape:
        across = generator.uniform(0.4, 0.6)
        x, y = (along, across) if axis == 0 else (across, along)
        return Shape(*kind, x, y, size=generator.uniform(0.18, 0.22))

    scenes: list[Scene] = []
    for pair, split in zip(pairs, itertools.cycle(SPLITS)):
        for (axis, (before, after)), ordered_kinds in itertools.product(enumerate(RELATIONS), (pair, pair[::-1])):
            first, second = (
                create_shape(kind, axis, along) for kind, along in zip(ordered_kinds, (0.25, 0.75), strict=True)
            )
            captions = f"{first} {before} {second}", f"{second} {after} {first}"
            scenes.append(Scene(f"scene-{len(scenes):03d}.png", split, (first, second), captions))
    return scenes


def write_scenes(directory: Path, scenes: list[Scene], *, shape_captions: bool = False) -> tuple[Path, Path]:
    """Write `scenes` and a caption file with their splits, and return the paths of the images and of that file.

    With `shape_captions`, a training scene also has a caption for each of its shapes alone, such as "a red star".
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["image", "caption", "split"])
    for scene in scenes:
        with open_atomically(directory / "photos" / scene.name) as file:
            scene.render_image().save(file, "PNG")
        extra_captions = map(str, scene.things) if shape_captions and scene.split == "train" else ()
        writer.writerows([scene.name, caption, scene.split] for caption in (*scene.captions, *extra_captions))
    write_bytes(directory / "captions.csv", buffer.getvalue().encode())
    return directory / "photos", directory / "captions.csv"
