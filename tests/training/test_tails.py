"""With its pretrained weights, a tail gives the features of its extractor."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from itm.device import select_device
from itm.distributed import ProcessGroup
from itm.errors import ItmError
from itm.extract.bert import Bert, BertSettings
from itm.extract.grid import Grid, GridSettings
from itm.extract.layers import load_layer_weights
from itm.match import CaptionBatch, ImageBatch, InputSpec
from itm.training.configuration import resolve_member
from itm.training.cuda_graphs import GraphTrainer
from itm.training.features import drop_regions
from itm.training.objective import Objective, Targets
from itm.training.presets import DataSummary
from itm.training.sampler import TrainingBatch
from itm.training.static_shapes import pad_batch
from itm.training.tails import FinetunedMatcher, ImageTail, TextTail
from itm.training.trainer import Trainer
from tests.tiny import make_bert

CPU = select_device("cpu", "float32")
SIZES = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 12}
IMAGE_SIZES = SIZES | {"image_size": 32, "patch_size": 4}
SWIN_SIZES = {"embed_dim": 8, "depths": [2] * 3, "num_heads": [1] * 3, "window_size": 2, "patch_size": 2}
VISION_CONFIGS = {
    "Dinov2": IMAGE_SIZES,
    "DINOv3ViT": IMAGE_SIZES,
    "ViT": IMAGE_SIZES,
    "CLIPVision": IMAGE_SIZES,
    "SiglipVision": IMAGE_SIZES,
    "Swin": SWIN_SIZES | {"image_size": 32},
}
WORDS = ["a", "red", "blue", "circle", "square", "dog"]
CAPTIONS = [" ".join(WORDS[: 1 + index % 6] * (1 + index // 6)) for index in range(40)]


def save_random_model(family, directory, **sizes):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**sizes))
    for parameter in model.parameters():  # No normalization layer is then the identity.
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)


def build_grid(directory, family="Dinov2", layers=(-4, -2, -1)):
    save_random_model(family, directory, **VISION_CONFIGS[family])
    (directory / "preprocessor_config.json").write_text('{"size": {"height": 32, "width": 32}}')
    return Grid(str(directory), GridSettings(layers=layers, regions=9), CPU)


def build_bert(directory, family="Bert", layers=()):
    make_bert(directory, " ".join(WORDS))
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    save_random_model(family, directory, vocab_size=20, **SIZES)
    return Bert(str(directory), BertSettings(layers=layers), CPU)


def build_image_batch(tail):
    pixels = np.random.default_rng(1).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    prepared = [tail.extractor.prepare(Image.fromarray(image)) for image in pixels]
    return ImageBatch(detect_features(tail.extractor, prepared), hidden_states=tail.compute_inputs(prepared)), prepared


def detect_features(grid, prepared):
    return torch.from_numpy(np.stack([regions.features for regions in grid.detect(prepared)]))


def perturb_parameters(tail):
    for parameter in tail.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)


@pytest.mark.parametrize("layer_count", [1, 3])
@pytest.mark.parametrize("family", VISION_CONFIGS)
def test_image_tail_equals_its_extractor_before_and_after_an_update(tmp_path, family, layer_count):
    tail = ImageTail(build_grid(tmp_path, family), layer_count)
    tail.check_features()
    images, prepared = build_image_batch(tail)
    torch.testing.assert_close(tail(images).features, images.features, atol=1e-4, rtol=1e-4)
    perturb_parameters(tail)
    features = tail(images).features
    assert (features - images.features).abs().max() > 0.1
    torch.testing.assert_close(features, detect_features(tail.extractor, prepared), atol=1e-4, rtol=1e-4)
    features.square().sum().backward()
    trained = {parameter for parameter in tail.extractor.model.parameters() if parameter.grad is not None}
    assert trained == set(tail.parameters())


def test_image_tail_keeps_the_regions_that_were_not_dropped(tmp_path):
    tail = ImageTail(build_grid(tmp_path), 2)
    images, _ = build_image_batch(tail)
    perturb_parameters(tail)
    indices = np.array([[8, 0], [3, 4], [1, 7]])
    expected = drop_regions(tail(images), indices).features
    torch.testing.assert_close(tail(drop_regions(images, indices)).features, expected)


@pytest.mark.parametrize(
    ("family", "layers", "layer_count"),
    [
        ("Bert", (), 1),
        ("Bert", (), 4),
        ("Bert", (-1,), 2),
        ("Bert", (0, 2, 3, 3), 2),
        ("Roberta", (), 2),
        ("DistilBert", (), 2),
    ],
)
def test_text_tail_equals_its_extractor_before_and_after_an_update(tmp_path, family, layers, layer_count):
    tail = TextTail(build_bert(tmp_path, family, layers), layer_count)
    tail.check_features()
    inputs = dict(tail.compute_inputs(CAPTIONS))
    tokens = [inputs[caption] for caption in CAPTIONS]
    captions = CaptionBatch(torch.cat(tokens), torch.tensor(list(map(len, tokens))))
    for _ in range(2):
        expected = np.concatenate([row.states for row in tail.extractor.encode(CAPTIONS)])
        np.testing.assert_allclose(tail(captions).tokens.detach(), expected, atol=1e-4)
        perturb_parameters(tail)


def test_padded_step_equals_the_plain_step(tmp_path):
    """A CUDA graph records the padded step."""
    tail, caption_count = TextTail(build_bert(tmp_path), 2), 8
    for module in tail.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    tokens = sorted(dict(tail.compute_inputs(CAPTIONS[:caption_count])).values(), key=len, reverse=True)
    captions = CaptionBatch(torch.cat(tokens), torch.tensor(list(map(len, tokens))))
    targets = Targets(torch.arange(caption_count), torch.eye(caption_count, dtype=torch.bool))
    batch = TrainingBatch(ImageBatch(torch.randn(caption_count, 4, 6)), captions, targets)
    member = resolve_member("sgr", "tuned", DataSummary(8, 8), {"width": 8, "node_width": 4, "dropout": 0})
    matcher = member.build_model(InputSpec(4, 6, False, token_width=8)).get_trainable_matcher()
    matcher = FinetunedMatcher(matcher, torch.nn.ModuleDict({"text": tail}))
    objective = Objective(member.build_loss(), member.build_miner())
    plain = Trainer(matcher, objective, member.training, CPU, ProcessGroup())
    plain.compute_gradients(batch, warm_up=False)
    expected = [parameter.grad for parameter in tail.parameters()]
    trainer = GraphTrainer(matcher, objective, member.training, CPU, ProcessGroup(), compiles=False)
    trainer.check_padding(batch, padded := pad_batch(batch, matcher))
    trainer.run_static_step(padded, warm_up=False)
    torch.testing.assert_close(trainer.gradients[-len(expected) :], expected, atol=1e-4, rtol=1e-3)


def test_check_features_rejects_layers_that_need_further_inputs(tmp_path):
    with pytest.raises(ItmError, match="text_finetune_layers=2 does not support MPNetModel"):
        TextTail(build_bert(tmp_path, "MPNet"), 2).check_features()


def test_tail_rejects_layers_that_the_features_do_not_depend_on(tmp_path):
    with pytest.raises(ItmError, match=r"layers=\[2\]. Set it to at least 3"):
        ImageTail(build_grid(tmp_path, layers=(2,)), 2)


def test_load_layer_weights_rejects_an_incomplete_layer(tmp_path):
    tail = ImageTail(build_grid(tmp_path), 1)
    [_, *items] = tail.state_dict().items()
    with pytest.raises(ItmError, match="fine-tuned layers of RUN do not fit Dinov2Model"):
        load_layer_weights(tail.extractor.model, dict(items), "RUN")
