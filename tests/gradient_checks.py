"""Comparison of an optimized kernel with its reference implementation."""

import torch
from helpers import compute_relative_error


def assert_output_and_gradients_match(
    kernel, reference, input_shapes, dtype=torch.float64, tolerance=1e-10
):
    """Assert that the output and all input gradients agree on random inputs.

    `tolerance` bounds the relative L2 error of each tensor.
    """
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in input_shapes]
    outputs = kernel(*inputs), reference(*inputs)
    grad_output = torch.randn_like(outputs[1])
    actual, expected = ([y, *torch.autograd.grad(y, inputs, grad_output)] for y in outputs)
    assert [x.shape for x in actual] == [x.shape for x in expected]
    assert max(map(compute_relative_error, actual, expected)) < tolerance
