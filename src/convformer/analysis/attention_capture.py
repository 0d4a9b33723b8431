"""Capture attention maps from any model with forward hooks. Training does not store them."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from convformer.analysis.attention_tracing import find_rule_blocks
from convformer.models.attention import Grid
from convformer.models.layers import flatten_to_tokens
from convformer.models.seam import Backbone


@dataclass(frozen=True)
class AttentionCapture:
    """The attention of one block on one image. Global attention has a single window.

    Attributes:
        maps: Attention weights, shape (windows, heads, queries, keys). Windows are row-major.
        tokens: The block's output, shape (windows, queries, channels).
        grid: The positions of the queries and keys within a window.
        core_px: Height and width of a window without its margin, in image pixels.
        margin_px: Context on each side of a window, in image pixels.
    """

    maps: Tensor
    tokens: Tensor
    grid: Grid
    core_px: float
    margin_px: float

    @property
    def query_spacing_px(self) -> float:
        """The distance between adjacent queries, in image pixels."""
        return (self.core_px + 2 * self.margin_px) / self.grid.width

    def find_window_index(self, row: float, column: float) -> int:
        """Return the index in `maps` of the window whose core contains this image position."""
        windows_per_row = math.isqrt(len(self.maps))
        return int(row // self.core_px) * windows_per_row + int(column // self.core_px)

    def get_query_weights(
        self, row: float, column: float
    ) -> tuple[Tensor, tuple[float, float, float, float]]:
        """Return the attention weights of the query at an image position.

        Args:
            row: Vertical position, in image pixels.
            column: Horizontal position, in image pixels.

        Returns:
            The weights, shape (heads, key rows, key columns), and their extent in image pixels
            as (left, right, bottom, top).
        """
        top = row - row % self.core_px - self.margin_px
        left = column - column % self.core_px - self.margin_px
        query_row = int((row - top) // self.query_spacing_px)
        query_column = int((column - left) // self.query_spacing_px)
        query_index = query_row * self.grid.width + query_column
        weights = self.maps[self.find_window_index(row, column), :, query_index]
        window_px = self.grid.width * self.query_spacing_px
        key_shape = (self.grid.height // self.grid.key_stride, -1)
        return weights.unflatten(1, key_shape), (left, left + window_px, top + window_px, top)


@torch.no_grad()
def capture_attention(
    model: Backbone, image: Tensor, callback: Callable[[AttentionCapture], None]
) -> None:
    """Run a model on one image, and pass the attention of each block to `callback`.

    Captures are not collected in a list, because one block's maps can take 30 MB.

    Args:
        model: A model in evaluation mode.
        image: Shape (channels, S, S).
        callback: Called once for each block, in execution order.
    """
    pending_maps: list[tuple[Tensor, Grid]] = []

    def record_maps(rule: Any, inputs: tuple[Any, ...]) -> None:
        query, key, _, grid = inputs
        pending_maps.append((rule.weights(query, key, grid), grid))

    def emit_capture(block: nn.Module, inputs: Any, output: Tensor) -> None:
        maps, grid = pending_maps.pop()
        core_px = image.shape[-1] / math.isqrt(len(maps))
        tokens = flatten_to_tokens(output) if output.ndim == 4 else output
        callback(AttentionCapture(maps, tokens, grid, core_px, core_px * model.window_margin))

    with ExitStack() as hooks:
        for _, block, rule in find_rule_blocks(model):
            hooks.enter_context(rule.register_forward_pre_hook(record_maps))
            hooks.enter_context(block.register_forward_hook(emit_capture))
        model(image[None])
