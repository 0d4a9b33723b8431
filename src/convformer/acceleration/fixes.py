"""Optimized subclasses of the fixes' modules. They add no state, and compute the same function."""

import torch
from torch import Tensor, nn
from typing_extensions import override

from convformer.acceleration.activation_checkpointing import CheckpointingModule
from convformer.acceleration.layers import FastConvBn
from convformer.models.attention import Grid, SoftmaxAttention, softmax_weights
from convformer.models.fixes.convformer import ConvFormerBlock
from convformer.models.fixes.reattention import Reattention
from convformer.models.fixes.refiner import Refiner
from convformer.ops.batch_norm import apply_batch_norm, update_running_statistics
from convformer.ops.convolution import apply_depthwise_convolution, apply_narrow_pointwise
from convformer.ops.dispatch import disable_autocast, promote_to_float32
from convformer.ops.head_mixing import compute_mixed_attention


class FastSoftmaxAttention(SoftmaxAttention):
    """Computes in float32 on a CPU, where the fused kernel is up to 7× slower in bfloat16."""

    @override
    def forward(self, query: Tensor, key: Tensor, value: Tensor, grid: Grid) -> Tensor:
        if not query.is_cpu:
            return super().forward(query, key, value, grid)
        with disable_autocast(query):
            query, key, value = map(promote_to_float32, (query, key, value))
            return super().forward(query, key, value, grid)


class FastConvFormerBlock(ConvFormerBlock, CheckpointingModule):
    """`ConvFormerBlock` with activation checkpointing.

    With `recompute`, the backward pass recomputes the layers after CSA, except the FFN's two large
    matrix products.
    """

    ffn_in: FastConvBn  # type: ignore[assignment]
    ffn_out: FastConvBn  # type: ignore[assignment]

    @override
    def forward(self, x: Tensor) -> Tensor:
        if not (self.recompute and self.training):
            return super().forward(x)
        element_count = x[:, 0].numel() * self.ffn_in.conv.out_channels
        x, hidden = self.checkpoint_activations(
            self._add_and_expand, x, self.apply_attention(x), element_count=element_count
        )
        output = self.checkpoint_activations(
            self._contract_hidden, hidden, element_count=element_count
        )
        return x + self.ffn_out.apply_normalization(output)

    def _add_and_expand(self, x: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.out(attended)
        return x, self.ffn_in.conv(x)

    def _contract_hidden(self, hidden: Tensor) -> Tensor:
        return self.ffn_out.conv(self.ffn_in.apply_normalization(hidden))


class FastReattention(Reattention, CheckpointingModule):
    """`Reattention` that applies BatchNorm after the product with the values.

    The result is the same, because BatchNorm is an affine function for each head.
    """

    @override
    def forward(self, query: Tensor, key: Tensor, value: Tensor, grid: Grid) -> Tensor:
        bn = self.mix_bn
        if bn.training and isinstance(bn, nn.SyncBatchNorm):
            return super().forward(query, key, value, grid)
        self.key_count = key_count = key.shape[2]
        mix = self.mix.weight.flatten(1)
        centered, variance = compute_mixed_attention(query, key, value, mix, self.recompute)
        mean = self.compute_map_means(key_count)
        if bn.training:
            update_running_statistics(bn, mean, variance, len(query) * query.shape[2] * key_count)
        # In training the two means cancel, which gives the convolution's bias a zero gradient.
        bn_mean, bn_variance = (
            (mean, variance) if bn.training else (bn.running_mean, bn.running_var)
        )
        scale = bn.weight * (bn_variance + bn.eps).rsqrt()
        shift = (mean - bn_mean) * scale + bn.bias
        value_sum = value.sum(2, keepdim=True, dtype=shift.dtype)
        return centered * scale[:, None, None] + value_sum * shift[:, None, None]


class FastRefiner(Refiner, CheckpointingModule):
    """`Refiner` with channels-last maps and activation checkpointing.

    With `recompute`, only one block's maps are in memory at a time.
    """

    @override
    def forward(self, query: Tensor, key: Tensor, value: Tensor, grid: Grid) -> Tensor:
        element_count = query[..., 0].numel() * key.shape[2]
        return self.checkpoint_activations(
            self._apply_attention, query, key, value, element_count=element_count
        )

    def _apply_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        maps = softmax_weights(query, key).contiguous(memory_format=torch.channels_last)
        hidden = self.checkpoint_activations(self._expand_maps, maps, element_count=maps.numel())
        hidden = apply_batch_norm(self.depthwise_bn, hidden, clamp_max=6)
        reduced = apply_narrow_pointwise(hidden, self.reduce.weight)
        maps = apply_batch_norm(self.map_bn, maps + apply_batch_norm(self.reduce_bn, reduced))
        return maps.contiguous() @ value

    def _expand_maps(self, maps: Tensor) -> Tensor:
        expanded = apply_narrow_pointwise(maps, self.expand.weight)
        hidden = apply_batch_norm(self.expand_bn, expanded, clamp_max=6)
        return apply_depthwise_convolution(hidden, self.depthwise.weight)
