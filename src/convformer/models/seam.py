"""The backbone–fix interface.

A backbone describes its transformer as a `Stage` and builds it with `fix.encoder(stage)`. A
backbone that defines its own block, such as Patcher, calls `fix.attention` and `fix.gain` instead.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from convformer.errors import InputError
from convformer.models.attention import AttentionRule, SoftmaxAttention
from convformer.models.layers import PoolingStem
from convformer.models.transformer import PatchEmbedding, Transformer, TransformerBlock


@dataclass(frozen=True, kw_only=True)
class Stage:
    """The specification of a transformer encoder, including its tokenizer.

    The encoder maps (B, in_channels, S, S) to (B, dim, S / patch_size, S / patch_size).
    ConvFormer ignores the last four attributes.

    Attributes:
        in_channels: Channels of the input feature map.
        input_size: S, the height and width of the input feature map.
        patch_size: Height and width of one token, in input pixels.
        dim: Channels of each token.
        depth: Number of transformer blocks.
        heads: Attention heads in each block.
        head_dim: Channels of each head.
        mlp_dim: Hidden channels of the feed-forward network (FFN).
        pooling_width: Channels of the first layer of a `PoolingStem`, if the fix uses one.
        dropout: Dropout probability inside each block.
        embedding_dropout: Dropout probability after the tokenizer.
        position_std: Standard deviation of the initial position embedding.
        final_norm: Whether LayerNorm follows the last block.
    """

    in_channels: int
    input_size: int
    patch_size: int
    dim: int
    depth: int
    heads: int
    head_dim: int
    mlp_dim: int
    pooling_width: int = 64
    dropout: float = 0.0
    embedding_dropout: float = 0.0
    position_std: float = 1.0
    final_norm: bool = False


class Fix:
    """Factory of transformer modules. The base class builds the plain transformer, `fix=none`.

    A subclass overrides the methods for the modules that it changes.

    Args:
        pooling: Whether to tokenize with a `PoolingStem` instead of a `PatchEmbedding`.
    """

    def __init__(self, pooling: bool = False) -> None:
        self.pooling = pooling

    def attention(self, heads: int) -> AttentionRule:
        """Build the attention rule of one block that has `heads` attention heads."""
        return SoftmaxAttention()

    def gain(self, dim: int) -> nn.Module:
        """Build the module that scales a residual branch of shape (..., dim) before it is added."""
        return nn.Identity()

    def count_blocks(self, depth: int) -> int:
        """Return the number of transformer blocks to build where a backbone specifies `depth`."""
        return depth

    def encoder(self, stage: Stage) -> nn.Module:
        """Build the tokenizer and transformer blocks, with the shapes that `stage` specifies."""
        tokenizer_args = (stage.in_channels, stage.dim, stage.patch_size)
        tokenizer = (
            PoolingStem(*tokenizer_args, stage.pooling_width)
            if self.pooling
            else PatchEmbedding(*tokenizer_args, stage.input_size, stage.position_std)
        )
        blocks = [
            TransformerBlock(
                stage.dim,
                stage.heads,
                stage.head_dim,
                stage.mlp_dim,
                stage.dropout,
                rule=self.attention(stage.heads),
                gains=(self.gain(stage.dim), self.gain(stage.dim)),
            )
            for _ in range(self.count_blocks(stage.depth))
        ]
        norm = nn.LayerNorm(stage.dim, eps=1e-6) if stage.final_norm else nn.Identity()
        return Transformer(tokenizer, stage.embedding_dropout, blocks, norm)


class Backbone(nn.Module):
    """Base class of segmentation networks.

    A subclass is constructed as `cls(fix, channels, classes, image_size, **config)`, where
    `config` holds the keys of its config file and `classes` includes the background. It maps
    images (B, channels, image_size, image_size), with values in [0, 1], to logits
    (B, classes, image_size, image_size).

    Attributes:
        window_margin: For windowed attention, the context on each side of a window, as a fraction
            of the window's size without that context. 0 for global attention.
    """

    window_margin = 0.0

    def compute_supervised_logits(self, image: Tensor) -> list[tuple[float, Tensor]]:
        """Return a (loss weight, logits) pair for each output that the loss is applied to."""
        return [(1.0, self(image))]

    def load_pretrained(self, source: str) -> None:
        """Load pretrained weights.

        Args:
            source: The value of `backbone.pretrained`: a file path or a timm model name.

        Raises:
            InputError: If the backbone does not support pretrained weights, which is the default,
                or if `source` cannot be loaded.
        """
        raise InputError(
            f"Cannot load backbone.pretrained={source}: "
            f"{type(self).__name__} does not support pretrained weights."
        )
