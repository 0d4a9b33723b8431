"""Size-preserving convolutions, each by the fastest method for its device and shapes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from convformer.ops import winograd
from convformer.ops.matmul import apply_linear, should_use_onednn


def apply_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding="same")` for a square kernel of odd size."""
    kernel_size = weight.shape[2]
    if kernel_size == 1 and should_use_onednn(x, x.numel() * len(weight)):
        return apply_linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
    if kernel_size == 3 and winograd.should_use_winograd(x, weight):
        return winograd.apply_winograd_convolution(x, weight, bias)
    return F.conv2d(x, weight, bias, padding=kernel_size // 2)


def apply_narrow_pointwise(x: Tensor, weight: Tensor) -> Tensor:
    """A 1×1 convolution of few channels. The result is channels-last even for a single channel."""
    matrix = weight.flatten(1).T
    # On a CPU, the matrix's gradient is several times faster if it is stored with fewer rows.
    matrix = matrix.contiguous() if matrix.shape[0] < matrix.shape[1] else matrix
    return (x.movedim(1, -1) @ matrix).movedim(-1, 1)


def apply_depthwise_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """A 3×3 depthwise convolution of few channels and many pixels."""
    if not x.is_cuda:
        return F.conv2d(x, weight, padding=1, groups=len(weight))
    return _DepthwiseConvolution.apply(x, weight.to(x.dtype))


class _DepthwiseConvolution(torch.autograd.Function):
    """Avoids cuDNN's slow depthwise weight gradient: it is the diagonal of the dense one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, padding=1, groups=len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        channel_count = len(weight)
        grad_x = F.conv2d(grad, weight.flip(2, 3), padding=1, groups=channel_count)
        dense = conv2d_weight(x, (channel_count, channel_count, 3, 3), grad, padding=1)
        return grad_x, dense.diagonal().permute(2, 0, 1)[:, None]
