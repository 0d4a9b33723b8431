"""The CSA kernel for large 3D grids, which never forms the attention map.

CSA has no softmax, so output i is qᵢᵀ Σⱼ wᵢⱼ kⱼvⱼᵀ: the outer products of the keys and values,
filtered by the window. The window is separable, so the filter is one matrix product per axis. For
N tokens that takes N·d²·(D + H + W) multiply-adds, where the map takes 2·N²·d.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from convformer.ops.csa_formula import (
    allocate_like_tokens,
    backpropagate_normalization,
    backpropagate_window,
    compute_axis_exponents,
    compute_window_factor,
    normalize_tokens,
)
from convformer.ops.dispatch import get_tile_element_count
from convformer.ops.grid import Grid


def compute_output(
    query: Tensor, key: Tensor, value: Tensor, widths: Tensor, grid: Grid, normalize: bool
) -> Tensor:
    """The forward pass of `convformer::csa`, in the precision of `widths`."""
    output = allocate_like_tokens(query)
    (query, _), (key, _) = (normalize_tokens(x.to(widths.dtype)) for x in (query, key))
    query, value = query.mT.contiguous(), value.to(widths.dtype).contiguous()
    factors = [compute_window_factor(x, normalize) for x in compute_axis_exponents(widths, grid)]
    total = torch.zeros_like(query)
    for image, head, channels in _iterate_tiles(key):
        filtered = key[image, head, :, channels, None] * value[image, head, :, None]
        for factor in factors:
            filtered = _filter_leading_axis(filtered, factor[head])
        filtered = filtered.view(-1, *total.shape[2:])  # (key channels, d, N)
        total[image, head] += filtered.mul_(query[image, head, channels, None]).sum(0)
    return output.copy_(total.mT)


def compute_gradients(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    widths: Tensor,
    grid: Grid,
    normalize: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `query`, `key`, `value` and `widths`."""
    dtype = query.dtype
    query, query_scale = normalize_tokens(query.to(widths.dtype))
    key, key_scale = normalize_tokens(key.to(widths.dtype))
    value, grad_output = (x.to(widths.dtype).contiguous() for x in (value, grad_output.mT))
    transposed_query = query.mT.contiguous()
    exponents = compute_axis_exponents(widths, grid)
    factors = [compute_window_factor(x, normalize) for x in exponents]
    grad_query, grad_key = torch.empty_like(transposed_query), torch.empty_like(key)
    grad_value = allocate_like_tokens(value).zero_()
    grad_factors = [torch.zeros_like(factor) for factor in factors]
    for image, head, channels in _iterate_tiles(key):
        k, v = key[image, head, :, channels, None], value[image, head, :, None]
        g, activations = grad_output[image, head], [k * v]
        for factor in factors:
            activations.append(_filter_leading_axis(activations[-1], factor[head]))
        grad_query[image, head, channels] = activations.pop().view(-1, *g.shape).mul_(g).sum(1)
        grad = transposed_query[image, head, channels, None] * g
        for factor, grad_factor in zip(factors[::-1], grad_factors[::-1], strict=True):
            grad = grad.view(-1, factor.shape[1]).T
            grad_factor[head] += grad @ activations.pop().view(factor.shape[2], -1).T
            grad = factor[head].T @ grad
        grad = grad.view(len(k), k.shape[1], -1)  # (M, key channels, d)
        grad_key[image, head, :, channels] = (grad * v).sum(2)
        grad_value[image, head] += grad.mul_(k).sum(1)

    grad_log_factors = [grad * factor for grad, factor in zip(grad_factors, factors, strict=True)]
    return (
        backpropagate_normalization(grad_query.mT, query, query_scale).to(dtype),
        backpropagate_normalization(grad_key, key, key_scale).to(dtype),
        grad_value.to(dtype),
        backpropagate_window(grad_log_factors, factors, exponents, widths, normalize),
    )


def _filter_leading_axis(x: Tensor, factor: Tensor) -> Tensor:
    """Multiply the leading axis of `x` by `factor` (queries, keys), and make it the last axis.

    One call per axis turns (D, H, W, channels) into (channels, D, H, W) without a transposing copy.
    """
    return x.view(factor.shape[1], -1).T @ factor.T


def _iterate_tiles(key: Tensor) -> Iterator[tuple[int, int, slice]]:
    """Yield an image, a head, and the key channels whose outer products fill one tile."""
    batch_size, head_count, key_count, head_dim = key.shape
    step = max(1, get_tile_element_count(key) // (key_count * head_dim))
    channel_slices = [slice(start, start + step) for start in range(0, head_dim, step)]
    return product(range(batch_size), range(head_count), channel_slices)
