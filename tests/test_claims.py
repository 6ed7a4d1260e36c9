"""The demo's scenes, and the experiments that test DMRSN's claims."""

import shutil
from collections import defaultdict
from dataclasses import replace

import pytest

from benchmarks.claims import experiments, page, running
from benchmarks.claims.experiments import EXPERIMENTS, SIZES, Comparison, SizeConfig
from itm import pipeline
from itm.errors import ItmError
from itm.evaluation.statistics import compute_intervals
from itm.match import get_member_names
from itm.scenes import COLORS, IMAGE_SIZE, build_scenes
from itm.training.configuration import check_keys_are_used, resolve_member


def test_scene_sets_share_a_split_and_captions_are_unique():
    splits_by_object_set, scenes = defaultdict(list), build_scenes()
    for scene in scenes:
        splits_by_object_set[frozenset(map(str, scene.things))].append(scene.split)
    assert all(splits == [splits[0]] * 4 for splits in splits_by_object_set.values())
    assert len({caption for scene in scenes for caption in scene.captions}) == 2 * len(scenes)


def test_scene_captions_match_the_rendered_image():
    directions = {"left of": (1, 0), "right of": (-1, 0), "above": (0, 1), "below": (0, -1)}
    for scene in build_scenes()[:12]:
        image, objects_by_name = scene.render_image(), {str(thing): thing for thing in scene.things}
        for thing in scene.things:
            assert (
                f"#{bytes(image.getpixel((IMAGE_SIZE * thing.x, IMAGE_SIZE * thing.y))).hex()}" == COLORS[thing.colour]
            )
        for caption in scene.captions:
            [(relation, (x, y))] = [item for item in directions.items() if item[0] in caption]
            first, second = (objects_by_name[name] for name in caption.split(f" {relation} "))
            assert x * (second.x - first.x) + y * (second.y - first.y) == 0.5


def test_demo_rejects_and_preserves_the_directory_of_another_version(tmp_path):
    (tmp_path / "itm-demo.json").write_text('{"scenes": 300}')
    with pytest.raises(ItmError, match="another version"):
        pipeline.demo(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["itm-demo.json"]


@pytest.mark.parametrize("size", SIZES)
def test_planned_experiments_apply_all_of_their_overrides(size):
    for training in (config for name in experiments.list_planned_experiments(size) for config in EXPERIMENTS[name]):
        name, settings = get_member_names(training.model)[0], running.get_effective_settings(SIZES[size], training)
        actual, expected = (
            resolve_member(name, "paper", running.DATA_SUMMARY, x)
            for x in (settings, SIZES[size].settings | training.overrides)
        )
        assert actual == expected
        check_keys_are_used(settings, [actual])


def test_saved_metrics_match_the_current_experiment_settings():
    paths = list(running.METRICS_DIRECTORY.glob("*/*.json"))
    assert paths and all(running.read_saved_metrics(path.parent.name, path.stem) for path in paths)


def test_results_page_equals_the_rendered_saved_metrics():
    section = page.render_section()
    assert (running.METRICS_DIRECTORY.parents[2] / "docs" / "results.md").read_text("utf-8").endswith(section)
    assert page.NOT_RUN not in section


def test_saved_metrics_give_the_paired_interval_after_runs_are_deleted(tiny_dataset, tmp_path, monkeypatch):
    size = SizeConfig("scenes", "test", {"width": 8, "node_width": 4, "batch_size": 18, "epochs": 1})
    monkeypatch.setitem(SIZES, "tiny", size)
    work_directory, metrics_directory = tmp_path / "work", tmp_path / "metrics"
    workspace, comparison = (
        running.Workspace(work_directory, None, metrics_directory, {"tiny": tiny_dataset.store}),
        Comparison("", ("dmrsn-0",), ("sgr-0",)),
    )
    workspace.run_experiment("tiny", "dmrsn-0")
    assert page.compute_comparison("tiny", comparison, metrics_directory) is None
    workspace.run_experiment("tiny", "sgr-0")
    dmrsn, sgr = map(pipeline.evaluate, sorted((work_directory / "tiny").iterdir()))
    shutil.rmtree(work_directory)

    workspace.run_experiment("tiny", "dmrsn-0")
    difference = page.compute_comparison("tiny", comparison, metrics_directory)
    assert not work_directory.exists()
    assert difference["gain"] == pytest.approx(dmrsn.summary["rsum"] - sgr.summary["rsum"])
    assert difference["interval"] == pytest.approx(
        compute_intervals(dmrsn.resampled_recalls - sgr.resampled_recalls)["rsum"], abs=0.1
    )

    monkeypatch.setitem(SIZES, "tiny", replace(size, settings=size.settings | {"epochs": 2}))
    assert page.compute_comparison("tiny", comparison, metrics_directory) is None


def test_small_size_uses_a_third_of_train_and_no_test_images(test_data_directory, tmp_path):
    rows = (
        running.write_flickr8k_captions(test_data_directory / "flickr8k", SIZES["small"], tmp_path)
        .read_text("utf-8")
        .splitlines()[1:]
    )
    splits = [row.rpartition(",")[2] for row in rows]
    assert {split: splits.count(split) for split in set(splits)} == {"train": 10_000, "val": 5_000}
