"""Layers and tensor functions that several backbones and fixes share."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from convformer.errors import InputError


class Conv(nn.Conv2d):
    """Size-preserving convolution: (B, in_channels, H, W) -> (B, out_channels, H, W).

    Args:
        in_channels: Input channels.
        out_channels: Output channels.
        kernel: Kernel size, an odd number.
        bias: Whether to add a learned bias.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, kernel, padding=kernel // 2, bias=bias)


class _VolumeConv(nn.Conv3d):
    """Pads explicitly, because oneDNN's padded bfloat16 gradient is wrong at a depth of 2."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        padding = self.kernel_size[0] // 2
        return super().forward(F.pad(x, [padding] * 6) if padding else x)


def build_conv(
    in_channels: int, out_channels: int, kernel: int, bias: bool, spatial_dims: int
) -> nn.Conv2d | nn.Conv3d:
    """Build a `Conv`, or its equivalent for (B, C, D, H, W) if `spatial_dims` is 3.

    Raises:
        InputError: If `spatial_dims` is neither 2 nor 3.
    """
    if spatial_dims not in (2, 3):
        raise InputError(f"spatial_dims={spatial_dims!r} must be 2 (images) or 3 (volumes).")
    if spatial_dims == 2:
        return Conv(in_channels, out_channels, kernel, bias)
    return _VolumeConv(in_channels, out_channels, kernel, bias=bias)


def check_feature_map(x: Tensor, conv: nn.Conv2d | nn.Conv3d, owner: str, remedy: str = "") -> None:
    """Check that `x` is a batch with the channels and the number of axes that `conv` takes.

    Raises:
        InputError: If it is not. The message names the module `owner` and ends with `remedy`.
    """
    if x.ndim != conv.weight.ndim or x.shape[1] != conv.in_channels:
        axes = "H, W" if conv.weight.ndim == 4 else "D, H, W"
        raise InputError(
            f"{owner} with spatial_dims={conv.weight.ndim - 2} expected shape "
            f"(B, {conv.in_channels}, {axes}), but got {tuple(x.shape)}.{remedy}"
        )


class ConvBn(nn.Module):
    """A convolution followed by BatchNorm, with the arguments and shapes of `build_conv`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 3,
        bias: bool = False,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        self.conv = build_conv(in_channels, out_channels, kernel, bias, spatial_dims)
        self.bn = (nn.BatchNorm2d if spatial_dims == 2 else nn.BatchNorm3d)(out_channels)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class ConvBnRelu(ConvBn):
    """`ConvBn` followed by ReLU. The paper calls it CBR."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x)).relu_()


def build_double_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build two 3×3 `ConvBnRelu` layers: (B, in_channels, H, W) -> (B, out_channels, H, W)."""
    return nn.Sequential(
        ConvBnRelu(in_channels, out_channels), ConvBnRelu(out_channels, out_channels)
    )


def upsample(x: Tensor, factor: float = 2) -> Tensor:
    """Resize (B, C, H, W) to (B, C, factor·H, factor·W), bilinearly and with aligned corners."""
    return F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=True)


def expand_grayscale(image: Tensor) -> Tensor:
    """Expand (B, 1, H, W) to (B, 3, H, W) for RGB encoders. Other channel counts are unchanged."""
    return image.expand(-1, 3, -1, -1) if image.shape[1] == 1 else image


def count_expanded_channels(channels: int) -> int:
    """Return the channel count of `expand_grayscale`'s output for an input with `channels`."""
    return 3 if channels == 1 else channels


def flatten_to_tokens(x: Tensor) -> Tensor:
    """Reshape a feature map (B, C, *size) to row-major tokens (B, N, C)."""
    return x.flatten(2).mT


def unflatten_to_map(tokens: Tensor, size: Sequence[int]) -> Tensor:
    """Reshape tokens (B, N, C) to a feature map (B, C, *size); `size` is (H, W) or (D, H, W)."""
    return tokens.unflatten(1, tuple(size)).movedim(-1, 1)


class PoolingStem(nn.ModuleList):
    """ConvFormer's tokenizer: `ConvBnRelu` layers with 2×2 max-pooling between them.

    Maps (B, in_channels, H, W) to (B, dim, ⌈H / patch_size⌉, ⌈W / patch_size⌉).

    Args:
        in_channels: Input channels.
        dim: Output channels.
        patch_size: Total downsampling factor.
        width: Channels at full resolution. They double at each level before the last.
        spatial_dims: 3 for volumes, whose depth is downsampled like H and W.

    Raises:
        InputError: If `patch_size` is not a power of two.
    """

    def __init__(
        self, in_channels: int, dim: int, patch_size: int, width: int, spatial_dims: int = 2
    ) -> None:
        pooling_count = patch_size.bit_length() - 1
        if patch_size != 2**pooling_count:
            raise InputError(f"patch_size={patch_size} must be a power of two.")
        widths = [in_channels, *(width * 2**level for level in range(pooling_count)), dim]
        super().__init__(ConvBnRelu(*pair, spatial_dims=spatial_dims) for pair in pairwise(widths))

    @override
    def forward(self, x: Tensor) -> Tensor:
        *pooled_layers, output_layer = self.children()
        for layer in pooled_layers:
            x = halve_resolution(layer(x))
        return output_layer(x)


def halve_resolution(x: Tensor) -> Tensor:
    """Max-pool (B, C, H, W) or (B, C, D, H, W), so that each spatial length L becomes ⌈L / 2⌉."""
    return (F.max_pool3d if x.ndim == 5 else F.max_pool2d)(x, 2, ceil_mode=True)
