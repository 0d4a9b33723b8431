"""Optimized subclasses of the generic layers. They add no state, and compute the same function."""

import math
from functools import partial
from typing import cast

from torch import Tensor, nn
from typing_extensions import override

from convformer.acceleration.activation_checkpointing import CheckpointingModule
from convformer.models.layers import Conv, ConvBn, ConvBnRelu, PoolingStem, halve_resolution
from convformer.ops.batch_norm import apply_batch_norm
from convformer.ops.convolution import apply_convolution
from convformer.ops.dropout import apply_dropout
from convformer.ops.matmul import apply_linear


class FastLinear(nn.Linear):
    """`nn.Linear`, computed by oneDNN on the CPUs where that is faster."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias)


class FastConv(Conv):
    """`Conv`, computed by the fastest algorithm for the device and the shapes."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        return apply_convolution(x, self.weight, self.bias)


class FastDropout(nn.Dropout):
    """`nn.Dropout` that draws only 16 random bits per element on a CPU."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        return apply_dropout(x, self.p) if self.training and 0 < self.p < 1 else super().forward(x)


class FastConvBn(ConvBn):
    """`ConvBn` with BatchNorm and the activation fused.

    Attributes:
        clamp_max: The activation clamps to [0, clamp_max]. None means no activation.
    """

    clamp_max: float | None = None

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.apply_normalization(self.conv(x))

    def apply_normalization(self, x: Tensor) -> Tensor:
        """Apply BatchNorm and the activation to the convolution's output, (B, C, H, W)."""
        return apply_batch_norm(self.bn, x, self.clamp_max)


class FastConvBnRelu(FastConvBn, ConvBnRelu):
    """`ConvBnRelu` with BatchNorm and ReLU fused."""

    clamp_max = math.inf


class FastPoolingStem(PoolingStem, CheckpointingModule):
    """`PoolingStem` with activation checkpointing.

    With `recompute`, each level saves only its convolution's output for the backward pass, which
    recomputes BatchNorm, ReLU and pooling.
    """

    @override
    def forward(self, x: Tensor) -> Tensor:
        if not (self.recompute and self.training):
            return super().forward(x)
        *levels, last = cast(list[FastConvBn], list(self.children()))
        for level in levels:
            x = level.conv(x)
            activate_and_pool = partial(_activate_and_pool, level)
            x = self.checkpoint_activations(activate_and_pool, x, element_count=x.numel())
        return last(x)


def _activate_and_pool(level: FastConvBn, x: Tensor) -> Tensor:
    return halve_resolution(level.apply_normalization(x))
