"""Run every command of docs/reproducing.md on a small dataset with the same layout."""

import json
import re
import shlex
import shutil
from pathlib import Path

from tests.convert.sources import make_features, write_scan_directory, write_scan_split, write_tsv
from tests.tiny import FLOAT32_FLAGS, build_set_flags

PAGE = Path(__file__).parents[2] / "docs/reproducing.md"


def read_documented_commands():
    script = "".join(re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
    return list(filter(None, (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())))


def write_precomp_archive(test_data_directory):
    golden_directory = test_data_directory / "sgraf-golden"
    write_scan_directory(Path("data/f30k_precomp"), with_ids=True, width=96)
    coco = write_scan_directory(Path("data/coco_precomp"), width=96)
    write_scan_split(coco, "testall", make_features(10, 8, width=96), repeat=5)
    Path("vocab").mkdir()
    Path("checkpoints").mkdir()
    for dataset_name in ("f30k", "coco"):
        shutil.copy(golden_directory / "vocab.json", f"vocab/{dataset_name}_precomp_vocab.json")
        for model in ("sgr", "saf"):
            shutil.copy(golden_directory / f"{model}.pth.tar", f"checkpoints/{dataset_name}_{model}.pth.tar")
    for model in ("rcar-t2i", "rcar-i2t"):
        shutil.copy(test_data_directory / f"baselines-golden/{model}.pth.tar", f"checkpoints/f30k_{model}.pth.tar")


def write_image_datasets(tiny_dataset):
    splits = ["train", "restval", "train", "restval", "val", "val"] + ["test"] * 10
    records = {"flickr30k": [], "coco": []}
    for image_id, (split, image_path) in enumerate(
        zip(splits, sorted(tiny_dataset.image_directory.iterdir()), strict=False), 1
    ):
        sentences = [{"raw": f"a red star {image_id} and {n}"} for n in range(5)]
        subdirectory = "train2014" if split == "train" else "val2014"
        name = f"COCO_{subdirectory}_{image_id:012d}.jpg"
        for path in (Path("flickr30k-images", f"{image_id}.jpg"), Path("coco-images", subdirectory, name)):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(image_path, path)
        flickr_split = split.replace("restval", "train")
        records["flickr30k"].append({"filename": f"{image_id}.jpg", "split": flickr_split, "sentences": sentences})
        records["coco"].append(
            {"filepath": subdirectory, "filename": name, "cocoid": image_id, "split": split, "sentences": sentences}
        )
    for dataset_name, images in records.items():
        Path(f"dataset_{dataset_name}.json").write_text(json.dumps({"images": images, "dataset": dataset_name}))
    demo = Path("py-bottom-up-attention/demo/data")
    shutil.copytree("coco-images/train2014", demo / "images")
    (demo / "caffe_coco_features").mkdir()
    names = [path.stem for path in sorted((demo / "images").iterdir())]
    write_tsv(demo / "caffe_coco_features/train2014_obj36.tsv", make_features(2), names)


def test_reproducing_guide_commands_run_with_the_documented_protocol(
    test_data_directory, tiny_dataset, run_cli_json, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_precomp_archive(test_data_directory)
    write_image_datasets(tiny_dataset)
    vit, bert = ["--detector", "grid", "--weights", tiny_dataset.vit], ["--encoder", tiny_dataset.bert]
    reduced_flags = build_set_flags(width=16, batch_size=18)
    flags_by_command = {
        "extract-images": vit,
        "extract-text": bert,
        "train": [*reduced_flags, "--epochs", 1, *FLOAT32_FLAGS],
    }
    results = {}
    for program, *arguments in read_documented_commands():
        if program == "export":
            monkeypatch.setenv(*arguments[0].split("="))
            continue
        assert program == "itm"
        # For download, a second --detector is added to the page's. For other commands, it replaces it.
        if arguments[0] == "download":
            arguments = [argument.replace("bottom-up", "grid") for argument in arguments] + [*bert, *vit[2:]]
        result = run_cli_json(*arguments, *flags_by_command.get(arguments[0], []))
        if arguments[0] == "evaluate":
            results[arguments[1]] = result

    assert len(results) == 12
    for run, result in results.items():
        protocol, coco = result["protocol"], "coco" in run
        assert (protocol["split"], protocol["shortlist"], result["captions"]) == ("test", None, 5 * result["images"])
        assert (protocol["folds"], "whole" in result) == (5 if coco else 1, coco)
        assert result["images"] == (10 if coco or "extracted" in run else 3)
        assert protocol["ensemble"] == ("dmrsn" not in run and "vse" not in run)
        assert (protocol["text"] == "bigru") == ("dmrsn" not in run)
