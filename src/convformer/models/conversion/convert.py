"""`convert_model`: ConvFormer blocks in place of a network's transformer blocks."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from convformer.errors import InputError, suggest_nearest
from convformer.models.conversion.adapters import TokenAdapter
from convformer.models.conversion.architectures import (
    SUPPORTED_NETWORKS,
    SourceBlock,
    find_source_blocks,
)
from convformer.models.conversion.tracing import check_batch, trace_model
from convformer.models.fixes.convformer import ConvFormerBlock

Model = TypeVar("Model", bound=nn.Module)

BLOCK_OPTIONS = sorted(
    inspect.signature(ConvFormerBlock).parameters.keys() - {"dim", "spatial_dims"}
)


class _BlockCall(NamedTuple):
    dim: int
    spatial_dims: int
    returns_tuple: bool


def convert_model(model: Model, example_input: Tensor, **block_options: Any) -> Model:
    """Replace the transformer blocks of a network by new `ConvFormerBlock`s, in place.

    Each new block has the channels, heads, FFN width, device, dtype and train/eval mode of the
    block that it replaces, and random weights. All other modules and weights are kept.

    Args:
        model: A module that is or contains one of `SUPPORTED_NETWORKS`.
        example_input: A batch that `model` accepts, (B, C, H, W) or (B, C, D, H, W). The converted
            model accepts every size that the original does.
        **block_options: Passed to each `ConvFormerBlock`, such as `alpha` or `projection`.

    Returns:
        `model`.

    Raises:
        InputError: If the model has no supported block, if it rejects `example_input`, or if an
            option is invalid. The model is then unchanged.
    """
    check_batch(example_input, "example_input")
    if option := min(block_options.keys() - BLOCK_OPTIONS, default=None):
        raise InputError(
            f"Unknown block option {option}, expected one of {', '.join(BLOCK_OPTIONS)}."
            + suggest_nearest(option, BLOCK_OPTIONS)
        )
    with ExitStack() as rollback:
        sources = find_source_blocks(model, rollback)
        if not sources:
            raise InputError(_describe_missing_blocks(model))
        calls = _trace_block_calls(model, example_input, sources)
        adapters = {
            source.module: _build_adapter(source, calls[source], block_options)
            for source in sources
        }
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module in adapters:
                model.set_submodule(name, adapters[module])
                rollback.callback(model.set_submodule, name, module)
        trace_model(model, example_input, "example_input")
        rollback.pop_all()
    return model


def _describe_missing_blocks(model: nn.Module) -> str:
    if any(isinstance(module, ConvFormerBlock) for module in model.modules()):
        return f"{type(model).__name__} is already converted: it has only ConvFormer blocks."
    return (
        f"{type(model).__name__} has no supported transformer block. Expected one of "
        f"{SUPPORTED_NETWORKS}. In any other network, replace each block by "
        "TokenAdapter(ConvFormerBlock(dim, heads), grid_size, prefix_token_count)."
    )


def _trace_block_calls(
    model: nn.Module, example_input: Tensor, sources: Sequence[SourceBlock]
) -> dict[SourceBlock, _BlockCall]:
    calls = {}

    def record_call(
        source: SourceBlock, module: nn.Module, inputs: tuple[Any, ...], output: Any
    ) -> None:
        spatial_dims = len(source.get_grid_size(inputs))
        calls[source] = _BlockCall(inputs[0].shape[-1], spatial_dims, isinstance(output, tuple))

    with ExitStack() as hooks:
        for source in sources:
            hooks.enter_context(source.module.register_forward_hook(partial(record_call, source)))
        trace_model(model, example_input, "example_input")
    if unused_names := [source.name for source in sources if source not in calls]:
        raise InputError(
            f"example_input did not reach {', '.join(unused_names)}, expected it to reach every "
            "transformer block. Delete the unused blocks, or convert their network separately."
        )
    return calls


def _build_adapter(
    source: SourceBlock, call: _BlockCall, block_options: dict[str, Any]
) -> TokenAdapter:
    options = source.get_block_options() | block_options
    block = ConvFormerBlock(call.dim, spatial_dims=call.spatial_dims, **options)
    parameter = next(source.module.parameters())
    adapter = source.build_adapter(block, call.returns_tuple)
    return adapter.to(parameter.device, parameter.dtype).train(source.module.training)
