"""The native towers, compared with transformers' models and processors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch.testing import assert_close

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.dual import tower
from itm.extract.dual.text import TextTower, TextTowerSettings
from itm.extract.dual.vision import Siglip, SiglipSettings
from itm.store.dataset import Dataset
from tests.tiny import make_dual_encoder

CPU = torch.device("cpu")
TEXTS = ["A Red star", "a blue circle, and a red star", "star " * 70]


def make_images():
    noise = np.random.default_rng(0).integers(0, 256, (2, 6, 5, 3), np.uint8)
    return [Image.fromarray(x).resize(size) for x, size in zip(noise, [(96, 144), (240, 96)], strict=True)]


def encode_native(weights, dtype=torch.float32):
    detector = Siglip(str(weights), SiglipSettings(), DeviceConfig(CPU, dtype))
    regions = detector.detect([detector.prepare(image) for image in make_images()])
    return regions, TextTower(str(weights), TextTowerSettings(), DeviceConfig(CPU, dtype)).encode(TEXTS)


def stack_pooled(items):
    return torch.from_numpy(np.stack([item.pooled for item in items]))


@torch.no_grad()
def encode_reference(weights, processor, max_length, masked=False):
    model, tokenizer = (
        loader.from_pretrained(weights) for loader in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    tokenized = tokenizer([t.lower() for t in TEXTS], padding="max_length", truncation=True, max_length=max_length)
    text = {key: torch.tensor(tokenized[key]) for key in ("input_ids", "attention_mask")[: 1 + masked]}
    pixels = processor.from_pretrained(weights)(images=make_images(), return_tensors="pt")
    return model.get_image_features(**pixels).pooler_output, model.get_text_features(**text).pooler_output


@pytest.fixture(scope="module", params=["siglip", "clip"])
def family(request, tmp_path_factory):
    return request.param, make_dual_encoder(tmp_path_factory.mktemp("dual"), " ".join(TEXTS).lower(), request.param)


@pytest.mark.parametrize("packed_rows", [1, 10_000])
def test_pooled_embeddings_equal_the_reference(family, packed_rows, monkeypatch):
    monkeypatch.setattr(tower, "MIN_PACKED_ROWS", packed_rows)
    name, weights = family
    processor = transformers.CLIPImageProcessor if name == "clip" else transformers.SiglipImageProcessor
    (regions, tokens), (images, texts) = (
        encode_native(weights),
        encode_reference(weights, processor, 16, masked=name == "clip"),
    )
    assert_close(stack_pooled(tokens), texts, atol=1e-5, rtol=1e-4)
    # The two libraries round resized pixel values differently.
    assert_close(stack_pooled(regions), images, atol=0.01, rtol=0)
    assert [(len(t.states), t.cut) for t in tokens] == [(4, False), (9, False), (16, True)]


def test_siglip_2_embeddings_equal_the_reference_in_both_precisions():
    expected = encode_reference(Siglip.default_weights, transformers.AutoImageProcessor, 64)
    for dtype, min_similarity in ((torch.float32, 0.9999), (torch.bfloat16, 0.999)):
        for actual, reference in zip(encode_native(Siglip.default_weights, dtype), expected, strict=True):
            assert F.cosine_similarity(stack_pooled(actual), reference).min() > min_similarity


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_embeddings_are_close_to_float32(family, dtype):
    for half, full in zip(encode_native(family[1], dtype), encode_native(family[1]), strict=True):
        assert F.cosine_similarity(stack_pooled(half), stack_pooled(full)).min() > 0.999


def test_boxes_cover_the_cropped_input(family):
    name, weights = family
    boxes = encode_native(weights)[0][1].boxes
    assert [*boxes[0, :2], *boxes[-1, 2:]] == ([72, 0, 168, 96] if name == "clip" else [0, 0, 240, 96])


def test_cell_features_equal_the_pooled_embedding_for_a_uniform_image(tmp_path):
    """Without position embeddings, all patches of a uniform image are equal, and so is any mean of them."""
    detector = Siglip(str(make_dual_encoder(tmp_path, "a")), SiglipSettings(), DeviceConfig(CPU))
    detector.vision.tower.weight("embeddings.position_embedding.weight").zero_()
    [regions] = detector.detect([detector.prepare(Image.new("RGB", (50, 50), "red"))])
    np.testing.assert_allclose(regions.features[:, :16], np.tile(regions.pooled, (36, 1)), atol=1e-5)


def test_token_offsets_refer_to_the_original_caption(dual_encoder):
    text = "İİ Red star"
    [tokens] = TextTower(str(dual_encoder.weights), TextTowerSettings(), DeviceConfig(CPU)).encode([text])
    assert [text[a:b] for a, b in tokens.offsets][-3:] == ["Red", "star", ""]


def test_store_contains_the_pooled_embeddings_of_both_towers(dual_encoder):
    dataset = Dataset(dual_encoder.store)
    text = dataset.table.captions[0]
    [tokens] = TextTower(str(dual_encoder.weights), TextTowerSettings(), DeviceConfig(CPU)).encode([text])
    np.testing.assert_allclose(dataset.text.read([text]).pooled[0], tokens.pooled, atol=0.05)
    assert dataset.images.read(dataset.images.names[:2]).pooled.shape == (2, 16)


def test_siglip_detector_rejects_a_model_that_is_not_a_dual_encoder(tiny_dataset):
    with pytest.raises(ItmError, match=r"not a dual encoder.*--detector grid"):
        encode_native(tiny_dataset.vit)
