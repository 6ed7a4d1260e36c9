import json
import shutil

import numpy as np
import pytest

from itm import ItmError, pipeline
from tests.scenes import draw_scenes
from tests.tiny import SMALL_MODEL_FLAGS


def test_moved_run_ignores_an_adjacent_store_of_another_project(
    run_cli_json, run_cli_expecting_error, tiny_dataset, tmp_path
):
    for project, count in (("a", 20), ("b", 10)):
        image_directory, captions = draw_scenes(tmp_path / project, count)
        run_cli_json(*tiny_dataset.build_image_command(image_directory, tmp_path / project / "store"))
        run_cli_json(*tiny_dataset.build_text_command(captions, tmp_path / project / "store"))
    run_cli_json("train", tmp_path / "a/store", "--out", tmp_path / "a/run", "--max-steps", 1, *SMALL_MODEL_FLAGS)
    run = (tmp_path / "a/run").rename(tmp_path / "b/run")
    assert pipeline.evaluate(run).dataset.path == tmp_path / "a/store"
    shutil.rmtree(tmp_path / "a")
    assert "is another store" in run_cli_expecting_error("evaluate", run)


def test_format_1_run_identifies_its_store_by_image_digests(
    run_cli_json, run_cli_expecting_error, tiny_dataset, unpack_release
):
    directory = unpack_release(1)
    shutil.rmtree(directory / "store")
    run_cli_json(
        *tiny_dataset.build_image_command(
            shutil.copytree(tiny_dataset.image_directory, directory / "others"), directory / "store"
        )
    )
    assert "is another store" in run_cli_expecting_error("evaluate", directory / "dmrsn-fast")


@pytest.mark.parametrize("is_nested", [False, True])
def test_unknown_run_json_key_error_names_the_key(train_run, tmp_path, is_nested):
    path = shutil.copytree(train_run(), tmp_path / "run") / "run.json"
    config = json.loads(path.read_text())
    (config["members"][0]["scorer"] if is_nested else config)["depth"] = 5
    path.write_text(json.dumps(config))
    with pytest.raises(ItmError, match="depth"):
        pipeline.evaluate(path.parent)


def test_evaluate_rejects_imported_features_that_were_replaced(run_cli_json, run_cli_expecting_error, tmp_path):
    source, store = tmp_path / "precomp", tmp_path / "store"
    source.mkdir()
    (source / "train_caps.txt").write_text("".join(f"a photo of {n}\n" for n in range(20)))
    for seed in range(2):
        np.save(source / "train_ims.npy", np.random.default_rng(seed).random((4, 3, 5), np.float32))
        run_cli_json("import", "features", source, "--out", store)
        if not seed:
            run_cli_json(
                "train", store, "--out", tmp_path / "run", "--max-steps", 1, "--set", "text=bigru", *SMALL_MODEL_FLAGS
            )
    assert "Other features have replaced" in run_cli_expecting_error("evaluate", tmp_path / "run", "--split", "train")
