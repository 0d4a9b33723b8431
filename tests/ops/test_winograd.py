import pytest
import torch
from gradient_checks import assert_output_and_gradients_match
from torch.nn import functional as F

from convformer.ops import winograd


@pytest.mark.parametrize("size", [(8, 8), (4, 12), (7, 5), (1, 1), (13, 16)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_winograd_convolution_matches_pytorch(size, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(winograd, "MAX_PIXELS", 150)
    assert_output_and_gradients_match(
        winograd.apply_winograd_convolution,
        lambda x, weight: F.conv2d(x, weight, padding=1),
        [(3, 5, *size), (70, 5, 3, 3)],
        dtype,
        tolerance,
    )
