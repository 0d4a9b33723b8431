"""Muon."""

import pytest
import torch
from helpers import (
    compute_relative_error,
)

from convformer.training.muon import Muon, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(24, 200), (200, 24), (32, 32)])
@pytest.mark.parametrize("size", [1e-8, 1.0, 1e4])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_values(shape, size):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    (actual,) = orthogonalize_matrices(
        size * left * torch.logspace(0, -2, min(shape)) @ right[None]
    )
    core = left.T @ actual @ right.T
    assert ((core.diag() > 0.65) & (core.diag() < 1.25)).all()
    assert torch.allclose(core, core.diag().diag(), atol=0.02)


@pytest.mark.parametrize("gradient", [torch.zeros(128, 1152), torch.ones(128, 1152)])
def test_low_rank_gradient_gives_bounded_update(gradient):
    assert torch.linalg.matrix_norm(orthogonalize_matrices(gradient[None]), 2) < 1.25


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_matches_pytorch_on_flattened_convolution(layout):
    actual = torch.randn(20, 18, 3, 3).to(memory_format=layout)
    start, expected = actual.flatten(1).clone(), actual.flatten(1).clone()
    reference = torch.optim.Muon([expected], 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    muon = Muon([actual], 0.1, weight_decay=0.1)
    for _ in range(3):
        actual.grad = torch.randn_like(actual)
        expected.grad = actual.grad.flatten(1).clone()
        muon.step()
        reference.step()
    assert (
        compute_relative_error(actual.flatten(1) - start, expected - start) < 0.03
    )  # expected is in bfloat16


def test_batched_muon_matches_one_optimizer_per_weight():
    shapes = [(20, 18, 3, 3), (256, 24), (20, 18, 3, 3), (256, 24), (24, 256)]
    batched = [torch.randn(shape) for shape in shapes]
    separate = [weight.clone() for weight in batched]
    optimizers = [Muon(weights, 0.1, 0.1) for weights in [batched, *([w] for w in separate)]]
    for _ in range(3):
        for index, (first, second) in enumerate(zip(batched, separate, strict=True)):
            first.grad = second.grad = 10.0**index * torch.randn_like(first)
        for optimizer in optimizers:
            optimizer.step()
    assert max(map(compute_relative_error, batched, separate)) < 1e-4
