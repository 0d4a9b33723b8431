"""LayerScale (Touvron et al., 2021): a small learned gain per channel on each residual branch."""

import torch
from torch import Tensor, nn
from typing_extensions import override

from convformer.models.seam import Fix


class LayerScale(nn.Module):
    """Multiplies a tensor (..., dim) by a learned gain per channel, initially `initial_gain`."""

    def __init__(self, dim: int, initial_gain: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((dim,), float(initial_gain)))

    @override
    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain


class LayerScaleFix(Fix):
    """`fix=layerscale`: applies `LayerScale` to each residual branch.

    Args:
        initial_gain: Initial value of every gain.
    """

    def __init__(self, initial_gain: float) -> None:
        super().__init__()
        self.initial_gain = initial_gain

    @override
    def gain(self, dim: int) -> nn.Module:
        return LayerScale(dim, self.initial_gain)
