"""The `grid` detector on vision transformers that differ from DINOv2."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.grid import Grid, GridSettings
from itm.store import Index

CPU = DeviceConfig(torch.device("cpu"))
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}


def save_model(model, directory):
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text('{"size": {"height": 32, "width": 32}}')
    return str(directory)


def test_grid_patches_match_the_naflex_processor(tmp_path):
    vision = {**SIZES, "num_patches": 36, "patch_size": 4}
    reference = transformers.Siglip2Model(transformers.Siglip2Config(vision_config=vision, text_config=SIZES)).eval()
    grid = Grid(save_model(reference, tmp_path), GridSettings(layers=(-1,)), CPU)
    image = Image.frombytes("RGB", (24, 24), np.random.default_rng(0).bytes(24 * 24 * 3))
    inputs = transformers.Siglip2ImageProcessor(patch_size=4, max_num_patches=36)(image, return_tensors="pt")
    with torch.no_grad():
        patches = reference.get_image_features(**inputs).last_hidden_state[0]
    np.testing.assert_allclose(grid.detect([grid.prepare(image)])[0].features[:, :8], patches, atol=1e-4)


def test_grid_rejects_a_model_that_drops_patches(tmp_path):
    config = transformers.ViTMAEConfig(image_size=32, patch_size=4, **SIZES)
    with pytest.raises(ItmError, match=r"drops patches.*dinov2"):
        Grid(save_model(transformers.AutoModel.from_config(config), tmp_path), GridSettings(), CPU)


@pytest.mark.parametrize(
    ("family", "sizes", "patch_count"),
    [
        ("Swin", {"embed_dim": 8, "depths": [1] * 3, "num_heads": [1] * 3, "window_size": 2, "patch_size": 2}, 16),
        ("ViT", {**SIZES, "patch_size": 4}, 64),
    ],
)
def test_grid_allows_at_most_one_region_per_patch(tmp_path, family, sizes, patch_count):
    config = getattr(transformers, f"{family}Config")(image_size=32, **sizes)
    reference = transformers.AutoModel.from_config(config).eval()
    weights = save_model(reference, tmp_path)
    grid = Grid(weights, GridSettings(layers=(-1,), regions=patch_count), CPU)
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    [regions] = grid.detect([grid.prepare(Image.fromarray(pixels))])
    with torch.no_grad():
        expected = reference(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1).last_hidden_state[0]
    np.testing.assert_allclose(regions.features[:, : expected.shape[1]], expected[-patch_count:], atol=1e-4)
    cell_side = 32 / patch_count**0.5
    assert regions.boxes[1].tolist() == [cell_side, 0, 2 * cell_side, cell_side]
    with pytest.raises(ItmError, match=f"regions=81 exceeds the {patch_count} patches"):
        Grid(weights, GridSettings(layers=(-1,), regions=81), CPU)


def test_grid_settings_reject_a_region_count_that_is_not_square():
    with pytest.raises(ItmError, match=r"square number.*got 50"):
        GridSettings(regions=50)


def test_store_records_the_region_count_unless_it_is_the_default(
    tiny_dataset, run_cli_json, run_cli_expecting_error, tmp_path
):
    assert "regions" not in Index.read(tiny_dataset.store / "images").extractor.settings
    command = tiny_dataset.build_image_command(tiny_dataset.image_directory, tmp_path)
    run_cli_json(*command, "--set", "regions=4")
    index = Index.read(tmp_path / "images")
    assert index.extractor.settings["regions"] == index.shape[0] == 4
    assert "do not mix" in run_cli_expecting_error(*command, "--set", "regions=36")
