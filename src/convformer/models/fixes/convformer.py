"""ConvFormer (Lin et al., 2023): pooling, CNN-style self-attention (CSA), convolutional FFN."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from typing_extensions import override

from convformer.errors import InputError
from convformer.models.attention import AttentionRule, Grid, apply_self_attention
from convformer.models.layers import (
    ConvBnRelu,
    PoolingStem,
    build_conv,
    check_feature_map,
    flatten_to_tokens,
    unflatten_to_map,
)
from convformer.models.seam import Fix, Stage
from convformer.ops.csa import apply_csa
from convformer.ops.csa_formula import compute_csa_weights
from convformer.ops.dispatch import promote_to_float32

WINDOW_TYPES = ("gaussian", "unnormalised", "none")
MIN_GAUSSIAN_WIDTH = 0.003


class WindowedCosine(AttentionRule):
    """CSA's rule: cosine similarity (Eq. 3) times a Gaussian of distance (Eq. 4), without softmax.

    Args:
        heads: Number of attention heads. Each learns the standard deviation of its Gaussian.
        alpha: Upper bound of that standard deviation, as a fraction of the grid's side length.
        window: "gaussian" follows the authors' release, which produced the paper's tables: the
            window's rows sum to 1, and its standard deviation is at least `MIN_GAUSSIAN_WIDTH`.
            "unnormalised" is Eq. 4 as printed. "none" is a uniform window.

    Raises:
        InputError: If `window` is unknown, or `alpha` is not greater than `MIN_GAUSSIAN_WIDTH`.
    """

    allow_triton = True

    def __init__(self, heads: int, alpha: float, window: str) -> None:
        super().__init__()
        if window not in WINDOW_TYPES:
            raise InputError(f"window={window!r} must be one of {', '.join(WINDOW_TYPES)}.")
        if not alpha > MIN_GAUSSIAN_WIDTH:
            raise InputError(
                f"alpha={alpha} must be greater than {MIN_GAUSSIAN_WIDTH}. The paper uses 0.4."
            )
        self.alpha, self.window = alpha, window
        self.normalize = window != "unnormalised"
        self.theta: Tensor
        if window == "none":
            self.register_buffer("theta", torch.zeros(heads))
        else:
            self.theta = nn.Parameter(torch.randn(heads))

    def compute_widths(self) -> Tensor:
        """Return the standard deviations, shape (heads,), relative to the grid's side length."""
        fraction = promote_to_float32(self.theta).sigmoid()
        if self.window == "none":
            return torch.full_like(fraction, torch.inf)
        min_width = MIN_GAUSSIAN_WIDTH if self.window == "gaussian" else 0.0
        return min_width + (self.alpha - min_width) * fraction

    @override
    def get_diagnostics(self) -> dict[str, Tensor]:
        """Return the learned `gaussian_width` of each head, unless the window is "none"."""
        return {} if self.window == "none" else {"gaussian_width": self.compute_widths().detach()}

    @override
    def weights(self, query: Tensor, key: Tensor, grid: Grid) -> Tensor:
        return compute_csa_weights(query, key, self.compute_widths(), grid, self.normalize)

    @override
    def forward(self, query: Tensor, key: Tensor, value: Tensor, grid: Grid) -> Tensor:
        return apply_csa(
            query, key, value, self.compute_widths(), grid, self.normalize, self.allow_triton
        )


class ConvFormerBlock(nn.Module):
    """CSA followed by the convolutional FFN: (B, dim, H, W) -> (B, dim, H, W), for any H and W.

    With `spatial_dims=3`, it maps (B, dim, D, H, W) to the same shape.

    Args:
        dim: Input and output channels.
        heads: Number of attention heads. Each learns the width of its Gaussian window.
        head_dim: Channels of each head. Defaults to `dim // heads`.
        mlp_dim: Hidden channels of the FFN. Defaults to `4 * dim`.
        alpha: Upper bound of the window's standard deviation, as a fraction of each axis's length.
        window: "gaussian", "unnormalised" or "none". See `WindowedCosine`.
        projection: Kernel size of the query, key and value convolutions (Eq. 1 and 2).
        spatial_dims: 2 for images, 3 for volumes.

    Raises:
        InputError: If `projection` is even, if `spatial_dims` is neither 2 nor 3, or if
            `WindowedCosine` rejects `alpha` or `window`. In `forward`, if the input has another
            shape.
    """

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        head_dim: int | None = None,
        mlp_dim: int | None = None,
        alpha: float = 0.4,
        window: str = "gaussian",
        projection: int = 3,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        if projection % 2 == 0:
            raise InputError(f"projection={projection} must be odd: it is a kernel size.")
        attention_dim = heads * (head_dim or max(1, dim // heads))
        mlp_dim = mlp_dim or 4 * dim
        self.heads = heads
        self.qkv = build_conv(dim, 3 * attention_dim, projection, False, spatial_dims)
        self.rule = WindowedCosine(heads, alpha, window)
        self.out = ConvBnRelu(attention_dim, dim, 1, spatial_dims=spatial_dims)
        self.ffn_in = ConvBnRelu(dim, mlp_dim, 1, spatial_dims=spatial_dims)
        self.ffn_out = ConvBnRelu(mlp_dim, dim, 1, spatial_dims=spatial_dims)

    @property
    def dim(self) -> int:
        """The number of input and output channels."""
        return self.qkv.in_channels

    @property
    def spatial_dims(self) -> int:
        """The number of spatial axes of the input."""
        return len(self.qkv.kernel_size)

    @override
    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(self.apply_attention(x))
        return x + self.ffn_out(self.ffn_in(x))

    def apply_attention(self, x: Tensor) -> Tensor:
        """Apply CSA without its output projection: (B, dim, ...) -> (B, heads·head_dim, ...)."""
        remedy = " For token sequences and channels-last grids, wrap the block in a TokenAdapter."
        check_feature_map(x, self.qkv, "ConvFormerBlock", remedy)
        grid = Grid(x.shape[-2], x.shape[-1], depth=x.shape[2] if x.ndim == 5 else 1)
        tokens = apply_self_attention(self.rule, flatten_to_tokens(self.qkv(x)), self.heads, grid)
        return unflatten_to_map(tokens, x.shape[2:])


class ConvFormer(nn.Module):
    """A `PoolingStem` and `depth` blocks, which replace a tokenizer and its transformer.

    Maps (B, in_channels, H, W) to (B, dim, ⌈H / patch_size⌉, ⌈W / patch_size⌉).

    Args:
        in_channels: Input channels.
        dim: Output channels.
        depth: Number of blocks.
        heads: Attention heads in each block.
        patch_size: Downsampling factor of the stem.
        pooling_width: Channels of the stem at full resolution. They double at each level.
        spatial_dims: 3 for volumes (B, in_channels, D, H, W), whose depth is downsampled too.
        **block_options: Passed to each `ConvFormerBlock`.

    Raises:
        InputError: If `patch_size` is not a power of two, or if a block option is invalid.
    """

    def __init__(
        self,
        in_channels: int,
        dim: int,
        depth: int = 12,
        heads: int = 8,
        patch_size: int = 1,
        pooling_width: int = 64,
        spatial_dims: int = 2,
        **block_options: Any,
    ) -> None:
        super().__init__()
        self.stem = PoolingStem(in_channels, dim, patch_size, pooling_width, spatial_dims)
        block_options["spatial_dims"] = spatial_dims
        self.blocks = nn.Sequential(
            *(ConvFormerBlock(dim, heads, **block_options) for _ in range(depth))
        )

    @override
    def forward(self, x: Tensor) -> Tensor:
        check_feature_map(x, cast(ConvBnRelu, self.stem[0]).conv, "ConvFormer")
        return self.blocks(self.stem(x))


class ConvFormerFix(Fix):
    """`fix=convformer`: replaces the tokenizer, the attention rule and the FFN.

    `ConvFormerBlock` documents the arguments.
    """

    def __init__(self, alpha: float, window: str, projection: int) -> None:
        super().__init__()
        self.alpha, self.window, self.projection = alpha, window, projection

    @override
    def attention(self, heads: int) -> AttentionRule:
        return WindowedCosine(heads, self.alpha, self.window)

    @override
    def encoder(self, stage: Stage) -> nn.Module:
        return ConvFormer(
            stage.in_channels,
            stage.dim,
            stage.depth,
            stage.heads,
            stage.patch_size,
            stage.pooling_width,
            head_dim=stage.head_dim,
            mlp_dim=stage.mlp_dim,
            alpha=self.alpha,
            window=self.window,
            projection=self.projection,
        )
