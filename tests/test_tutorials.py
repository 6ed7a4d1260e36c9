"""The commands of both tutorials, run as they are written, with toy models in place of the downloads."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from itm.extract.dual.vision import Siglip
from itm.extract.grid import Grid
from tests.tiny import build_set_flags

TINY_MODEL_FLAGS = build_set_flags(width=8, node_width=4, epochs=1, warmup_epochs=0)  # Later flags win.


def read_commands(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8").replace("\\\n", " ")
    lines = [line for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize(
    ("page", "output_name"), [("your-images.md", "labels.csv"), ("your-matcher.md", "report.html")]
)
def test_tutorial_commands_succeed(page, output_name, run_cli, tiny_dataset, dual_encoder, tmp_path, monkeypatch):
    shutil.copytree(tiny_dataset.image_directory, tmp_path / "photos")
    shutil.copy(tiny_dataset.captions, tmp_path / "captions.csv")
    (tmp_path / "labels.txt").write_text("star\ncircle\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(Siglip, "default_weights", str(dual_encoder.weights))
    monkeypatch.setattr(Grid, "default_weights", str(tiny_dataset.vit))
    monkeypatch.setattr("itm.store.defaults.DEFAULT_ENCODER", str(tiny_dataset.bert))
    for program, *arguments in read_commands(page):
        result = run_cli(*arguments, *(TINY_MODEL_FLAGS if "--model" in arguments else ()))
        assert program == "itm" and result.exit_code == 0, (arguments, result.output)
    assert (tmp_path / output_name).is_file()


def test_readme_metrics_are_on_the_results_page():
    root = Path(__file__).parents[1]
    metrics = re.findall(r"\| \**(\d+\.\d)\** \|$", (root / "README.md").read_text("utf-8"), re.MULTILINE)
    results = (root / "docs" / "results.md").read_text("utf-8")
    assert len(metrics) == 5 and all(figure in results for figure in metrics)
