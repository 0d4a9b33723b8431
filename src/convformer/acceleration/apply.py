"""Substituting optimized modules into a plain model."""

from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from convformer.acceleration import fixes, layers
from convformer.acceleration.activation_checkpointing import CheckpointingModule
from convformer.models.attention import AttentionRule, SoftmaxAttention
from convformer.models.fixes.convformer import ConvFormerBlock, WindowedCosine
from convformer.models.fixes.reattention import Reattention
from convformer.models.fixes.refiner import Refiner
from convformer.models.layers import Conv, ConvBn, ConvBnRelu, PoolingStem

Model = TypeVar("Model", bound=nn.Module)

# Only these exact types are replaced, so a user's subclass keeps its own `forward`.
OPTIMIZED_TYPES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: layers.FastLinear,
    nn.Dropout: layers.FastDropout,
    Conv: layers.FastConv,
    ConvBn: layers.FastConvBn,
    ConvBnRelu: layers.FastConvBnRelu,
    PoolingStem: layers.FastPoolingStem,
    SoftmaxAttention: fixes.FastSoftmaxAttention,
    ConvFormerBlock: fixes.FastConvFormerBlock,
    Reattention: fixes.FastReattention,
    Refiner: fixes.FastRefiner,
}
TRUSTED_PACKAGES = ("convformer", "timm", "torch")


@dataclass(frozen=True, kw_only=True)
class AccelerationOptions:
    """The optional parts of `apply_acceleration`.

    Attributes:
        triton: Let CSA use its fused kernel on the GPUs that support it.
        compile: Compile each transformer block with `torch.compile`, on its first call.
        recompute: Recompute large activations in the backward pass, to save memory.
    """

    triton: bool = True
    compile: bool = False
    recompute: bool = False


def apply_acceleration(model: Model, options: AccelerationOptions | None = None) -> Model:
    """Replace the model's layers by optimized subclasses, in place.

    The parameters and the `state_dict` keys stay the same, and so do the results, up to rounding.
    Afterwards only first derivatives are defined, and hooks on a layer that was fused into its
    parent no longer fire.

    Args:
        model: Any module. It runs fastest in the channels-last memory format.
        options: Defaults to `AccelerationOptions()`.

    Returns:
        `model`.
    """
    options = options or AccelerationOptions()
    for module in model.modules():
        module.__class__ = OPTIMIZED_TYPES.get(type(module), type(module))
        if isinstance(module, CheckpointingModule):
            module.recompute = options.recompute
        if isinstance(module, WindowedCosine):
            module.allow_triton = options.triton
    if options.compile:
        for region in find_compilation_regions(model):
            region.compile(dynamic=False)
    return model


def remove_compilation(model: nn.Module) -> None:
    """Undo `AccelerationOptions.compile`. PyTorch has no public inverse of `Module.compile`."""
    for region in find_compilation_regions(model):
        region._compiled_call_impl = None


def find_compilation_regions(model: nn.Module) -> list[nn.Module]:
    """The transformer blocks and pooling stems; for a model with neither, the model itself.

    Equal blocks share one compiled graph, so compilation time does not grow with the depth.
    """
    regions = [
        module
        for module in model.modules()
        if isinstance(module, PoolingStem)
        or any(isinstance(child, AttentionRule) for child in module.children())
    ]
    return regions or [model]


def find_plugin_layer(*roots: nn.Module) -> str | None:
    """The class name of the first submodule that is defined outside `TRUSTED_PACKAGES`.

    Such a layer might branch in Python, and a CUDA graph would always replay the first branch.
    """
    layer_types = (type(module) for root in roots for module in root.modules())
    names = (t.__name__ for t in layer_types if t.__module__.split(".")[0] not in TRUSTED_PACKAGES)
    return next(names, None)
