"""Patcher (Ou et al., 2022): transformers inside overlapping windows, a mixture of experts."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from convformer.config.sizes import check_image_size
from convformer.errors import InputError
from convformer.models.attention import Grid, merge_heads, split_heads
from convformer.models.layers import Conv, flatten_to_tokens, unflatten_to_map
from convformer.models.seam import Backbone, Fix

WINDOW_MARGIN = 0.25  # context on each side of a window, relative to the window's size


class DropPath(nn.Module):
    """Stochastic depth for tokens of shape (B, N, dim).

    In training, it zeroes each sample with `probability` and rescales the other samples. The
    probability is stored in a buffer, because `torch.compile` recompiles for each Python float.
    """

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.keep_probability: Tensor
        self.register_buffer("keep_probability", torch.tensor(1.0 - probability), persistent=False)

    @override
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        keep_mask = torch.rand(len(x), 1, 1, device=x.device) < self.keep_probability
        return x * torch.where(keep_mask, 1 / self.keep_probability, 0).to(x.dtype)


class PatcherBlock(nn.Module):
    """Attention to a downsampled grid of keys, followed by an FFN with a depthwise convolution.

    `forward(x, size)` maps tokens (B, H·W, dim) to the same shape, where `size` is (H, W).

    Args:
        fix: Builds the attention rule and the residual gains.
        dim: Channels of each token.
        heads: Number of attention heads.
        reduction: Downsampling factor of the keys and values along each axis.
        drop_path: Stochastic depth probability.
    """

    def __init__(self, fix: Fix, dim: int, heads: int, reduction: int, drop_path: float) -> None:
        super().__init__()
        self.heads, self.reduction = heads, reduction
        self.attention_norm = nn.LayerNorm(dim)
        self.query, self.key_value = nn.Linear(dim, dim), nn.Linear(dim, 2 * dim)
        if reduction > 1:
            self.reduce = nn.Conv2d(dim, dim, reduction, stride=reduction)
            self.reduce_norm = nn.LayerNorm(dim)
        self.rule = fix.attention(heads)
        self.out = nn.Linear(dim, dim)
        self.ffn_norm = nn.LayerNorm(dim)
        self.ffn_in, self.ffn_out = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        self.depthwise = nn.Conv2d(4 * dim, 4 * dim, 3, padding=1, groups=4 * dim)
        self.attention_gain, self.ffn_gain = fix.gain(dim), fix.gain(dim)
        self.drop = DropPath(drop_path)

    @override
    def forward(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        x = x + self.drop(self.attention_gain(self._apply_attention(self.attention_norm(x), size)))
        hidden = self.depthwise(unflatten_to_map(self.ffn_in(self.ffn_norm(x)), size))
        return x + self.drop(self.ffn_gain(self.ffn_out(F.gelu(flatten_to_tokens(hidden)))))

    def _apply_attention(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        query = split_heads(self.query(x), self.heads)
        if self.reduction > 1:
            x = self.reduce_norm(flatten_to_tokens(self.reduce(unflatten_to_map(x, size))))
        key, value = (split_heads(chunk, self.heads) for chunk in self.key_value(x).chunk(2, -1))
        # As in the authors' release, keys are offset by half a stride, even if the stride is 1.
        grid = Grid(*size, key_stride=self.reduction, key_offset=self.reduction / 2)
        return self.out(merge_heads(self.rule(query, key, value, grid)))


class PatcherStage(nn.Module):
    """Applies transformer blocks to overlapping windows.

    Each window is padded with a margin of context, which is cropped after the last block. Maps
    (B, in_channels, H, W) to (B, dim, H / 2, W / 2).

    Args:
        in_channels: Input channels.
        dim: Output channels.
        window: Height and width of a window without its margin, in input pixels.
        blocks: The transformer blocks.
    """

    def __init__(
        self, in_channels: int, dim: int, window: int, blocks: Sequence[PatcherBlock]
    ) -> None:
        super().__init__()
        self.window, self.margin = window, int(window * WINDOW_MARGIN)
        self.embed = nn.Conv2d(in_channels, dim, 2, stride=2)
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(dim)

    @override
    def forward(self, x: Tensor) -> Tensor:
        # Windows start at even coordinates, so the embedding can precede the window partition.
        x = self.embed(_pad_with_edge_values(x, self.margin))
        core_size, margin = self.window // 2, self.margin // 2
        padded_size = core_size + 2 * margin
        windows = (
            x.unfold(2, padded_size, core_size)
            .unfold(3, padded_size, core_size)
            .permute(0, 2, 3, 4, 5, 1)
        )
        batch_size, row_count, column_count, _, _, dim = windows.shape
        tokens = windows.reshape(-1, padded_size * padded_size, dim)
        for block in self.blocks:
            tokens = block(tokens, (padded_size, padded_size))
        cores = tokens.view(windows.shape)[:, :, :, margin:-margin, margin:-margin]
        merged = cores.transpose(2, 3).reshape(
            batch_size, row_count * core_size, column_count * core_size, dim
        )
        return self.norm(merged).permute(0, 3, 1, 2)


def _pad_with_edge_values(x: Tensor, margin: int) -> Tensor:
    """Replace `F.pad(mode="replicate")`, whose compiled CPU gradient has a wrong memory layout."""
    for axis in (2, 3):
        first, last = x.narrow(axis, 0, 1), x.narrow(axis, -1, 1)
        x = torch.cat([first] * margin + [x] + [last] * margin, axis)
    return x


def build_pointwise_mlp(*widths: int) -> nn.Sequential:
    """Build a 1×1 convolution and a ReLU for each consecutive pair of channel counts."""
    layers = nn.Sequential()
    for in_channels, out_channels in pairwise(widths):
        layers.append(Conv(in_channels, out_channels, 1)).append(nn.ReLU(inplace=True))
    return layers


class Patcher(Backbone):
    """Patcher. `Backbone` documents the shapes and the first four arguments.

    Args:
        window: Height and width of a window without its margin, in pixels of each stage's input.
        dims: Channels of each stage.
        depths: Number of blocks in each stage.
        heads: Attention heads in each stage.
        reductions: Downsampling factor of the keys and values in each stage.
        decoder_width: Channels of the experts, the gate and the segmentation head.
        drop_path: Stochastic depth probability of the last block. It increases linearly from 0.
        dropout: Channel dropout probability before the classifier.
        quick_start: Whether to use an initialization that converges within a short run.
        gate_limit: Upper bound of the gate's logits, or None for no bound.

    Raises:
        InputError: If `window` is not a multiple of 8, or `image_size` is not a multiple of
            `window * 2 ** (len(dims) - 1)`.
    """

    window_margin = WINDOW_MARGIN

    def __init__(
        self,
        fix: Fix,
        channels: int,
        classes: int,
        image_size: int,
        window: int,
        dims: list[int],
        depths: list[int],
        heads: list[int],
        reductions: list[int],
        decoder_width: int,
        drop_path: float,
        dropout: float,
        quick_start: bool,
        gate_limit: float | None = None,
    ) -> None:
        super().__init__()
        if window % 8:
            raise InputError(f"backbone.window={window} must be a multiple of 8.")
        check_image_size(image_size, window * 2 ** (len(dims) - 1))
        block_count = sum(depths)
        drop_rates = (drop_path * index / max(1, block_count - 1) for index in range(block_count))
        self.stages = nn.ModuleList()
        for dim, depth, head_count, reduction in zip(dims, depths, heads, reductions, strict=True):
            blocks = [
                PatcherBlock(fix, dim, head_count, reduction, next(drop_rates))
                for _ in range(fix.count_blocks(depth))
            ]
            self.stages.append(PatcherStage(channels, dim, window, blocks))
            channels = dim
        self.stages.apply(_initialize_weights)

        width = decoder_width
        self.experts = nn.ModuleList(build_pointwise_mlp(dim, width, width) for dim in dims)
        self.gate = nn.Sequential(
            Conv(len(dims) * width, width, 3),
            nn.ReLU(True),
            Conv(width, len(dims), 3),
            # With `gate_limit=None` and a high learning rate, the softmax saturates on one stage
            # and the other experts' gradients vanish.
            nn.ReLU() if gate_limit is None else nn.Hardtanh(0.0, gate_limit),
        )
        self.head = build_pointwise_mlp(width, width, width, width)
        for layer in (self.gate[0], self.gate[2], self.head[4]):
            _initialize_weights(layer)
        self.drop = nn.Dropout2d(dropout)
        self.classify = Conv(width, classes, 1)
        if quick_start:
            # With the released zero biases, the first LayerNorm removes a grayscale image's
            # intensity, and activations shrink through the decoder. Short runs do not converge.
            nn.init.normal_(self.get_parameter("stages.0.embed.bias"), std=0.2)
            self.experts.apply(_initialize_weights)
            self.head.apply(_initialize_weights)

    @override
    def forward(self, image: Tensor) -> Tensor:
        x, expert_outputs = image, []
        half_size = (image.shape[2] // 2, image.shape[3] // 2)
        for stage, expert in zip(self.stages, self.experts, strict=True):
            x = stage(x)
            expert_outputs.append(F.interpolate(expert(x), half_size, mode="bilinear"))
        gate_weights = self.gate(torch.cat(expert_outputs, 1)).softmax(1).split(1, 1)
        x = expert_outputs[0] * gate_weights[0]
        for expert_output, gate_weight in zip(expert_outputs[1:], gate_weights[1:], strict=True):
            x = x.addcmul(expert_output, gate_weight)
        # A 1×1 convolution commutes with upsampling, so it runs first, on fewer pixels.
        logits = self.classify(self.drop(self.head(x)))
        return F.interpolate(logits, image.shape[2:], mode="bilinear")


def _initialize_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
    elif isinstance(module, nn.Conv2d):
        fan_out = module.weight[:, 0].numel() // module.groups
        nn.init.normal_(module.weight, std=(2 / fan_out) ** 0.5)
    else:
        return
    if module.bias is not None:
        nn.init.zeros_(module.bias)
