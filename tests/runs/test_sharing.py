"""Packing a run, pushing it to a mock Hub, and downloading it."""

import csv
import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants

from itm import pipeline
from itm.errors import ItmError
from itm.extract.bottom_up.download import AUTHORS_URLS
from itm.runs.packing import UNLOCATED, to_portable_config
from itm.runs.paths import resolve_model_path
from itm.runs.run import Run, read_tensors
from tests.runs.mock_hub import TOKEN, run_mock_hub
from tests.tiny import FLOAT32_FLAGS, SMALL_MODEL_FLAGS

PINNED_COMMIT = "c" * 40


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A mock Hub with a valid token and empty caches. Resolving any other host fails the test."""
    original_getaddrinfo, blocked_hosts = socket.getaddrinfo, []

    def resolve_only_mock_hub(host, port, *rest, **options):
        if (host, port) != hub.server_address:
            blocked_hosts.append(host)
            raise socket.gaierror(f"tests must not resolve {host}")
        return original_getaddrinfo(host, port, *rest, **options)

    with run_mock_hub() as hub:
        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_mock_hub)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache" / "hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "cache" / "assets"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        yield hub
    assert not blocked_hosts


@pytest.fixture
def packed_run(train_run, tmp_path):
    pipeline.pack(train_run(), tmp_path / "packed", evaluate=False)
    return tmp_path / "packed"


def read_files(directory):
    return {p.relative_to(directory).as_posix(): p.read_bytes() for p in directory.rglob("[!.]*") if p.is_file()}


def evaluate_on_cpu(run, store, **options):
    return pipeline.evaluate(run, store=store, device="cpu", precision="float32", **options)


def edit_run_config(directory, modify):
    config = json.loads((directory / "run.json").read_text())
    modify(config)
    (directory / "run.json").write_text(json.dumps(config))


def read_card(directory):
    return (directory / "README.md").read_text()


@pytest.mark.parametrize("kind", ["fast", "dual", "bigru ensemble"])
def test_pack_scores_like_its_run_and_contains_no_private_data(
    kind, run_cli_json, tiny_dataset, train_run, request, tmp_path
):
    if kind == "dual":
        dual = request.getfixturevalue("dual_encoder")
        run, store = dual.run(), dual.store
    else:
        run, store = train_run() if kind == "fast" else train_run("sgraf", "paper", "bigru"), tiny_dataset.store
    pack_directory = tmp_path / "pack"
    result = run_cli_json("pack", run, "--out", pack_directory)
    original = evaluate_on_cpu(run, store)
    assert torch.equal(evaluate_on_cpu(pack_directory, store).scores, original.scores)
    assert (
        f"{original.summary['rsum']:.1f} |" in read_card(pack_directory) and result["rsum"] == original.summary["rsum"]
    )
    assert ModelCard(read_card(pack_directory)).data.library_name == "itm"

    files, weights = (
        read_files(pack_directory),
        {f"{member.name}/best.safetensors" for member in Run(run).read_config().members},
    )
    metadata_files = {"README.md", "pack.json", "run.json", "seen.json", "metrics.jsonl"}
    assert (
        set(files)
        == set(result["files"])
        == metadata_files | weights | ({"vocabulary.json"} if "bigru" in kind else set())
    )
    with tiny_dataset.captions.open() as table:
        names_and_captions = [cell for row in list(csv.reader(table))[1:] for cell in row if " " in cell or "." in cell]
    private = {
        *names_and_captions,
        tiny_dataset.directory.name,
        tiny_dataset.directory.parent.name,
        run.name,
        "../",
        "optimiser",
    }
    assert len(private) > 50
    assert not [(name, text) for name, data in files.items() for text in private if text.encode() in data]
    assert all(read_tensors(pack_directory / name)[1].keys() == {"format", "step"} for name in weights)

    for notice in ("**The hubness correction contains encodings", "**hashes of training images and captions**"):
        # The dual encoder's run has no hubness weight.
        assert (notice in read_card(pack_directory)) == (kind == "fast")
    assert ("vocabulary.json" in read_card(pack_directory)) == (kind == "bigru ensemble")


@pytest.mark.parametrize("name", ["dmrsn-fast", "sgraf-fast", "sgraf-paper", "dmrsn-paper-paused"])
def test_pack_of_a_format_1_run_is_complete(name, run_cli_json, unpack_release, tmp_path):
    release, pack_directory = unpack_release(1), tmp_path / "pack"
    run_cli_json("pack", release / name, "--out", pack_directory, "--no-evaluate")
    assert torch.equal(
        evaluate_on_cpu(pack_directory, release / "store").scores,
        evaluate_on_cpu(release / name, release / "store").scores,
    )
    assert not any(b"format-1" in data for data in read_files(pack_directory).values())
    assert Run(pack_directory).describe_unfinished() == Run(release / name).describe_unfinished()
    assert ("Training did not finish" in read_card(pack_directory)) == name.endswith("paused")
    assert ("**The hubness correction contains" in read_card(pack_directory)) == name.endswith("fast")
    assert "hashes of training images and captions" not in read_card(
        pack_directory
    ) and "may differ from the recipe" in read_card(pack_directory)


def test_pack_records_its_training_images_and_paused_state(run_cli_json, tiny_dataset, tmp_path):
    run, pack_directory = tmp_path / "run", tmp_path / "pack"
    run_cli_json(
        "train",
        tiny_dataset.store,
        "--out",
        run,
        "--model",
        "saf",
        "--recipe",
        "paper",
        "--max-steps",
        1,
        *SMALL_MODEL_FLAGS,
    )
    # The weights therefore come from the file with the optimizer state.
    assert not Run(run).get_best_path("saf").exists()
    run_cli_json("pack", run, "--out", pack_directory, "--split", "train")
    summary = evaluate_on_cpu(pack_directory, tiny_dataset.store, split="train").summary
    assert summary["protocol"]["trained_on"] == summary["images"]
    assert (
        "paused" in summary["protocol"]["unfinished"]
        and summary["protocol"]["unfinished"] == Run(run).describe_unfinished()
    )
    assert "**Not held out:**" in read_card(pack_directory) and "**Training did not finish:**" in read_card(
        pack_directory
    )
    assert b"optimiser" not in Run(pack_directory).get_best_path("saf").read_bytes()


def test_train_rejects_a_pack_as_output_without_modifying_it(run_cli_expecting_error, tiny_dataset, packed_run):
    before = read_files(packed_run)
    run_cli_expecting_error("train", tiny_dataset.store, "--out", packed_run, "--recipe", "fast", *SMALL_MODEL_FLAGS)
    assert read_files(packed_run) == before


def test_local_encoder_of_a_pack_is_resolved_through_the_store(
    run_cli_json, run_cli_expecting_error, tiny_dataset, train_run, packed_run
):
    assert "you must get from the author" in read_card(packed_run)
    image_path = next(tiny_dataset.image_directory.glob("*.*"))
    for query in (["a sentence that no store has"], ["--image", image_path]):
        hits = [
            run_cli_json("search", run, *query, "--store", tiny_dataset.store, *FLOAT32_FLAGS)
            for run in (packed_run, train_run())
        ]
        assert hits[0] == hits[1] and hits[0]
    with pytest.raises(ItmError, match="Get that model from the author"):
        pipeline.load(packed_run).score(image_path, "a star")


@pytest.mark.parametrize(
    ("weights", "revision", "expected"),
    [
        ("lab/vit-2.0", PINNED_COMMIT, ("lab/vit-2.0", PINNED_COMMIT)),
        ("bert-base-uncased", PINNED_COMMIT, ("bert-base-uncased", PINNED_COMMIT)),
        ("bottom-up:36", AUTHORS_URLS[1], ("bottom-up:36", AUTHORS_URLS[1])),
        ("bottom-up:36", "https://mirror.invalid/w.pkl", ("bottom-up:36", None)),
        *(
            (weights, revision, (UNLOCATED, None))
            for weights in ("/data/vit", "../vit", "a/..", "~/vit", "a/b/c", "https://files.invalid/w.pkl?key=1")
            for revision in (None, PINNED_COMMIT)
        ),
        ("models/vit", None, (UNLOCATED, None)),
        ("lab/vit", "../../elsewhere", (UNLOCATED, None)),
    ],
)
def test_portable_config_keeps_only_pinned_public_encoder_names(weights, revision, expected, train_run, tmp_path):
    shutil.copy(train_run() / "run.json", tmp_path)
    edit_run_config(
        tmp_path, lambda r: [r[modality].update(weights=weights, revision=revision) for modality in ("images", "text")]
    )
    config = to_portable_config(Run(tmp_path).read_config())
    assert (config.images.weights, config.images.revision) == (config.text.weights, config.text.revision) == expected


def test_pack_overwrites_only_an_unmodified_pack(
    run_cli_json, run_cli_expecting_error, train_run, packed_run, tmp_path
):
    run, other = train_run(), train_run("sgraf", "paper", "bigru")
    (packed_run / "notes.txt").write_text("mine")
    files = run_cli_json("pack", other, "--out", packed_run, "--no-evaluate")["files"]
    assert set(read_files(packed_run)) == {*files, "notes.txt"}
    assert "the run itself" in run_cli_expecting_error("pack", packed_run, "--out", packed_run)
    assert "is no pack" in run_cli_expecting_error("pack", run, "--out", other)
    assert "--no-evaluate" in run_cli_expecting_error(
        "pack", run, "--out", packed_run, "--no-evaluate", "--split", "val"
    )
    assert "itm push" in run_cli_expecting_error("pack", run, "--out", "hf://ada/run")
    (packed_run / "README.md").write_text("my own card")
    assert "would be lost" in run_cli_expecting_error("pack", run, "--out", packed_run)
    assert read_card(packed_run) == "my own card"


def test_pack_uses_validation_metrics_when_the_store_is_missing(run_cli, run_cli_expecting_error, packed_run, tmp_path):
    result = run_cli("pack", packed_run, "--out", tmp_path / "again")
    assert result.exit_code == 0 and "no test figures" in result.stderr
    best = max(line["val"]["rsum"] for line in Run(packed_run).read_metrics() if "val" in line)
    assert "not evaluated" in read_card(tmp_path / "again") and f"rSum of {best:.1f} on `val`" in read_card(
        tmp_path / "again"
    )
    assert "--store" in run_cli_expecting_error("pack", packed_run, "--out", tmp_path / "again", "--split", "test")


def test_model_card_escapes_user_text(packed_run, tmp_path):
    edit_run_config(packed_run, lambda r: r["images"].update(kind="imported", fingerprint="a`<b>\n\n# c"))
    pipeline.pack(packed_run, tmp_path / "again", evaluate=False)
    assert "named `` a`<b> # c ``," in read_card(tmp_path / "again")


def test_pushed_run_is_private_and_usable_by_name_in_every_command(
    run_cli_json, hub, tiny_dataset, train_run, tmp_path, monkeypatch
):
    result, name = run_cli_json("push", train_run(), "ada/scenes"), "hf://ada/scenes"
    repository = hub.repositories["ada/scenes"]
    assert repository.private and result["private"] and result["commit"] == repository.head
    assert (
        set(repository.files) == {*result["files"], ".gitattributes"} and name.encode() in repository.files["README.md"]
    )
    assert torch.equal(
        evaluate_on_cpu(name, tiny_dataset.store).scores, evaluate_on_cpu(train_run(), tiny_dataset.store).scores
    )
    assert (
        run_cli_json("evaluate", name, "--store", tiny_dataset.store, *FLOAT32_FLAGS)["rsum"]
        == evaluate_on_cpu(name, tiny_dataset.store).summary["rsum"]
    )
    assert run_cli_json("info", name)["model"] == "dmrsn"
    assert run_cli_json("search", name, "a red circle", "--store", tiny_dataset.store)
    run_cli_json(
        "train", tiny_dataset.store, "--out", tmp_path / "child", "--init", name, "--max-steps", 1, *SMALL_MODEL_FLAGS
    )
    assert Run(tmp_path / "child").read_config().parent == f"ada--scenes@{repository.head}"


def test_download_fetches_a_run_and_its_pinned_encoders(run_cli_json, hub, tiny_dataset, packed_run):
    def publish_encoders(config):
        for modality in ("images", "text"):
            repository = hub.add_repository(
                f"lab/{modality}", read_files(Path(extractors[modality]["weights"])), private=False
            )
            config[modality].update(weights=repository.name, revision=repository.head)
            repository.add_commit({"config.json": b"changed since"})

    extractors = {
        modality: json.loads((tiny_dataset.store / modality / "index.json").read_text())["maker"]
        for modality in ("images", "text")
    }
    edit_run_config(packed_run, publish_encoders)
    hub.add_repository("lab/run", read_files(packed_run))
    assert run_cli_json("download", "hf://lab/run")["ready"] == ["lab/images", "lab/text"]
    hub.failing_patterns.append("")
    assert pipeline.load("hf://lab/run").model.encoders.text_encoder.encode(["a red circle"])


def test_push_uploads_the_edited_card_and_omits_added_files(run_cli_json, run_cli_expecting_error, hub, packed_run):
    (packed_run / "README.md").write_text("my own card")
    (packed_run / "captions.csv").write_text("private")
    assert "sent as it is" in run_cli_expecting_error("push", packed_run, "lab/run", "--split", "val")
    assert not run_cli_json("push", packed_run, "hf://lab/run", "--public")["private"]
    repository = hub.repositories["lab/run"]
    assert (
        not repository.private
        and repository.files["README.md"] == b"my own card"
        and "captions.csv" not in repository.files
    )
    edit_run_config(packed_run, lambda config: config["images"].update(weights="/data/vit"))
    assert (
        "run.json" in run_cli_expecting_error("push", packed_run, "lab/other") and "lab/other" not in hub.repositories
    )


def test_push_rejects_invalid_destinations_without_writing(run_cli_expecting_error, hub, packed_run, monkeypatch):
    hub.add_repository("ada/open", private=False)
    hub.add_repository("ada/closed")
    hub.add_repository("ada/bert", {"config.json": b"{}", "README.md": b"theirs"})
    hub.add_repository("lab/run", read_files(packed_run))
    hub.repositories["ada/old"] = hub.add_repository("other/new")
    for arguments, cause in [
        (["ada/open"], "is public"),
        (["ada/open", "--replace"], "is public"),
        (["ada/closed", "--public"], "is private"),
        (["ada/bert", "--replace"], "not an itm run"),
        (["lab/run"], "--replace"),
        (["other/run"], "neither you nor"),
        (["ada/old"], "moved to other/new"),
        (["ada/run@v1"], "main branch"),
        (["run"], "OWNER/NAME"),
    ]:
        assert cause in run_cli_expecting_error("push", packed_run, *arguments)
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "hf auth login" in run_cli_expecting_error("push", packed_run, "ada/run")
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in run_cli_expecting_error("push", packed_run, "ada/run")
    assert {method for method, _ in hub.requests} == {"GET"}


def test_push_uploads_nothing_when_the_hub_creates_a_public_repository(
    run_cli_expecting_error, hub, packed_run, monkeypatch
):
    add_repository = hub.add_repository
    monkeypatch.setattr(hub, "add_repository", lambda name, private: add_repository(name, private=False))
    assert "is public" in run_cli_expecting_error("push", packed_run, "ada/run")
    assert not hub.lfs_objects and len(hub.repositories["ada/run"].commits) == 1


def test_failed_push_can_be_retried_and_then_replaced(
    run_cli_json, run_cli_expecting_error, hub, train_run, packed_run
):
    hub.failing_patterns.append("/commit/")
    assert "again later" in run_cli_expecting_error("push", packed_run, "ada/run")
    hub.failing_patterns.clear()
    first = run_cli_json("push", packed_run, "ada/run")["commit"]
    assert Run(resolve_model_path("hf://ada/run")).read_config().model == "dmrsn"
    files = run_cli_json("push", train_run("sgraf", "paper", "bigru"), "ada/run", "--replace", "--no-evaluate")["files"]
    assert set(hub.repositories["ada/run"].files) == {*files, ".gitattributes"}
    assert Run(resolve_model_path("hf://ada/run")).read_config().model == "sgraf"
    hub.requests.clear()
    assert Run(resolve_model_path(f"hf://ada/run@{first}")).read_config().model == "dmrsn" and not hub.requests


def test_download_is_atomic_and_then_works_offline(hub, packed_run, monkeypatch):
    hub.add_repository("lab/run", read_files(packed_run))
    hub.failing_patterns.append("seen.json")
    with pytest.raises(ItmError, match="did not serve"):
        resolve_model_path("hf://lab/run")
    hub.failing_patterns.clear()
    directory = resolve_model_path(Path("hf://lab/run/"))
    assert read_files(directory) == read_files(packed_run)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model_path("hf://lab/run") == directory
    with pytest.raises(ItmError, match="did not serve"):
        resolve_model_path("hf://lab/other")


def test_download_strips_paths_urls_and_extra_files_from_a_manual_upload(hub, tiny_dataset, train_run, tmp_path):
    run = shutil.copytree(train_run(), tmp_path / "run")
    edit_run_config(
        run, lambda config: config["images"].update(kind="bottom-up", weights=f"{hub.url}/lab/w/resolve/w.pkl")
    )
    extra = ["model.py", "weights.pkl", "cache/index.json", "images/index.json", "../best.safetensors"]
    hub.add_repository("lab/run", read_files(run) | dict.fromkeys(extra, b"{}"))
    directory = resolve_model_path("hf://lab/run")
    assert set(read_files(directory)) == {"run.json", "seen.json", "metrics.jsonl", "dmrsn/best.safetensors"}
    config = Run(directory).read_config()
    assert (config.store, config.images.weights, config.text.weights) == (None, UNLOCATED, UNLOCATED)


@pytest.mark.parametrize(
    ("file", "data", "cause"),
    [
        ("run.json", None, "is not a run"),
        ("run.json", b'{"format": 99}', "Upgrade itm"),
        ("run.json", lambda old: old.replace(b'"name": "dmrsn"', b'"name": "../dmrsn"'), "is corrupt"),
        ("dmrsn/best.safetensors", None, "has no weights for dmrsn"),
        ("metrics.jsonl", b"[]\n", "is corrupt"),
        ("seen.json", b"{}", "is corrupt"),
    ],
)
def test_corrupt_hub_run_error_names_the_repository(file, data, cause, hub, packed_run):
    files = read_files(packed_run)
    files[file] = data(files[file]) if callable(data) else data
    hub.add_repository("lab/run", {name: content for name, content in files.items() if content is not None})
    with pytest.raises(ItmError, match=f"^hf://lab/run.*{cause}"):
        resolve_model_path("hf://lab/run")


def test_invalid_hub_name_error_gives_the_cause(hub, monkeypatch):
    hub.add_repository("lab/run")
    for name in ("hf://run", "hf://lab/../run", "hf://lab/run/more", "hf://lab/a--b", "hf://"):
        with pytest.raises(ItmError, match="Write hf://OWNER/NAME"):
            resolve_model_path(name)
    assert resolve_model_path("lab/run") == Path("lab/run") and not hub.requests
    with pytest.raises(ItmError, match="no branch, tag or commit v2"):
        resolve_model_path("hf://lab/run@v2")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(ItmError, match="If it is private, log in"):
        resolve_model_path("hf://lab/run")
