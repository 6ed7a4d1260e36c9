import shutil
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from itm import ItmError, load
from itm.extract.vocabulary import compute_word_spans
from itm.search import ImageFiles
from itm.search.spans import group_tokens_into_words
from itm.store import ImageReader, Location
from itm.store.dataset import Dataset
from tests.search.cases import copy_run_with_data, train_on_imported_features, write_store

CAPTION = "A red Triangle, and a star"


@pytest.mark.parametrize("kind", [("dmrsn", "fast", "bert"), ("dmrsn", "paper", "bert"), ("sgraf", "paper", "bigru")])
def test_explain_prints_consistent_json_and_writes_the_figure(kind, train_run, tiny_dataset, run_cli_json, tmp_path):
    run, image_path = train_run(*kind), tiny_dataset.image_directory / "scene-002.png"
    result = run_cli_json("explain", run, image_path, CAPTION, "--out", tmp_path / "why.png")
    assert result["words"] == ["A", "red", "Triangle", ",", "and", "a", "star"]
    assert result["score"] == pytest.approx(load(run).score(image_path, CAPTION).item(), abs=1e-5)
    assert np.shape(result["boxes"]) == (36, 4) and result["size"] == [224, 224]
    assert result["members"][0]["regions_ask"] == (kind == ("dmrsn", "paper", "bert"))
    if result["members"][0]["regions_ask"]:  # The rest of a region's attention is on the special tokens.
        assert 0 < np.sum(result["attention"], axis=0).min() <= np.sum(result["attention"], axis=0).max() <= 1 + 1e-5
    else:
        np.testing.assert_allclose(np.sum(result["attention"], axis=1), np.ones(7), atol=1e-5)
    shapes = {
        member["model"]: (len(member["weights"]), [np.shape(layer) for layer in member["paths"]])
        for member in result["members"]
    }
    assert shapes in ({"dmrsn": (0, [(4, 4), (4, 4), (4, 1)])}, {"sgr": (3, []), "saf": (1, [])})
    for weights in (weights for member in result["members"] for weights in member["weights"].values()):
        assert weights["whole"] + sum(weights["words"]) + weights["markers"] == pytest.approx(1, abs=1e-4)
    assert Image.open(tmp_path / "why.png").width == 2100


def test_word_attention_is_the_mean_of_its_tokens(train_run):
    searcher = load(train_run())
    [matcher], reader = searcher.model.members.values(), searcher.model.open_reader(searcher.collection.dataset)
    image = searcher.scorer.encode(reader.read_images(["scene-002.png"]))
    tokens = matcher.explain(
        image, searcher.scorer.encode(searcher.queries.read_caption_batch(["red triangle"]))
    ).attention.cpu()
    result = searcher.explain("scene-002.png", "red triangle")
    np.testing.assert_allclose(result.attention, [tokens[1], (tokens[2] + tokens[3]) / 2], atol=1e-6)


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ('He said "don\'t", twice.', ["He", "said", '"', "don't", '"', ",", "twice", "."]),
        ("İstanbul's well-lit bay", ["İstanbul's", "well-lit", "bay"]),
        ("cannot and/or cafe\u0301", ["cannot", "and/or", "cafe\u0301"]),
    ],
)
def test_group_tokens_into_words_assigns_every_bigru_token(caption, words):
    result = group_tokens_into_words(caption, spans := compute_word_spans(caption))
    assert [caption[word.start : word.stop] for word in result] == words
    assert [token for word in result for token in word.token_indices] == list(range(1, len(spans) - 1))


def test_group_tokens_into_words_separates_chinese_characters():
    assert len(group_tokens_into_words("红星", [(0, 0), (0, 1), (1, 2), (0, 0)])) == 2


def test_explain_supports_each_format_long_captions_and_features_without_boxes(
    train_run, tiny_dataset, run_cli_json, run_cli, run_cli_expecting_error, tmp_path
):
    run = train_on_imported_features(tiny_dataset, run_cli_json)
    result = run_cli("explain", run, "scene-002.png", "$a^$ 红 " + "red star " * 30, "--out", tmp_path / "why.svg")
    assert result.exit_code == 0 and "--photos DIR" in result.stderr and result.stdout.startswith("Score")
    result = run_cli_json(
        "explain", run, "scene-002.png", "star", "--photos", tiny_dataset.image_directory, "--out", tmp_path / "why.pdf"
    )
    assert result["boxes"] is None and (tmp_path / "why.pdf").read_bytes().startswith(b"%PDF")
    assert ".png, .pdf or .svg" in run_cli_expecting_error(
        "explain", run, "scene-002.png", "star", "--out", tmp_path / "why.doc"
    )
    assert "no word" in run_cli_expecting_error("explain", train_run(), "scene-002.png", "\u200b")


def test_explain_and_serve_suggest_the_flag_when_the_image_directory_is_missing(
    train_run, tiny_dataset, run_cli_json, run_cli_expecting_error, tmp_path
):
    run, store, image_directory = copy_run_with_data(tiny_dataset, train_run(), tmp_path)
    index = store / "images/index.json"
    index.write_text(index.read_text().replace(str(tiny_dataset.image_directory.resolve()), "/missing"))
    assert load(run).collection.image_files.get_path("scene-002.png") == image_directory.resolve() / "scene-002.png"
    moved = image_directory.rename(tmp_path / "moved")
    command = ("explain", run, "scene-002.png", "a star", "--out", tmp_path / "why.svg")
    assert "--photos DIR" in run_cli_expecting_error(*command)
    assert "--photos DIR" in run_cli_expecting_error(*command, "--photos", run)
    assert "--photos DIR" in run_cli_expecting_error("serve", run, "--port", 0)
    assert run_cli_json(*command, "--photos", moved)["image"] == "scene-002.png"


def test_image_names_resolve_only_to_files_inside_the_directory(tiny_dataset, tmp_path):
    image_directory, reader = tmp_path / "photos", ImageReader(tiny_dataset.store)
    image_directory.mkdir()
    decomposed = image_directory / unicodedata.normalize("NFD", "café.png")
    for path in (decomposed, tmp_path / "outside.png", image_directory / "unlisted.png", image_directory / "notes.txt"):
        shutil.copy(tiny_dataset.image_directory / "scene-000.png", path)
    invalid_names = [
        "../outside.png",
        str(tmp_path / "outside.png"),
        "..\\outside.png",
        "notes.txt",
        "x" * 999 + ".png",
    ]
    rows = replace(reader.read(reader.names[:6]), names=["café.png", *invalid_names])
    store = write_store(
        tmp_path / "store", rows, reader.index.extractor, Location.from_path(image_directory, tmp_path / "store")
    )
    image_files = ImageFiles(Dataset(store))
    assert image_files.get_path("café.png").samefile(decomposed)
    for name in [*invalid_names, "unlisted.png"]:
        with pytest.raises(ItmError):
            image_files.get_path(name)


def test_explain_uses_the_zero_shot_map_for_a_run_without_cross_attention(dual_encoder):
    run, zero_shot = (
        load(path).explain("scene-000.png", "a red star on a white background")
        for path in (dual_encoder.run(), dual_encoder.store)
    )
    assert run.attention == zero_shot.attention and run.members[0].label == "similarity"
