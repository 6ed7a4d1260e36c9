"""The in-memory vector index, and the vectors that `embed` writes."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from itm import load
from itm.search import vectors
from tests.search.cases import train_on_imported_features


@pytest.mark.parametrize("uses_cosine", [False, True])
def test_quantized_index_matches_float32_and_reads_few_rows(uses_cosine, monkeypatch):
    monkeypatch.setattr(vectors, "ROWS_PER_TASK", 300)
    monkeypatch.setattr(vectors, "MAX_FLOAT32_ELEMENTS", 0)
    generator, rows_read = torch.Generator().manual_seed(0), []
    table = torch.randn(5000, 64, generator=generator) + 3 * torch.randn(64, generator=generator)
    table[4000] = table[7]
    index = vectors.VectorIndex(len(table), table[:256], lambda rows: rows_read.extend(rows) or table[rows])
    for start in range(0, len(table), 256):
        index.set_rows(start, table[start : start + 256])
    for query in (table[7], *torch.randn(20, 64, generator=generator)):
        expected_scores = torch.cosine_similarity(table, query[None]) if uses_cosine else table @ query
        scores, rows = index.find_top_k(query, 10, uses_cosine)
        torch.testing.assert_close(scores, expected_scores.topk(10).values)
        torch.testing.assert_close(scores, expected_scores[rows])
    assert index.table.dtype == torch.int8 and len(rows_read) < 21 * 100


def test_search_results_are_unchanged_by_quantization(dual_encoder, train_run, monkeypatch):
    def search_names():
        return [
            hit["image"] for run in (dual_encoder.store, train_run()) for hit in load(run).search("a red star", 3, 5)
        ]

    expected = search_names()
    monkeypatch.setattr(vectors, "MAX_FLOAT32_ELEMENTS", 0)
    assert search_names() == expected


def test_exported_embeddings_reproduce_the_shortlist(
    train_run, tiny_dataset, run_cli_json, run_cli_expecting_error, tmp_path
):
    run, output_path, queries = (
        train_run("sgraf", "paper", "bigru"),
        tmp_path / "vectors.parquet",
        tmp_path / "queries.txt",
    )
    queries.write_text("a red star\na blue circle\n")
    run_cli_json("embed", run, "--out", output_path)
    images = pq.read_table(output_path).to_pydict()
    # An earlier output is replaced.
    assert run_cli_json("embed", run, "--out", output_path, "--queries", queries)["rows"] == 2
    texts, searcher = pq.read_table(output_path).to_pydict(), load(run)
    np.testing.assert_allclose(images["embedding"], searcher.embed_images(images["image"]), atol=1e-5)
    for text, vector in zip(texts["text"], texts["embedding"], strict=True):
        best = {images["image"][row] for row in np.argsort(np.dot(images["embedding"], vector))[-5:]}
        assert best == {hit["image"] for hit in searcher.search(text, 5, shortlist=5)}

    output_path.write_text("the user's")
    assert "not overwritten" in run_cli_expecting_error("embed", run, "--out", output_path)
    assert "no vectors" in run_cli_expecting_error(
        "embed", train_on_imported_features(tiny_dataset, run_cli_json), "--out", tmp_path / "none.parquet"
    )
