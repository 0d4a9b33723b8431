"""Forward passes that only run hooks, and leave the model's state unchanged."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from convformer.errors import InputError, summarize_exception

EXPECTED_BATCH = "a tensor of shape (B, C, H, W) or (B, C, D, H, W)"
TRANSFORMERS_HOOK_FLAG = "_output_capturing_hooks_installed"


def check_batch(batch: object, argument_name: str) -> None:
    """Raise `InputError`, naming the argument, unless `batch` is a batch of images or volumes."""
    if not isinstance(batch, Tensor):
        raise InputError(
            f"{argument_name} has type {type(batch).__name__}, expected {EXPECTED_BATCH}."
        )
    if batch.ndim not in (4, 5) or not batch.numel():
        raise InputError(
            f"{argument_name} has shape {tuple(batch.shape)}, expected {EXPECTED_BATCH}."
        )


@torch.no_grad()
def trace_model(model: nn.Module, batch: Tensor, argument_name: str) -> None:
    """Call `model(batch)` eagerly and in evaluation mode.

    Raises:
        InputError: If the model rejects `batch`. The message calls it `argument_name`.
    """
    # Compiled code ignores hooks that were added later. Importing Dynamo would take seconds.
    may_be_compiled = "torch._dynamo" in sys.modules
    eager_mode = torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext()
    try:
        with eager_mode, _use_evaluation_mode(model), _discard_transformers_hooks(model):
            model(batch)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{type(model).__name__} failed on {argument_name} of shape {tuple(batch.shape)} "
            f"({batch.dtype}, {batch.device}). Expected the model's only argument, with the size, "
            f"dtype and device that it accepts. Cause: {summarize_exception(error)}"
        ) from error


@contextmanager
def _use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Clear each `training` flag temporarily. An overridden `eval` might change the weights."""
    training_modules = [module for module in model.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


@contextmanager
def _discard_transformers_hooks(model: nn.Module) -> Iterator[None]:
    """Remove the hooks that transformers 5 installs on a first call. They prevent pickling."""
    hook_ids = {module: set(module._forward_hooks) for module in model.modules()}
    unflagged_modules = [x for x in model.modules() if TRANSFORMERS_HOOK_FLAG not in vars(x)]
    try:
        yield
    finally:
        for network in unflagged_modules:
            if vars(network).pop(TRANSFORMERS_HOOK_FLAG, False):
                for module in network.modules():
                    for hook_id in module._forward_hooks.keys() - hook_ids[module]:
                        del module._forward_hooks[hook_id]
