"""Matrix products through oneDNN, on the CPUs where it is faster than PyTorch's default, MKL.

MKL selects slow kernels on AMD processors. The choice follows from the processor and the shapes,
never from a timing, so that a resumed run rounds as an uninterrupted run does.
"""

import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from convformer.ops.dispatch import is_full_precision_cpu

MIN_MULTIPLY_ADDS = 2**23  # in smaller products, oneDNN's overhead per call outweighs its gain
TYPICAL_ROW_COUNT = 1024  # oneDNN's hint for the layout of a packed matrix


@cache
def is_onednn_faster() -> bool:
    """Whether this is an AMD processor, and PyTorch was built with both MKL and oneDNN."""
    cpu_info = Path("/proc/cpuinfo")
    description = cpu_info.read_text() if cpu_info.exists() else platform.processor()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AuthenticAMD" in description


def should_use_onednn(x: Tensor, multiply_add_count: int) -> bool:
    """Whether oneDNN should compute a product of `x` with this many multiply-adds."""
    return (
        is_full_precision_cpu(x)
        and x.dtype == torch.float32
        and multiply_add_count >= MIN_MULTIPLY_ADDS
        and is_onednn_faster()
    )


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for equal batch dimensions, without autograd. `right` may be packed."""
    if right.is_mkldnn:
        return multiply_packed(left, right)
    if not should_use_onednn(left, left.shape[-2] * left.shape[-1] * right.shape[-1]):
        return left @ right
    if left.ndim == 2:
        return _multiply_in_onednn(left, right)
    products = [multiply_matrices(*pair) for pair in zip(left, right, strict=True)]
    return products[0][None] if len(products) == 1 else torch.stack(products)


def pack_matrix(right: Tensor) -> Tensor:
    """A copy of a CPU matrix in the layout that is fastest for repeated use as a right operand."""
    transposed = right.T.contiguous()
    if is_onednn_faster() and right.dtype == torch.float32:
        return torch.ops.mkldnn._reorder_linear_weight(transposed, TYPICAL_ROW_COUNT)
    return transposed.T


def multiply_packed(
    left: Tensor, packed: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`left @ right + bias`, then an optional ReLU, in oneDNN. `packed` holds `right.T`."""
    return torch.ops.mkldnn._linear_pointwise(
        left, packed, bias, "relu" if relu else "none", [], ""
    )


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear(x, weight, bias)`. Through oneDNN, only first derivatives are defined."""
    if not should_use_onednn(x, x.numel() * len(weight)):
        return F.linear(x, weight, bias)
    return _Linear.apply(x.contiguous(), weight, bias)


def _multiply_in_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # With any other strides than these two, oneDNN falls back to a reference implementation.
    weight = right.contiguous().T if right.stride(1) == 1 else right.T.contiguous()
    return multiply_packed(left, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Autograd forbids in-place operations on a view that a custom function returns.
        return _multiply_in_onednn(x, weight.T, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        rows, grad_rows = x.view(-1, x.shape[-1]), grad.view(-1, len(weight))
        # The left operand is copied to transpose it, so it is the narrower of the two.
        if rows.shape[1] < grad_rows.shape[1]:
            grad_weight = _multiply_in_onednn(rows.T, grad_rows).T
        else:
            grad_weight = _multiply_in_onednn(grad_rows.T, rows)
        grad_x = _multiply_in_onednn(grad, weight) if ctx.needs_input_grad[0] else None
        return grad_x, grad_weight, grad_rows.sum(0) if ctx.needs_input_grad[2] else None
