"""Explicit negative captions teach color-shape binding, which positive captions alone do not.

An image shows two colored shapes, and its negative caption swaps their colors. That caption has the same words as the
positive, so it is harder than any other image's caption. The features are synthetic, because the toy encoders do not
detect shapes.
"""

import numpy as np
import pandas as pd
import pytest

from itm import load, pipeline
from itm.store import Extractor, ImageRows, TextWriter
from itm.store.text import TextRows
from tests.search.cases import write_store

CLASS_COUNT, CODE_DIM = 16, 12  # The number of colors or shapes, and the dimension of each one's code.
SPLITS = ["train"] * 600 + ["val"] * 100 + ["test"] * 200
BINDING_SCALE, NOISE_STD = 0.3, 0.3  # The strength of the color-shape binding in an image, and the noise added to it.
SMALL = {"width": 32, "batch_size": 32, "epochs": 3, "learning_rate": 4e-3}
TRAINING_OPTIONS = {
    "adapters": {},
    "paper": {"model": "scan", "recipe": "paper", "settings": SMALL},
    "fast": {"model": "scan", "recipe": "fast", "settings": SMALL | {"adapter_weight": 0}},
}


def make_stores(directory):
    """Write two dual encoder stores to `directory`, without and with negative captions, and return their table."""
    random, encoder = np.random.default_rng(0), Extractor("siglip", "made-up")
    color_codes, shape_codes = random.choice([-1.0, 1.0], (2, CLASS_COUNT, CODE_DIM))
    colors, shapes = random.random((2, len(SPLITS), CLASS_COUNT)).argsort(-1)[..., :2]  # [scenes, 2] each

    def encode_objects(colors, is_image=False):
        """Encode `colors` as [scenes, 2, 3 * CODE_DIM]. The last third binds color to shape, shifted if `is_image`."""
        color, shape = color_codes[colors], shape_codes[shapes]
        bound = BINDING_SCALE * np.roll(color * shape, 1 if is_image else 0, axis=-1)
        return np.concatenate([color, shape, bound], axis=-1).astype(np.float32)

    def format_captions(colors):
        return [f"a c{a} s{x} and a c{b} s{y}" for (a, b), (x, y) in zip(colors, shapes, strict=True)]

    names, swapped = [f"{n}.png" for n in range(len(SPLITS))], colors[:, ::-1]
    table = pd.DataFrame(
        {"image": names, "caption": format_captions(colors), "foil": format_captions(swapped), "split": SPLITS}
    )
    regions = encode_objects(colors, is_image=True) + NOISE_STD * random.standard_normal(
        (len(names), 2, 3 * CODE_DIM), np.float32
    )
    # A color word has the first third of its object's features, and a shape word has the rest.
    described, is_color = (
        np.concatenate([encode_objects(colors), encode_objects(swapped)]),
        np.arange(3 * CODE_DIM) < CODE_DIM,
    )
    words = np.concatenate([described * is_color, described * ~is_color], axis=1)
    tokens = dict(zip([*table.caption, *table.foil], words, strict=True))
    states = list(tokens.values())
    texts = TextRows(list(tokens), states, [np.array([(0, len(text))] * 4) for text in tokens], np.sum(states, 1))
    for name, rows in {"without": table.drop(columns="foil"), "with": table}.items():
        store = write_store(directory / name, ImageRows(names, names, regions, pooled=regions.sum(1)), encoder)
        pipeline.extract_text(rows, store, encoder="none")
        writer = TextWriter(store)
        writer.claim(encoder)
        writer.add([writer.write(texts)], 3 * CODE_DIM)
    return table


def measure_accuracy(model, table):
    test, searcher = table[table.split == "test"], load(model)
    positive_scores, negative_scores = (
        searcher.score(test.image, texts).diagonal() for texts in (test.caption, test.foil)
    )
    return 100 * (positive_scores > negative_scores).mean()


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    directory = tmp_path_factory.mktemp("swaps")
    return directory, make_stores(directory)


@pytest.mark.parametrize("kind", ["adapters", "fast"])
def test_negative_captions_improve_color_shape_binding(kind, stores, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "itm.pipeline.training.build_keyword_tasks", lambda *_: (None, None)
    )  # There is no encoder for the keywords.
    (directory, table), accuracies = stores, {}
    for name in ("without", "with"):
        pipeline.train(directory / name, tmp_path / name, **TRAINING_OPTIONS[kind])
        accuracies[name] = measure_accuracy(tmp_path / name, table)
    assert accuracies["with"] > accuracies["without"] + 8, accuracies


def test_negative_captions_add_one_margin_to_the_initial_paper_loss(stores, tmp_path):
    """The recipe eventually learns the binding without negatives too, so this compares losses, not accuracies."""
    (directory, _), losses = stores, []
    for name in ("without", "with"):
        pipeline.train(
            directory / name, tmp_path / name, max_steps=5, callback=losses.append, **TRAINING_OPTIONS["paper"]
        )
    without_negatives, with_negatives = (record["loss"] for record in losses)
    assert with_negatives - without_negatives == pytest.approx(0.2, abs=0.08)
