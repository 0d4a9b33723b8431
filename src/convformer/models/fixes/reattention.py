"""Re-attention (Zhou et al., 2021): A ← BatchNorm(1×1 convolution of A across heads)."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from typing_extensions import override

from convformer.models.attention import AttentionRule, Grid, softmax_weights
from convformer.models.seam import Fix
from convformer.ops.dispatch import disable_autocast, promote_to_float32


class Reattention(AttentionRule):
    """Softmax attention whose maps are mixed across heads and then batch-normalized.

    The mixed maps are computed in at least float32, also under autocast. They vary by about
    1 / key_count around the convolution's bias, which is of order 1, so half precision would lose
    that variation to rounding before BatchNorm amplifies it.

    Args:
        heads: Number of attention heads.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.mix: Any = nn.Conv2d(heads, heads, 1)
        self.mix_bn: Any = nn.BatchNorm2d(heads)
        self.key_count = 0  # of the most recent forward pass

    @override
    def weights(self, query: Tensor, key: Tensor, grid: Grid) -> Tensor:
        with disable_autocast(query):
            maps = softmax_weights(promote_to_float32(query), promote_to_float32(key))
            # On a CPU, BatchNorm accumulates in float64 only for the contiguous memory format.
            return self.mix_bn(self.mix(maps).contiguous())

    @override
    def forward(self, query: Tensor, key: Tensor, value: Tensor, grid: Grid) -> Tensor:
        self.key_count = key.shape[2]
        return self.weights(query, key, grid).to(value.dtype) @ value

    def compute_map_means(self, key_count: int) -> Tensor:
        """Return the mean of each mixed map with `key_count` keys, shape (heads,).

        The mean does not depend on the input, because softmax rows sum to 1.
        """
        return self.mix.weight.flatten(1).sum(1) / key_count + self.mix.bias

    @override
    @torch.no_grad()
    def prepare_for_evaluation(self, training_rule: Self) -> None:
        """Set BatchNorm's running mean to the exact mean of the mixed maps.

        The moving average lags behind the weights by more than the maps' standard deviation.
        """
        self.mix_bn.running_mean.copy_(self.compute_map_means(training_rule.key_count))


class ReattentionFix(Fix):
    """`fix=reattention`: replaces the attention rule with `Reattention`."""

    @override
    def attention(self, heads: int) -> AttentionRule:
        return Reattention(heads)
