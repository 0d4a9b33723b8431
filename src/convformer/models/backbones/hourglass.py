"""Hourglass: a small U-Net with a transformer bottleneck, designed to train quickly on a CPU."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from convformer.config.sizes import check_image_size
from convformer.errors import InputError
from convformer.models.backbones.timm_encoder import TimmEncoder
from convformer.models.layers import Conv, ConvBnRelu, build_double_conv
from convformer.models.seam import Backbone, Fix, Stage


class Hourglass(Backbone):
    """An encoder-decoder that runs at half resolution and below.

    From each of its input pixels, the head predicts the logits of all output pixels within it.
    `Backbone` documents the shapes and the first four arguments.

    Args:
        widths: Channels at each convolutional level, from the finest.
        timm_encoder: The name of a network in timm, which replaces the convolutional encoder. The
            transformer takes its last feature map, and the levels are the maps before that.
        **stage_options: `dim`, `depth`, `heads`, `head_dim` and `mlp_dim` of the transformer.
            See `Stage`.

    Raises:
        InputError: If `image_size` is not a multiple of the transformer's stride, which is
            `2 ** (len(widths) + 1)` without `timm_encoder`; or if `timm_encoder` is unsuitable.
    """

    def __init__(
        self,
        fix: Fix,
        channels: int,
        classes: int,
        image_size: int,
        widths: list[int],
        timm_encoder: str | None = None,
        **stage_options: Any,
    ) -> None:
        super().__init__()
        self.timm_encoder = TimmEncoder(timm_encoder, widths) if timm_encoder else None
        self.head_stride = self.timm_encoder.strides[0] if self.timm_encoder else 2
        stride = self.head_stride * 2 ** len(widths)
        check_image_size(image_size, stride)
        if not self.timm_encoder:
            self.stem = nn.Sequential(
                nn.Conv2d(channels, widths[0], 4, stride=2, padding=1, bias=False),
                nn.BatchNorm2d(widths[0]),
                nn.ReLU(inplace=True),
                ConvBnRelu(widths[0], widths[0]),
            )
            self.down = nn.ModuleList(build_double_conv(*pair) for pair in pairwise(widths))
        elif channels not in (1, 3):
            raise InputError(
                f"backbone.timm_encoder takes 1 or 3 channels, but the data has {channels}."
            )
        stage = Stage(
            in_channels=self.timm_encoder.out_channels if self.timm_encoder else widths[-1],
            input_size=image_size // stride,
            patch_size=1,
            position_std=0.02,
            final_norm=True,
            **stage_options,
        )
        self.encoder = fix.encoder(stage)
        decoder_widths = [stage.dim, *reversed(widths)]
        self.narrow = nn.ModuleList(
            Conv(in_width, out_width, 1) for in_width, out_width in pairwise(decoder_widths)
        )
        self.up = nn.ModuleList(build_double_conv(width, width) for width in decoder_widths[1:])
        self.classify = Conv(widths[0], self.head_stride**2 * classes, 1)

    @override
    def forward(self, image: Tensor) -> Tensor:
        *skips, x = (self.timm_encoder or self._compute_feature_maps)(image)
        x = self.encoder(x)
        for projection, layer in zip(self.narrow, self.up, strict=True):
            x = layer(F.interpolate(projection(x), scale_factor=2.0) + skips.pop())
        return F.pixel_shuffle(self.classify(x), self.head_stride)

    @override
    def load_pretrained(self, source: str) -> None:
        if not self.timm_encoder:
            raise InputError(f"backbone.pretrained={source} needs a backbone.timm_encoder.")
        self.timm_encoder.load_pretrained(source)

    def _compute_feature_maps(self, image: Tensor) -> list[Tensor]:
        maps = [self.stem(image)]
        for layer in self.down:
            maps.append(layer(F.max_pool2d(maps[-1], 2)))
        return [*maps, F.max_pool2d(maps[-1], 2)]
