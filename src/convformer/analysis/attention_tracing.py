"""Record the attention maps of this package's models and of other libraries' networks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from convformer.analysis.attention_maps import (
    AttentionMaps,
    compute_positions,
    gather_positions,
    sample_indices,
)
from convformer.errors import InputError
from convformer.models.attention import AttentionRule, Grid
from convformer.models.conversion.adapters import TokenAdapter
from convformer.models.conversion.architectures import SourceBlock, find_source_blocks
from convformer.models.conversion.tracing import trace_model
from convformer.models.fixes.convformer import ConvFormerBlock, WindowedCosine
from convformer.models.layers import flatten_to_tokens
from convformer.models.seam import Backbone
from convformer.ops.csa_formula import compute_csa_rows
from convformer.ops.dispatch import disable_autocast


class TracedLayer(NamedTuple):
    """One call of a transformer block.

    Attributes:
        name: The block's name in the model.
        maps: Its attention.
        tokens: Its output without prefix tokens, shape (batch, tokens, channels).
    """

    name: str
    maps: AttentionMaps
    tokens: Tensor


def find_rule_blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module, AttentionRule]]:
    """Yield the name, the module and the rule of each block that has an `AttentionRule`."""
    for name, block in model.named_modules():
        for rule in block.children():
            if isinstance(rule, AttentionRule):
                yield name, block, rule


def trace_attention(
    model: nn.Module, image: Tensor, max_elements: int, callback: Callable[[TracedLayer], None]
) -> None:
    """Run a model on one image, and pass each block's call to `callback`, in execution order.

    Args:
        model: Any module. Its state is unchanged.
        image: Shape (C, H, W) or (C, D, H, W).
        max_elements: The size of one layer's maps above which queries are sampled.
        callback: Receives tensors on the CPU.

    Raises:
        InputError: If the model rejects the image, or if its attention cannot be observed.
    """
    recorder = _Recorder(model, image.shape[1:], max_elements, callback)
    adapters: dict[nn.Module, tuple[str, nn.Module]] = {
        module.block: (name, module)
        for name, module in model.named_modules()
        if isinstance(module, TokenAdapter)
    }
    with ExitStack() as hooks:
        for name, block, rule in find_rule_blocks(model):
            name, outer_block = adapters.get(block, (name, block))
            hooks.enter_context(
                rule.register_forward_pre_hook(partial(recorder.record_rule, block))
            )
            hooks.enter_context(outer_block.register_forward_hook(partial(recorder.emit, name)))
        for source in find_source_blocks(model, hooks):
            start, emit = partial(recorder.start_block, source), partial(recorder.emit, source.name)
            hooks.enter_context(source.module.register_forward_pre_hook(start))
            hooks.enter_context(source.module.register_forward_hook(emit))
        with recorder:
            trace_model(model, image[None], "images")


class _Recorder(TorchFunctionMode):
    """The hooks of `trace_attention`.

    Other libraries do not expose their weights in a uniform way. So while one of their blocks
    runs, this mode intercepts its softmax or its fused attention function.
    """

    def __init__(
        self,
        model: nn.Module,
        image_size: Sequence[int],
        max_elements: int,
        callback: Callable[[TracedLayer], None],
    ) -> None:
        super().__init__()
        self.image_size = torch.tensor(image_size)
        self.max_elements, self.callback = max_elements, callback
        self.backbone = next((x for x in model.modules() if isinstance(x, Backbone)), None)
        self.running_block: tuple[SourceBlock, tuple[int, ...]] | None = None
        self.pending: tuple[AttentionMaps, int] | None = None  # with the prefix token count

    def record_rule(self, block: nn.Module, rule: AttentionRule, inputs: tuple[Any, ...]) -> None:
        query, key, _, grid = inputs
        indices = sample_indices(query.shape[2], key[..., 0].numel(), self.max_elements)
        is_3d = isinstance(block, ConvFormerBlock) and block.spatial_dims == 3
        size = (grid.depth, grid.height, grid.width) if is_3d else grid[:2]
        weights = _compute_rule_rows(rule, query, key, grid, indices.to(query.device))
        window_count = len(weights)
        window_size_px, origins_px = self._locate_windows(window_count, len(size))
        spacing_px = window_size_px / torch.tensor(size)
        key_positions = compute_positions(size, grid.key_stride, grid.key_offset)
        window_indices = torch.arange(window_count)[:, None]
        maps = AttentionMaps(
            weights.float().cpu(),
            origins_px + compute_positions(size)[indices] * spacing_px,
            origins_px + key_positions * spacing_px,
            window_indices * query.shape[2] + indices,
            window_indices * key.shape[2] + torch.arange(key.shape[2]),
            torch.full((window_count,), query.shape[2]),
            tuple(size),
        )
        self.pending = maps, 0

    def _locate_windows(self, window_count: int, axis_count: int) -> tuple[Tensor, Tensor]:
        """Return the size (axes,) and origins (windows, 1, axes) of the windows, in pixels."""
        if self.backbone is None:
            return self.image_size[-axis_count:], torch.zeros(window_count, 1, axis_count)
        windows_per_axis, margin = math.isqrt(window_count), self.backbone.window_margin
        core_px = self.image_size / windows_per_axis
        corners = compute_positions([windows_per_axis] * 2, offset=-0.5 - margin)
        return core_px * (1 + 2 * margin), (corners * core_px)[:, None]

    def start_block(self, source: SourceBlock, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self.running_block = source, source.get_grid_size(inputs)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_multi_head = func is F.multi_head_attention_forward
        if self.running_block and is_multi_head:
            kwargs |= {"need_weights": True, "average_attn_weights": False}
        output = func(*args, **kwargs)
        if self.running_block:
            if func is F.scaled_dot_product_attention:
                self._record_source(*_defer_attention_rows(*args, **kwargs))
            elif is_multi_head or func in (F.softmax, Tensor.softmax, torch.softmax):
                weights = output[1] if is_multi_head else output
                self._record_source(weights.shape, lambda indices: weights[:, :, indices])
        return output

    def _record_source(
        self, shape: Sequence[int], compute_rows: Callable[[Tensor], Tensor]
    ) -> None:
        assert self.running_block
        (source, size), self.running_block = self.running_block, None
        window_count, head_count, row_count, key_count = shape
        prefix_count, stride = source.prefix_token_count, source.get_key_stride()
        token_indices = torch.arange(math.prod(size))
        query_indices = key_indices = source.partition_windows(token_indices.view(size))
        if query_indices is None or key_indices is None:
            query_indices, key_indices = token_indices[None], torch.arange(key_count)[None]
        # A network may fold slices or views into the batch axis, which repeats the windows.
        repeats = window_count // len(query_indices)
        elements_per_row = window_count * head_count * key_count
        rows = sample_indices(row_count - prefix_count, elements_per_row, self.max_elements)
        spacing_px = self.image_size[-len(size) :] / torch.tensor(size)
        key_positions = compute_positions(size, stride, (stride - 1) / 2) * spacing_px
        query_positions = compute_positions(size) * spacing_px
        maps = AttentionMaps(
            compute_rows(rows + prefix_count).float().cpu(),
            gather_positions(query_positions, query_indices[:, rows]).repeat(repeats, 1, 1),
            gather_positions(key_positions, key_indices - prefix_count).repeat(repeats, 1, 1),
            query_indices[:, rows].repeat(repeats, 1),
            key_indices.repeat(repeats, 1),
            (query_indices >= 0).sum(1).repeat(repeats),
            size,
        )
        self.pending = maps, prefix_count

    def emit(self, name: str, block: nn.Module, inputs: Any, output: Any) -> None:
        if self.pending is None:
            raise InputError(
                f"Block {name} called neither softmax nor scaled_dot_product_attention, expected "
                "one of them. Select the library's eager or sdpa attention implementation."
            )
        (maps, prefix_count), self.pending = self.pending, None
        tokens = output[0] if isinstance(output, tuple) else output
        if isinstance(block, TokenAdapter):
            prefix_count = block.prefix_token_count
        elif tokens.ndim > 3 and any(isinstance(x, AttentionRule) for x in block.children()):
            tokens = flatten_to_tokens(tokens)
        self.callback(
            TracedLayer(name, maps, tokens.flatten(1, -2)[:, prefix_count:].float().cpu())
        )


def _compute_rule_rows(
    rule: AttentionRule, query: Tensor, key: Tensor, grid: Grid, indices: Tensor
) -> Tensor:
    if type(rule) is WindowedCosine:  # its grids can be too large for a dense map
        return compute_csa_rows(query, key, rule.compute_widths(), grid, rule.normalize, indices)
    return rule.weights(query, key, grid)[:, :, indices]


def _defer_attention_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    scale: float | None = None,
    **kwargs: Any,
) -> tuple[Sequence[int], Callable[[Tensor], Tensor]]:
    """Return the shape of `scaled_dot_product_attention`'s weights, and a function for rows."""
    shape = (*query.shape[:3], key.shape[2])

    def compute_rows(indices: Tensor) -> Tensor:
        with disable_autocast(query):
            logits = query[:, :, indices].float() @ key.float().mT
        logits *= query.shape[-1] ** -0.5 if scale is None else scale
        if attn_mask is not None:
            mask = attn_mask.expand(shape)[:, :, indices]
            logits += mask.float().log() if mask.dtype == torch.bool else mask
        return logits.softmax(-1)

    return shape, compute_rows
