"""The attention maps of one layer, with the position of each query and key."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

MIN_SAMPLED_QUERIES = 16


@dataclass(frozen=True)
class AttentionMaps:
    """The attention of one layer on one image, on the CPU. Global attention has a single window.

    The queries are the patch tokens, or a fixed random sample of them if the maps are large. The
    keys include any prefix tokens. Positions are the centres of patches, in image pixels and in
    the image's axis order. They are NaN for prefix tokens, and for the padding of a window.

    Attributes:
        weights: Shape (windows, heads, queries, keys), in float32.
        query_positions_px: Shape (windows, queries, axes).
        key_positions_px: Shape (windows, keys, axes).
        query_indices: Indices into the patch tokens, shape (windows, queries); -1 for padding.
        key_indices: Indices into all keys of the image, shape (windows, keys); -1 for padding.
        query_counts: The number of queries before sampling, without padding, shape (windows,).
        grid_size: The size of the token grid. For Patcher, that of one window.
    """

    weights: Tensor
    query_positions_px: Tensor
    key_positions_px: Tensor
    query_indices: Tensor
    key_indices: Tensor
    query_counts: Tensor
    grid_size: tuple[int, ...]

    def expand_rows(self, token_indices: Tensor) -> Tensor:
        """Return the weights of these queries on all keys, shape (heads, queries, all keys).

        `token_indices` must occur in `query_indices`. Keys outside a query's window have weight 0,
        and padding keys are omitted.
        """
        sorted_indices, order = self.query_indices.flatten().sort()
        flat_indices = order[torch.searchsorted(sorted_indices, token_indices)]
        windows, queries = torch.unravel_index(flat_indices, self.query_indices.shape)
        rows = self.weights[windows, :, queries].transpose(0, 1)
        columns = (self.key_indices[windows] + 1).expand_as(rows)  # column 0 collects the padding
        expanded = rows.new_zeros(*rows.shape[:2], int(self.key_indices.max()) + 2)
        return expanded.scatter_add_(2, columns, rows)[..., 1:]


def sample_indices(count: int, elements_per_index: int, max_elements: int) -> Tensor:
    """Return `range(count)`, or a sorted random subset that fits `max_elements`.

    Equal arguments give the same subset, so consecutive layers share their queries. Evenly spaced
    indices would correlate with the rows of the grid.
    """
    sample_size = max(MIN_SAMPLED_QUERIES, max_elements // elements_per_index)
    permutation = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return permutation[:sample_size].sort().values


def compute_positions(size: Sequence[int], stride: int = 1, offset: float = 0.0) -> Tensor:
    """Return the row-major positions (N, axes) of every `stride`-th token, in grid steps.

    The centre of the first token of the grid is at 0.5, and `offset` is added to each position.
    """
    axes = [torch.arange(length // stride) * stride + offset + 0.5 for length in size]
    return torch.cartesian_prod(*axes).view(-1, len(size)).float()


def gather_positions(positions: Tensor, indices: Tensor) -> Tensor:
    """Return `positions[indices]`, with NaN where an index is negative."""
    return positions[indices.clamp(min=0)].masked_fill(indices[..., None] < 0, math.nan)
