"""Modules that run a `ConvFormerBlock` on the tensors, and with the arguments, of a transformer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from convformer.errors import InputError
from convformer.models.fixes.convformer import ConvFormerBlock
from convformer.models.layers import flatten_to_tokens, unflatten_to_map


class TokenAdapter(nn.Module):
    """Runs a `ConvFormerBlock` on channels-last tokens. The output has the input's shape.

    The input is a grid, (B, H, W, dim) or (B, D, H, W, dim), or a sequence (B, P + N, dim): P
    prefix tokens, then the N patch tokens of a grid in row-major order.

    Prefix tokens (class, distillation and register tokens) have no position. Their mean is added
    to every patch on the block's input, and the block's mean update of the patches is added to
    each of them. That takes no parameters, so none is unused if a head reads only one kind.

    Args:
        block: The block. Its `spatial_dims` is the number of grid axes.
        grid_size: (H, W) or (D, H, W) of a sequence's patches. `forward` can override it.
        prefix_token_count: P.

    Raises:
        InputError: If `prefix_token_count` is negative. In `forward`, if the input's shape does
            not match the other arguments.
    """

    def __init__(
        self,
        block: ConvFormerBlock,
        grid_size: Sequence[int] | None = None,
        prefix_token_count: int = 0,
    ) -> None:
        super().__init__()
        if prefix_token_count < 0:
            raise InputError(f"prefix_token_count={prefix_token_count} must not be negative.")
        self.block, self.grid_size, self.prefix_token_count = block, grid_size, prefix_token_count

    @override
    def forward(self, tokens: Tensor, grid_size: Sequence[int] | None = None) -> Tensor:
        if tokens.ndim != 3:
            self._check_grid(tokens)
            return self.block(tokens.movedim(-1, 1)).movedim(1, -1).contiguous()
        grid_size = self._check_sequence(tokens, self.grid_size if grid_size is None else grid_size)
        if not self.prefix_token_count:
            return self._apply_block(tokens, grid_size).contiguous()
        prefix, patches = tokens.tensor_split([self.prefix_token_count], 1)
        block_input = patches + prefix.mean(1, keepdim=True)
        update = self._apply_block(block_input, grid_size) - block_input
        return torch.cat([prefix + update.mean(1, keepdim=True), patches + update], 1)

    def _apply_block(self, patches: Tensor, grid_size: Sequence[int]) -> Tensor:
        return flatten_to_tokens(self.block(unflatten_to_map(patches, grid_size)))

    def _get_axis_names(self) -> str:
        return "H, W" if self.block.spatial_dims == 2 else "D, H, W"

    def _check_grid(self, tokens: Tensor) -> None:
        dim, is_grid = self.block.dim, tokens.ndim == self.block.spatial_dims + 2
        if self.prefix_token_count or not is_grid or tokens.shape[-1] != dim:
            grid = "" if self.prefix_token_count else f" or (B, {self._get_axis_names()}, {dim})"
            raise InputError(
                f"TokenAdapter expected shape (B, tokens, {dim}){grid}, "
                f"but got {tuple(tokens.shape)}."
            )

    def _check_sequence(self, tokens: Tensor, grid_size: Sequence[int] | None) -> Sequence[int]:
        if not isinstance(grid_size, Sequence) or len(grid_size) != self.block.spatial_dims:
            raise InputError(
                f"TokenAdapter expected grid_size=({self._get_axis_names()}) for a sequence of "
                f"shape {tuple(tokens.shape)}, but got grid_size={grid_size}."
            )
        token_count = self.prefix_token_count + math.prod(grid_size)
        if tokens.shape[1] != token_count or tokens.shape[2] != self.block.dim:
            raise InputError(
                f"TokenAdapter expected shape (B, {token_count}, {self.block.dim}) for "
                f"grid_size={tuple(grid_size)} and prefix_token_count={self.prefix_token_count}, "
                f"but got {tuple(tokens.shape)}. Every patch must be present, so patch dropout "
                "and token masking must be off."
            )
        return grid_size


class GridSizeTracker:
    """A forward hook for a tokenizer, which records the grid size of its latest input.

    A vision transformer passes only a sequence to its blocks, whose length does not determine the
    grid. Unlike a closure, this hook is copied and pickled together with its model.

    Args:
        compute_grid_size: Called with the tokenizer, its input and its output.
    """

    def __init__(self, compute_grid_size: Callable[[Any, Tensor, Tensor], Sequence[int]]) -> None:
        self.compute_grid_size = compute_grid_size
        self.grid_size: tuple[int, ...] = ()

    def __call__(self, tokenizer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Record the grid size."""
        self.grid_size = tuple(self.compute_grid_size(tokenizer, inputs[0], output))


class VitAdapter(TokenAdapter):
    """Replaces a ViT block of timm, torchvision or MONAI. `tracker` supplies the grid size."""

    def __init__(
        self, block: ConvFormerBlock, tracker: GridSizeTracker, prefix_token_count: int
    ) -> None:
        super().__init__(block, prefix_token_count=prefix_token_count)
        self.tracker = tracker

    @override
    def forward(  # type: ignore[override]
        self, tokens: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        if attn_mask is not None or is_causal:
            raise InputError(
                "A converted block expected attn_mask=None and is_causal=False: its convolutions "
                "mix adjacent tokens, so it cannot apply an attention mask."
            )
        return super().forward(tokens, self.tracker.grid_size)


class SwinAdapter(TokenAdapter):
    """Replaces a Swin block of timm or MONAI. The Gaussian window replaces the shifted windows."""

    @override
    def forward(self, tokens: Tensor, mask_matrix: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return super().forward(tokens)

    def set_input_size(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. timm calls this on every block, and this one accepts any grid size."""


class SegformerAdapter(TokenAdapter):
    """Replaces a SegFormer layer. Before transformers 5, the layer's output is a tuple."""

    def __init__(self, block: ConvFormerBlock, returns_tuple: bool) -> None:
        super().__init__(block)
        self.returns_tuple = returns_tuple

    @override
    def forward(  # type: ignore[override]
        self, tokens: Tensor, height: int, width: int, *args: Any, **kwargs: Any
    ) -> Tensor | tuple[Tensor, None]:
        tokens = super().forward(tokens, (height, width))
        return (tokens, None) if self.returns_tuple else tokens
