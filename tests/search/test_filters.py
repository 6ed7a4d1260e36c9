"""Negative texts, a text combined with an image, name filters, and pagination."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from itm import ItmError, load
from itm.search import gallery, score_fusion, vectors
from itm.store.sources import compute_file_digest
from tests.search.cases import train_on_imported_features

SENTENCE = "a picture with one red square somewhere in it"


def get_names(hits):
    return [hit["image"] for hit in hits]


@pytest.mark.parametrize("trained_head", [False, True])
@pytest.mark.parametrize(
    ("text", "negative_text"), [("red", "blue"), (SENTENCE, "blue"), ("red", SENTENCE.replace("red", "blue"))]
)
def test_negative_text_ranks_matching_images_last(color_scenes, trained_head, text, negative_text):
    searcher = load(color_scenes.train_with_head() if trained_head else color_scenes.store)
    assert sum("red-blue" in name for name in get_names(searcher.search(text, 15))) == 3
    hits = searcher.search(text, 99, unwanted=[negative_text, "green"])
    assert {name.partition("/")[2] for name in get_names(hits[:9])} == {
        "red-orange.png",
        "red-yellow.png",
        "red-purple.png",
    }
    confidences = [hit["confidence"] for hit in hits]
    assert confidences == sorted(confidences, reverse=True)
    blue_hits = [hit for hit in hits if "blue" in hit["image"]]
    assert all(hit["confidence"] < 0.5 and negative_text in hit["unwanted"] for hit in blue_hits)
    assert not any(hit["unwanted"] for hit in hits[:9])
    baseline = {hit["image"]: hit["score"] for hit in searcher.search(text, 99)}
    assert all(hit["score"] <= baseline[hit["image"]] + 1e-5 for hit in hits)
    assert all(hit["confidence"] > 0.5 for hit in hits[:9])


@pytest.mark.parametrize("kind", ["fast", "paper", "no vectors"])
def test_negative_text_limits_the_confidence_of_every_model(kind, train_run, tiny_dataset, run_cli_json):
    run = {
        "fast": train_run,
        "paper": lambda: train_run("sgraf", "paper", "bigru"),
        "no vectors": lambda: train_on_imported_features(tiny_dataset, run_cli_json),
    }
    searcher, texts = load(run[kind]()), ["a red star on a white background", "circle", "a blue square"]
    image_names = searcher.images
    baseline, *negatives = ({hit["image"]: hit["confidence"] for hit in hits} for hits in searcher.search(texts, 99))
    for top, shortlist in ((99, None), (3, 5)):
        for hit in searcher.search(texts[0], top, shortlist, unwanted=texts[1:]):
            confidences = {text: negative[hit["image"]] for text, negative in zip(texts[1:], negatives, strict=True)}
            confidences = {text: p / (p + (1 - p) * np.exp(-1.5)) for text, p in confidences.items()}
            assert hit["confidence"] == pytest.approx(
                min(baseline[hit["image"]], 1 - max(confidences.values())), abs=1e-3
            )
            assert hit["unwanted"] == [text for text, confidence in confidences.items() if confidence > 0.5]
    assert (
        len(searcher.search(image_names[0], 99, unwanted="circle"))
        == len(searcher.search("star", 99, like=image_names[0]))
        == 29
    )


def test_quantized_index_matches_float32_for_fused_scores_with_a_mask(monkeypatch):
    monkeypatch.setattr(vectors, "MAX_FLOAT32_ELEMENTS", 0)
    generator, rows_read = torch.Generator().manual_seed(0), []
    table, queries = torch.randn(5000, 64, generator=generator) + 2, torch.randn(3, 64, generator=generator)
    index = vectors.VectorIndex(len(table), table[:256], lambda rows: rows_read.extend(rows) or table[rows])
    index.set_rows(0, table)
    inf = torch.inf
    coefficients = torch.tensor([[1, 9, 0], [inf, inf, inf], [0, 0, 2], [inf, inf, 20]])
    allowed, fusion = torch.arange(5000) % 3 == 0, score_fusion.ScoreFusion(*coefficients, 5)
    total = table @ queries[0] + 9 * torch.cosine_similarity(table, queries[1:2]) + 5
    expected = total.minimum(20 - 2 * table @ queries[2]).masked_fill(~allowed, -inf).topk(10)
    scores, rows = index.find_fused_top_k(list(zip(queries, [False, True, False], strict=True)), fusion, 10, allowed)
    torch.testing.assert_close(scores, expected.values)
    assert rows.tolist() == expected.indices.tolist() and len(rows_read) < 100


@pytest.mark.parametrize("max_float32_elements", [0, vectors.MAX_FLOAT32_ELEMENTS])
def test_shortlist_is_selected_after_filtering(color_scenes, max_float32_elements, monkeypatch):
    monkeypatch.setattr(vectors, "MAX_FLOAT32_ELEMENTS", max_float32_elements)
    hits = load(color_scenes.store).search("red", 2, shortlist=2, unwanted=["orange", "yellow", "green"], within="2022")
    assert sorted(get_names(hits)) == ["2022/red-blue.png", "2022/red-purple.png"]


def test_search_combines_a_text_with_an_image(color_scenes, run_cli_json, run_cli_expecting_error):
    image_path = color_scenes.image_directory / "2021/red-blue.png"
    actual = get_names(
        run_cli_json(
            "search", color_scenes.store, "green", "--like", image_path, "--not", "blue", "--in", "2022", "--top", 1
        )
    )
    assert actual == ["2022/red-green.png"]
    hits = run_cli_json(
        "search", color_scenes.store, "green", "--like", "2021/red-blue.png", "--in", "2021", "--top", 99
    )
    assert sorted(get_names(hits[:2])) == ["2021/green-blue.png", "2021/red-green.png"] and len(hits) == 14
    similar_names = get_names(
        run_cli_json("search", color_scenes.store, "--like", image_path, "--not", "blue", "--in", "2021", "--top", 4)
    )
    assert all("red" in name and "blue" not in name for name in similar_names)
    assert "searches for images" in run_cli_expecting_error(
        "search", color_scenes.store, "--image", image_path, "--not", "blue"
    )
    assert "empty" in run_cli_expecting_error("search", color_scenes.store, "red", "--not", " ")


@pytest.mark.parametrize("kind", ["store", "run", "directory"])
def test_in_and_exclude_filter_hits_without_changing_scores(kind, color_scenes, run_cli_json, run_cli_expecting_error):
    model = {
        "store": [color_scenes.store],
        "directory": [color_scenes.image_directory, "--weights", color_scenes.weights],
    }.get(kind)
    command = ["search", *(model or [color_scenes.train_with_head()]), "red", "--top", 99]
    all_hits = run_cli_json(*command)
    filtered_hits = run_cli_json(*command, "--in", "2021", "--in", "private/", "--exclude", "*blue*")
    expected = {
        hit["image"]: hit["score"] for hit in all_hits if "2022" not in hit["image"] and "blue" not in hit["image"]
    }
    assert {hit["image"]: hit["score"] for hit in filtered_hits} == pytest.approx(expected, abs=1e-5) and len(
        filtered_hits
    ) == 20
    assert "No image is in '2020'" in run_cli_expecting_error(*command, "--in", "2020")


def test_filters_accept_shell_completed_directory_paths(color_scenes, run_cli_json, run_cli, monkeypatch):
    monkeypatch.chdir(color_scenes.image_directory.parent)
    command = ("search", "photos", "red", "--weights", color_scenes.weights, "--top", 99)
    assert {name[:4] for name in get_names(run_cli_json(*command, "--exclude", "photos/private/"))} == {"2021", "2022"}
    assert {name[:4] for name in get_names(run_cli_json(*command, "--in", color_scenes.image_directory / "2022"))} == {
        "2022"
    }
    assert "matches no image" in run_cli("search", color_scenes.store, "red", "--exclude", "2020").stderr


def test_excluded_images_appear_in_no_searcher_result(color_scenes):
    searcher, hidden = load(color_scenes.store, exclude="private"), "private/red-blue.png"
    assert len(searcher.images) == len(searcher.embed_images()) == 30 and hidden not in searcher.images
    np.testing.assert_allclose(searcher.embed_images(), searcher.embed_images(searcher.images), atol=1e-6)
    captions = searcher.search_captions("2021/red-blue.png", 99, within="2021")
    assert len(captions) == 15 and all(
        hit["describes"][0][:4] == "2021" and len(hit["describes"]) == 1 for hit in captions
    )
    assert searcher.explain((color_scenes.image_directory / hidden).read_bytes(), "red").image is None
    for search in (lambda: searcher.search_like(hidden), lambda: searcher.search("red", within="private")):
        with pytest.raises(ItmError):
            search()


def test_search_by_image_returns_a_duplicate_but_not_the_query_image(color_scenes, tmp_path):
    image_directory = shutil.copytree(color_scenes.image_directory / "2021", tmp_path / "photos")
    shutil.copy(image_directory / "red-blue.png", image_directory / "copy.png")
    searcher = load(image_directory, weights=color_scenes.weights)
    for query_name, duplicate_name in (("red-blue.png", "copy.png"), ("copy.png", "red-blue.png")):
        actual = get_names(searcher.search(image_directory / query_name, 99))
        assert actual[0] == duplicate_name and query_name not in actual


@pytest.mark.parametrize("top", [1, 4, 7])
def test_pagination_returns_each_image_once_while_the_shortlist_grows(train_run, top, monkeypatch):
    for name in ("MAX_EXHAUSTIVE_SIZE", "SHORTLIST_SIZE"):
        monkeypatch.setattr(gallery, name, 2)
    searcher = load(train_run("sgraf", "paper", "bigru"))
    for query, shortlist, count in (("a red star", None, 30), ("a red star", 2, 30), ("scene-000.png", None, 29)):
        pages = [get_names(searcher.search(query, top, shortlist, offset=offset)) for offset in range(0, 38, top)]
        actual = [name for page in pages for name in page]
        assert len(actual) == len(set(actual)) == count and pages[-1] == []


def test_embed_writes_image_digests_and_the_model_identity(color_scenes, run_cli_json, tmp_path):
    output_path = tmp_path / "vectors.parquet"

    def export_identity(*command):
        run_cli_json("embed", *command, "--out", output_path)
        return json.loads(pq.read_schema(output_path).metadata[b"model"])

    zero_shot, model = export_identity(color_scenes.store, "--in", "2022"), load(color_scenes.store).model
    table = pq.read_table(output_path).to_pydict()
    assert table["digest"] == [compute_file_digest(color_scenes.image_directory / name) for name in table["image"]]
    assert len(table["image"]) == 15 and (zero_shot["name"], zero_shot["weights_hash"]) == (
        "zero-shot",
        model.weights_hash,
    )
    assert zero_shot["images"]["fingerprint"] == zero_shot["text"]["fingerprint"] == model.config.images.fingerprint
    (queries := tmp_path / "queries.txt").write_text("red")
    assert export_identity(color_scenes.store, "--queries", queries) == zero_shot
    trained = export_identity(color_scenes.train_with_head(), "--set", "head_weight=0")
    assert trained["weights_hash"] != zero_shot["weights_hash"] and "head_weight" in trained["settings"]
    assert "dmrsn" not in trained["name"]
