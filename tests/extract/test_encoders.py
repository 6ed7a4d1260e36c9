import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from itm.device import DeviceConfig, select_device
from itm.errors import ItmError
from itm.extract import hub
from itm.extract.bert import Bert, BertSettings
from itm.extract.grid import Grid, GridSettings
from itm.extract.vocabulary import Vocabulary

CPU = DeviceConfig(torch.device("cpu"))


def test_grid_cell_concatenates_its_mean_patch_and_the_class_token(tiny_dataset):
    grid = Grid(str(tiny_dataset.vit), GridSettings(layers=(-1,)), CPU)
    images = [grid.prepare(Image.effect_noise((120, 60), 80).convert("RGB")) for _ in range(2)]
    tokens = grid.model(
        ((torch.from_numpy(images[1][0]) / 255 - grid.mean) / grid.deviation).permute(2, 0, 1)[None]
    ).last_hidden_state[0]
    regions = grid.detect(images)[1]
    cell = tokens[1:].view(12, 12, 8)[2:4, 4:6].mean((0, 1))  # row 1, column 2
    np.testing.assert_allclose(regions.features[8], torch.cat([cell, tokens[0]]), atol=1e-5)
    assert regions.boxes[8].tolist() == [40, 10, 60, 20]


@pytest.mark.parametrize("family", ["ViT", "CLIP", "Siglip"])
def test_grid_supports_other_vision_transformers(tmp_path, family):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
    vision = {**sizes, "image_size": 32, "patch_size": 4}
    config = vision if family == "ViT" else {"vision_config": vision, "text_config": sizes}
    getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**config)).save_pretrained(
        tmp_path
    )
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 32}}')
    for image_size in (0, 48):
        grid = Grid(str(tmp_path), GridSettings(side=image_size), CPU)
        features = grid.detect([grid.prepare(Image.effect_noise((50, 50), 80).convert("RGB"))])[0].features
        assert features.shape == (36, 48) and features.std(0).max() > 0


def test_bert_states_are_the_layer_mean_and_independent_of_the_batch(tiny_dataset):
    bert = Bert(str(tiny_dataset.bert), BertSettings(max_tokens=6), CPU)
    short, long = bert.encode(["A red triangle", "a red star and a blue circle"])
    hidden = bert.model(
        **bert.tokenizer("A red triangle", return_tensors="pt"), output_hidden_states=True
    ).hidden_states
    np.testing.assert_allclose(short.states, (hidden[1][0] + hidden[2][0]) / 2, atol=1e-5)
    assert short.offsets.tolist() == [[0, 0], [0, 1], [2, 5], [6, 9], [9, 14], [0, 0]]
    assert (short.cut, long.cut, len(long.states)) == (False, True, 6)


def test_grid_and_bert_reject_a_model_of_the_other_modality(tiny_dataset):
    with pytest.raises(ItmError, match="not a vision transformer"):
        Grid(str(tiny_dataset.bert), GridSettings(), CPU)
    with pytest.raises(ItmError, match="not a text encoder"):
        Bert(str(tiny_dataset.vit), BertSettings(), CPU)


def test_bert_rejects_a_tokenizer_without_offsets(tiny_dataset, tmp_path):
    directory = shutil.copytree(tiny_dataset.bert, tmp_path / "bert")
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(ItmError, match=r"no fast tokenizer.*--encoder"):
        Bert(str(directory), BertSettings(), CPU).encode(["a red star"])


def test_load_model_raises_when_a_weight_is_missing(tiny_dataset, tmp_path):
    from safetensors.torch import load_file, save_file

    for name in ("config.json", "preprocessor_config.json"):
        (tmp_path / name).write_bytes((tiny_dataset.vit / name).read_bytes())
    weights = load_file(tiny_dataset.vit / "model.safetensors")
    del weights["layernorm.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ItmError, match=r"are missing layernorm\.weight"):
        Grid(str(tmp_path), GridSettings(), CPU)


def test_failed_download_error_names_the_model_the_cause_and_the_fix(
    monkeypatch, run_cli_expecting_error, tiny_dataset, tmp_path
):
    def raise_offline_error(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(hub.huggingface_hub, "snapshot_download", raise_offline_error)
    message = run_cli_expecting_error(
        "extract-text", tiny_dataset.captions, "--out", tmp_path / "store", "--encoder", "nobody/nothing"
    )
    assert "nobody/nothing" in message and "no route" in message and "itm download" in message
    assert not (tmp_path / "store").exists()


def test_vocabulary_contains_words_that_occur_at_least_four_times():
    vocabulary = Vocabulary.from_captions(["A dog's ball."] * 4 + ["cat"] * 3)
    assert vocabulary.words[4:] == ["'s", ".", "a", "ball", "dog"]
    assert vocabulary.encode("a Cat.") == [1, 6, 3, 5, 2]


@pytest.mark.parametrize(("has_instructions", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_cpu_defaults_to_bfloat16_only_with_native_instructions(monkeypatch, caplog, has_instructions, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert select_device("cpu").dtype == dtype
    assert select_device("cpu", "bfloat16").dtype == torch.bfloat16
    assert ("float32 would be faster" in caplog.text) != has_instructions
