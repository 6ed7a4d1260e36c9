"""Model directories are interpreted as transformers interprets them, however they were saved."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.dual import verification
from itm.extract.dual.native_backend import NativeText, NativeVision
from itm.extract.dual.text import TextTower
from itm.extract.dual.tower import Tower
from itm.extract.dual.vision import Siglip
from itm.extract.grid import Grid
from itm.extract.hub import fetch_model
from itm.extract.registry import infer_detector_name
from itm.extract.text import encoder_kind
from tests.extract.loopback import publish_repository
from tests.tiny import make_dual_encoder, make_vit

CPU = DeviceConfig(torch.device("cpu"))
TEXTS = ["a red star", "a star, and a red circle"]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)).resize((192, 96))


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))


def make_toy_model(directory, family="siglip"):
    return make_dual_encoder(directory / "model", " ".join(TEXTS), family)


def update_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def load_extractors(directory):
    return Siglip(str(directory), Siglip.Settings(), CPU), TextTower(str(directory), TextTower.Settings(), CPU)


def compute_format_2_fingerprint(directory):
    files = sorted(directory.glob("model*.safetensors")) or sorted(directory.glob("pytorch_model*.bin"))
    hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


@torch.no_grad()
def assert_matches_transformers(directory, detector, encoder):
    model, tokenizer = (
        loader.from_pretrained(directory) for loader in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    processor = AutoImageProcessor.from_pretrained(directory)
    tokenized = tokenizer(
        TEXTS, padding="max_length", padding_side="right", max_length=encoder.max_tokens, return_tensors="pt"
    )
    mask = None if "siglip" in model.config.model_type else tokenized["attention_mask"]
    texts = model.get_text_features(tokenized["input_ids"], mask).pooler_output
    np.testing.assert_allclose([tokens.pooled for tokens in encoder.encode(TEXTS)], texts, atol=1e-4)
    [image] = model.get_image_features(**processor(images=[IMAGE], return_tensors="pt")).pooler_output
    np.testing.assert_allclose(detector.detect([detector.prepare(IMAGE)])[0].pooled, image, atol=0.01)


def add_stray_weights(directory, name="model_old.safetensors"):
    save_file({key: -x for key, x in load_file(directory / "model.safetensors").items()}, directory / name)


def convert_to_shards(directory):
    model = transformers.AutoModel.from_pretrained(directory)
    model.save_pretrained(directory / "sharded", max_shard_size="40KB")
    (directory / "model.safetensors").unlink()
    shutil.copytree(directory / "sharded", directory, dirs_exist_ok=True)


def convert_to_torch_file(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


def convert_to_transformers_5_layout(directory, keep_old_file=False, **changes):
    settings = json.loads((directory / "preprocessor_config.json").read_text()) | changes
    (directory / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    if not keep_old_file:
        (directory / "preprocessor_config.json").unlink()


def write_vocabulary_and_merges(directory):
    """Convert `directory` to a CLIP whose tokenizer consists of only vocab.json and merges.txt."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "re", "red</w>", "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    config = transformers.AutoConfig.from_pretrained(directory)
    config.text_config.vocab_size, config.text_config.eos_token_id = len(tokens), 2  # as in the earliest CLIP models
    config.text_config.max_position_embeddings = 32
    transformers.CLIPModel(config).save_pretrained(directory)
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    (directory / "merges.txt").write_text("#version: 0.2\nr e\nre d</w>\n")
    (directory / "tokenizer.json").unlink()
    (directory / "tokenizer_config.json").unlink()
    return vocabulary


def write_legacy_clip_tokenizer(directory):
    """Write a tokenizer.json to `directory` that splits like GPT-2's and adds no start or end token."""
    merges = [("r", "e"), ("re", "d</w>")]
    tokenizer = Tokenizer(models.BPE(write_vocabulary_and_merges(directory), merges, end_of_word_suffix="</w>"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text('{"pad_token": "<|endoftext|>"}')


def make_preprocessing_edit(**changes):
    return lambda directory: update_json(directory / "preprocessor_config.json", **changes)


def remove_image_mean(directory):
    (directory / "preprocessor_config.json").write_text('{"size": 48, "crop_size": 48}')


# The model family, the modification, and whether format 2 computed incorrect embeddings for the result.
DIRECTORY_VARIANTS = {
    "plain siglip": ("siglip", lambda _: None, False),
    "plain clip": ("clip", lambda _: None, False),
    "shards": ("siglip", convert_to_shards, False),
    "pytorch_model.bin": ("clip", convert_to_torch_file, False),
    "saved by transformers 5": ("siglip", convert_to_transformers_5_layout, False),
    "vocab.json and merges.txt": ("clip", write_vocabulary_and_merges, False),
    "stray weights that were overruled": ("siglip", lambda f: add_stray_weights(f, "model-old.safetensors"), False),
    "stray weights": ("siglip", add_stray_weights, True),
    "do_normalize": ("siglip", make_preprocessing_edit(do_normalize=False), True),
    "rescale_factor": ("siglip", make_preprocessing_edit(rescale_factor=1 / 127.5), True),
    "a crop smaller than the resize": ("clip", make_preprocessing_edit(size={"shortest_edge": 64}), True),
    "a clip that is squeezed": ("clip", make_preprocessing_edit(size={"height": 48, "width": 48}), True),
    "the class's own mean": ("clip", remove_image_mean, True),
    "two files of settings": (
        "siglip",
        lambda f: convert_to_transformers_5_layout(f, True, image_mean=[0.1] * 3),
        True,
    ),
    "old clip tokenizer": ("clip", write_legacy_clip_tokenizer, True),
}


@pytest.mark.parametrize("name", DIRECTORY_VARIANTS)
def test_native_towers_match_transformers_and_only_misread_fingerprints_change(name, tmp_path):
    family, modify, was_misread = DIRECTORY_VARIANTS[name]
    modify(directory := make_toy_model(tmp_path, family))
    detector, encoder = load_extractors(directory)
    assert isinstance(detector.vision, NativeVision) and isinstance(encoder.text, NativeText)
    if encoder.max_tokens > 16:
        assert len(encoder.encode(TEXTS)[0].states) == 8  # the start, a, red, s, t, a, r, the end
    assert_matches_transformers(directory, detector, encoder)
    assert detector.fingerprint == encoder.fingerprint
    assert (detector.fingerprint != compute_format_2_fingerprint(directory)) == was_misread


def test_format_2_store_accepts_new_images_unless_its_model_was_misread(
    unpack_release, run_cli_json, run_cli_expecting_error
):
    release = unpack_release(2)
    command = ["extract-images", release / "photos", "--out", release / "dual-store"]
    IMAGE.save(release / "photos" / "new.png")
    assert run_cli_json(*command)["extracted"] == 1
    update_json(release / "siglip" / "preprocessor_config.json", do_normalize=False)  # Format 2 ignored this setting.
    IMAGE.rotate(90).save(release / "photos" / "newer.png")
    assert "do not mix" in run_cli_expecting_error(*command)
    assert "are not those" in run_cli_expecting_error("search", release / "dual-store", "a purple unicorn")


def convert_to_naflex(directory):
    text = transformers.AutoConfig.from_pretrained(directory).text_config.to_dict()
    del text["model_type"]
    config = transformers.Siglip2Config(text_config=text, vision_config={**SIZES, "num_patches": 16, "patch_size": 4})
    transformers.Siglip2Model(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text('{"patch_size": 4, "max_num_patches": 16}')


def convert_to_bert_and_vit(directory):
    vision, text = transformers.ViTConfig(**SIZES, image_size=48, patch_size=8), transformers.BertConfig(**SIZES)
    config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(vision, text, projection_dim=8)
    transformers.VisionTextDualEncoderModel(config).save_pretrained(directory)
    update_json(directory / "preprocessor_config.json", image_processor_type="ViTImageProcessor")


def set_unsupported_activation(directory):
    text = json.loads((directory / "config.json").read_text())["text_config"]
    update_json(directory / "config.json", text_config=text | {"hidden_act": "relu"})


@pytest.mark.parametrize("modify", [convert_to_naflex, convert_to_bert_and_vit, set_unsupported_activation])
def test_dual_encoder_without_native_towers_runs_through_transformers(modify, tmp_path):
    modify(directory := make_toy_model(tmp_path))
    assert infer_detector_name(str(directory)) == encoder_kind(str(directory)) == "siglip"
    detector, encoder = load_extractors(directory)
    assert_matches_transformers(directory, detector, encoder)
    [regions, _] = detector.detect([detector.prepare(IMAGE), detector.prepare(IMAGE.rotate(90, expand=True))])
    np.testing.assert_array_equal(regions.features, np.tile(regions.pooled, (36, 1)))
    assert regions.boxes.tolist() == [[0, 0, 192, 96]] * 36
    assert all(tokens.states.shape == (len(tokens.offsets), encoder.width) for tokens in encoder.encode(TEXTS))


def test_store_from_the_transformers_backend_supports_search_and_evaluation(tiny_dataset, run_cli_json, tmp_path):
    convert_to_naflex(directory := make_dual_encoder(tmp_path / "model", tiny_dataset.captions.read_text()))
    run_cli_json("extract-images", tiny_dataset.image_directory, "--out", tmp_path / "store", "--weights", directory)
    run_cli_json("extract-text", tiny_dataset.captions, "--out", tmp_path / "store")
    assert (
        run_cli_json("search", tmp_path / "store", "a red star")
        and run_cli_json("evaluate", tmp_path / "store")["rsum"] > 0
    )


@pytest.mark.parametrize("target", [(Tower, "norm"), (NativeVision, "normalize_pixels")])
def test_native_towers_are_not_used_when_they_fail_verification(target, tmp_path, monkeypatch):
    original = getattr(*target)
    monkeypatch.setattr(*target, lambda *args: original(*args) + 0.1)
    directory = make_toy_model(tmp_path)
    detector, encoder = load_extractors(directory)
    assert_matches_transformers(directory, detector, encoder)
    assert detector.fingerprint != compute_format_2_fingerprint(directory)


def test_first_load_needs_no_torchvision_and_later_loads_need_no_transformers(tmp_path):
    program = """if True:
        import sys, torch
        sys.modules[sys.argv[2]] = None
        from itm.extract.registry import get_detector_class, infer_detector_name
        from itm.extract.text import encoder_kind
        from itm.extract.registry import get_encoder_class
        from itm.device import DeviceConfig
        for cls in get_detector_class(infer_detector_name(sys.argv[1])), get_encoder_class(encoder_kind(sys.argv[1])):
            model = cls(sys.argv[1], cls.Settings(), DeviceConfig(torch.device("cpu")))
        print(model.encode(["a red star"])[0].pooled.tolist())"""
    directory = make_toy_model(tmp_path)
    first, later = (
        subprocess.run(
            [sys.executable, "-c", program, directory, blocked_module], stdout=subprocess.PIPE, check=True
        ).stdout
        for blocked_module in ("torchvision", "transformers")
    )
    assert first == later
    assert sum(file.stat().st_size for file in (tmp_path / "assets").rglob("*.*")) < 5000  # no copy of the weights


@pytest.fixture
def inspected_paths(monkeypatch):
    """The model directories that have been inspected with transformers."""
    directories, examine = [], verification.inspect_model
    monkeypatch.setattr(
        verification, "inspect_model", lambda model, cache: directories.append(model.path) or examine(model, cache)
    )
    return directories


def test_model_is_inspected_again_after_a_change_or_cache_corruption(tmp_path, inspected_paths):
    load_extractors(directory := make_toy_model(tmp_path))
    update_json(directory / "preprocessor_config.json", do_normalize=False)
    assert_matches_transformers(directory, *load_extractors(directory))
    for file in (tmp_path / "assets").rglob("*.json"):
        file.write_text("{")
    assert_matches_transformers(directory, *load_extractors(directory))
    assert len(inspected_paths) == 3


def test_truncated_cached_tokenizer_is_rebuilt(tmp_path, inspected_paths):
    load_extractors(directory := make_toy_model(tmp_path))
    [tokenizer_path] = (tmp_path / "assets").rglob("tokenizer-*.json")
    tokenizer_path.write_bytes(tokenizer_path.read_bytes()[:100])
    assert_matches_transformers(directory, *load_extractors(directory))
    load_extractors(directory)
    assert len(inspected_paths) == 2


@pytest.mark.parametrize("family", ["siglip", "vit"])
def test_model_weights_from_before_torch_1_6_give_the_same_features(family, tmp_path):
    directory, detector_class = (
        (make_toy_model(tmp_path), Siglip) if family == "siglip" else (make_vit(tmp_path / "vit"), Grid)
    )

    def extract_features():
        detector = detector_class(str(directory), detector_class.Settings(), CPU)
        return detector.detect([detector.prepare(IMAGE)])[0].features

    expected = extract_features()
    tensors = load_file(directory / "model.safetensors")
    torch.save(tensors, directory / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (directory / "model.safetensors").unlink()
    np.testing.assert_allclose(extract_features(), expected, atol=1e-5)


@pytest.mark.parametrize(("unwritable", "inspection_count"), [(["assets"], 1), (["assets", "user"], 2)])
def test_model_loads_when_the_cache_is_not_writable(unwritable, inspection_count, tmp_path, inspected_paths):
    for name in unwritable:
        (tmp_path / name).touch()
    assert_matches_transformers(directory := make_toy_model(tmp_path), *load_extractors(directory))
    assert len(inspected_paths) == inspection_count


@pytest.mark.parametrize("module", ["", "0_CLIPModel/"])
def test_downloaded_model_loads_offline_from_a_copy_of_the_cache(
    module, server, run_cli_json, tmp_path, monkeypatch, inspected_paths
):
    convert_to_transformers_5_layout(directory := make_toy_model(tmp_path, "clip"))
    files = {module + file.name: file.read_bytes() for file in directory.iterdir()}
    publish_repository(server, "lab/dual", "a" * 40, files | {"modules.json": b"[]"})
    run_cli_json("download", "--detector", "siglip", "--weights", "lab/dual")
    for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE"):
        copy = shutil.copytree(Path(getattr(constants, name)), tmp_path / name, symlinks=True)
        monkeypatch.setattr(constants, name, str(copy))
    server.requested_paths.clear()
    detector, encoder = load_extractors("lab/dual")
    assert len(inspected_paths) == 1 and not server.requested_paths and detector.revision == "a" * 40
    assert_matches_transformers(fetch_model("lab/dual").path, detector, encoder)


def test_model_without_a_tokenizer_encodes_images_and_raises_for_text(tmp_path):
    directory = make_toy_model(tmp_path, "clip")
    for file in directory.glob("tokenizer*"):
        file.unlink()
    assert Siglip(str(directory), Siglip.Settings(), CPU).fingerprint == compute_format_2_fingerprint(directory)
    with pytest.raises(ItmError, match="no tokenizer files"):
        load_extractors(directory)


def test_invalid_preprocessor_config_error_names_the_file(tmp_path):
    file = make_toy_model(tmp_path) / "preprocessor_config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig")
    with pytest.raises(ItmError, match=r"preprocessor_config\.json.*not a valid JSON"):
        load_extractors(file.parent)


@pytest.mark.parametrize("normalize", [True, False])
def test_grid_applies_the_normalization_settings_of_the_model(normalize, tmp_path):
    convert_to_transformers_5_layout(directory := make_vit(tmp_path / "vit"), do_normalize=normalize)
    grid = Grid(str(directory), Grid.Settings(), CPU)
    assert (-grid.mean / grid.deviation).unique().tolist() == [-1 if normalize else 0]
    assert (grid.fingerprint == compute_format_2_fingerprint(directory)) == normalize


def search_scores(run_cli_json, case, model="model"):
    """Return each image's cosine similarity under `model` in the directory `case`, as transformers computes it."""
    flags = "--precision", "float32", "--set", "region_weight=0", "--set", "keyword_weight=1"
    hits = run_cli_json("search", case / "photos", "a red ball", "--weights", case / model, *flags)
    return {hit["image"]: hit["score"] for hit in hits}


def test_search_supports_a_model_saved_by_transformers_5(test_data_directory, run_cli_json):
    case = test_data_directory / "cases" / "processor-config"
    expected = json.loads((case / "expected.json").read_text())["right"]
    assert search_scores(run_cli_json, case) == pytest.approx(expected["scores"], abs=expected["tolerance"])


def test_search_supports_a_model_saved_by_sentence_transformers(test_data_directory, run_cli_json):
    case = test_data_directory / "cases" / "sentence-transformers-clip"
    hits = search_scores(run_cli_json, case)
    assert hits == search_scores(run_cli_json, case, "model/0_CLIPModel")
    assert next(iter(hits)) == json.loads((case / "expected.json").read_text())["right"]["first"]
