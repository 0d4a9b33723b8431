"""The transformer blocks of other libraries. They are matched by class name, never imported."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from convformer.errors import InputError
from convformer.models.conversion.adapters import (
    GridSizeTracker,
    SegformerAdapter,
    SwinAdapter,
    TokenAdapter,
    VitAdapter,
)
from convformer.models.fixes.convformer import ConvFormerBlock

SUPPORTED_NETWORKS = (
    "timm's ViT, DeiT and Swin, torchvision's ViT, Hugging Face's SegFormer, and MONAI's ViT, "
    "UNETR and SwinUNETR"
)


class SourceBlock:
    """A transformer block of another library. Subclasses describe one calling convention each.

    Attributes:
        name: The block's name in its model.
        module: The block.
        prefix_token_count: The number of tokens that precede the patches.
    """

    prefix_token_count = 0

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module = name, module

    def get_grid_size(self, inputs: tuple[Any, ...]) -> tuple[int, ...]:
        """Return the size of the token grid in a call with these positional arguments."""
        raise NotImplementedError

    def build_adapter(self, block: ConvFormerBlock, returns_tuple: bool) -> TokenAdapter:
        """Build the module that replaces this block."""
        raise NotImplementedError

    def get_key_stride(self) -> int:
        """Return the factor by which the block downsamples its keys along each axis."""
        return self._find_attribute("sequence_reduction_ratio", "sr_ratio") or 1

    def get_block_options(self) -> dict[str, Any]:
        """Return the `ConvFormerBlock` arguments that give it this block's sizes."""
        mlp = self.module.get_submodule("mlp")
        *_, output_layer = (layer for layer in mlp.modules() if isinstance(layer, nn.Linear))
        heads = self._find_attribute("num_heads", "num_attention_heads")
        return {"heads": heads, "mlp_dim": output_layer.in_features}

    def partition_windows(self, grid: Tensor) -> Tensor | None:
        """Arrange one value per token as (windows, tokens), like the block's attention does.

        Padding tokens have the value -1. The result is None if the attention is global.
        """
        return None

    def _find_attribute(self, *names: str) -> int | None:
        values = (getattr(layer, name, None) for layer in self.module.modules() for name in names)
        return next(filter(None, values), None)


class _VitBlock(SourceBlock):
    def __init__(
        self, name: str, module: nn.Module, tracker: GridSizeTracker, prefix_token_count: int
    ) -> None:
        super().__init__(name, module)
        self.tracker, self.prefix_token_count = tracker, prefix_token_count

    @override
    def get_grid_size(self, inputs: tuple[Any, ...]) -> tuple[int, ...]:
        grid_size, token_count = self.tracker.grid_size, inputs[0].shape[1]
        if token_count != self.prefix_token_count + math.prod(grid_size):
            raise InputError(
                f"Block {self.name} received {token_count} tokens, expected "
                f"{self.prefix_token_count} prefix tokens and a complete grid of size {grid_size}."
            )
        return grid_size

    @override
    def build_adapter(self, block: ConvFormerBlock, returns_tuple: bool) -> TokenAdapter:
        return VitAdapter(block, self.tracker, self.prefix_token_count)


class _SegformerBlock(SourceBlock):
    @override
    def get_grid_size(self, inputs: tuple[Any, ...]) -> tuple[int, ...]:
        return inputs[1:3]

    @override
    def build_adapter(self, block: ConvFormerBlock, returns_tuple: bool) -> TokenAdapter:
        return SegformerAdapter(block, returns_tuple)


class _SwinBlock(SourceBlock):
    module: Any

    @override
    def get_grid_size(self, inputs: tuple[Any, ...]) -> tuple[int, ...]:
        return tuple(inputs[0].shape[1:-1])

    @override
    def build_adapter(self, block: ConvFormerBlock, returns_tuple: bool) -> TokenAdapter:
        return SwinAdapter(block)


class _TimmSwinBlock(_SwinBlock):
    @override
    def partition_windows(self, grid: Tensor) -> Tensor:
        window = self.module.window_size
        return _split_grid(_pad_grid(_shift_grid(grid, self.module.shift_size), window), window)


class _MonaiSwinBlock(_SwinBlock):
    @override
    def partition_windows(self, grid: Tensor) -> Tensor:
        # Unlike timm, MONAI pads before it shifts, and does not shift an axis that fits a window.
        axes = list(zip(grid.shape, self.module.window_size, self.module.shift_size, strict=True))
        window = [min(length, size) for length, size, _ in axes]
        shifts = [shift if length > size else 0 for length, size, shift in axes]
        return _split_grid(_shift_grid(_pad_grid(grid, window), shifts), window)


def _shift_grid(grid: Tensor, shifts: Sequence[int]) -> Tensor:
    return torch.roll(grid, [-shift for shift in shifts], list(range(grid.ndim)))


def _pad_grid(grid: Tensor, window: Sequence[int]) -> Tensor:
    padding = [(0, -length % size) for length, size in zip(grid.shape, window, strict=True)]
    return F.pad(grid, [amount for pair in padding[::-1] for amount in pair], value=-1)


def _split_grid(grid: Tensor, window: Sequence[int]) -> Tensor:
    for axis, size in enumerate(window):
        grid = grid.unfold(axis, size, size)
    return grid.reshape(-1, math.prod(window))


def _compute_timm_grid_size(tokenizer: Any, images: Tensor, tokens: Tensor) -> Sequence[int]:
    return tokens.shape[1:3] if tokens.ndim == 4 else tokenizer.dynamic_feat_size(images.shape[2:])


def _compute_torchvision_grid_size(tokenizer: Any, images: Tensor, grid: Tensor) -> Sequence[int]:
    return grid.shape[2:]


def _compute_monai_grid_size(tokenizer: Any, images: Tensor, tokens: Tensor) -> Sequence[int]:
    projection = tokenizer.patch_embeddings
    is_conv = tokenizer.proj_type == "conv"
    patch_size = projection.stride if is_conv else projection[0].axes_lengths.values()
    return [length // size for length, size in zip(images.shape[2:], patch_size, strict=True)]


class _VitNetwork(NamedTuple):
    block_types: tuple[str, ...]
    tokenizer_name: str
    compute_grid_size: Callable[[Any, Tensor, Tensor], Sequence[int]]
    count_prefix_tokens: Callable[[Any], int]


# ViT blocks are converted only inside these networks, which define the order of the tokens.
_VIT_NETWORKS = {
    "timm.vision_transformer.VisionTransformer": _VitNetwork(
        ("timm.vision_transformer.Block", "timm.vision_transformer.ResPostBlock"),
        "patch_embed",
        _compute_timm_grid_size,
        lambda network: network.num_prefix_tokens,
    ),
    "torchvision.vision_transformer.VisionTransformer": _VitNetwork(
        ("torchvision.vision_transformer.EncoderBlock",),
        "conv_proj",
        _compute_torchvision_grid_size,
        lambda network: 1,
    ),
    "monai.vit.ViT": _VitNetwork(
        ("monai.transformerblock.TransformerBlock",),
        "patch_embedding",
        _compute_monai_grid_size,
        lambda network: int(hasattr(network, "cls_token")),
    ),
}
# The arguments of these blocks determine the grid, so they are converted inside any network.
_STANDALONE_BLOCKS = {
    "timm.swin_transformer.SwinTransformerBlock": _TimmSwinBlock,
    "monai.swin_unetr.SwinTransformerBlock": _MonaiSwinBlock,
    "transformers.modeling_segformer.SegformerLayer": _SegformerBlock,
}


def _format_type_name(module_type: type) -> str:
    """Return "package.file.Class", which does not depend on the subpackages in between."""
    path = module_type.__module__.split(".")
    return f"{path[0]}.{path[-1]}.{module_type.__name__}"


def _get_forward_type_name(module: nn.Module) -> str:
    """Name the class that defines `forward`. A subclass that overrides it is another block."""
    return next(_format_type_name(base) for base in type(module).__mro__ if "forward" in vars(base))


def find_source_blocks(model: nn.Module, hooks: ExitStack) -> list[SourceBlock]:
    """Find the blocks of `SUPPORTED_NETWORKS` among the submodules of `model`.

    Args:
        model: Any module.
        hooks: Receives the handle of the `GridSizeTracker` that each ViT's tokenizer is given.
    """
    blocks: list[SourceBlock] = []
    for name, module in model.named_modules():
        if name and (block_type := _STANDALONE_BLOCKS.get(_get_forward_type_name(module))):
            blocks.append(block_type(name, module))
        for base in type(module).__mro__:
            if specification := _VIT_NETWORKS.get(_format_type_name(base)):
                blocks += _find_vit_blocks(name, module, specification, hooks)
    return blocks


def _find_vit_blocks(
    network_name: str, network: nn.Module, specification: _VitNetwork, hooks: ExitStack
) -> list[SourceBlock]:
    tracker = GridSizeTracker(specification.compute_grid_size)
    blocks: list[SourceBlock] = [
        _VitBlock(name, module, tracker, specification.count_prefix_tokens(network))
        for name, module in network.named_modules(prefix=network_name)
        if _get_forward_type_name(module) in specification.block_types
    ]
    if blocks:
        tokenizer = network.get_submodule(specification.tokenizer_name)
        hooks.enter_context(tokenizer.register_forward_hook(tracker))
    return blocks
