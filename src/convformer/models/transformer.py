"""The plain vision transformer of SETR, TransUNet, TransFuse and FAT-Net."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from typing_extensions import override

from convformer.models.attention import AttentionRule, Grid, apply_self_attention
from convformer.models.layers import flatten_to_tokens, unflatten_to_map


class PatchEmbedding(nn.Module):
    """A linear projection of each patch, plus a learned position embedding.

    Maps (B, in_channels, S, S) to (B, dim, S / patch_size, S / patch_size), where S is
    `input_size`. `Stage` documents the arguments.
    """

    def __init__(
        self, in_channels: int, dim: int, patch_size: int, input_size: int, position_std: float
    ) -> None:
        super().__init__()
        grid_size = input_size // patch_size
        self.patch = nn.Conv2d(in_channels, dim, patch_size, stride=patch_size)
        self.position = nn.Parameter(torch.randn(1, dim, grid_size, grid_size) * position_std)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.patch(x) + self.position


class TransformerBlock(nn.Module):
    """A pre-norm transformer block. `forward(x, grid)` maps tokens (B, N, dim) to the same shape.

    Args:
        dim: Channels of each token.
        heads: Number of attention heads.
        head_dim: Channels of each head.
        mlp_dim: Hidden channels of the FFN.
        dropout: Dropout probability on the FFN's hidden layer and on both residual branches.
        rule: The attention function.
        gains: The modules that scale the attention branch and the FFN branch.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        head_dim: int,
        mlp_dim: int,
        dropout: float,
        rule: AttentionRule,
        gains: tuple[nn.Module, nn.Module],
    ) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * heads * head_dim, bias=False)
        self.rule = rule
        self.out = nn.Linear(heads * head_dim, dim)
        self.ffn_norm = nn.LayerNorm(dim)
        self.ffn_in = nn.Linear(dim, mlp_dim)
        self.ffn_out = nn.Linear(mlp_dim, dim)
        self.attention_gain, self.ffn_gain = gains
        self.drop = nn.Dropout(dropout)

    @override
    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        attended = apply_self_attention(
            self.rule, self.qkv(self.attention_norm(x)), self.heads, grid
        )
        x = x + self.attention_gain(self.drop(self.out(attended)))
        # ReLU and dropout commute. In this order, autograd saves one activation instead of two.
        hidden = self.drop(self.ffn_in(self.ffn_norm(x))).relu()
        return x + self.ffn_gain(self.drop(self.ffn_out(hidden)))


class Transformer(nn.Module):
    """A tokenizer followed by transformer blocks. The output has the tokenizer's output shape.

    Args:
        tokenizer: Maps the input feature map to (B, dim, H, W).
        dropout: Dropout probability after the tokenizer.
        blocks: Modules that are called as `block(tokens, grid)`.
        norm: Applied to the tokens (B, H·W, dim) after the last block.
    """

    def __init__(
        self, tokenizer: nn.Module, dropout: float, blocks: Iterable[nn.Module], norm: nn.Module
    ) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(blocks)
        self.norm = norm

    @override
    def forward(self, x: Tensor) -> Tensor:
        x = self.tokenizer(x)
        grid = Grid(x.shape[2], x.shape[3])
        tokens = self.drop(flatten_to_tokens(x).contiguous())
        for block in self.blocks:
            tokens = block(tokens, grid)
        return unflatten_to_map(self.norm(tokens), grid[:2])
