"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1.

PyTorch's own takes no convolutions, and computes in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from convformer.ops.dispatch import get_tile_element_count
from convformer.ops.matmul import multiply_matrices

MOMENTUM = 0.95
QUINTIC = (3.4445, -4.775, 2.0315)  # five iterations of ax + bx³ + cx⁵ map 0.002–1 to 0.68–1.2
ITERATION_COUNT = 5
MAX_ROWS = 128  # the cost grows with their square, so a taller weight is split into equal parts
ADAM_RMS = 0.2  # of a typical Adam update, so that both can share a learning rate


def orthogonalize_matrices(matrices: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """Approximately `scale`·UVᵀ for each USVᵀ of a batch.

    The Newton-Schulz iteration runs on the smaller Gram matrix. That squares the condition number,
    so it needs float32 products: TF32 is not enough.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    a, b, c = QUINTIC
    gram = multiply_matrices(wide, wide.mT)
    squared_norm = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-30
    gram /= squared_norm
    factors = []
    for remaining in reversed(range(ITERATION_COUNT)):
        factor = multiply_matrices(gram, gram).mul_(c).add_(gram, alpha=b)
        factor.diagonal(0, 1, 2).add_(a)
        factors.append(factor)
        if remaining:
            gram = multiply_matrices(multiply_matrices(factor, gram), factor)
    transform = reduce(multiply_matrices, reversed(factors)) * (squared_norm.rsqrt() * scale)
    return multiply_matrices(*((matrices, transform.mT) if is_tall else (transform, matrices)))


class Muon(torch.optim.Optimizer):
    """With Nesterov momentum and decoupled weight decay. Equal shapes are updated as one batch."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every weight that has a gradient."""
        (group,) = self.param_groups
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)
        for weights in weights_by_shape.values():
            batch_size = max(1, get_tile_element_count(weights[0]) // weights[0].numel())
            for start in range(0, len(weights), batch_size):
                self._update_batch(weights[start : start + batch_size], group)

    def _update_batch(self, weights: list[Any], group: dict[str, Any]) -> None:
        updates = weights[0].new_empty(len(weights), len(weights[0]), weights[0][0].numel())
        for weight, update in zip(weights, updates, strict=True):
            # One row for each output channel, which is a view of a channels-last gradient.
            gradient, state = weight.grad.movedim(1, -1).flatten(1), self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(gradient)
            momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
            torch.lerp(gradient, momentum, MOMENTUM, out=update)
        row_count = next(rows for rows in range(MAX_ROWS, 0, -1) if updates.shape[1] % rows == 0)
        parts = updates.view(-1, row_count, updates.shape[2])
        rate = group["lr"] * ADAM_RMS * max(parts.shape[1:]) ** 0.5
        steps = orthogonalize_matrices(parts, -rate).view(-1, *weights[0].movedim(1, -1).shape)
        decay = steps.new_ones(()) - group["lr"] * group["weight_decay"]
        for weight, step in zip(weights, steps, strict=True):
            torch.addcmul(step.movedim(-1, 1), weight, decay, out=weight)
