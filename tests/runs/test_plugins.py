"""A run records the version and source hash of its plug-ins, and reports changes to them."""

import json
import shutil
import sys

import pytest

from itm import pipeline
from itm.device import select_device
from itm.runs.model import Model
from itm.runs.run import Run

PLUGIN_FILES = {
    "lab/__init__.py": "",
    "lab/matcher.py": (
        "from itm.match.models.vse import Vse\nfrom .layers import SCALE\n\n"
        "class Scaled(Vse):\n"
        "    def score_pairs(self, images, captions):\n"
        "        return SCALE * super().score_pairs(images, captions)\n"
    ),
    "lab/layers.py": "from lab_constants import BASE\nSCALE = 2 * BASE\n",
    "lab/loss.py": "from itm.match.losses import Hinge\n\nclass LabHinge(Hinge):\n    pass\n",
    "lab/plots.py": "COLOR = 'red'\n",
    "lab_constants.py": "BASE = 1\n",
    "lab-1.dist-info/METADATA": "Name: lab\nVersion: 1.0\n",
    "lab-1.dist-info/entry_points.txt": (
        "[itm.matchers]\nscaled = lab.matcher:Scaled\n[itm.losses]\nlab-hinge = lab.loss:LabHinge\n"
    ),
}


@pytest.fixture
def edit_plugin(tmp_path, monkeypatch):
    """Install the plug-in package, and return a function that replaces text in one of its files."""
    source_directory = tmp_path / "source"
    for name, content in PLUGIN_FILES.items():
        (source_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / name).write_text(content)
    monkeypatch.syspath_prepend(source_directory)
    yield lambda name, old, new: (source_directory / name).write_text(PLUGIN_FILES[name].replace(old, new))
    for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "lab_constants")]:
        del sys.modules[name]


@pytest.fixture
def train_plugin(edit_plugin, tiny_dataset, tmp_path):
    def train(**options):
        settings = {"width": 8, "loss": "lab-hinge", "batch_size": 32}
        pipeline.train(tiny_dataset.store, tmp_path / "run", model="scaled", epochs=2, settings=settings, **options)
        return tmp_path / "run"

    return train


def get_changed_plugins(run):
    return Model(run, select_device("cpu")).changed_plugins


def test_train_records_plugins_without_paths(train_plugin, tmp_path):
    run = train_plugin()
    records = json.loads((run / "run.json").read_text())["plugins"]
    assert [(r["group"], r["name"], r["distribution"], r["version"]) for r in records] == [
        ("itm.matchers", "scaled", "lab", "1.0"),
        ("itm.losses", "lab-hinge", "lab", "1.0"),
    ]
    pipeline.pack(run, tmp_path / "pack")
    assert json.loads((tmp_path / "pack" / "run.json").read_text())["plugins"] == records
    assert all(str(tmp_path).encode() not in path.read_bytes() for path in (tmp_path / "pack").rglob("*.*"))


def test_train_records_no_built_in_component(train_run):
    assert Run(train_run()).read_config().plugins == []


@pytest.mark.parametrize(
    ("file_name", "old", "new", "expected"),
    [
        ("lab/matcher.py", "SCALE *", "-SCALE *", ["scaled"]),
        ("lab/layers.py", "2 *", "3 *", ["scaled"]),
        ("lab_constants.py", "1", "5", ["scaled"]),
        ("lab/loss.py", "pass", "on_logits = True", ["lab-hinge"]),
        ("lab-1.dist-info/METADATA", "1.0", "1.1", ["scaled", "lab-hinge"]),
        ("lab/matcher.py", "class Scaled(Vse):", "# A comment.\n\nclass Scaled(Vse):  # Another.", []),
        ("lab/plots.py", "red", "blue", []),
    ],
)
def test_model_detects_changed_plugins(file_name, old, new, expected, train_plugin, edit_plugin):
    run = train_plugin(max_steps=1)
    edit_plugin(file_name, old, new)
    assert get_changed_plugins(run) == expected


def test_evaluate_reports_changed_plugin(train_plugin, edit_plugin, run_cli):
    run = train_plugin()
    assert "plug-in" not in run_cli("evaluate", run).stderr
    edit_plugin("lab/layers.py", "2 *", "3 *")
    result = run_cli("evaluate", run, "--json")
    assert result.stderr.count("The plug-in 'scaled' (itm.matchers) has changed") == 1
    assert json.loads(result.stdout)["protocol"]["departures"]["changed_plugins"] == "scaled"


def test_resume_warns_and_records_both_versions(train_plugin, edit_plugin, caplog):
    run = train_plugin(max_steps=1)
    edit_plugin("lab/layers.py", "2 *", "3 *")
    train_plugin()
    assert "Training resumes from weights that the earlier code produced" in caplog.text
    assert get_changed_plugins(run) == ["scaled"]
    edit_plugin("lab/layers.py", "2 *", "2 *")
    assert get_changed_plugins(run) == ["scaled"]


def test_repeating_finished_run_keeps_records(train_plugin, edit_plugin):
    records = Run(train_plugin()).read_config().plugins
    edit_plugin("lab/layers.py", "2 *", "3 *")
    assert Run(train_plugin()).read_config().plugins == records


def test_resume_without_checkpoint_replaces_records(train_plugin, edit_plugin):
    shutil.rmtree(train_plugin(max_steps=1) / "scaled")
    edit_plugin("lab/layers.py", "2 *", "3 *")
    assert get_changed_plugins(train_plugin()) == []


def test_run_without_records_opens(train_plugin, edit_plugin):
    config_path = train_plugin() / "run.json"
    config_path.write_text(json.dumps({k: v for k, v in json.loads(config_path.read_text()).items() if k != "plugins"}))
    edit_plugin("lab/layers.py", "2 *", "3 *")
    assert get_changed_plugins(config_path.parent) == []


def test_search_does_not_reuse_the_encodings_of_other_plugin_code(train_plugin, edit_plugin):
    def search_with_current_code():
        sys.modules.pop("lab.matcher", None)
        return {hit["image"]: hit["score"] for hit in pipeline.load(run, device="cpu").search("a red circle", top=30)}

    run = train_plugin(max_steps=1)
    expected = search_with_current_code()
    shutil.rmtree(run / "cache")
    reversed_encoding = (
        "    def encode_images(self, images):\n"
        "        return super().encode_images(images.map_tensors(lambda tensor: tensor.flip(0)))\n"
    )
    edit_plugin("lab/matcher.py", "    def score_pairs", reversed_encoding + "    def score_pairs")
    assert search_with_current_code() != pytest.approx(expected)
    edit_plugin("lab/matcher.py", "", "")
    assert search_with_current_code() == pytest.approx(expected)
