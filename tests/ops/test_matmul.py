import itertools

import pytest
import torch
from gradient_checks import assert_output_and_gradients_match
from helpers import compute_relative_error
from torch.nn import functional as F

from convformer.ops import matmul


@pytest.fixture(autouse=True)
def _force_onednn(monkeypatch):
    monkeypatch.setattr(matmul, "MIN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: True)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(("in_features", "out_features"), [(5, 9), (9, 5)])
def test_onednn_linear_matches_pytorch(in_features, out_features, has_bias):
    shapes = [(2, 7, in_features), (out_features, in_features)]
    if has_bias:
        shapes.append((out_features,))
    assert_output_and_gradients_match(matmul.apply_linear, F.linear, shapes, torch.float32, 1e-6)


@pytest.mark.parametrize("batch_shape", [(), (1,), (3,), (2, 3)])
def test_onednn_matmul_accepts_any_strides(batch_shape):
    matrices = torch.randn(*batch_shape, 12, 12)
    views = [matrices[..., :6, :6].contiguous(), matrices[..., ::2, ::2], matrices.mT[..., :6, :6]]
    for left, right in itertools.product([*views, views[0].mT], repeat=2):
        expected = left.double() @ right.double()
        assert compute_relative_error(matmul.multiply_matrices(left, right), expected) < 1e-6
