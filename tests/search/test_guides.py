"""The examples of docs/python.md, docs/scoring.md and docs/extending.md, run as they are written."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from PIL import Image

from itm import load, pipeline
from itm.extract.detector import DETECTORS
from tests.search.cases import copy_run_with_data
from tests.tiny import SMALL_MODEL_FLAGS, build_set_flags, has_equal_checkpoints


def read_code_blocks(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    return [code for kind, code in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL) if kind == language]


def test_importing_itm_and_the_cli_does_not_import_torch():
    code = "import itm, itm.cli, sys; print(sorted({'torch', 'matplotlib', 'fastapi'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_python_guide_examples_run(tiny_dataset, train_run, tmp_path, monkeypatch):
    run, *_ = copy_run_with_data(tiny_dataset, train_run(), tmp_path / "itm-demo")
    run.rename(run.with_name("run"))
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(read_code_blocks("python.md", "python")), names)
    assert names["scores"].shape == (2, 3) and (tmp_path / "why.png").is_file()


def test_scoring_guide_example_runs(tiny_dataset, train_run, tmp_path, monkeypatch):
    run, *_ = copy_run_with_data(tiny_dataset, train_run(), tmp_path / "itm-demo")
    run.rename(run.with_name("run"))
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(*read_code_blocks("scoring.md", "python"), names)
    assert names["scored"].attrs["judged"] == {"accuracy": 1} and len(names["labelled"]) == 30


@pytest.fixture
def installed_examples(tmp_path, monkeypatch):
    """The example files of docs/extending.md, as an installed package."""
    modules = "margin_softmax", "best_region", "node_pool", "patches"
    for module, code in zip(modules, read_code_blocks("extending.md", "python"), strict=True):
        (tmp_path / f"{module}.py").write_text(code)
    groups = tomllib.loads(*read_code_blocks("extending.md", "toml"))["project"]["entry-points"]
    (info := tmp_path / "examples-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: examples\nVersion: 1\n")
    sections = (
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entry_points.items())
        for group, entry_points in groups.items()
    )
    (info / "entry_points.txt").write_text("".join(sections))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(DETECTORS, "patches", "patches:Patches")


def test_example_loss_equals_infonce_when_the_margin_is_zero(installed_examples, tiny_dataset, run_cli_json, tmp_path):
    custom_loss = {"loss": "margin-softmax"}
    for name, settings in {
        "infonce": {"loss": "infonce"},
        "no-margin": custom_loss | {"margin": 0},
        "margin": custom_loss,
    }.items():
        run_cli_json(
            "train",
            tiny_dataset.store,
            "--out",
            tmp_path / name,
            "--model",
            "saf",
            *SMALL_MODEL_FLAGS,
            *build_set_flags(epochs=1, **settings),
        )
    assert has_equal_checkpoints(tmp_path / "no-margin", tmp_path / "infonce")
    assert not has_equal_checkpoints(tmp_path / "margin", tmp_path / "infonce")


@pytest.mark.parametrize("model", ["best-region", "node-pool"])
@pytest.mark.parametrize(("recipe", "text"), [("fast", "bert"), ("paper", "bigru")])
def test_example_matchers_train_and_search_with_the_example_detector(
    model, recipe, text, installed_examples, tiny_dataset, run_cli_json, tmp_path
):
    store, run = tmp_path / "store", tmp_path / "run"
    run_cli_json(
        "extract-images",
        tiny_dataset.image_directory,
        "--out",
        store,
        "--detector",
        "patches",
        *build_set_flags(side=2),
    )
    run_cli_json(*tiny_dataset.build_text_command(tiny_dataset.captions, store))
    run_cli_json(
        "train",
        store,
        "--out",
        run,
        "--model",
        model,
        "--recipe",
        recipe,
        *build_set_flags(width=8, epochs=2, text=text),
    )
    result, searcher = pipeline.evaluate(run, split="all", precision="float32"), load(run)
    new_image = Image.open(tiny_dataset.image_directory / result.split.images[0])
    hits = searcher.search_captions(new_image, 3, shortlist=0)
    assert [hit["score"] for hit in hits] == pytest.approx(result.scores[0].topk(3).values.tolist(), abs=1e-5)
    assert len(searcher.search("a red star", 2, shortlist=4)) == 2
    assert run_cli_json("explain", run, "scene-000.png", "red triangle", "--out", tmp_path / "why.svg")["words"] == [
        "red",
        "triangle",
    ]
