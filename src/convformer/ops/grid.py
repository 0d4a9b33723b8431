"""The positions of queries and keys."""

from typing import NamedTuple

import torch
from torch import Tensor


class Grid(NamedTuple):
    """A row-major token grid. Along each axis, query i is at i and key j at stride·j + offset.

    With `depth` greater than 1, the grid is 3D, and depth is its leading axis.
    """

    height: int
    width: int
    key_stride: int = 1
    key_offset: float = 0.0
    depth: int = 1

    @property
    def axis_lengths(self) -> tuple[int, ...]:
        """The number of queries along each axis: (height, width) or (depth, height, width)."""
        plane = (self.height, self.width)
        return (self.depth, *plane) if self.depth > 1 else plane

    def compute_offsets(self, like: Tensor) -> list[Tensor]:
        """Query minus key position, (queries, keys), along each axis."""
        offsets = []
        for length in self.axis_lengths:
            queries = torch.arange(length, dtype=like.dtype, device=like.device)
            keys = queries[: length // self.key_stride] * self.key_stride + self.key_offset
            offsets.append(queries[:, None] - keys)
        return offsets
