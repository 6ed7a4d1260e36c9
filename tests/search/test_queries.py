"""The types of query, and the fields of a hit."""

import io
import json
import shutil

import numpy as np
import pandas
import pytest
from click.testing import CliRunner
from PIL import Image

from itm import ItmError, load
from itm.cli import main
from itm.search import Hits
from tests.search.cases import copy_run_with_data, train_on_imported_features


def test_search_like_ranks_other_images_by_cosine(train_run, tiny_dataset, run_cli_json, tmp_path):
    searcher, name = load(train_run()), "scene-003.png"
    vectors = searcher.embed_images()
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = dict(zip(searcher.images, vectors @ vectors[searcher.images.index(name)], strict=True))
    del expected[name]
    for image_source in (name, tiny_dataset.image_directory / name):
        hits = run_cli_json("search", train_run(), "--like", image_source, "--top", 99)
        assert {hit["image"]: hit["score"] for hit in hits} == pytest.approx(expected, abs=1e-5)
    assert searcher.search(tiny_dataset.image_directory / name, 99) == searcher.search(name, 99) == hits
    [result] = searcher.search(
        shutil.copy(tiny_dataset.image_directory / name, tmp_path), 1
    )  # A duplicate finds its original.
    assert (result["image"], result["confidence"]) == (name, pytest.approx(1, abs=1e-3)) and hits[-1]["confidence"] == 0
    assert len(run_cli_json("search", train_on_imported_features(tiny_dataset, run_cli_json), "--like", name)) == 10


def test_search_reads_queries_from_a_file_or_stdin(train_run, run_cli_json, run_cli_expecting_error, tmp_path):
    run, file = train_run(), tmp_path / "queries.txt"
    file.write_bytes("\ufeffa red star\r\n\r\n a blue\xa0circle \ra red star".encode())
    texts = ["a red star", "a blue circle", "a red star"]
    result = run_cli_json("search", run, "--queries", file, "--top", 3)
    assert result == load(run).search(texts, 3)
    for hits, text in zip(result, texts, strict=True):
        single_query_scores = {hit["image"]: hit["score"] for hit in run_cli_json("search", run, text, "--top", 3)}
        assert {hit["image"]: hit["score"] for hit in hits} == pytest.approx(single_query_scores, abs=1e-4)
    piped = CliRunner().invoke(main, ["search", str(run), "--queries", "-", "--top", "3", "--json"], file.read_bytes())
    assert json.loads(piped.stdout) == result
    for content, cause in ((b"a\ncaf\xe9", "line 2"), ("a star".encode("utf-16-le"), "UTF-8"), (b" \n", "no queries")):
        file.write_bytes(content)
        assert cause in run_cli_expecting_error("search", run, "--queries", file)


def test_hits_contain_absolute_paths_that_the_paths_flag_prints(
    train_run, tiny_dataset, run_cli_json, run_cli, run_cli_expecting_error
):
    hits = run_cli_json("search", train_run(), "a star")
    assert [hit["path"] for hit in hits] == [str(tiny_dataset.image_directory / hit["image"]) for hit in hits]
    assert run_cli("search", train_run(), "a star", "--paths").stdout.splitlines() == [hit["path"] for hit in hits]
    run = train_on_imported_features(tiny_dataset, run_cli_json)
    assert run_cli_json("search", run, "a star")[0]["path"] is None and "--photos" in run_cli_expecting_error(
        "search", run, "a star", "--paths"
    )
    [hit] = run_cli_json("search", run, "a star", "--photos", tiny_dataset.image_directory, "--top", 1)
    assert (
        run_cli_json("explain", run, hit["path"], "a star", "--photos", tiny_dataset.image_directory)["image"]
        == hit["image"]
    )


def test_mistyped_path_never_resolves_to_a_stored_image(train_run, run_cli_expecting_error):
    for path in ("elsewhere/scene-001.png", "scene-001.jpg", "scene-001"):
        assert "Did you mean the store's scene-001.png?" in run_cli_expecting_error(
            "search", train_run(), "--image", path
        )
    assert "not a file" in run_cli_expecting_error("search", train_run(), "elsewhere/scene-001.png")


def test_results_report_a_truncated_query(dual_encoder, tiny_dataset, run_cli_json, tmp_path):
    long_text = "a red star " * 9
    store = shutil.copytree(dual_encoder.store, tmp_path / "store")
    (tmp_path / "more.csv").write_text(f"image,caption\nscene-000.png,{long_text}and a circle\n")
    run_cli_json("extract-text", tmp_path / "more.csv", "--out", store)
    searcher = load(store)
    stored = searcher.collection.dataset.table.captions
    for text, is_truncated in (
        ("a star", False),
        (long_text, True),
        (stored[0][:20], False),
        (f"{long_text}and a circle", True),
    ):
        hits = searcher.search(text)
        assert hits.cut == hits[0]["cut"] == searcher.explain("scene-000.png", text).numbers()["cut"] == is_truncated


def test_explain_never_overwrites_a_user_file(train_run, tiny_dataset, run_cli_json, run_cli_expecting_error, tmp_path):
    run, _, image_directory = copy_run_with_data(tiny_dataset, train_run(), tmp_path)
    image_path, content = image_directory / "scene-000.png", (image_directory / "scene-000.png").read_bytes()
    for image_argument in (image_path, image_path.name, "scene-001.png"):
        assert "overwritten" in run_cli_expecting_error("explain", run, image_argument, "a star", "--out", image_path)
    assert image_path.read_bytes() == content
    for name in ("why.png", "why.pdf", "why.svg") * 2:  # An earlier figure is replaced.
        run_cli_json("explain", run, image_path, "star", "--out", tmp_path / name)


def test_results_render_as_html_png_and_dataframes(train_run, tiny_dataset):
    searcher = load(train_run())
    hits, hit_lists = searcher.search("<b>a star", 3), searcher.search(("a star", Image.new("RGB", (40, 40))), 2)
    assert hits._repr_html_().count('src="data:image/jpeg') == 3 and "&lt;b&gt;a star" in hits._repr_html_()
    assert hits.to_dataframe().equals(pandas.DataFrame(hits)) and list(hits.to_dataframe()["image"]) == [
        hit["image"] for hit in hits
    ]
    assert list(hit_lists.to_dataframe()["rank"]) == [1, 2, 1, 2] and hit_lists._repr_html_().count("<img") == 4
    assert searcher.search_captions("scene-000.png", 2)._repr_html_().count("<img") == 2
    assert Image.open(io.BytesIO(searcher.explain(hits[0]["image"], "star")._repr_png_())).format == "PNG"
    assert "No match" in Hits()._repr_html_() and searcher.search([]) == []
    with pytest.raises(ItmError, match="must be a string"):
        searcher.search([None])


def test_to_dataframe_keeps_its_columns_without_hits(train_run):
    searcher = load(train_run())
    for search, query in (
        (searcher.search, "a star"),
        (searcher.search, ["a star", "a circle"]),
        (searcher.search_captions, "scene-000.png"),
    ):
        empty = search(query, min_confidence=1).to_dataframe()
        assert empty.empty and list(empty.columns) == list(search(query).to_dataframe().columns)
    assert list(searcher.search("a star").to_dataframe().columns) == list(searcher.search("a star")[0])


def test_read_queries_rejects_an_oversized_file_without_reading_it_in_full(run_cli_expecting_error, tmp_path):
    with (path := tmp_path / "queries.txt").open("wb") as file:
        file.truncate(10**12)  # The file is sparse, and would not fit in memory.
    assert "exceeds the limit of 100,000,000 bytes" in run_cli_expecting_error("search", tmp_path, "--queries", path)
