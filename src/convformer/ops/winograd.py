"""3×3 convolution as Winograd's F(4×4, 3×3): 36 products per tile instead of 144.

The transforms are sparse matrices that act on rows of channels. Each one also gathers the tiles,
pads and reorders, so it makes a single pass over memory.
"""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from convformer.ops.dispatch import is_full_precision_cpu
from convformer.ops.matmul import multiply_matrices

# Below these sizes the transforms cost more than the saved products.
MIN_CHANNELS = 128
MIN_PIXELS = 1024
MAX_PIXELS = 2**14  # in one pass; larger temporary tensors fragment the heap
FREQUENCY_COUNT = 36


def should_use_winograd(x: Tensor, weight: Tensor) -> bool:
    """Whether this is faster than a direct convolution. It is too inexact for half precision."""
    is_large = min(weight.shape[:2]) >= MIN_CHANNELS and x[:, 0].numel() >= MIN_PIXELS
    return is_full_precision_cpu(x) and is_large


def apply_winograd_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, spectra: list[Tensor] | None = None
) -> Tensor:
    """(B, C, H, W) -> (B, O, H, W), channels last, for any H and W.

    `spectra` is a stored result of `compute_weight_spectra`, for weights that no longer change.
    """
    step = max(1, MAX_PIXELS // x[0, 0].numel())
    if len(x) > step:
        y = torch.cat([_Winograd.apply(images, weight, spectra) for images in x.split(step)])
    else:
        y = _Winograd.apply(x, weight, spectra)
    return y if bias is None else y.add_(bias[:, None, None])


def compute_weight_spectra(weight: Tensor) -> Tensor:
    """(O, C, 3, 3) -> (36, C, O), stored filter by filter."""
    spectra = _build_weight_transform(len(weight), False, weight.dtype).multiply_dense(
        _view_as_rows(weight)
    )
    return spectra.view(len(weight), FREQUENCY_COUNT, -1).permute(1, 2, 0)


class _SparseMatrix(NamedTuple):
    """Compressed sparse rows."""

    columns: Tensor
    row_starts: Tensor
    values: Tensor

    @classmethod
    def from_entries(
        cls, rows: Tensor, columns: Tensor, values: Tensor, row_count: int
    ) -> "_SparseMatrix":
        """The three tensors are broadcast against each other, and zero values are left out."""
        rows, columns, values = (
            x.flatten() for x in torch.broadcast_tensors(rows, columns, values)
        )
        (indices,) = values.nonzero(as_tuple=True)
        rows, order = rows[indices].sort(stable=True)
        row_starts = torch.searchsorted(rows, torch.arange(row_count))
        return cls(columns[indices[order]].int(), row_starts.int(), values[indices[order]])

    def multiply_dense(self, dense: Tensor) -> Tensor:
        # PyTorch's embedding kernel is several times faster than its sparse matrix product.
        return F.embedding_bag(
            self.columns, dense, self.row_starts, mode="sum", per_sample_weights=self.values
        )


@cache
def _build_tile_matrices(dtype: torch.dtype) -> list[Tensor]:
    """The transforms of a 6×6 input tile, a 3×3 weight and a 4×4 output tile, each (36, n²)."""
    # These interpolation points round about three times less than the usual 0, ±1, ±2.
    points = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64)

    def evaluate_polynomial(term_count: int) -> Tensor:
        at_infinity = torch.eye(term_count, dtype=torch.float64)[-1:]
        return torch.cat([torch.linalg.vander(points, N=term_count), at_infinity])

    interpolation = evaluate_polynomial(6).inverse().T.contiguous()
    interpolation *= interpolation.abs() > 1e-9
    matrices = (interpolation, evaluate_polynomial(3), evaluate_polynomial(4))
    return [torch.kron(matrix, matrix).to(dtype) for matrix in matrices]


@lru_cache(maxsize=32)
def _build_weight_transform(
    filter_count: int, is_transposed: bool, dtype: torch.dtype
) -> _SparseMatrix:
    """The map from rows (filter, tap) to rows (filter, frequency), or its transpose."""
    values = _build_tile_matrices(dtype)[1]
    taps = torch.arange(filter_count * 9).view(filter_count, 1, -1)
    spectrum_rows = torch.arange(filter_count * FREQUENCY_COUNT).view(filter_count, -1, 1)
    if is_transposed:
        return _SparseMatrix.from_entries(taps, spectrum_rows, values, taps.numel())
    return _SparseMatrix.from_entries(spectrum_rows, taps, values, spectrum_rows.numel())


@lru_cache(maxsize=64)
def _build_image_transform(
    shape: tuple[int, int, int], tile_size: int, is_transposed: bool, dtype: torch.dtype
) -> _SparseMatrix:
    """The map from the pixels of (B, H, W) to rows (frequency, tile), or its transpose.

    Tiles are 4 pixels apart. The input's have `tile_size` 6, and the output's 4.
    """
    pixel_count, margin = shape[0] * shape[1] * shape[2], (tile_size - 4) // 2
    padding = (margin, margin + -shape[2] % 4, margin, margin + -shape[1] % 4)
    padded = F.pad(torch.arange(pixel_count).view(shape), padding, value=-1)
    pixels = padded.unfold(1, tile_size, 4).unfold(2, tile_size, 4).reshape(-1, tile_size**2)
    values = _build_tile_matrices(dtype)[0 if margin else 2][:, None] * (pixels >= 0)
    spectrum_rows = torch.arange(FREQUENCY_COUNT * len(pixels)).view(FREQUENCY_COUNT, -1, 1)
    if is_transposed:
        return _SparseMatrix.from_entries(pixels, spectrum_rows, values, pixel_count)
    return _SparseMatrix.from_entries(spectrum_rows, pixels, values, spectrum_rows.numel())


def _view_as_rows(x: Tensor) -> Tensor:
    """(B, C, H, W) -> (B·H·W, C), without a copy if `x` is channels last."""
    return x.detach().movedim(1, -1).contiguous().view(-1, x.shape[1])


def _transform_image(x: Tensor, tile_size: int) -> Tensor:
    """(B, C, H, W) -> (36, tiles, C)."""
    transform = _build_image_transform(x[:, 0].shape, tile_size, False, x.dtype)
    return transform.multiply_dense(_view_as_rows(x)).view(FREQUENCY_COUNT, -1, x.shape[1])


def _restore_image(spectrum: Tensor, shape: torch.Size, tile_size: int) -> Tensor:
    """The transpose of `_transform_image`, for images of shape (B, H, W)."""
    transform = _build_image_transform(shape, tile_size, True, spectrum.dtype)
    return transform.multiply_dense(spectrum.flatten(0, 1)).view(*shape, -1).movedim(-1, 1)


def _multiply_spectra(left: Tensor, right: Iterable[Tensor], products: Tensor) -> Tensor:
    for product, *operands in zip(products, left, right, strict=True):
        product.copy_(multiply_matrices(*operands))
    return products


def _compute_weight_gradient(x: Tensor, grad_products: Tensor) -> Tensor:
    filter_count, channel_count = grad_products.shape[2], x.shape[1]
    grad_spectra = x.new_empty(filter_count, FREQUENCY_COUNT, channel_count)
    _multiply_spectra(grad_products.mT, _transform_image(x, 6), grad_spectra.transpose(0, 1))
    taps = _build_weight_transform(filter_count, True, x.dtype).multiply_dense(
        grad_spectra.flatten(0, 1)
    )
    return taps.view(filter_count, 3, 3, channel_count).movedim(-1, 1)


class _Winograd(torch.autograd.Function):
    """Saves only its inputs; the backward pass transforms them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, spectra: list[Tensor] | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        spectrum = _transform_image(x, 6)
        products = x.new_empty(*spectrum.shape[:2], len(weight))
        _multiply_spectra(spectrum, spectra or compute_weight_spectra(weight), products)
        # Autograd forbids in-place operations on a view that a custom function returns.
        return _restore_image(products, x[:, 0].shape, 4).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad_products = _transform_image(grad, 4)
        grad_weight = _compute_weight_gradient(x, grad_products)
        grad_spectrum = x.new_empty(*grad_products.shape[:2], x.shape[1])
        _multiply_spectra(grad_products, compute_weight_spectra(weight).mT, grad_spectrum)
        return _restore_image(grad_spectrum, x[:, 0].shape, 6), grad_weight, None
