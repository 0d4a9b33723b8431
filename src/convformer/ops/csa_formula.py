"""CNN-style self-attention (CSA) as the paper's formulas, with a dense attention map.

Queries are (B, heads, N, d), and keys and values (B, heads, M, d). `widths` (heads,) holds each
head's standard deviation as a fraction of the grid's side; infinity gives a uniform window.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from convformer.ops.dispatch import promote_to_float32
from convformer.ops.grid import Grid

EPSILON = 1e-4
MIN_FACTOR = 1e-9  # smaller window factors become 0, because their products would be denormal


def compute_inverse_norms(tokens: Tensor) -> Tensor:
    """1 / √(‖x‖² + ε) along the last axis, which is kept, in at least float32."""
    norms = torch.linalg.vector_norm(promote_to_float32(tokens), dim=-1, keepdim=True)
    return (norms.square() + EPSILON).rsqrt()


def normalize_tokens(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous unit vectors, and the factors that produced them. It bypasses autograd."""
    scale = compute_inverse_norms(tokens)
    return torch.mul(tokens, scale, out=tokens.new_empty(tokens.shape)), scale


def backpropagate_normalization(grad: Tensor, unit: Tensor, scale: Tensor) -> Tensor:
    """The gradient of the input of `normalize_tokens`. It may overwrite `grad`."""
    grad = grad.contiguous()
    grad.addcmul_(unit, (grad * unit).sum(-1, keepdim=True), value=-1)
    return torch.mul(grad, scale, out=allocate_like_tokens(unit))


def compute_axis_exponents(widths: Tensor, grid: Grid) -> list[Tensor]:
    """The Gaussian's exponent along each axis of `grid`, each (heads, queries, keys)."""
    return [
        -0.5 * (offsets / offsets.shape[0] / widths[:, None, None]).square()
        for offsets in grid.compute_offsets(like=widths)
    ]


def compute_exponents(widths: Tensor, grid: Grid) -> list[Tensor]:
    """The exponents along the rows and along the columns. A 3D grid has depth·height rows."""
    *planes, rows, columns = compute_axis_exponents(widths, grid)
    if planes:
        rows = (planes[0][:, :, None, :, None] + rows[:, None, :, None]).flatten(3).flatten(1, 2)
    return [rows, columns]


def compute_window_factor(exponent: Tensor, normalize: bool) -> Tensor:
    """The Gaussian along one axis. With `normalize`, each query's weights sum to 1."""
    factor = exponent.softmax(-1) if normalize else exponent.exp()
    return factor * (factor > MIN_FACTOR)


def backpropagate_window(
    grad_log_factors: Sequence[Tensor],
    factors: Sequence[Tensor],
    exponents: Sequence[Tensor],
    widths: Tensor,
    normalize: bool,
) -> Tensor:
    """The gradient of `widths`, from the gradients of the window factors' logarithms."""
    grad_widths = torch.zeros_like(widths)
    for grad_log_factor, factor, exponent in zip(grad_log_factors, factors, exponents, strict=True):
        mean_exponent = (factor * exponent).sum(-1, keepdim=True) if normalize else 0
        grad_widths -= 2 * (grad_log_factor * (exponent - mean_exponent)).sum((1, 2)) / widths
    return grad_widths


def expand_window(rows: Tensor, columns: Tensor) -> Tensor:
    """The Kronecker product of the two factors: the window over flattened tokens, (..., N, M)."""
    vertical = rows[..., None].expand(*rows.shape, columns.shape[-1]).flatten(-2)
    horizontal = columns[..., None, :].expand(*columns.shape[:-1], rows.shape[-1], -1).flatten(-2)
    return (vertical[..., None, :] * horizontal[..., None, :, :]).flatten(-3, -2)


def compute_csa_weights(
    query: Tensor, key: Tensor, widths: Tensor, grid: Grid, normalize: bool
) -> Tensor:
    """Cosine similarity (Eq. 3) times the Gaussian window (Eq. 4), as (B, heads, N, M)."""
    factors = (compute_window_factor(x, normalize) for x in compute_exponents(widths, grid))
    return _compute_cosines(query, key) * expand_window(*factors).to(query.dtype)


def compute_csa_rows(
    query: Tensor, key: Tensor, widths: Tensor, grid: Grid, normalize: bool, query_indices: Tensor
) -> Tensor:
    """`compute_csa_weights(...)[:, :, query_indices]`, without computing the other rows."""
    window = widths.new_ones(len(widths), len(query_indices), 1)
    coordinates = torch.unravel_index(query_indices, grid.axis_lengths)
    for exponent, coordinate in zip(compute_axis_exponents(widths, grid), coordinates, strict=True):
        factor = compute_window_factor(exponent[:, coordinate], normalize)
        window = (window[..., None] * factor[:, :, None]).flatten(2)
    return _compute_cosines(query[:, :, query_indices], key) * window


def _compute_cosines(query: Tensor, key: Tensor) -> Tensor:
    unit_query, unit_key = ((x * compute_inverse_norms(x)).to(x.dtype) for x in (query, key))
    return unit_query @ unit_key.mT


def allocate_like_tokens(tokens: Tensor) -> Tensor:
    """An empty tensor of this (B, heads, N, d) shape, stored as (B, N, heads, d).

    All kernels return this layout, in which merging the heads needs no copy.
    """
    batch_size, head_count, token_count, head_dim = tokens.shape
    return tokens.new_empty(batch_size, token_count, head_count, head_dim).transpose(1, 2)
