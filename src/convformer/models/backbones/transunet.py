"""TransUNet (Chen et al., 2021): a ResNet, a transformer on its features, a U-Net decoder."""

from typing import Any

import torch
from timm.layers import StdConv2d
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from convformer.config.sizes import check_image_size
from convformer.models.layers import (
    Conv,
    ConvBnRelu,
    build_double_conv,
    count_expanded_channels,
    expand_grayscale,
    upsample,
)
from convformer.models.seam import Backbone, Fix, Stage


def build_conv_gn(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: int,
    groups: int,
    eps: float = 1e-6,
) -> nn.Sequential:
    """Build a weight-standardized convolution followed by GroupNorm with `groups` and `eps`."""
    conv = StdConv2d(
        in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, eps=1e-5
    )
    return nn.Sequential(conv, nn.GroupNorm(groups, out_channels, eps))


class Bottleneck(nn.Module):
    """A residual block: (B, in_channels, H, W) -> (B, 4·hidden_channels, H / stride, W / stride).

    Its convolutions are weight-standardized, and normalized by GroupNorm with `groups` groups.
    """

    def __init__(self, in_channels: int, hidden_channels: int, stride: int, groups: int) -> None:
        super().__init__()
        out_channels = 4 * hidden_channels
        self.branch = nn.Sequential(
            build_conv_gn(in_channels, hidden_channels, 1, 1, groups),
            nn.ReLU(inplace=True),
            build_conv_gn(hidden_channels, hidden_channels, 3, stride, groups),
            nn.ReLU(inplace=True),
            build_conv_gn(hidden_channels, out_channels, 1, 1, groups),
        )
        self.shortcut = (
            nn.Identity()
            if in_channels == out_channels
            else build_conv_gn(in_channels, out_channels, 1, stride, groups=out_channels, eps=1e-5)
        )

    @override
    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.branch(x)).relu_()


class TransUnet(Backbone):
    """TransUNet. `Backbone` documents the shapes and the first four arguments.

    Args:
        width: Channels of the ResNet's stem.
        blocks: Number of residual blocks in each of the ResNet's three stages.
        decoder_widths: Channels of the decoder at 1/16, 1/8, 1/4, 1/2 and full resolution.
        embedding_dropout: Dropout probability after the tokenizer.
        **stage_options: `dim`, `depth`, `heads`, `head_dim` and `mlp_dim` of the transformer.
            See `Stage`.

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
        decoder_widths: list[int],
        embedding_dropout: float,
        **stage_options: Any,
    ) -> None:
        super().__init__()
        check_image_size(image_size, 16)
        groups = width // 2
        self.root = build_conv_gn(count_expanded_channels(channels), width, 7, 2, groups)
        self.stages = nn.ModuleList()
        feature_channels = width
        for level, block_count in enumerate(blocks):
            hidden_channels = width * 2**level
            first_block = Bottleneck(feature_channels, hidden_channels, 2 if level else 1, groups)
            feature_channels = 4 * hidden_channels
            other_blocks = (
                Bottleneck(feature_channels, hidden_channels, 1, groups)
                for _ in range(block_count - 1)
            )
            self.stages.append(nn.Sequential(first_block, *other_blocks))
        stage = Stage(
            in_channels=feature_channels,
            input_size=image_size // 16,
            patch_size=1,
            embedding_dropout=embedding_dropout,
            position_std=0.0,
            final_norm=True,
            **stage_options,
        )
        self.encoder = fix.encoder(stage)
        self.bridge = ConvBnRelu(stage.dim, decoder_widths[0])
        skip_widths = (8 * width, 4 * width, width, 0)
        self.decoder = nn.ModuleList(
            build_double_conv(decoder_widths[level] + skip_width, decoder_widths[level + 1])
            for level, skip_width in enumerate(skip_widths)
        )
        self.classify = Conv(decoder_widths[-1], classes, 3)

    @override
    def forward(self, image: Tensor) -> Tensor:
        stride2_features = self.root(expand_grayscale(image)).relu_()
        # The pooling is unpadded, so its output is one pixel smaller than image_size / 4.
        stride4_features = self.stages[0](F.max_pool2d(stride2_features, 3, stride=2))
        stride8_features = self.stages[1](stride4_features)
        x = self.bridge(self.encoder(self.stages[2](stride8_features)))
        skips = [
            [stride8_features],
            [F.pad(stride4_features, (0, 1, 0, 1))],
            [stride2_features],
            [],
        ]
        for layer, skip in zip(self.decoder, skips, strict=True):
            x = layer(torch.cat([upsample(x), *skip], 1))
        return self.classify(x)
