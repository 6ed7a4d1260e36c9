"""Measure whether a word's attention is on the shape that it names."""

from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image, ImageDraw

from itm import load
from itm.scenes import IMAGE_SIZE, Shape, build_scenes


def is_overlapping(box: list[float], thing: Shape) -> bool:
    """Return True if `box` contains any pixel of `thing`, as about a quarter of the grid's cells do."""
    pixels = Image.new("1", (IMAGE_SIZE, IMAGE_SIZE))
    ImageDraw.Draw(pixels).polygon(thing.get_vertices(IMAGE_SIZE), 1)
    return pixels.crop(box).getbbox() is not None


def measure_word_grounding(run: Path, split: str) -> dict[str, float]:
    """Return the percentages of color words and shape words in `split` whose top region overlaps their shape."""
    model = load(run)
    hits: dict[str, list[bool]] = {"colour": [], "shape": []}
    for scene in build_scenes():
        for caption in scene.captions if scene.split == split else ():
            explanation = model.explain(scene.name, caption)
            top_region_by_word = dict(zip(explanation.words, np.argmax(explanation.attention, axis=1), strict=True))
            for thing in scene.things:
                for kind, word in (("colour", thing.colour), ("shape", thing.shape)):
                    hits[kind].append(is_overlapping(explanation.boxes[top_region_by_word[word]], thing))
    return {kind: round(100 * fmean(flags), 1) for kind, flags in hits.items()}
