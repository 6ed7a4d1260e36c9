"""Small random models and batches, in float64."""

from dataclasses import replace

import torch

from itm.match import CaptionBatch, ImageBatch, InputSpec
from itm.match.execution.blocks import Blocks
from itm.match.losses import Hinge, HingeSettings, InfoNce, InfoNceSettings
from itm.match.miners import CoarseMiner, HardestMiner
from itm.match.score.dual import Adapter, QueryAdapter
from itm.match.score.hubness import Bank, BankPositives, TowerBank
from itm.match.score.weighted_sum import WeightedSum
from itm.training.configuration import resolve_member
from itm.training.objective import Objective, Targets
from itm.training.presets import DataSummary

INPUTS = InputSpec(regions=4, region_width=7, boxes=True, token_width=5)
LENGTHS = [3, 6, 1, 3, 4]
IMAGE_INDICES = torch.tensor([0, 1, 2, 0, 3])
HINGE = Objective(Hinge(HingeSettings()), HardestMiner())
INFO_NCE = Objective(InfoNce(InfoNceSettings(0.5)), CoarseMiner())

PAPERS = [("sgr", {}), ("saf", {}), ("dmrsn", {}), ("dmrsn", {"queries": "words"})]
FAST = [
    (name, {"queries": "regions" if name == "dmrsn" else "words", **settings, "fast": True})
    for name, settings in PAPERS
]
ON_TOWERS = [(name, {**settings, "towers": True, "sharpness": 20}) for name, settings in PAPERS]


def build_sum(name, inputs=INPUTS, fast=False, **settings):
    """Build an untrained weighted sum."""
    torch.manual_seed(0)
    data = DataSummary(100, 100, inputs.boxes)
    member = resolve_member(
        name, "fast" if fast else "paper", data, {"text": "bigru" if inputs.vocabulary else "bert"}, settings
    )
    model = member.build_model(inputs)
    model.set_weights(member.get_weight_overrides())
    return model


def build_model(name, inputs=INPUTS, fast=False, **settings):
    """Build a matcher, or a weighted sum if `fast`, with every weight moved off its initial value."""
    defaults = {"width": 8, "node_width": 6, "dropout": 0.0, "phrase_share": 1.0}
    model = build_sum(name, inputs, fast, **defaults | settings).stored_module
    for key, module in model.named_modules():
        if isinstance(module, Bank):
            positives = BankPositives(*torch.arange(1, 41).expand(3, -1).clone())
            module.set_queries(torch.zeros(40, module.vectors.shape[1]), positives)
        elif isinstance(module, TowerBank):
            module.parts, module.weights = (torch.zeros(40, *x.shape[1:]) for x in (module.parts, module.weights))
        elif isinstance(module, QueryAdapter):
            module.keywords, module.weight = torch.zeros(2, 3, inputs.pooled_width)
            module.bandwidth = torch.full((3,), 2.0)
        elif isinstance(module, Adapter):
            input_dim = inputs.pooled_width + (inputs.region_width if key.endswith("images") else inputs.token_width)
            module.mean, module.weight = torch.zeros(input_dim), torch.zeros(input_dim, inputs.pooled_width)
    for key, tensor in model.double().state_dict().items():
        if tensor.is_floating_point() and not key.endswith("_extra_state"):
            tensor += 0.3 * (torch.rand_like(tensor) if "var" in key or "count" in key else torch.randn_like(tensor))
    return model.eval()


def build_matcher(name, inputs=INPUTS, **settings):
    """Build the part of `build_model` that gradient descent trains."""
    model = build_model(name, inputs, **settings)
    return model.get_trainable_matcher().eval() if isinstance(model, WeightedSum) else model


def build_batch(images=4, lengths=LENGTHS, vocabulary=0, seed=1):
    torch.manual_seed(seed)
    corner = 50 * torch.rand(images, 4, 2, dtype=torch.float64)
    boxes = torch.cat([corner, corner + 5 + 40 * torch.rand_like(corner)], dim=-1)
    image_batch = ImageBatch(torch.randn(images, 4, 7, dtype=torch.float64), boxes, torch.tensor([[100, 120]] * images))
    tokens = torch.randint(vocabulary, (sum(lengths),)) if vocabulary else torch.randn(sum(lengths), 5).double()
    return image_batch, CaptionBatch(tokens, torch.tensor(lengths))


def to_float32(images, captions):
    tokens = captions.tokens.float() if captions.tokens.is_floating_point() else captions.tokens
    return replace(images, features=images.features.float()), replace(captions, tokens=tokens)


def encode_batch(model, images, captions):
    if isinstance(model, WeightedSum):
        return model.encode(images), model.encode(captions)
    return model.encode_images(images), model.encode_captions(captions)


def score_all_pairs(model, images, captions):
    return model.score_pairs(images[:, None], captions[None])


def build_positive_mask(image_count, image_indices):
    return torch.arange(image_count)[:, None] == image_indices


def build_targets(image_indices=IMAGE_INDICES, positive_mask=None, paired_positive_indices=None):
    if positive_mask is None:
        positive_mask = build_positive_mask(int(image_indices.max()) + 1, image_indices)
    return Targets(image_indices, positive_mask, paired_positive_indices)


def compute_loss(objective, matcher, inputs, targets=None, blocks=None, warm_up=False):
    encodings = encode_batch(matcher, *inputs)
    return objective.compute_loss(matcher, *encodings, targets or build_targets(), blocks or Blocks(16), warm_up)


def compute_gradients(model, loss):
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(parameters, gradients, strict=True))
