"""The portable CSA kernel: one tile of the map at a time, recomputed for the gradients."""

from collections.abc import Iterator

import torch
from torch import Tensor

from convformer.ops.csa_formula import (
    allocate_like_tokens,
    backpropagate_normalization,
    backpropagate_window,
    compute_exponents,
    compute_window_factor,
    expand_window,
    normalize_tokens,
)
from convformer.ops.dispatch import get_tile_element_count
from convformer.ops.grid import Grid
from convformer.ops.matmul import multiply_matrices

MIN_TILE_QUERIES = 128  # products with fewer rows are slow


def compute_output(
    query: Tensor, key: Tensor, value: Tensor, widths: Tensor, grid: Grid, normalize: bool
) -> Tensor:
    """The forward pass of `convformer::csa`."""
    (query, _), (key, _), value = (
        normalize_tokens(query),
        normalize_tokens(key),
        value.contiguous(),
    )
    rows, columns = (compute_window_factor(x, normalize) for x in compute_exponents(widths, grid))
    output = allocate_like_tokens(query)
    for heads, band, queries, image_slices in _iterate_tiles(query, key, grid):
        window = expand_window(rows[heads, band], columns[heads]).to(query.dtype)
        for images in image_slices:
            weights = multiply_matrices(query[images, heads, queries], key[images, heads].mT)
            weights *= window
            output[images, heads, queries] = multiply_matrices(weights, value[images, heads])
    return output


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
    (query, query_scale), (key, key_scale) = normalize_tokens(query), normalize_tokens(key)
    value, grad_output = value.contiguous(), grad_output.contiguous()
    exponents = compute_exponents(widths, grid)
    rows, columns = (compute_window_factor(x, normalize) for x in exponents)
    grad_query = torch.empty_like(query)
    # These sums are in at least float32, and transposed, so that no product transposes a tile.
    grad_key, grad_value = (widths.new_zeros(x.mT.shape) for x in (key, value))
    grad_log_rows, grad_log_columns = torch.zeros_like(rows), torch.zeros_like(columns)
    for heads, band, queries, image_slices in _iterate_tiles(query, key, grid):
        window = expand_window(rows[heads, band], columns[heads]).to(query.dtype)
        grad_log_window = widths.new_zeros(window.shape)
        for images in image_slices:
            q, g = query[images, heads, queries], grad_output[images, heads, queries]
            k, v = key[images, heads], value[images, heads]
            cosine = multiply_matrices(q, k.mT)
            grad_cosine = multiply_matrices(g, v.mT).mul_(window)
            if len(q) == 1:
                grad_log_window.addcmul_(cosine[0], grad_cosine[0])
            else:
                grad_log_window += (cosine * grad_cosine).sum(0, dtype=widths.dtype)
            grad_value[images, heads] += multiply_matrices(g.mT, cosine.mul_(window))
            grad_query[images, heads, queries] = multiply_matrices(grad_cosine, k)
            grad_key[images, heads] += multiply_matrices(q.mT, grad_cosine)
        by_axis = grad_log_window.view(len(window), -1, grid.width, rows.shape[2], columns.shape[2])
        grad_log_rows[heads, band] += by_axis.sum(2).sum(-1)
        grad_log_columns[heads] += by_axis.sum(1).sum(2)

    grad_log_factors = (grad_log_rows, grad_log_columns)
    return (
        backpropagate_normalization(grad_query, query, query_scale),
        backpropagate_normalization(grad_key.mT, key, key_scale),
        allocate_like_tokens(value).copy_(grad_value.mT),
        backpropagate_window(grad_log_factors, (rows, columns), exponents, widths, normalize),
    )


def _iterate_tiles(
    query: Tensor, key: Tensor, grid: Grid
) -> Iterator[tuple[slice, slice, slice, list[slice]]]:
    """Yield heads, a band of grid rows, its queries, and the batch slices with that window."""
    batch_size, head_count = query.shape[:2]
    row_count = grid.depth * grid.height
    budget, row_size = get_tile_element_count(query), grid.width * key.shape[2]
    row_step = min(row_count, max(-(-MIN_TILE_QUERIES // grid.width), budget // row_size))
    image_step = max(1, budget // (row_size * row_step))
    head_step = max(1, image_step // batch_size)
    image_slices = [slice(start, start + image_step) for start in range(0, batch_size, image_step)]
    for head in range(0, head_count, head_step):
        for top in range(0, row_count, row_step):
            band = slice(top, top + row_step)
            queries = slice(top * grid.width, band.stop * grid.width)
            yield slice(head, head + head_step), band, queries, image_slices
