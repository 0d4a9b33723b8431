import copy
import math

import pytest
import torch
from gradient_checks import assert_output_and_gradients_match
from helpers import compute_output_and_gradients, compute_relative_error
from torch import nn

from convformer.ops.batch_norm import apply_batch_norm


def apply_activation(x, clamp_max):
    return x if clamp_max is None else x.clamp(0, clamp_max)


@pytest.mark.parametrize("clamp_max", [None, math.inf, 1.5])
@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (3, 12, 5, 7), (2, 600, 1, 3), (4, 1, 4, 4)])
def test_fused_batch_norm_matches_pytorch(shape, clamp_max):
    fused_bn, reference_bn = (nn.BatchNorm2d(shape[1]).double() for _ in range(2))

    def apply_fused(x, weight, bias):
        fused_bn._parameters |= {"weight": weight, "bias": bias}
        x = (x + 50).contiguous(memory_format=torch.channels_last)
        return apply_batch_norm(fused_bn, x, clamp_max)

    def apply_reference(x, weight, bias):
        y = torch.func.functional_call(reference_bn, {"weight": weight, "bias": bias}, x + 50)
        return apply_activation(y, clamp_max)

    assert_output_and_gradients_match(apply_fused, apply_reference, [shape, shape[1:2], shape[1:2]])
    torch.testing.assert_close(list(fused_bn.buffers()), list(reference_bn.buffers()))


@pytest.mark.parametrize("clamp_max", [None, math.inf])
def test_fused_batch_norm_in_bfloat16_matches_float32(clamp_max):
    fused_bn = nn.BatchNorm2d(12)
    nn.init.uniform_(fused_bn.weight, 0.5, 1.5)
    nn.init.normal_(fused_bn.bias, std=0.5)
    reference_bn = copy.deepcopy(fused_bn)
    fused_bn.register_forward_pre_hook(lambda *_: pytest.fail("the fused kernel was not used"))
    images = (torch.randn(4, 12, 16, 16) + 3).to(torch.bfloat16, memory_format=torch.channels_last)

    actual = compute_output_and_gradients(
        lambda x: apply_batch_norm(fused_bn, x, clamp_max),
        [images.clone().requires_grad_()],
        fused_bn.parameters(),
    )
    expected = compute_output_and_gradients(
        lambda x: apply_activation(reference_bn(x), clamp_max),
        [images.float().requires_grad_()],
        reference_bn.parameters(),
    )

    assert [x.dtype for x in actual] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert max(map(compute_relative_error, actual, expected)) < torch.finfo(torch.bfloat16).eps
    # The running statistics keep float32 precision.
    torch.testing.assert_close(list(fused_bn.buffers()), list(reference_bn.buffers()))
