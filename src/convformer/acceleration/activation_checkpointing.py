"""Recomputing activations in the backward pass, without a second update of BatchNorm."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Result = TypeVar("Result")

MAX_SAVED_ELEMENTS = 2**22  # tensors up to this size are not worth recomputing


class CheckpointingModule(nn.Module):
    """A module that can recompute parts of its forward pass. They must not draw random numbers."""

    recompute = False

    def checkpoint_activations(
        self, function: Callable[..., Result], *inputs: Tensor, element_count: int
    ) -> Result:
        """Call `function(*inputs)`, and with `recompute` save only the inputs for backward.

        `element_count` is the size of the function's largest tensor. A matrix product that ends
        the function is not repeated.
        """
        if not (self.recompute and element_count > MAX_SAVED_ELEMENTS and torch.is_grad_enabled()):
            return function(*inputs)
        if torch.compiler.is_compiling():  # a compiled graph updates the buffers only once
            return checkpoint(function, *inputs, use_reentrant=False)
        return checkpoint(
            function,
            *inputs,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), preserve_buffers(self)),
        )


@contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Within this context, `model` updates temporary copies of its buffers."""
    originals = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    for module, name, buffer in originals:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)


def measure_saved_bytes(forward: Callable[[], object]) -> int:
    """An upper bound on the bytes that `forward` saves for backward. Nothing is really saved."""
    sizes: list[int] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
        forward()
    return sum(sizes)
