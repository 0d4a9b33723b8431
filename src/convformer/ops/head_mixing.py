"""Softmax attention whose maps are mixed linearly across the heads."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from convformer.ops.dispatch import get_tile_element_count, promote_to_float32


def compute_mixed_attention(
    query: Tensor, key: Tensor, value: Tensor, mix: Tensor, recompute: bool
) -> tuple[Tensor, Tensor]:
    """With Z = mix · (softmax(QKᵀ/√d) − 1/M) over the heads: Z·V, and Z's variance for each head.

    Every row of a softmax has mean 1/M, so Z has mean zero. The maps are computed in tiles, and
    with `recompute` they are not saved for the backward pass.
    """
    batch_size, head_count, query_count, head_dim = query.shape
    key_count = key.shape[2]
    budget = get_tile_element_count(query)
    query_step = max(64, budget // (head_count * key_count))
    batch_step = max(1, budget // (head_count * key_count * query_count))
    compute_tile = _compute_tile
    if recompute:
        compute_tile = partial(
            checkpoint, _compute_tile, use_reentrant=False, preserve_rng_state=False
        )
    outputs, square_sums = [], []
    inputs = (x.contiguous().split(batch_step) for x in (query * head_dim**-0.5, key, value))
    for queries, keys, values in zip(*inputs, strict=True):
        tiles = [compute_tile(part, keys, values, mix) for part in queries.split(query_step, 2)]
        outputs.append(torch.cat([output for output, _ in tiles], 2))
        square_sums += [square_sum for _, square_sum in tiles]
    variance = torch.stack(square_sums).sum(0) / (batch_size * query_count * key_count**2)
    return promote_to_float32(torch.cat(outputs)) * key_count**-0.5, variance


def _compute_tile(query: Tensor, key: Tensor, value: Tensor, mix: Tensor) -> tuple[Tensor, Tensor]:
    """√M · Z·V, and each head's sum of M · Z²."""
    key_count = key.shape[2]
    probabilities = promote_to_float32(query @ key.mT).softmax(-1)
    # Centered in float32, and scaled out of float16's denormal range, the maps survive autocast.
    centered = probabilities.mul(key_count**0.5).sub_(key_count**-0.5)
    if query.is_cuda:
        maps = F.conv2d(centered, mix[:, :, None, None])
    else:
        maps = torch.bmm(mix.expand(len(query), -1, -1), centered.flatten(2)).view(centered.shape)
    return maps @ value, promote_to_float32(maps).square().sum((0, 2, 3))
