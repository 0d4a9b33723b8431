"""FAT-Net (Wu et al., 2022): parallel ResNet and transformer encoders, and a U-Net decoder."""

from typing import Any

import torch
from timm.layers import SqueezeExcite
from torch import Tensor, nn
from typing_extensions import override

from convformer.config.sizes import check_image_size
from convformer.models.backbones.resnet import ResNet
from convformer.models.layers import (
    Conv,
    ConvBnRelu,
    count_expanded_channels,
    expand_grayscale,
)
from convformer.models.seam import Backbone, Fix, Stage


class FeatureAdaptation(nn.Module):
    """Parallel 3×3 and 1×1 convolutions, applied `repeat_count` times with shared weights.

    Preserves the shape (B, width, H, W).
    """

    def __init__(self, width: int, repeat_count: int) -> None:
        super().__init__()
        self.repeat_count = repeat_count
        self.spatial, self.pointwise = Conv(width, width, 3), Conv(width, width, 1)

    @override
    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.repeat_count):
            x = self.spatial(x).relu_() + self.pointwise(x).relu_()
        return x


def build_decoder_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build a block that maps (B, in_channels, H, W) to (B, out_channels, 2·H, 2·W)."""
    hidden_channels = in_channels // 4
    return nn.Sequential(
        ConvBnRelu(in_channels, hidden_channels, 1, bias=True),
        nn.ConvTranspose2d(
            hidden_channels, hidden_channels, 3, stride=2, padding=1, output_padding=1
        ),
        nn.BatchNorm2d(hidden_channels),
        nn.ReLU(inplace=True),
        ConvBnRelu(hidden_channels, out_channels, 1, bias=True),
    )


class FatNet(Backbone):
    """FAT-Net. `Backbone` documents the shapes and the first four arguments.

    Args:
        width: Channels of the ResNet's stem.
        blocks: Number of residual blocks in each of the ResNet's four stages.
        adaptations: `FeatureAdaptation` repetitions on each of the three skip connections,
            starting at the highest resolution.
        head_width: Channels of the segmentation head.
        dropout: Dropout probability after the tokenizer and inside each transformer block.
        **stage_options: `dim`, `depth`, `heads`, `head_dim`, `mlp_dim` and `pooling_width` of the
            transformer. See `Stage`.

    Raises:
        InputError: If `image_size` is not a multiple of 16.
    """

    def __init__(
        self,
        fix: Fix,
        channels: int,
        classes: int,
        image_size: int,
        width: int,
        blocks: list[int],
        adaptations: list[int],
        head_width: int,
        dropout: float,
        **stage_options: Any,
    ) -> None:
        super().__init__()
        check_image_size(image_size, 16)
        stage = Stage(
            in_channels=count_expanded_channels(channels),
            input_size=image_size,
            patch_size=16,
            dropout=dropout,
            embedding_dropout=dropout,
            **stage_options,
        )
        skip_widths, bottleneck_width = [width, 2 * width, 4 * width], 8 * width
        self.resnet = ResNet(stage.in_channels, width, blocks, bottleneck=False)
        self.encoder = fix.encoder(stage)
        self.widen = Conv(stage.dim, bottleneck_width, 1)
        self.fuse = nn.Sequential(
            SqueezeExcite(2 * bottleneck_width, rd_channels=width, bias=False),
            Conv(2 * bottleneck_width, bottleneck_width, 1),
        )
        self.adapt = nn.ModuleList(map(FeatureAdaptation, skip_widths, adaptations))
        self.decoder = nn.ModuleList(
            build_decoder_block(2 * skip_width, skip_width) for skip_width in skip_widths
        )
        self.head = nn.Sequential(
            nn.ConvTranspose2d(width, head_width, 4, stride=2, padding=1),
            nn.ReLU(inplace=True),
            Conv(head_width, head_width, 3),
            nn.ReLU(inplace=True),
            Conv(head_width, classes, 3),
        )

    @override
    def forward(self, image: Tensor) -> Tensor:
        image = expand_grayscale(image)
        x, skips = self.resnet.apply_stem(image), []  # FAT-Net omits the stem's max-pooling
        for stage in self.resnet.get_stages():
            x = stage(x)
            skips.append(x)
        x = self.fuse(torch.cat([x, self.widen(self.encoder(image))], 1))
        for level in (2, 1, 0):
            x = self.decoder[level](x) + self.adapt[level](skips[level])
        return self.head(x)

    @override
    def load_pretrained(self, source: str) -> None:
        self.resnet.load_pretrained(source)
