"""The default detector and text encoder, for commands that specify neither."""

from types import SimpleNamespace

import pytest

from itm.extract import registry
from itm.extract.dual.vision import Siglip
from itm.store import Index, defaults
from tests.tiny import build_set_flags


@pytest.fixture(autouse=True)
def toy_defaults(monkeypatch, tiny_dataset, dual_encoder):
    monkeypatch.setattr(Siglip, "default_weights", str(dual_encoder.weights))
    monkeypatch.setattr(defaults, "DEFAULT_ENCODER", str(tiny_dataset.bert))


def read_extractor_kinds(store):
    return [Index.read(store / modality).extractor.kind for modality in ("images", "text")]


@pytest.mark.parametrize("text_first", [False, True])
@pytest.mark.parametrize("expected", [["siglip", "siglip"], ["grid", "bert"]])
def test_default_encoder_matches_the_detector_in_either_order(run_cli_json, tiny_dataset, store, text_first, expected):
    weights = ["--weights", tiny_dataset.vit] if "grid" in expected else ["--device", "cpu"]
    stages = [["extract-images", tiny_dataset.image_directory, *weights], ["extract-text", tiny_dataset.captions]]
    for stage in stages[:: -1 if text_first else 1]:
        run_cli_json(*stage, "--out", store)
    assert read_extractor_kinds(store) == expected and run_cli_json("info", store)["not_encoded"] == 0
    assert len(list(store.glob("text/*.h5"))) == 1


def test_explicit_encoder_is_not_replaced(run_cli_json, run_cli, tiny_dataset, store):
    run_cli_json(*tiny_dataset.build_text_command(tiny_dataset.captions, store))
    stderr = run_cli("extract-images", tiny_dataset.image_directory, "--out", store, "--device", "cpu").stderr
    assert "siglip (the default without a CUDA GPU)" in stderr and "cannot score without training" in stderr
    assert run_cli_json("extract-text", tiny_dataset.captions, "--out", store)["encoded"] == 0 and read_extractor_kinds(
        store
    ) == [
        "siglip",
        "bert",
    ]


def test_store_defaults_to_its_recorded_detector_weights_and_settings(
    run_cli, run_cli_expecting_error, tiny_dataset, extract_images, image_directory, store
):
    withheld_path = (image_directory / "scene-000.png").rename(image_directory.parent / "later.png")
    extract_images(*build_set_flags(layers="1,2"))
    withheld_path.rename(image_directory / "later.png")
    result = run_cli("extract-images", image_directory, "--out", store)
    assert "grid (the store's own)" in result.stderr and "30 images, 1 extracted" in result.stdout
    assert "Features do not mix" in run_cli_expecting_error(
        "extract-images", image_directory, "--out", store, "--detector", "siglip"
    )


def test_detector_is_inferred_from_weights(tiny_dataset, dual_encoder, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "detr"}')
    (tmp_path / "model.safetensors").touch()
    result = [
        registry.infer_detector_name(str(weights)) for weights in (dual_encoder.weights, tiny_dataset.vit, tmp_path)
    ]
    assert result == ["siglip", "grid", "detr"]
    others = [
        "bottom-up:36",
        "https://example.org/a.pkl",
        "unc-nlp/frcnn-vg-finetuned",
        "models/a.pth",
        tiny_dataset.captions,
    ]
    assert {registry.infer_detector_name(str(weights)) for weights in others} == {"bottom-up"}


@pytest.mark.parametrize(
    ("device", "installed", "expected"),
    [("cuda", True, "bottom-up"), ("cuda", False, "siglip"), ("mps", True, "siglip")],
)
def test_bottom_up_is_the_default_only_on_cuda_with_detectron2(monkeypatch, device, installed, expected):
    monkeypatch.setattr(registry, "can_import_detectron2", lambda: installed)
    assert registry.choose_default_detector(SimpleNamespace(device=SimpleNamespace(type=device)))[0] == expected
