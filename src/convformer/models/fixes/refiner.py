"""Refiner (Zhou et al., 2021): a small convolutional network over the query × key map."""

from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from convformer.models.attention import AttentionRule, Grid, softmax_weights
from convformer.models.seam import Fix


class Refiner(AttentionRule):
    """Softmax attention whose maps pass through an inverted residual block, one channel per head.

    Args:
        heads: Number of attention heads.
        expansion: Hidden channels per head.
    """

    def __init__(self, heads: int, expansion: int) -> None:
        super().__init__()
        hidden_channels = expansion * heads
        self.expand = nn.Conv2d(heads, hidden_channels, 1, bias=False)
        self.expand_bn = nn.BatchNorm2d(hidden_channels)
        self.depthwise = nn.Conv2d(
            hidden_channels, hidden_channels, 3, padding=1, groups=hidden_channels, bias=False
        )
        self.depthwise_bn = nn.BatchNorm2d(hidden_channels)
        self.reduce = nn.Conv2d(hidden_channels, heads, 1, bias=False)
        self.reduce_bn = nn.BatchNorm2d(heads)
        self.map_bn = nn.BatchNorm2d(heads)

    @override
    def weights(self, query: Tensor, key: Tensor, grid: Grid) -> Tensor:
        maps = softmax_weights(query, key)
        hidden = F.relu6(self.expand_bn(self.expand(maps)))
        hidden = F.relu6(self.depthwise_bn(self.depthwise(hidden)))
        return self.map_bn(maps + self.reduce_bn(self.reduce(hidden)))


class RefinerFix(Fix):
    """`fix=refiner`: replaces the attention rule with `Refiner`.

    Args:
        expansion: Hidden channels per head.
    """

    def __init__(self, expansion: int) -> None:
        super().__init__()
        self.expansion = expansion

    @override
    def attention(self, heads: int) -> AttentionRule:
        return Refiner(heads, self.expansion)
