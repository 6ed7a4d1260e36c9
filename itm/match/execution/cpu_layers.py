"""CPU replacements for two layers, whose plain versions spend a third of a training step on memory traffic."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from itm.match.attention import apply_attention
from itm.match.encoders.gru import BiGru
from itm.match.execution.cpu import compute_linear
from itm.match.execution.threads import map_blocks
from itm.match.functional import compute_l2_norm, upcast
from itm.match.reasoner import SimilarityNodes

MAX_CHUNK_ROWS = 1024  # Pairs times words, so that the D-dimensional intermediates stay in the cache.


def replace_cpu_layers(model: nn.Module, device: torch.device) -> None:
    """Give the layers of `model` their faster methods, if `device` is the CPU."""
    for module in model.modules() if device.type == "cpu" else ():
        if isinstance(module, BiGru):
            vars(module)["encode_padded"] = partial(_encode_packed, module)
        if isinstance(module, SimilarityNodes):
            vars(module)["compute_local_nodes"] = partial(_compute_local_nodes, module)


def _compute_local_nodes(nodes: SimilarityNodes, attention: Tensor, queries: Tensor, context: Tensor) -> Tensor:
    layer = nodes.local_projection
    if not torch.is_grad_enabled():
        return layer(_square_difference_in_place(queries, apply_attention(attention, context)))
    if not (attention.ndim == 4 and len(queries) == context.shape[1] == 1):  # A list of pairs is small.
        return SimilarityNodes.compute_local_nodes(nodes, attention, queries, context)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else context.dtype
    inputs = attention.flatten(1, 2), queries.flatten(0, 2), context[:, 0], layer.weight, layer.bias
    output: Tensor = _RecomputedLocalNodes.apply(*(x.to(dtype) for x in inputs))  # type: ignore[no-untyped-call]
    return output.unflatten(1, attention.shape[1:3])


def _square_difference_in_place(queries: Tensor, attended: Tensor) -> Tensor:
    return torch.addcdiv(
        queries.to(attended.dtype), attended, compute_l2_norm(attended), value=-1, out=attended
    ).square_()


class _RecomputedLocalNodes(torch.autograd.Function):
    """Maps `attention` [K, Q, L], `queries` [Q, D] and `context` [K, L, D] to [K, Q, d], recomputing in backward."""

    @staticmethod
    def forward(ctx: Any, attention: Tensor, queries: Tensor, context: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        def compute_chunk(chunk_attention: Tensor, chunk_context: Tensor) -> Tensor:
            return compute_linear(_square_difference_in_place(queries, chunk_attention @ chunk_context), weight, bias)

        ctx.save_for_backward(attention, queries, context, weight)
        return torch.cat(_map_chunks(compute_chunk, attention, context))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        attention, queries, context, weight = ctx.saved_tensors
        doubled_weight = 2 * weight

        def compute_chunk(chunk_attention: Tensor, chunk_context: Tensor, grad_nodes: Tensor) -> tuple[Tensor, ...]:
            unit = chunk_attention @ chunk_context
            unit /= (norm := compute_l2_norm(unit))
            difference, grad_nodes = unit - queries, grad_nodes.flatten(0, 1)
            grad_unit = (grad_nodes @ doubled_weight).view_as(unit).mul_(difference)
            grad_weight, grad_queries = grad_nodes.T @ difference.square_().flatten(0, 1), -grad_unit.sum(0)
            radial = torch.mul(grad_unit, unit, out=difference).sum(-1, keepdim=True)
            grad_attended = grad_unit.addcmul_(unit, radial, value=-1).div_(norm)
            return grad_attended @ chunk_context.mT, chunk_attention.mT @ grad_attended, grad_queries, grad_weight

        grad_attention, grad_context, *summands = zip(
            *_map_chunks(compute_chunk, attention, context, grad_output), strict=True
        )
        grad_queries, grad_weight = (torch.stack(chunks).sum(0) for chunks in summands)
        return torch.cat(grad_attention), grad_queries, torch.cat(grad_context), grad_weight, grad_output.sum((0, 1))


def _map_chunks(function: Any, *tensors: Tensor) -> list[Any]:
    chunk_size = max(1, MAX_CHUNK_ROWS // tensors[0].shape[1])
    chunks = list(zip(*(tensor.split(chunk_size) for tensor in tensors), strict=True))
    return map_blocks(function, chunks, torch.get_num_threads())


def _encode_packed(gru: BiGru, x: Tensor, mask: Tensor) -> Tensor:
    """Run each direction on the valid tokens only, ordered by step and then by descending caption length."""
    lengths, order = mask.sum(1).sort(descending=True, stable=True)
    is_present = mask[order].T[: int(lengths[0])]  # [T, n]
    starts, steps = order * x.shape[1], torch.arange(len(is_present))[:, None]
    output = x.new_zeros(mask.numel(), gru.hidden_size)
    for positions, weights in zip((steps, lengths - 1 - steps), gru.all_weights, strict=True):
        input_weight, weight, input_bias, bias = weights
        indices = (starts + positions)[is_present]
        gates = compute_linear(x.flatten(0, 1).index_select(0, indices), input_weight, input_bias)
        states = _GruSteps.apply(gates, weight.to(gates.dtype), bias.to(gates.dtype), is_present.sum(1).tolist())  # type: ignore[no-untyped-call]
        output = output.index_add(0, indices, states, alpha=0.5)
    return output.unflatten(0, mask.shape)


class _GruSteps(torch.autograd.Function):
    """With u = W h + b in three parts: r = σ(x_r + u_r), z = σ(x_z + u_z), n = tanh(x_n + r u_n), h ← n + z (h − n).

    `x` [S, 3D] contains `step_sizes` rows per step. Unlike torch's GRU, this computes the gradient of W in one product.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, step_sizes: Sequence[int]) -> Tensor:
        h, states, ctx.steps = upcast(x.new_zeros(step_sizes[0], weight.shape[1])), [], []
        for step_x in x.split(list(step_sizes)):
            h = h[: len(step_x)]
            x_r, x_z, x_n = step_x.chunk(3, dim=1)
            u_r, u_z, u_n = upcast(compute_linear(h.to(x.dtype), weight, bias)).chunk(3, dim=1)
            r, z = u_r.add_(x_r).sigmoid_(), u_z.add_(x_z).sigmoid_()
            n = torch.addcmul(x_n, r, u_n).tanh_()
            if any(ctx.needs_input_grad):
                ctx.steps.append((h, r, z, n, u_n))
            states.append(h := n.lerp(h, z))
        ctx.save_for_backward(weight)
        ctx.step_sizes = step_sizes
        return torch.cat(states)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        [weight] = ctx.saved_tensors
        grad_x, grad_u = (weight.new_empty(len(grad_output), len(weight)) for _ in range(2))
        steps = zip(
            ctx.steps, *(rows.split(ctx.step_sizes) for rows in (grad_output.clone(), grad_x, grad_u)), strict=True
        )
        grad_next = grad_output[:0]
        for (h, r, z, n, u_n), grad_h, step_grad_x, step_grad_u in reversed(list(steps)):
            grad_h[: len(grad_next)] += grad_next
            grad_n = grad_h * (1 - z) * (1 - n * n)  # These three are with respect to the inputs of tanh and σ.
            grad_r, grad_z = grad_n * u_n * r * (1 - r), grad_h * (h - n) * z * (1 - z)
            step_grad_x.copy_(torch.cat([grad_r, grad_z, grad_n], dim=1))
            step_grad_u.copy_(torch.cat([grad_r, grad_z, grad_n * r], dim=1))
            grad_next = grad_h * z + step_grad_u @ weight
        previous_states = torch.cat([h for h, *_ in ctx.steps]).to(weight.dtype)
        return grad_x, grad_u.T @ previous_states, grad_u.sum(0), None
