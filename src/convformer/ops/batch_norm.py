"""BatchNorm fused with its ReLU, which saves only its input for the backward pass.

PyTorch's CPU kernel is slow on channels-last tensors with few channels. This one views several
pixels side by side, as if they were more channels.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from convformer.ops.dispatch import is_eager_cpu

ROW_LENGTH = 512
VECTOR_LENGTH = 32  # with a multiple of this many channels, PyTorch's kernel is the faster one


def apply_batch_norm(bn: nn.Module, x: Tensor, clamp_max: float | None = None) -> Tensor:
    """`bn(x)`, then clamped between 0 and any `clamp_max`: infinity for ReLU, 6 for ReLU6."""
    if _should_use_fused_kernel(bn, x):
        y, mean, variance = _BatchNorm.apply(x, bn.weight, bn.bias, bn.eps, clamp_max)
        update_running_statistics(bn, mean, variance, count=x[:, 0].numel())
        return y
    if clamp_max is None:
        return bn(x)
    return bn(x).relu_() if clamp_max == math.inf else F.hardtanh_(bn(x), 0.0, clamp_max)


def _should_use_fused_kernel(bn: nn.Module, x: Tensor) -> bool:
    return (
        is_eager_cpu(x)
        and type(bn) is nn.BatchNorm2d
        and bn.training
        and x.is_contiguous(memory_format=torch.channels_last)
        and x.shape[1] % VECTOR_LENGTH != 0
        and x[:, 0].numel() > 1
    )


@torch.no_grad()
def update_running_statistics(bn: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    """Update a BatchNorm's buffers from the statistics of `count` values per channel."""
    bn.num_batches_tracked += 1
    momentum = 1 / int(bn.num_batches_tracked) if bn.momentum is None else bn.momentum
    bn.running_mean.lerp_(mean, momentum)
    bn.running_var.lerp_(variance * count / (count - 1), momentum)


def _view_as_rows(x: Tensor) -> Tensor:
    """A channels-last tensor, viewed as (rows, several pixels × channels)."""
    pixel_count = math.gcd(x[:, 0].numel(), 2 ** (ROW_LENGTH // x.shape[1]).bit_length())
    return x.permute(0, 2, 3, 1).view(-1, pixel_count * x.shape[1])


def _apply_affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x * scale + shift` by row element. Unlike `addcmul`, it mixes precisions without copies."""
    mean, variance = torch.zeros_like(scale), torch.ones_like(scale)
    rows = torch.native_batch_norm(_view_as_rows(x), scale, shift, mean, variance, False, 0, 0)[0]
    # Autograd forbids in-place operations on a view that a custom function returns.
    return rows.view(x.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2).detach()


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, clamp_max: float | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = _view_as_rows(x)
        # Running statistics in the weight's precision make the kernel return that precision.
        unused = weight.new_zeros(2, rows.shape[1])
        statistics = torch.batch_norm_update_stats(rows, unused[0], unused[1], 0.0)
        means, variances = (column.view(-1, len(weight)) for column in statistics)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        inverse_sd = (variance + eps).rsqrt()
        scale = weight * inverse_sd
        by_channel = torch.stack([mean, inverse_sd, scale, bias - mean * scale])
        by_element = by_channel.repeat(1, len(means))
        ctx.save_for_backward(x, by_element)
        ctx.clamp_max = clamp_max
        ctx.mark_non_differentiable(mean, variance)
        y = _apply_affine(x, by_element[2], by_element[3])
        return y if clamp_max is None else y.clamp_(0, clamp_max), mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, (mean, inverse_sd, scale, shift) = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        if ctx.clamp_max is not None:
            y = _apply_affine(x, scale, shift)
            grad = torch.ops.aten.hardtanh_backward(grad, y, 0.0, ctx.clamp_max, grad_input=y)
        rows, grad_rows = _view_as_rows(x), _view_as_rows(grad)
        sums = torch.ops.aten.native_batch_norm_backward(
            grad_rows, rows, scale, None, None, mean, inverse_sd, True, 0.0, [False, True, True]
        )
        grad_weight, grad_bias = (column.view(-1, x.shape[1]).sum(0) for column in sums[1:])

        # The gradient through the batch's mean and variance is affine in x.
        pixel_count, count = len(mean) // x.shape[1], x[:, 0].numel()
        slope = grad_weight.repeat(pixel_count) * inverse_sd * scale / -count
        offset = grad_bias.repeat(pixel_count) * scale / -count - slope * mean
        grad_x = _apply_affine(x, slope, offset)
        _view_as_rows(grad_x).addcmul_(grad_rows, scale.to(x.dtype))
        return grad_x, grad_weight, grad_bias, None, None
