"""Metrics of attention collapse.

Attention maps have shape (..., heads, queries, keys). Every metric first normalizes the absolute
values of each row to sum to 1. That leaves softmax maps unchanged, and makes the metrics
independent of the signs and the scale of other maps.
"""

import math
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from convformer.analysis.attention_maps import AttentionMaps, sample_indices
from convformer.analysis.attention_tracing import TracedLayer, trace_attention
from convformer.errors import InputError
from convformer.models.build import ModelSpec, build_model
from convformer.models.conversion.architectures import SUPPORTED_NETWORKS
from convformer.models.conversion.tracing import check_batch
from convformer.models.seam import Backbone

MAX_MAP_ELEMENTS = 2**24  # 64 MiB in float32; the paper's models have smaller maps


class CollapseMetrics(NamedTuple):
    """The collapse metrics of one layer.

    Attributes:
        row_similarity: See `compute_row_similarity`.
        layer_similarity: See `compute_layer_similarity`.
        effective_rank: See `compute_effective_rank`.
        distance_px: Mean attention distance over all heads, in image pixels.
        token_similarity: Mean cosine similarity between the layer's output tokens.
    """

    row_similarity: float
    layer_similarity: float
    effective_rank: float
    distance_px: float
    token_similarity: float


class LayerCollapse(NamedTuple):
    """The result of `measure_attention_collapse` for one block.

    Attributes:
        name: The block's name in the model. `convert_model` does not change it.
        metrics: Averages over the images.
        head_distances_px: The mean attention distance of each head, shape (heads,).
        maps: The attention on the first image.
    """

    name: str
    metrics: CollapseMetrics
    head_distances_px: np.ndarray
    maps: AttentionMaps


class _ImageResult(NamedTuple):
    name: str
    metrics: CollapseMetrics
    head_distances_px: list[float]
    maps: AttentionMaps | None


def normalize_rows(maps: Tensor) -> Tensor:
    """Return the absolute values of `maps`, scaled so that each row sums to 1."""
    return F.normalize(maps.abs(), p=1, dim=-1, eps=1e-30)


def compute_mean_cosine(vectors: Tensor) -> float:
    """Return the mean cosine similarity over all pairs of distinct vectors (..., count, length).

    The result is NaN if there is no pair.
    """
    unit_vectors, vector_count = F.normalize(vectors, dim=-1), vectors.shape[-2]
    if vector_count < 2:
        return math.nan
    cosine_sums = unit_vectors.sum(-2).square().sum(-1) - unit_vectors.square().sum((-2, -1))
    return float(cosine_sums.mean() / (vector_count * (vector_count - 1)))


def compute_row_similarity(maps: Tensor) -> float:
    """Return the mean cosine similarity between the rows of each map.

    It is 1 if all queries have the same weights, and 0 if no two queries attend to the same key.
    """
    return compute_mean_cosine(normalize_rows(maps))


def compute_layer_similarity(maps: Tensor, previous_maps: Tensor | None) -> float:
    """Return the mean cosine similarity between each query's rows in two consecutive layers.

    Heads are averaged first, because head indices do not correspond between layers. The result is
    NaN if `previous_maps` is None or has a different grid.
    """
    if previous_maps is None or previous_maps.select(-3, 0).shape != maps.select(-3, 0).shape:
        return math.nan
    rows, previous_rows = normalize_rows(maps).mean(-3), normalize_rows(previous_maps).mean(-3)
    return float(F.cosine_similarity(rows, previous_rows, -1).mean())


def compute_effective_rank(maps: Tensor, query_count: int | None = None) -> float:
    """Return the mean of (Σσ²)² / Σσ⁴, where σ are the singular values of each map.

    It is 1 if all rows are equal, and N for the N×N identity matrix. If the rows are a random
    sample of `query_count` rows, both sums are unbiased estimates of those of the complete map.
    """
    rows, sample_size = normalize_rows(maps), maps.shape[-2]
    query_count = query_count or sample_size
    row_scale = query_count / sample_size
    pair_scale = row_scale * (query_count - 1) / max(1, sample_size - 1)
    squared_norms = rows.square().sum(-1)
    gram = rows @ rows.mT if sample_size < rows.shape[-1] else rows.mT @ rows
    diagonal_sum = squared_norms.square().sum(-1)
    off_diagonal_sum = gram.square().sum((-2, -1)) - diagonal_sum
    fourth_power_sum = row_scale * diagonal_sum + pair_scale * off_diagonal_sum
    return float(((row_scale * squared_norms.sum(-1)) ** 2 / fourth_power_sum).mean())


def compute_head_distances(maps: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Return the attention-weighted mean query–key distance of each head.

    Args:
        maps: Shape (heads, queries, keys).
        query_positions: Shape (queries, axes).
        key_positions: Shape (keys, axes). Keys whose position is NaN are ignored.
    """
    distances = torch.cdist(
        query_positions, key_positions, compute_mode="donot_use_mm_for_euclid_dist"
    )
    rows = normalize_rows(maps * ~distances.isnan())
    return rows.mul_(distances.nan_to_num()).sum(-1).mean(-1)


def measure_attention_collapse(
    model: nn.Module, images: Tensor, max_map_elements: int = MAX_MAP_ELEMENTS
) -> list[LayerCollapse]:
    """Measure the attention collapse of each transformer block, in execution order.

    The model runs in evaluation mode, on one image at a time. Its state is unchanged.

    Args:
        model: A model of this package, a network with ConvFormer blocks, or a network that
            `convert_model` supports.
        images: A batch that `model` accepts, (B, C, H, W) or (B, C, D, H, W).
        max_map_elements: If one layer's maps are larger, its metrics are estimated from a fixed
            random sample of the queries that has about this size.

    Raises:
        InputError: If the model has no supported block, or if it rejects `images`.
    """
    check_batch(images, "images")
    first_layers = _measure_image(model, images[0], max_map_elements, keep_maps=True)
    if not first_layers:
        raise InputError(
            f"{type(model).__name__} ran no supported attention layer. Expected a model of this "
            f"package with attention, ConvFormer blocks, or one of {SUPPORTED_NETWORKS}."
        )
    other_layers = [_measure_image(model, x, max_map_elements, keep_maps=False) for x in images[1:]]
    return [
        LayerCollapse(
            layer[0].name,
            CollapseMetrics(*np.mean([result.metrics for result in layer], 0).tolist()),
            np.mean([result.head_distances_px for result in layer], 0),
            cast(AttentionMaps, layer[0].maps),
        )
        for layer in zip(first_layers, *other_layers, strict=True)
    ]


def measure_collapse(
    model: Backbone, images: Tensor
) -> tuple[list[CollapseMetrics], list[np.ndarray]]:
    """Compute the collapse metrics of each layer, averaged over images.

    Args:
        model: A model in evaluation mode, on the CPU.
        images: Shape (B, channels, S, S).

    Returns:
        Two lists with one entry for each layer: the metrics, and the attention distances of
        shape (heads,) in image pixels.
    """
    layers = measure_attention_collapse(model, images)
    return [layer.metrics for layer in layers], [layer.head_distances_px for layer in layers]


@torch.no_grad()
def create_untrained_model(spec: ModelSpec, seed: int, images: Tensor) -> Backbone:
    """Build a randomly initialized model, as a baseline for the collapse metrics.

    Args:
        spec: The model to build.
        seed: Seed of the initialization.
        images: Shape (B, channels, S, S). BatchNorm's running statistics are set from this batch.

    Returns:
        The model, in evaluation mode.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build_model(spec).eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
    model(images)
    return model.eval()


def _measure_image(
    model: nn.Module, image: Tensor, max_elements: int, keep_maps: bool
) -> list[_ImageResult]:
    results = []
    previous_maps: AttentionMaps | None = None

    def measure_layer(layer: TracedLayer) -> None:
        nonlocal previous_maps
        row_similarity, effective_rank, *distances_px = _measure_windows(layer.maps)
        metrics = CollapseMetrics(
            row_similarity,
            _compare_layers(layer.maps, previous_maps, max_elements),
            effective_rank,
            float(np.mean(distances_px)),
            compute_mean_cosine(layer.tokens),
        )
        maps = layer.maps if keep_maps else None
        results.append(_ImageResult(layer.name, metrics, distances_px, maps))
        previous_maps = layer.maps

    trace_attention(model, image, max_elements, measure_layer)
    return results


def _measure_windows(maps: AttentionMaps) -> list[float]:
    """Return row similarity, effective rank and each head's distance, averaged over queries."""
    values, query_counts = [], []
    for window, is_patch in enumerate(maps.query_indices >= 0):
        if is_patch.any():
            rows, query_count = maps.weights[window][:, is_patch], int(maps.query_counts[window])
            positions = maps.query_positions_px[window, is_patch], maps.key_positions_px[window]
            rank = compute_effective_rank(rows, query_count)
            distances = compute_head_distances(rows, *positions).tolist()
            values.append([compute_row_similarity(rows), rank, *distances])
            query_counts.append(query_count)
    means = np.ma.average(np.ma.masked_invalid(values), 0, query_counts)
    return np.ma.filled(means, math.nan).tolist()


def _compare_layers(
    maps: AttentionMaps, previous: AttentionMaps | None, max_elements: int
) -> float:
    """Return the layer similarity, also between layers whose windows are shifted."""
    if previous is None or _get_layout(maps) != _get_layout(previous):
        return math.nan
    is_patch = maps.query_indices >= 0
    has_same_queries = maps.query_indices.equal(previous.query_indices)
    if has_same_queries and maps.key_indices.equal(previous.key_indices):
        rows, previous_rows = (x.weights.transpose(0, 1)[:, is_patch] for x in (maps, previous))
        return compute_layer_similarity(rows, previous_rows)
    shared = maps.query_indices[is_patch & torch.isin(maps.query_indices, previous.query_indices)]
    elements_per_query = maps.weights.shape[1] * maps.key_indices.numel()
    shared = shared[sample_indices(len(shared), elements_per_query, max_elements)]
    return compute_layer_similarity(maps.expand_rows(shared), previous.expand_rows(shared))


def _get_layout(maps: AttentionMaps) -> tuple[object, ...]:
    return maps.grid_size, int(maps.query_counts.sum())
