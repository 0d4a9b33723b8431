import pytest
import torch

from convformer.ops.dropout import apply_dropout


def test_dropout_zeroes_expected_fraction_and_preserves_mean():
    x = torch.ones(401, 499, requires_grad=True)
    y = apply_dropout(x, 0.1)
    y.sum().backward()
    assert (y == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert y.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    assert torch.equal(x.grad, y)
    assert not torch.equal(apply_dropout(x, 0.1), y)
