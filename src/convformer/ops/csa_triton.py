"""The fused CSA kernel, in Triton. The attention map exists only in registers.

With W = window / (‖q‖·‖k‖), the output is (QKᵀ ⊙ W)·V. Each gradient has the same form, so one
kernel serves: it holds a block of outer tokens, queries or keys, and loops over the inner ones.
Logarithms and exponents are in base 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from convformer.ops import csa_formula
from convformer.ops.csa_formula import allocate_like_tokens
from convformer.ops.grid import Grid

# Triton reads annotations as types of its own, so the kernels have only `tl.constexpr`.
# mypy: allow-incomplete-defs, allow-untyped-defs

EPSILON = tl.constexpr(csa_formula.EPSILON)
LN_2 = tl.constexpr(0.6931471805599453)
DISTANCE_SCALE = tl.constexpr(0.8493218002880191)  # exp(-x² / 2) = exp2(-(x · DISTANCE_SCALE)²)


@triton.jit
def _locate_tile(
    base, stride, indices, COUNT: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    """The addresses and the mask of some tokens, for this program's image and head."""
    image, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    base += image.to(tl.int64) * COUNT * stride + head * DIM
    channels = tl.arange(0, PADDED_DIM)[None, :]
    mask = (indices[:, None] < COUNT) & (channels < DIM)
    return base + indices[:, None] * stride + channels, mask


@triton.jit
def _load_tile(
    base, stride, indices, COUNT: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    addresses, mask = _locate_tile(base, stride, indices, COUNT, HEADS, DIM, PADDED_DIM)
    return tl.load(addresses, mask=mask, other=0.0)


@triton.jit
def _compute_squared_norms(tile):
    return tl.sum(tile.to(tl.float32) * tile.to(tl.float32), 1) + EPSILON


@triton.jit
def _load_axis_scales(widths, HEADS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """The factors that make the window exp2(-row_distance² - column_distance²)."""
    scale = DISTANCE_SCALE / tl.load(widths + tl.program_id(0) % HEADS)
    return scale / HEIGHT, scale / WIDTH


@triton.jit
def _compute_axis_moments(
    positions, scale, KEY_COUNT: tl.constexpr, STRIDE: tl.constexpr, OFFSET: tl.constexpr,
    PADDED_SIDE: tl.constexpr,
):  # fmt: skip
    """For each query position on one axis: log(the window's sum), and its mean squared distance."""
    keys = tl.arange(0, PADDED_SIDE)[None, :]
    distances = (positions[:, None] - (keys * STRIDE + OFFSET)) * scale
    squares = distances * distances
    masked = tl.where(keys < KEY_COUNT, squares, float("inf"))
    nearest = tl.min(masked, 1)
    weights = tl.exp2(nearest[:, None] - masked)
    total = tl.sum(weights, 1)
    return tl.log2(total) - nearest, tl.sum(weights * squares, 1) / total


@triton.jit
def compute_token_statistics(
    query, query_stride, key, key_stride, widths, query_log_scales, key_log_scales, mean_squares,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK: tl.constexpr, PADDED_SIDE: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    """Store each token's log factor in W, and each query's mean squared distance to its keys."""
    QUERY_COUNT: tl.constexpr = HEIGHT * WIDTH
    KEY_COUNT: tl.constexpr = (HEIGHT // STRIDE) * (WIDTH // STRIDE)
    indices = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    queries = _load_tile(query, query_stride, indices, QUERY_COUNT, HEADS, DIM, PADDED_DIM)
    keys = _load_tile(key, key_stride, indices, KEY_COUNT, HEADS, DIM, PADDED_DIM)
    log_scale = -0.5 * tl.log2(_compute_squared_norms(queries))
    mean_square = tl.zeros((BLOCK,), tl.float32)
    if NORMALIZE:
        row_scale, column_scale = _load_axis_scales(widths, HEADS, HEIGHT, WIDTH)
        row_log_sum, row_square = _compute_axis_moments(
            indices // WIDTH, row_scale, HEIGHT // STRIDE, STRIDE, OFFSET, PADDED_SIDE
        )
        column_log_sum, column_square = _compute_axis_moments(
            indices % WIDTH, column_scale, WIDTH // STRIDE, STRIDE, OFFSET, PADDED_SIDE
        )
        log_scale -= row_log_sum + column_log_sum
        mean_square = row_square + column_square
    offsets, mask = tl.program_id(0) * QUERY_COUNT + indices, indices < QUERY_COUNT
    tl.store(query_log_scales + offsets, log_scale, mask=mask)
    tl.store(key_log_scales + offsets, -0.5 * tl.log2(_compute_squared_norms(keys)), mask=mask)
    tl.store(mean_squares + offsets, mean_square, mask=mask)


@triton.jit
def _compute_positions(
    indices, IS_KEY: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, OFFSET: tl.constexpr
):
    if IS_KEY:
        rows = indices // (WIDTH // STRIDE) * STRIDE + OFFSET
        columns = indices % (WIDTH // STRIDE) * STRIDE + OFFSET
    else:
        rows, columns = indices // WIDTH, indices % WIDTH
    return rows.to(tl.float32), columns.to(tl.float32)


@triton.jit
def compute_windowed_products(
    outer, outer_stride, inner, inner_stride,
    outer_values, outer_values_stride, inner_values, inner_values_stride,
    outer_log_scales, inner_log_scales, mean_squares, widths, output, grad_outer, grad_widths,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK: tl.constexpr, OUTER_IS_KEY: tl.constexpr,
):  # fmt: skip
    """For one block of outer tokens, fill each of the three results that is not None.

    The values of the keys are V, and those of the queries are the output's gradient. So `output`
    is the attention's output for outer queries, and V's gradient for outer keys.
    """
    QUERY_COUNT: tl.constexpr = HEIGHT * WIDTH
    KEY_COUNT: tl.constexpr = (HEIGHT // STRIDE) * (WIDTH // STRIDE)
    OUTER_COUNT: tl.constexpr = KEY_COUNT if OUTER_IS_KEY else QUERY_COUNT
    INNER_COUNT: tl.constexpr = QUERY_COUNT if OUTER_IS_KEY else KEY_COUNT
    plane = tl.program_id(0) * QUERY_COUNT
    row_scale, column_scale = _load_axis_scales(widths, HEADS, HEIGHT, WIDTH)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    outer_tile = _load_tile(outer, outer_stride, i, OUTER_COUNT, HEADS, DIM, PADDED_DIM)
    outer_log_scale = tl.load(outer_log_scales + plane + i, i < OUTER_COUNT, float("-inf"))
    outer_rows, outer_columns = _compute_positions(i, OUTER_IS_KEY, WIDTH, STRIDE, OFFSET)
    outer_rows, outer_columns = outer_rows * row_scale, outer_columns * column_scale
    output_sum = tl.zeros((BLOCK, PADDED_DIM), tl.float32)
    gradient_sum = tl.zeros((BLOCK, PADDED_DIM), tl.float32)
    width_sum = tl.zeros((BLOCK, BLOCK), tl.float32)
    if grad_outer is not None:
        outer_value_tile = _load_tile(
            outer_values, outer_values_stride, i, OUTER_COUNT, HEADS, DIM, PADDED_DIM
        )
    if grad_widths is not None:
        mean_square = tl.load(mean_squares + plane + i, i < OUTER_COUNT, 0.0)

    for start in range(0, INNER_COUNT, BLOCK):
        j = start + tl.arange(0, BLOCK)
        inner_tile = _load_tile(inner, inner_stride, j, INNER_COUNT, HEADS, DIM, PADDED_DIM)
        inner_value_tile = _load_tile(
            inner_values, inner_values_stride, j, INNER_COUNT, HEADS, DIM, PADDED_DIM
        )
        inner_log_scale = tl.load(inner_log_scales + plane + j, j < INNER_COUNT, float("-inf"))
        rows, columns = _compute_positions(j, not OUTER_IS_KEY, WIDTH, STRIDE, OFFSET)
        row_distances = outer_rows[:, None] - (rows * row_scale)[None, :]
        column_distances = outer_columns[:, None] - (columns * column_scale)[None, :]
        squares = row_distances * row_distances + column_distances * column_distances
        window = tl.exp2(outer_log_scale[:, None] + inner_log_scale[None, :] - squares)
        # For float32 operands, tf32x3 has float32's accuracy. Other types ignore it.
        similarity = tl.dot(outer_tile, tl.trans(inner_tile), input_precision="tf32x3")
        if output is not None:
            weights = (similarity * window).to(inner_tile.dtype)
            output_sum = tl.dot(weights, inner_value_tile, output_sum, input_precision="tf32x3")
        if grad_outer is not None:
            grad_similarity = window * tl.dot(
                outer_value_tile, tl.trans(inner_value_tile), input_precision="tf32x3"
            )
            gradient_sum = tl.dot(
                grad_similarity.to(inner_tile.dtype),
                inner_tile,
                gradient_sum,
                input_precision="tf32x3",
            )
            if grad_widths is not None:
                width_sum += grad_similarity * similarity * (squares - mean_square[:, None])

    if output is not None:
        addresses, mask = _locate_tile(output, HEADS * DIM, i, OUTER_COUNT, HEADS, DIM, PADDED_DIM)
        tl.store(addresses, output_sum.to(outer_tile.dtype), mask=mask)
    if grad_outer is not None:
        # The norm's derivative removes the component along the token itself.
        projection = tl.sum(gradient_sum * outer_tile, 1) / _compute_squared_norms(outer_tile)
        gradient_sum -= outer_tile * projection[:, None]
        addresses, mask = _locate_tile(
            grad_outer, HEADS * DIM, i, OUTER_COUNT, HEADS, DIM, PADDED_DIM
        )
        tl.store(addresses, gradient_sum.to(outer_tile.dtype), mask=mask)
    if grad_widths is not None:
        factor = 2 * LN_2 / tl.load(widths + tl.program_id(0) % HEADS)
        block_index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        tl.store(grad_widths + block_index, factor * tl.sum(width_sum))


def select_launch_options(tokens: Tensor, grid: Grid) -> dict[str, Any]:
    """The compile-time constants and tile sizes for (B, heads, N, d) tokens.

    The tiles fit into 99 KiB of shared memory, the least that a supported GPU has.
    """
    padded_dim = max(16, triton.next_power_of_2(tokens.shape[3]))
    token_bytes = padded_dim * tokens.element_size()
    is_small = token_bytes <= 128 and tokens.dtype != torch.float32
    return {
        "HEADS": tokens.shape[1],
        "DIM": tokens.shape[3],
        "PADDED_DIM": padded_dim,
        "HEIGHT": grid.height,
        "WIDTH": grid.width,
        "STRIDE": grid.key_stride,
        "OFFSET": float(grid.key_offset),
        "BLOCK": 64 if is_small else 32,
        "num_warps": 4,
        "num_stages": 3 if is_small else 1,
    }


def _pair_with_stride(tokens: Tensor) -> tuple[Tensor, int]:
    """The tokens, with a token's heads adjacent in memory, and the stride between tokens."""
    head_count, token_count, head_dim = tokens.shape[1:]
    stride = tokens.stride(2)
    if tokens.stride() == (token_count * stride, head_dim, stride, 1):
        return tokens, stride
    return allocate_like_tokens(tokens).copy_(tokens), head_count * head_dim


class _KernelLauncher:
    """The launches for one set of queries, keys and values."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, widths: Tensor, grid: Grid, normalize: bool
    ) -> None:
        self.query, self.key, self.value = map(_pair_with_stride, (query, key, value))
        self.widths = widths.float().contiguous()
        self.options = select_launch_options(query, grid)
        self.query_log_scales, self.key_log_scales, self.mean_squares = self.widths.new_empty(
            3, *query.shape[:3]
        )
        compute_token_statistics[self.get_launch_grid(query)](
            *(*self.query, *self.key, self.widths),
            *(self.query_log_scales, self.key_log_scales, self.mean_squares),
            PADDED_SIDE=triton.next_power_of_2(max(grid.height, grid.width)),
            NORMALIZE=normalize,
            **self.options,
        )

    def get_launch_grid(self, outer: Tensor) -> tuple[int, int]:
        return len(outer) * outer.shape[1], -(-outer.shape[2] // self.options["BLOCK"])

    def launch_products(
        self, grad_output: tuple[Tensor | None, int], outer_is_key: bool, *results: Tensor | None
    ) -> None:
        sides = [
            (self.query, grad_output, self.query_log_scales),
            (self.key, self.value, self.key_log_scales),
        ]
        outer, inner = sides[::-1] if outer_is_key else sides
        compute_windowed_products[
            self.get_launch_grid((self.key if outer_is_key else self.query)[0])
        ](
            *(*outer[0], *inner[0], *outer[1], *inner[1], outer[2], inner[2]),
            *(self.mean_squares, self.widths, *results),
            OUTER_IS_KEY=outer_is_key,
            **self.options,
        )


def compute_output(
    query: Tensor, key: Tensor, value: Tensor, widths: Tensor, grid: Grid, normalize: bool
) -> Tensor:
    """The forward pass of `convformer::csa`."""
    output = allocate_like_tokens(query)
    with torch.cuda.device_of(query):
        launcher = _KernelLauncher(query, key, value, widths, grid, normalize)
        launcher.launch_products((None, 0), False, output, None, None)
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
    grad_query, grad_key, grad_value = map(allocate_like_tokens, (query, key, value))
    upstream = _pair_with_stride(grad_output)
    with torch.cuda.device_of(query):
        launcher = _KernelLauncher(query, key, value, widths, grid, normalize)
        block_sums = launcher.widths.new_empty(*query.shape[:2], launcher.get_launch_grid(query)[1])
        launcher.launch_products(upstream, False, None, grad_query, block_sums)
        launcher.launch_products(upstream, True, grad_value, grad_key, None)
    return grad_query, grad_key, grad_value, block_sums.sum((0, 2)).to(widths.dtype)
