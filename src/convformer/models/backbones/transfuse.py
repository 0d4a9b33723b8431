"""TransFuse-L (Zhang et al., 2021): parallel ResNet and transformer branches, fused at 3 scales."""

from typing import Any

import torch
from timm.layers import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from convformer.config.sizes import check_image_size
from convformer.models.backbones.resnet import ResNet
from convformer.models.layers import (
    Conv,
    ConvBn,
    ConvBnRelu,
    count_expanded_channels,
    expand_grayscale,
    upsample,
)
from convformer.models.seam import Backbone, Fix, Stage


class ResidualConv(nn.Module):
    """A residual block: (B, in_channels, H, W) -> (B, out_channels, H, W)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            ConvBnRelu(in_channels, out_channels, 3, bias=True),
            ConvBn(out_channels, out_channels, 3, bias=True),
        )
        self.shortcut = ConvBn(in_channels, out_channels, 1, bias=True)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


class BiFusion(nn.Module):
    """Fuses a CNN feature map and a transformer feature map of the same height and width.

    It concatenates the CNN's map after spatial attention, the transformer's map after channel
    attention, and the product of their projections, and then applies a residual block.

    Args:
        cnn_channels: Channels of the CNN's feature map.
        transformer_channels: Channels of the transformer's feature map.
        out_channels: Output channels.
        reduction: Channel reduction factor of the channel attention.
        dropout: Channel dropout probability on the output.
    """

    def __init__(
        self,
        cnn_channels: int,
        transformer_channels: int,
        out_channels: int,
        reduction: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.spatial = ConvBn(2, 1, 7)
        self.channel = SqueezeExcite(
            transformer_channels, rd_channels=transformer_channels // reduction
        )
        self.from_cnn = ConvBn(cnn_channels, out_channels, 1, bias=True)
        self.from_transformer = ConvBn(transformer_channels, out_channels, 1, bias=True)
        self.product = ConvBnRelu(out_channels, out_channels, 3, bias=True)
        concat_channels = cnn_channels + transformer_channels + out_channels
        self.branch = nn.Sequential(
            nn.BatchNorm2d(concat_channels),
            nn.ReLU(inplace=True),
            ConvBnRelu(concat_channels, out_channels // 2, 1, bias=True),
            ConvBnRelu(out_channels // 2, out_channels // 2, 3, bias=True),
            Conv(out_channels // 2, out_channels, 1),
        )
        self.shortcut = Conv(concat_channels, out_channels, 1)
        self.drop = nn.Dropout2d(dropout)

    @override
    def forward(self, cnn_map: Tensor, transformer_map: Tensor) -> Tensor:
        pooled = torch.cat([cnn_map.amax(1, keepdim=True), cnn_map.mean(1, keepdim=True)], 1)
        product = self.product(self.from_cnn(cnn_map) * self.from_transformer(transformer_map))
        x = torch.cat(
            [cnn_map * self.spatial(pooled).sigmoid(), self.channel(transformer_map), product], 1
        )
        return self.drop(self.shortcut(x) + self.branch(x))


class GatedUpsample(nn.Module):
    """Upsamples a feature map and merges it with an attention-gated skip connection.

    `forward(x, skip)` takes `x` of shape (B, in_channels, H, W). Both `skip` and the output have
    shape (B, out_channels, 2·H, 2·W).
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.from_below = ConvBn(in_channels, out_channels, 1, bias=True)
        self.from_skip = ConvBn(out_channels, out_channels, 1, bias=True)
        self.gate = ConvBn(out_channels, 1, 1, bias=True)
        self.merge = ResidualConv(in_channels + out_channels, out_channels)

    @override
    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = upsample(x)
        gate = self.gate((self.from_below(x) + self.from_skip(skip)).relu_()).sigmoid()
        return self.merge(torch.cat([gate * skip, x], 1))


class TransFuse(Backbone):
    """TransFuse-L. Three heads are supervised in training, and the fine head predicts.

    `Backbone` documents the shapes and the first four arguments.

    Args:
        width: Channels of the ResNet's stem.
        blocks: Number of residual blocks in each of the ResNet's three stages.
        dropout: Dropout probability after the tokenizer and inside each transformer block.
        branch_dropout: Channel dropout probability in both branches. `BiFusion` uses half of it.
        head_weights: Loss weights of the coarse, transformer and fine heads.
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
        dropout: float,
        branch_dropout: float,
        head_weights: list[float],
        **stage_options: Any,
    ) -> None:
        super().__init__()
        check_image_size(image_size, 16)
        stage = Stage(
            in_channels=channels,
            input_size=image_size,
            patch_size=16,
            dropout=dropout,
            embedding_dropout=dropout,
            **stage_options,
        )
        fine_width, middle_width, coarse_width = 4 * width, 8 * width, 16 * width

        def build_head() -> nn.Sequential:
            return nn.Sequential(
                ConvBnRelu(fine_width, fine_width, 3, bias=True), Conv(fine_width, classes, 3)
            )

        self.head_weights = head_weights
        self.drop = nn.Dropout2d(branch_dropout)
        self.grow_middle = ResidualConv(stage.dim, middle_width)
        self.grow_fine = ResidualConv(middle_width, fine_width)
        fusion_dropout = branch_dropout / 2
        self.fuse_coarse = BiFusion(coarse_width, stage.dim, coarse_width, 4, fusion_dropout)
        self.fuse_middle = BiFusion(middle_width, middle_width, middle_width, 2, fusion_dropout)
        self.fuse_fine = BiFusion(fine_width, fine_width, fine_width, 1, fusion_dropout)
        self.up_middle = GatedUpsample(coarse_width, middle_width)
        self.up_fine = GatedUpsample(middle_width, fine_width)
        self.coarse_head = nn.Sequential(
            ConvBnRelu(coarse_width, fine_width, 1, bias=True), build_head()
        )
        self.transformer_head, self.fine_head = build_head(), build_head()
        # The two encoders are added afterwards, so they keep their own initialization.
        self.apply(_initialize_weights)
        self.resnet = ResNet(count_expanded_channels(channels), width, blocks, bottleneck=True)
        self.encoder = fix.encoder(stage)

    @override
    def forward(self, image: Tensor) -> Tensor:
        return upsample(self.fine_head(self._compute_head_inputs(image)[2]), 4)

    @override
    def compute_supervised_logits(self, image: Tensor) -> list[tuple[float, Tensor]]:
        coarse, transformer, fine = self._compute_head_inputs(image)
        logits = (
            upsample(self.coarse_head(coarse), 16),
            upsample(self.transformer_head(transformer), 4),
            upsample(self.fine_head(fine), 4),
        )
        return list(zip(self.head_weights, logits, strict=True))

    def _compute_head_inputs(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the inputs of the coarse, transformer and fine heads."""
        x = F.max_pool2d(self.resnet.apply_stem(expand_grayscale(image)), 3, stride=2, padding=1)
        cnn_maps = []
        for stage in self.resnet.get_stages():
            x = self.drop(stage(x))
            cnn_maps.append(x)
        tokens = self.encoder(image)
        tokens_middle = self.drop(self.grow_middle(upsample(tokens)))
        tokens_fine = self.drop(self.grow_fine(upsample(tokens_middle)))
        coarse = self.fuse_coarse(cnn_maps[2], tokens)
        middle = self.up_middle(coarse, self.fuse_middle(cnn_maps[1], tokens_middle))
        return coarse, tokens_fine, self.up_fine(middle, self.fuse_fine(cnn_maps[0], tokens_fine))


def _initialize_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d):
        nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
