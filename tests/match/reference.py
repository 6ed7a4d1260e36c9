"""Reference matchers written from their equations: one image, caption and node at a time, with no padding.

Each function reads the weights of the module under test by name, and shares no code with it.
"""

import torch
import torch.nn.functional as F


def normalize(x):
    return x / (x.norm() + 1e-8)


def apply_linear(layer, x):
    return layer.weight @ x + layer.bias


def apply_mlp(mlp, x):
    return apply_linear(mlp[2], apply_linear(mlp[0], x).relu())


def average(vectors):
    return sum(vectors) / len(vectors)


def sum_weighted(weights, vectors):
    return sum(weight * vector for weight, vector in zip(weights, vectors, strict=True))


def apply_box_gate(layer, v, box, size):
    if layer is None:
        return v
    (x1, y1, x2, y2), (width, height) = box, size
    w, h = x2 - x1, y2 - y1
    geometry = torch.stack([x1 / width, y1 / height, w / width, h / height, w / h, w * h / (width * height)])
    return v * apply_linear(layer, geometry).sigmoid()


def encode_regions(model, features, boxes, size):
    encoder = model.encoder.regions
    rows = zip(features, boxes, strict=True)
    return [normalize(apply_box_gate(encoder.position, apply_linear(encoder.project, r), box, size)) for r, box in rows]


def encode_phrases(encoder, states):
    """Encode `states` [T, D] with `F.conv1d`. A kernel stores its weights in the order current, next, previous."""
    phrases = []
    for layer, order, padding in zip(
        encoder.convolutions, ([0], [0, 1], [2, 0, 1]), ((0, 0), (0, 1), (1, 1)), strict=True
    ):
        kernel = layer.weight.unflatten(1, (len(order), -1))[:, order].mT
        phrases.append(F.conv1d(F.pad(states.T, padding), kernel, layer.bias).relu().T)
    joined = zip(torch.cat(phrases, dim=1), states, strict=True)
    return [apply_linear(encoder.join, phrase) + apply_linear(encoder.skip, state) for phrase, state in joined]


def encode_words(model, states):
    return [normalize(word) for word in encode_phrases(model.encoder.words, states)]


def apply_batch_norm(norm, x, channel=slice(None)):
    if isinstance(norm, torch.nn.Identity):
        return x
    deviation = (norm.running_var[channel] + 1e-5).sqrt()
    return (x - norm.running_mean[channel]) / deviation * norm.weight[channel] + norm.bias[channel]


def pool_globally(pool, local_features):
    context = apply_batch_norm(pool.context_norm, apply_linear(pool.context, average(local_features))).tanh()
    projected = [
        apply_batch_norm(pool.part_norm, apply_linear(pool.part, x), i).tanh() for i, x in enumerate(local_features)
    ]
    return normalize(
        sum_weighted(torch.cat([apply_linear(pool.weigh, x * context) for x in projected]).softmax(0), local_features)
    )


def compute_nodes(model, image, caption, difference=None):
    queries, context = (image, caption) if model.regions_are_queries else (caption, image)
    c = torch.stack([normalize(F.leaky_relu(torch.stack([k @ q for q in queries]), 0.1)) for k in context])
    attended = [
        normalize(sum_weighted((model.scorer.settings.sharpness * c[:, j]).softmax(0), context))
        for j in range(len(queries))
    ]
    if difference is None:
        difference = pool_globally(model.encoder.image_pool, image) - pool_globally(model.encoder.caption_pool, caption)
    local = [
        normalize(apply_linear(model.scorer.nodes.local_projection, (a - q) ** 2))
        for a, q in zip(attended, queries, strict=True)
    ]
    return [normalize(apply_linear(model.scorer.nodes.global_projection, difference**2)), *local]


def attend(affinity, x, scale=1.0):
    keys = torch.stack([apply_linear(affinity.key, node) for node in x])
    return [sum_weighted((keys @ apply_linear(affinity.query, node) / scale).softmax(0), x) for node in x]


def score_sgr(model, x):
    for step in model.steps:
        x = [apply_linear(step.update, node).relu() for node in attend(step.affinity, x)]
    return apply_linear(model.out, x[0]).sigmoid()[0]


def score_saf(model, x):
    gates = torch.cat([apply_batch_norm(model.norm, apply_linear(model.gate, node)).sigmoid() for node in x])
    return apply_linear(model.out, normalize(sum_weighted(gates / (gates.sum() + 1e-8), x))).sigmoid()[0]


def apply_cell(name, module, x):
    g, local = x[0], x[1:]
    if name == "rrc":
        return [node.relu() for node in x]
    if name == "src":
        return attend(module.affinity, x, len(g) ** 0.5)
    if name == "ggc":
        return [g] + [
            node * (apply_linear(module.global_projection, g) + apply_linear(module.local_projection, node)).sigmoid()
            for node in local
        ]
    p = torch.cat([torch.stack(local).amax(0), average(local)])
    return [g + apply_mlp(module.mlp, g * apply_linear(module.scale, p).tanh() + apply_linear(module.shift, p)), *local]


def score_dmrsn_with_paths(model, x):
    names, paths = model.settings.cells, []
    inputs = [x] * len(names)
    for layer in model.layers:
        outputs = [
            apply_cell(name, layer.cells[name], cell_input) for name, cell_input in zip(names, inputs, strict=True)
        ]
        path_weights = torch.stack(
            [apply_mlp(layer.routers[n], average(cell_input)) for n, cell_input in zip(names, inputs, strict=True)]
        )
        path_weights = path_weights.tanh().relu()
        paths.append(path_weights.flatten())
        inputs = [
            [sum_weighted(weights / (weights.sum() + 1e-8), cell_nodes) for cell_nodes in zip(*outputs, strict=True)]
            for weights in path_weights.T
        ]
    joined = torch.cat(
        [(out[0] + average(out[1:])) * weight for out, weight in zip(outputs, path_weights[:, 0], strict=True)]
    )
    return apply_linear(model.out, joined).sigmoid()[0], torch.cat(paths)


HEADS = {"Sgr": score_sgr, "Saf": score_saf, "Dmrsn": lambda model, x: score_dmrsn_with_paths(model, x)[0]}


def encode_batch(model, image_batch, captions):
    features, tokens = image_batch.features, captions.tokens
    if model.encoder.settings.standardise:
        features, tokens = (
            standardize(model.encoder.region_scale, features),
            standardize(model.encoder.token_scale, tokens),
        )
    images = [encode_regions(model, *row) for row in zip(features, image_batch.boxes, image_batch.sizes, strict=True)]
    return images, [encode_words(model, states) for states in tokens.split(captions.lengths.tolist())]


def compute_scores(model, image_batch, captions):
    if type(model.encoder).__name__ == "Towers":
        return compute_tower_scores(model, image_batch, captions)
    images, texts = encode_batch(model, image_batch, captions)
    head = HEADS[type(model.scorer).__name__]
    return torch.stack(
        [torch.stack([head(model.scorer, compute_nodes(model, image, text)) for text in texts]) for image in images]
    )


def compute_tower_scores(model, image_batch, captions):
    def score_pair(image, text):
        (regions, _, v), (words, _, t, weights) = image, text
        x, name = compute_nodes(model, regions, words, v - t), type(model.scorer).__name__
        if not model.regions_are_queries:
            node_weights = [1, *(len(words) * weights)] if name == "Dmrsn" else [len(x) / 2, *(len(x) / 2 * weights)]
            x = [node_weight * node for node_weight, node in zip(node_weights, x, strict=True)]
        return HEADS[name](model.scorer, x)

    images, texts = run_towers(model.encoder, image_batch, captions)
    return torch.stack([torch.stack([score_pair(image, text) for text in texts]) for image in images])


def compute_hinge_loss(matrix, caption_image_indices, margin=0.2):
    loss = 0
    for c, i in enumerate(caption_image_indices.tolist()):
        negative_caption = max(
            matrix[i, other] for other in range(len(caption_image_indices)) if caption_image_indices[other] != i
        )
        negative_image = max(matrix[other, c] for other in range(len(matrix)) if other != i)
        loss = (
            loss + (margin - matrix[i, c] + negative_caption).relu() + (margin - matrix[i, c] + negative_image).relu()
        )
    return loss


def compute_regularizer(model, image_batch, captions, caption_image_indices):
    images, texts = encode_batch(model, image_batch, captions)
    pairs = [(images[i], text) for i, text in zip(caption_image_indices.tolist(), texts, strict=True)]
    u = [
        normalize(
            apply_linear(model.scorer.selection, score_dmrsn_with_paths(model.scorer, compute_nodes(model, *pair))[1])
        )
        for pair in pairs
    ]
    total = 0
    for i, (image, _) in enumerate(pairs):
        for j, (_, text) in enumerate(pairs):
            scalar = pool_globally(model.encoder.image_pool, image) @ pool_globally(model.encoder.caption_pool, text)
            total = total + (u[i] @ u[j] - scalar.detach()) ** 2
    return total / len(pairs)


def standardize(layer, x):
    return (x - layer.mean) / (layer.variance + 0.1 * layer.variance.mean() + 1e-12).sqrt()


def compute_salience_weights(salience, vectors):
    return torch.cat([8 * apply_mlp(salience.mlp, x) for x in vectors]).softmax(0)


def split_subspaces(vectors):
    return [[normalize(x.chunk(2)[half]) for x in vectors] for half in (0, 1)]


def run_image_tower(tower, features, boxes, size):
    """Return the local region features, their global embedding, and the retrieval embedding."""
    v = [apply_linear(tower.project, standardize(tower.standardize, r)) for r in features]
    v = [torch.cat([x.chunk(2)[0], x.chunk(2)[1] - 0.5 * average(v).chunk(2)[1]]) for x in v]
    rows = zip(v, boxes, strict=True)
    general, local = split_subspaces(
        [apply_box_gate(tower.position, x + apply_mlp(tower.refine, x), box, size) for x, box in rows]
    )
    return (
        local,
        normalize(average(local)),
        normalize(sum_weighted(compute_salience_weights(tower.salience, general), general)),
    )


def run_caption_tower(tower, states):
    """Return the local word features, their global embedding, the retrieval embedding, and the word weights."""
    general, local = split_subspaces(encode_phrases(tower.words, standardize(tower.standardize, states)))
    weights = compute_salience_weights(tower.local_salience, local)
    return (
        local,
        normalize(sum_weighted(weights, local)),
        normalize(sum_weighted(compute_salience_weights(tower.salience, general), general)),
        weights,
    )


def run_towers(model, image_batch, captions):
    rows = zip(image_batch.features, image_batch.boxes, image_batch.sizes, strict=True)
    images = [run_image_tower(model.images, *row) for row in rows]
    return images, [run_caption_tower(model.captions, x) for x in captions.tokens.split(captions.lengths.tolist())]


def compute_alignment(regions, words, weights):
    return sum_weighted(weights, [max(word @ region for region in regions) for word in words])
