import pytest
import torch
from gradient_checks import assert_output_and_gradients_match
from helpers import DEVICES
from torch.nn import functional as F

from convformer.ops.convolution import _DepthwiseConvolution


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_depthwise_convolution_matches_pytorch(is_compiled, device):
    def apply_convolution(x, weight):
        return _DepthwiseConvolution.apply(x.to(device), weight.to(device)).cpu()

    assert_output_and_gradients_match(
        torch.compile(apply_convolution, backend="aot_eager", fullgraph=True)
        if is_compiled
        else apply_convolution,
        lambda x, weight: F.conv2d(x, weight, padding=1, groups=6),
        [(2, 6, 9, 7), (6, 1, 3, 3)],
    )
