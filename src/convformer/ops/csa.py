"""CSA as the custom operator `convformer::csa`, in memory linear in the token count.

The operator is opaque to `torch.compile`. It runs the fused Triton kernel on 2D grids where that
is supported, the separable kernel on large 3D grids, and the tiled kernel elsewhere. See
`csa_formula` for the shapes.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from convformer.ops.csa_formula import allocate_like_tokens, compute_csa_weights
from convformer.ops.dispatch import (
    disable_autocast,
    find_triton_problem,
    requires_standard_operators,
)
from convformer.ops.grid import Grid

MAX_FUSED_HEAD_DIM = 128  # larger tiles exceed the shared memory of consumer GPUs
SEPARABLE_TOKENS_PER_CHANNEL = 64  # below this ratio of tokens to head_dim, tiles are faster

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor widths, SymInt height, SymInt width, "
    "SymInt key_stride, float key_offset, SymInt depth, bool normalize, bool allow_triton"
)


def apply_csa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    widths: Tensor,
    grid: Grid,
    normalize: bool = True,
    allow_triton: bool = True,
) -> Tensor:
    """Compute `compute_csa_weights(query, key, widths, grid, normalize) @ value`.

    Only first derivatives are defined.
    """
    if requires_standard_operators(query):
        return compute_csa_weights(query, key, widths, grid, normalize) @ value
    query, key = query.to(value.dtype), key.to(value.dtype)
    return torch.ops.convformer.csa(query, key, value, widths, *grid, normalize, allow_triton)


def _select_kernel(tokens: Tensor, grid: Grid, allow_triton: bool) -> str:
    token_count, head_dim = tokens.shape[2:]
    if grid.depth > 1:
        return "separable" if token_count >= SEPARABLE_TOKENS_PER_CHANNEL * head_dim else "tiled"
    use_triton = (
        allow_triton
        and tokens.dtype != torch.float64
        and head_dim <= MAX_FUSED_HEAD_DIM
        and find_triton_problem(tokens.device) is None
    )
    return "triton" if use_triton else "tiled"


def _run_kernel(function_name: str, *arguments: Any) -> Any:
    *tensors, height, width, key_stride, key_offset, depth, normalize, allow_triton = arguments
    grid = Grid(height, width, key_stride, key_offset, depth)
    kernels = import_module(f"convformer.ops.csa_{_select_kernel(tensors[0], grid, allow_triton)}")
    with disable_autocast(tensors[0]):
        return getattr(kernels, function_name)(*tensors, grid, normalize)


def _allocate_output(query: Tensor, *_: Any) -> Tensor:
    return allocate_like_tokens(query)


def _allocate_gradients(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, widths: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return (*map(allocate_like_tokens, (query, key, value)), torch.empty_like(widths))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


@torch.autograd.function.once_differentiable
def _propagate_gradient(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    gradients = torch.ops.convformer.csa_backward(grad_output, *ctx.saved_tensors, *ctx.options)
    return (*gradients, *(None for _ in ctx.options))


def _define_operator(
    name: str, schema: str, function_name: str, allocate: Callable[..., Any]
) -> None:
    # `torch.library.custom_op` would import Dynamo, which adds seconds to every prediction.
    torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", partial(_run_kernel, function_name))
    torch.library.register_fake(name, allocate)


_define_operator("convformer::csa", f"({_ARGUMENTS}) -> Tensor", "compute_output", _allocate_output)
_define_operator(
    "convformer::csa_backward",
    f"(Tensor grad_output, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    "compute_gradients",
    _allocate_gradients,
)
torch.library.register_autograd("convformer::csa", _propagate_gradient, setup_context=_save_inputs)
