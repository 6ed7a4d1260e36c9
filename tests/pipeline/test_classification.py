import shutil

import pandas as pd
import pytest

from itm import load, pipeline
from itm.search.queries import to_caption_batch

# The class directories of scenes with and without a red shape.
CLASS_NAMES = {"red": "a_picture_that_shows_a_red", "other": "blue"}


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def class_dataset(scenes, run_cli_json, tmp_path_factory):
    """Train a run on the scenes in two classes. Return its directory and each image's class and split."""
    directory, table = tmp_path_factory.mktemp("classes"), pd.read_csv(scenes.captions).drop_duplicates("image")
    table["label"] = [CLASS_NAMES["red" if " red " in caption else "other"] for caption in table.caption]
    table["name"] = table.split + "/" + table.label + "/" + table.image
    for row in table.itertuples():
        (directory / "photos" / row.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(scenes.image_directory / row.image, directory / "photos" / row.name)
    store = directory / "store"
    shutil.copytree(scenes.store / "images", store / "images")
    run_cli_json("extract-text", directory / "photos", "--out", store, "--from-folders")
    run_cli_json("train", store, "--out", directory / "run")
    return directory, table


@pytest.mark.parametrize("model", ["store", "run"])
def test_label_matches_evaluate_and_calibrates_confidence_to_accuracy(class_dataset, model, run_cli_json):
    directory, ground_truth = class_dataset
    result = pipeline.label(directory / model, CLASS_NAMES.values()).merge(
        ground_truth, on="image", suffixes=("", "_true")
    )
    assert len(result) == len(ground_truth)
    test, val = (result[result.split == name] for name in ("test", "val"))
    assert 100 * (test.label == test.label_true).mean() == pytest.approx(
        run_cli_json("evaluate", directory / model)["accuracy"]
    )
    assert val.confidence.mean() == pytest.approx(max(0.5, (val.label == val.label_true).mean()), abs=0.04)


def test_label_scores_class_names_of_any_length_as_keywords(scenes):
    names, searcher = ["star", "a red star next to a blue circle", "a white square picture"], load(scenes.run)
    texts = searcher.scorer.encode(to_caption_batch(searcher.queries.read_user_texts(names)).with_word_count(1))
    gallery = searcher.collection.image_gallery
    expected = (
        searcher.scorer.score_all_pairs(gallery.read_encodings(range(len(gallery.names))), texts).argmax(1).tolist()
    )
    result = pipeline.label(scenes.run, names).set_index("image").loc[gallery.names]
    assert result.label.tolist() == [names[index] for index in expected] and result.label.nunique() > 1
    assert result.confidence.between(1 / 3, 1).all() and result.confidence.std() > 0.01


def test_label_indexes_a_directory_and_writes_csv(
    tiny_dataset, dual_encoder, tmp_path, run_cli_json, run_cli, run_cli_expecting_error
):
    labels, output_path = tmp_path / "labels.txt", tmp_path / "out.csv"
    labels.write_text("=star\n=circle\n")
    result = run_cli_json(
        "label", tiny_dataset.image_directory, labels, "--weights", dual_encoder.weights, "--out", output_path
    )
    stored = run_cli_json("label", dual_encoder.store, labels)
    assert result == [row | {"confidence": pytest.approx(row["confidence"], abs=0.01)} for row in stored]
    assert pd.read_csv(output_path).label.tolist() == [f"'{row['label']}" for row in result]
    assert run_cli_json("label", dual_encoder.store, labels, "--in", "scene-00*", "--exclude", "scene-000.png") == [
        row | {"confidence": pytest.approx(row["confidence"], abs=1e-3)} for row in stored[1:10]
    ]
    assert "scene-029.png" in run_cli("label", dual_encoder.store, labels).stdout
    assert "images  label" in run_cli("label", dual_encoder.store, labels, "--out", output_path).stdout
    assert "not a file" in run_cli_expecting_error("label", dual_encoder.store, tmp_path / "none.txt")


def test_label_supports_a_run_without_a_dual_encoder(train_run):
    run, names = train_run("sgraf", "paper", "bigru"), ["a red star", "circle"]
    result = pipeline.label(run, names)
    assert result.label.tolist() == [names[index] for index in load(run).score(result.image, names).argmax(1)]


def test_label_output_is_readable_by_score_when_names_look_like_formulas(
    tiny_dataset, dual_encoder, tmp_path, run_cli_json
):
    (directory := tmp_path / "images").mkdir()
    for index, name in enumerate(["-abc.png", "=1+1.png", "a;=2+5.png", "'-abc.png"]):
        shutil.copy(tiny_dataset.image_directory / f"scene-00{index}.png", directory / name)
    output_path = tmp_path / "out.csv"
    labeled = pipeline.label(directory, ["-star", "=circle"], out=output_path, weights=dual_encoder.weights)
    assert "./-abc.png" in pd.read_csv(output_path).image.tolist()
    scored = pipeline.score(dual_encoder.store, output_path, photos=directory, columns={"caption": "label"})
    expected = pipeline.score(dual_encoder.store, labeled, photos=directory, columns={"caption": "label"})
    assert scored.attrs["unscored"] == 0 and scored.itm_score.tolist() == expected.itm_score.tolist()
