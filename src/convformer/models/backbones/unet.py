"""U-Net (Ronneberger et al., 2015): the baseline without attention."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from convformer.config.sizes import check_image_size
from convformer.models.layers import Conv, build_double_conv, upsample
from convformer.models.seam import Backbone, Fix


class Unet(Backbone):
    """U-Net, which ignores `fix`.

    `Backbone` documents the shapes and the first four arguments.

    Args:
        widths: Channels at each level, starting at full resolution.

    Raises:
        InputError: If `image_size` is not a multiple of `2 ** (len(widths) - 1)`.
    """

    def __init__(
        self, fix: Fix, channels: int, classes: int, image_size: int, widths: list[int]
    ) -> None:
        super().__init__()
        check_image_size(image_size, 2 ** (len(widths) - 1))
        self.first = build_double_conv(channels, widths[0])
        self.down = nn.ModuleList(build_double_conv(*pair) for pair in pairwise(widths))
        self.up = nn.ModuleList(
            build_double_conv(in_channels + skip_channels, skip_channels)
            for in_channels, skip_channels in pairwise(widths[::-1])
        )
        self.classify = Conv(widths[0], classes, 1)

    @override
    def forward(self, image: Tensor) -> Tensor:
        x, skips = self.first(image), []
        for layer in self.down:
            skips.append(x)
            x = layer(F.max_pool2d(x, 2))
        for layer in self.up:
            x = layer(torch.cat([upsample(x), skips.pop()], 1))
        return self.classify(x)
