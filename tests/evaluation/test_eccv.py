"""ECCV Caption and CxC on a store with the ids of COCO's 5K test split, and synthetic features and captions."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from itm import ItmError, pipeline
from itm.evaluation.eccv import EccvBenchmark, load_evaluator, rank_gallery
from itm.evaluation.tables import table
from itm.pipeline.evaluation import evaluate_scores
from itm.store.dataset import Dataset
from itm.store.tables import CaptionTable
from itm.views import recall_tables
from itm.views.report import Report
from tests.tiny import FLOAT32_FLAGS, build_set_flags

TRAIN_IMAGE_COUNT = 8


def write_karpathy_file(path, caption_ids_by_image, splits):
    images = [
        {
            "filename": f"COCO_val2014_{image_id:012d}.jpg",
            "cocoid": image_id,
            "split": split,
            "sentences": [{"raw": " ".join(str(caption_id)), "sentid": caption_id} for caption_id in caption_ids],
        }
        for (image_id, caption_ids), split in zip(caption_ids_by_image.items(), splits, strict=True)
    ]
    path.write_text(json.dumps({"images": images}))
    return path


def build_coco_store(directory):
    """Build a store whose first test image has a sixth caption, as ten have in Karpathy's file."""
    caption_ids = dict(load_evaluator().coco_gts["i2t"])
    first_image_id = next(iter(caption_ids))
    caption_ids[first_image_id] = [9_999_999, *caption_ids[first_image_id]]
    caption_ids |= {900_000 + index: [1_234_567_890 + index] for index in range(TRAIN_IMAGE_COUNT + 2)}
    splits = ["test"] * 5000 + ["train"] * TRAIN_IMAGE_COUNT + ["val"] * 2
    (directory / "features").mkdir()
    generator = np.random.default_rng(0)
    for image_id in caption_ids:
        np.savez(directory / f"features/{image_id}.npz", feat=generator.random((2, 8), np.float32))
    pipeline.import_features(directory / "features", directory / "store")
    caption_path = write_karpathy_file(directory / "dataset_coco.json", caption_ids, splits)
    pipeline.extract_text(caption_path, directory / "store", encoder="none")
    return directory / "store"


def compute_reference_metrics(scores, image_ids, caption_ids):
    """Call the package as its README does, on each query's 50 best items. `scores` has no relevant tie."""
    i2t = dict(zip(image_ids.tolist(), caption_ids[scores.topk(50).indices].tolist(), strict=True))
    t2i = dict(zip(caption_ids.tolist(), image_ids[scores.T.topk(50).indices].tolist(), strict=True))
    names = ("eccv_r1", "eccv_map_at_r", "eccv_rprecision", "cxc_recalls", "coco_5k_recalls")
    return load_evaluator().compute_all_metrics(i2t, t2i, target_metrics=names)


def assert_equal_to_reference(evaluation):
    """Derive the ids from the image names and the caption texts, independently of those in the store."""
    image_ids = torch.tensor([int(name) for name in evaluation.split.images])
    caption_ids = torch.tensor([int(text.replace(" ", "")) for text in evaluation.split.captions])
    reference, summary = compute_reference_metrics(evaluation.scores, image_ids, caption_ids), evaluation.summary
    for direction in ("i2t", "t2i"):
        expected = {name: pytest.approx(100 * values[direction], abs=0.02) for name, values in reference.items()}
        assert summary["eccv"][direction] == {
            "map_at_r": expected["eccv_map_at_r"],
            "r_precision": expected["eccv_rprecision"],
            "r1": expected["eccv_r1"],
        }
        for k in (1, 5, 10):
            assert summary["cxc"][direction][f"r{k}"] == expected[f"cxc_r{k}"]
            assert summary[direction][f"r{k}"] == expected[f"coco_5k_r{k}"]


@pytest.fixture(scope="module")
def coco_store(tmp_path_factory):
    return build_coco_store(tmp_path_factory.mktemp("coco"))


def test_score_matrix_and_file_give_the_metrics_of_the_package(coco_store, tmp_path):
    split = Dataset(coco_store).split("test")
    scores = torch.randn(5000, 25_001, generator=torch.Generator().manual_seed(0))
    scores[split.caption_image_indices, torch.arange(25_001)] += 3
    evaluation = evaluate_scores(scores, coco_store, benchmark="eccv")
    assert evaluation.summary["captions"] == 25_000 and 2 < evaluation.summary["eccv"]["t2i"]["map_at_r"] < 50
    assert_equal_to_reference(evaluation)
    assert table(evaluation.summary).loc["scores", "CxC t2i R@5"] == evaluation.summary["cxc"]["t2i"]["r5"]
    html_report = Report()
    html_report.add_evaluation(evaluation)
    html_report.write(evaluation.summary, tmp_path / "report.html")
    map_text = f"{evaluation.summary['eccv']['i2t']['map_at_r']:.1f}"
    outputs = [recall_tables.format_evaluation(evaluation.summary, style) for style in ("text", "markdown", "latex")]
    assert all("mAP@R" in text and map_text in text for text in [*outputs, (tmp_path / "report.html").read_text()])

    path, expected = tmp_path / "scores.npz", evaluation.summary
    np.savez(
        path, scores=scores, images=split.images, captions=split.captions, caption_image=split.caption_image_indices
    )
    del scores, evaluation
    [method] = pipeline.compare(path, store=coco_store, benchmark="eccv")["methods"]
    path.unlink()
    assert (method["mean"]["eccv"], method["mean"]["cxc"]) == (expected["eccv"], expected["cxc"])


def test_run_gives_the_metrics_of_the_package(run_cli_json, coco_store, tmp_path):
    settings = build_set_flags(text="bigru", width=16, word_width=8, epochs=1)
    run_cli_json("train", coco_store, "--out", tmp_path, "--model", "vse", *settings, *FLOAT32_FLAGS)
    assert_equal_to_reference(pipeline.evaluate(tmp_path, benchmark="eccv"))


def test_negatives_rank_first_in_a_tie():
    ids = torch.arange(100)
    rankings = rank_gallery(torch.ones(2, 100), torch.tensor([7, 8]), ids, ids, {7: [0, 1, 2], 8: [99, 1000]}, 10)
    assert len(rankings[7]) == 10 and {0, 1, 2}.isdisjoint(rankings[7]) and 99 not in rankings[8]


def test_duplicates_of_a_positive_rank_by_id_after_the_tied_negatives():
    scores, first_duplicates = torch.tensor([[1.0, 1, 1, 1, 0]]), torch.tensor([0, 0, 0, 3, 4])
    rankings = rank_gallery(
        scores, torch.tensor([7]), torch.tensor([30, 10, 20, 40, 50]), first_duplicates, {7: [20]}, 5
    )
    assert rankings == {7: [40, 10, 20, 30, 50]}


def test_split_of_another_size_is_rejected(run_cli_expecting_error, train_run):
    message = run_cli_expecting_error("evaluate", train_run(), "--benchmark", "eccv")
    assert "requires COCO's 5K test split, which has 5,000 images" in message and "has 6." in message


def test_missing_or_misassigned_caption_ids_are_rejected(coco_store, monkeypatch):
    dataset = Dataset(coco_store)
    split = dataset.split("test")
    ids = dataset.find_caption_ids(split)
    cases = {"has none": [""] * len(ids), "is missing 1 of its": [*ids[:-1], "0"], "other images": [*ids[3:], *ids[:3]]}
    for expected, caption_ids in cases.items():
        monkeypatch.setattr(dataset, "find_caption_ids", lambda _, caption_ids=caption_ids: caption_ids)
        with pytest.raises(ItmError, match=expected):
            EccvBenchmark.from_split(dataset, split)


def test_extract_text_adds_ids_to_a_store_without_encoding_again(run_cli_json, tiny_dataset, tmp_path, monkeypatch):
    store = shutil.copytree(tiny_dataset.store / "images", tmp_path / "store/images").parent
    sentences = [{"raw": text, "sentid": index} for index, text in enumerate(["a star", "a star", "a red star"])]
    image = {"filename": Dataset(store).images.names[0], "split": "test", "sentences": sentences}
    (tmp_path / "c.json").write_text(json.dumps({"images": [image]}))
    command = tiny_dataset.build_text_command(tmp_path / "c.json", store)
    with monkeypatch.context() as patch:
        patch.setattr("itm.pipeline.text_extraction.hash_request", lambda *_: None)
        patch.setattr(
            "itm.pipeline.text_extraction.CaptionTable",
            lambda *args, **kwargs: replace(CaptionTable(*args, **kwargs), caption_ids=[]),
        )
        assert run_cli_json(*command)["encoded"] == 2
    assert Dataset(store).find_caption_ids(Dataset(store).split("test")) == [""] * 3
    assert run_cli_json(*command)["encoded"] == 0
    assert Dataset(store).find_caption_ids(Dataset(store).split("test")) == ["0", "1", "2"]
