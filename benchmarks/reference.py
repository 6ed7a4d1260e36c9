"""The reference implementation: a matcher's own weights, scored as the authors' code does it.

One caption at a time is repeated for every image, in float32. Nothing is folded or left out, and a training step
differentiates all pairs.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from itm.match import CaptionBatch, ImageBatch
from itm.match.composition import ComposedMatcher
from itm.match.encoders.gru import GruEncoder
from itm.match.encoders.paper import PaperEncoder
from itm.match.functional import Affinity
from itm.match.models.dmrsn import Dmrsn
from itm.match.models.saf import Saf
from itm.match.models.sgr import Sgr

INVERSE_TEMPERATURE = 9


def l2_normalize(x: Tensor, dim: int = -1) -> Tensor:
    return x / (x.pow(2).sum(dim, keepdim=True).sqrt() + 1e-8)


def apply_attention(queries: Tensor, context: Tensor) -> Tensor:
    weights = l2_normalize(F.leaky_relu(torch.bmm(context, queries.mT), 0.1), dim=2)
    return l2_normalize(torch.bmm((INVERSE_TEMPERATURE * weights.mT).softmax(2), context))


def compute_edges(affinity: Affinity, x: Tensor, scale: float = 1) -> Tensor:
    return (torch.bmm(affinity.query(x), affinity.key(x).mT) / scale).softmax(-1)


def run_sgr(model: Sgr, x: Tensor) -> Tensor:
    for step in model.steps:
        x = step.update(torch.bmm(compute_edges(step.affinity, x), x)).relu()
    return model.out(x[:, 0])


def run_saf(model: Saf, x: Tensor) -> Tensor:
    gates = torch.nn.BatchNorm1d.forward(model.norm, model.gate(x).mT).sigmoid()
    return model.out(l2_normalize(torch.bmm(gates / (gates.sum(-1, keepdim=True) + 1e-8), x)[:, 0]))


def run_cell(name: str, module: torch.nn.Module, x: Tensor) -> Tensor:
    g, local = x[:, :1], x[:, 1:]
    if name == "rrc":
        return x.relu()
    if name == "src":
        return torch.bmm(compute_edges(module.affinity, x, x.shape[-1] ** 0.5), x)
    if name == "ggc":
        return torch.cat([g, local * (module.global_projection(g) + module.local_projection(local)).sigmoid()], 1)
    p = torch.cat([local.amax(1, keepdim=True), local.mean(1, keepdim=True)], -1)
    return torch.cat([g + module.mlp(g * module.scale(p).tanh() + module.shift(p)), local], 1)


def run_dmrsn(model: Dmrsn, x: Tensor) -> Tensor:
    inputs = dict.fromkeys(model.settings.cells, x)
    for layer in model.layers:
        outputs = [run_cell(name, layer.cells[name], own) for name, own in inputs.items()]
        confidences = torch.stack([layer.routers[name](own.mean(1)).tanh().relu() for name, own in inputs.items()], 1)
        if layer is not model.layers[-1]:
            weights = (confidences / (confidences.sum(1, keepdim=True) + 1e-8))[..., None, None]
            inputs = {name: sum(weights[:, n, to] * y for n, y in enumerate(outputs)) for to, name in enumerate(inputs)}
    return model.out(torch.cat([(y[:, 0] + y[:, 1:].mean(1)) * confidences[:, n] for n, y in enumerate(outputs)], -1))


HEADS = {Sgr: run_sgr, Saf: run_saf, Dmrsn: run_dmrsn}


def encode_regions(encoder: PaperEncoder, images: ImageBatch) -> Tensor:
    if encoder.region_scale:
        images = replace(images, features=encoder.region_scale(images.features))
    return l2_normalize(encoder.regions(images))


def encode_words(encoder: PaperEncoder, captions: CaptionBatch) -> Tensor:
    if encoder.token_scale:
        captions = replace(captions, tokens=encoder.token_scale(captions.tokens))
    if not isinstance(layer := encoder.words, GruEncoder):
        return captions.pad(l2_normalize(layer(captions)))
    embeddings = captions.pad(layer.dropout(layer.embed(captions.tokens)))
    packed = pack_padded_sequence(embeddings, captions.lengths, batch_first=True, enforce_sorted=False)
    forward_states, backward_states = pad_packed_sequence(layer.gru(packed)[0], batch_first=True)[0].chunk(2, -1)
    return l2_normalize((forward_states + backward_states) / 2)


def score_all_pairs(matcher: ComposedMatcher, regions: Tensor, words: Tensor, lengths: Tensor) -> Tensor:
    """Map `regions` [I, R, D] and `words` [C, T, D] to scores [I, C]."""
    encoder, scorer = matcher.encoder, matcher.scorer
    global_images, columns = encoder.image_pool(regions), []
    for padded, length in zip(words, lengths.tolist(), strict=True):
        caption = padded[None, :length]
        repeated = caption.repeat(len(regions), 1, 1)
        queries, context = (regions, repeated) if scorer.regions_are_queries else (repeated, regions)
        local_nodes = scorer.nodes.local_projection((apply_attention(queries, context) - queries).pow(2))
        global_node = scorer.nodes.global_projection((global_images - encoder.caption_pool(caption)).pow(2))
        nodes = l2_normalize(torch.cat([global_node[:, None], local_nodes], 1))
        columns.append(HEADS[type(scorer)](scorer, nodes).sigmoid())
    return torch.cat(columns, 1)


def compute_scores(matcher: ComposedMatcher, images: ImageBatch, captions: CaptionBatch) -> Tensor:
    regions, words = encode_regions(matcher.encoder, images), encode_words(matcher.encoder, captions)
    return score_all_pairs(matcher, regions, words, captions.lengths)


def compute_hinge_loss(matcher: ComposedMatcher, images: ImageBatch, captions: CaptionBatch) -> Tensor:
    """Compute the loss of a batch in which caption n is the positive of image n."""
    scores = compute_scores(matcher, images, captions)
    negatives = scores.masked_fill(torch.eye(len(scores), dtype=torch.bool, device=scores.device), -torch.inf)
    return sum((0.2 - scores.diag() + negatives.amax(dim)).relu().sum() for dim in (0, 1))
