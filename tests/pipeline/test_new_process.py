"""Commands in a new process, where the order in which libraries load and unload can matter."""

import subprocess
import sys
from pathlib import Path

import pandas as pd


def run_in_subprocess(*args):
    command = [sys.executable, "-m", "itm", *map(str, args)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert process.returncode == 0, process.stderr
    return process


def test_embed_writes_parquet_in_a_new_process(dual_encoder, tmp_path):
    run_in_subprocess("embed", dual_encoder.store, "--out", tmp_path / "vectors.parquet")
    assert len(pd.read_parquet(tmp_path / "vectors.parquet")) == 30


def test_extract_text_reads_parquet_in_a_new_process(tiny_dataset, dual_encoder, tmp_path):
    pd.read_csv(tiny_dataset.captions).to_parquet(table := tmp_path / "captions.parquet")
    process = run_in_subprocess("extract-text", table, "--out", tmp_path / "store", "--encoder", dual_encoder.weights)
    assert "90 captions" in process.stdout


def test_search_with_bert_prints_no_leak_report_at_exit(train_run):
    assert "leaked" not in run_in_subprocess("search", train_run(), "a caption that no cache contains").stderr
