"""The attention rule: the submodule that computes attention in every transformer block."""

from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from convformer.ops.grid import Grid


class AttentionRule(nn.Module):
    """Base class of attention functions.

    `forward(query, key, value, grid)` takes tensors of shape (B, heads, tokens, head_dim) and
    returns the weighted sum of the values, with the shape of `query`.

    A subclass must implement `weights`. If it also overrides `forward` for speed, the result must
    equal `weights(...) @ value`, because reports compute attention maps with `weights`.
    """

    def weights(self, query: Tensor, key: Tensor, grid: Grid) -> Tensor:
        """Compute the attention maps.

        Args:
            query: Shape (B, heads, queries, head_dim).
            key: Shape (B, heads, keys, head_dim).
            grid: The spatial positions of the queries and keys.

        Returns:
            Weights of shape (B, heads, queries, keys).
        """
        raise NotImplementedError

    @override
    def forward(self, query: Tensor, key: Tensor, value: Tensor, grid: Grid) -> Tensor:
        return self.weights(query, key, grid) @ value

    def prepare_for_evaluation(self, training_rule: Self) -> None:
        """Update buffers before each validation. The default does nothing.

        Args:
            training_rule: The rule that was trained: `self`, or the rule of which `self` is the
                moving average.
        """

    def get_diagnostics(self) -> dict[str, Tensor]:
        """Return named values of shape (heads,) for TensorBoard and reports. Empty by default."""
        return {}


class SoftmaxAttention(AttentionRule):
    """Scaled dot-product attention."""

    @override
    def weights(self, query: Tensor, key: Tensor, grid: Grid) -> Tensor:
        return softmax_weights(query, key)

    @override
    def forward(self, query: Tensor, key: Tensor, value: Tensor, grid: Grid) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value)


def softmax_weights(query: Tensor, key: Tensor) -> Tensor:
    """Compute scaled dot-product attention maps.

    Args:
        query: Shape (..., queries, head_dim).
        key: Shape (..., keys, head_dim).

    Returns:
        Weights of shape (..., queries, keys). Each row sums to 1.
    """
    scaled_query: Tensor = query * query.shape[-1] ** -0.5
    return (scaled_query @ key.mT).softmax(-1)


def split_heads(tokens: Tensor, heads: int) -> Tensor:
    """Reshape (B, N, heads·head_dim) to (B, heads, N, head_dim)."""
    return tokens.unflatten(2, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Reshape (B, heads, N, head_dim) to (B, N, heads·head_dim)."""
    return x.transpose(1, 2).flatten(2)


def apply_self_attention(rule: AttentionRule, qkv: Tensor, heads: int, grid: Grid) -> Tensor:
    """Apply an attention rule to concatenated query, key and value projections.

    Args:
        rule: The attention function.
        qkv: Shape (B, N, 3·heads·head_dim).
        heads: Number of attention heads.
        grid: The spatial positions of the N tokens.

    Returns:
        Tokens of shape (B, N, heads·head_dim).
    """
    query, key, value = (split_heads(projection, heads) for projection in qkv.chunk(3, -1))
    return merge_heads(rule(query, key, value, grid))
