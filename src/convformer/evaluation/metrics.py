"""Metrics of two boolean masks, each (slices, rows, columns)."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from convformer.data.preprocess import resize_slices
from convformer.evaluation.surfaces import (
    find_surface,
    generate_distances,
    generate_sheared_distances,
)
from convformer.runs.scores import SURFACE_DICE_TOLERANCE

RASTER_GRID_SHAPE = (256, 256)  # the grid for the distances of scans without a spacing
# A distance that equals the tolerance must not exceed it by the rounding of a float32 spacing.
_MAX_MATCHING_DISTANCE = SURFACE_DICE_TOLERANCE * (1 + 1e-6)


class Overlap(NamedTuple):
    """Ratios of voxel counts, in 0–1. All are NaN if both masks are empty.

    Attributes:
        dice: The Dice coefficient.
        sensitivity: The fraction of the ground truth that was predicted; NaN if it is empty.
        precision: The fraction of the prediction that is true. It is 0 for an empty prediction,
            so that a miss is not left out of a mean.
    """

    dice: float
    sensitivity: float
    precision: float


class SurfaceDistances(NamedTuple):
    """Statistics of the distances between two surfaces, with both directions pooled.

    Attributes:
        hd: The maximum: the Hausdorff distance.
        hd95: The 95th percentile.
        assd: The mean: the average symmetric surface distance.
        surface_dice: The fraction that is at most `SURFACE_DICE_TOLERANCE`.
    """

    hd: float
    hd95: float
    assd: float
    surface_dice: float


class ClassMetrics(NamedTuple):
    """The metrics of one class, named and defined as the columns of `scores.csv`."""

    dice: float
    hd: float
    hd95: float
    assd: float
    unit: str
    surface_dice: float
    sensitivity: float
    precision: float
    volume: float
    true_volume: float


def compute_class_metrics(
    prediction: np.ndarray,
    ground_truth: np.ndarray,
    spacing_mm: Sequence[float] | None,
    sheared_steps_mm: np.ndarray | None = None,
) -> ClassMetrics:
    """Compute all metrics of one class, on an evenly spaced grid.

    Args:
        prediction: A boolean mask, (slices, rows, columns).
        ground_truth: A boolean mask of the same shape.
        spacing_mm: The voxel size along the three axes. If None, distances are in pixels of
            `RASTER_GRID_SHAPE`, and volumes are pixel counts instead of ml.
        sheared_steps_mm: `Scan.sheared_steps_mm`, for the distances.
    """
    masks = prediction, ground_truth
    volume, true_volume = (float(np.count_nonzero(mask)) for mask in masks)
    if spacing_mm:
        distances = compute_distances(*masks, spacing_mm, sheared_steps_mm)
        voxel_volume_mm3 = math.prod(spacing_mm)
        volume, true_volume = (count * voxel_volume_mm3 / 1000 for count in (volume, true_volume))
    else:
        resized_prediction, resized_truth = map(_resize_to_raster_grid, masks)
        distances = compute_distances(resized_prediction, resized_truth, (1, 1, 1))
    return ClassMetrics(
        **compute_overlap(*masks)._asdict(),
        **distances._asdict(),
        unit="mm" if spacing_mm else "px",
        volume=volume,
        true_volume=true_volume,
    )


def compute_overlap(prediction: np.ndarray, ground_truth: np.ndarray) -> Overlap:
    """Compute Dice, sensitivity and precision of two masks of any dimensionality."""
    predicted_count, true_count, shared_count = (
        int(np.count_nonzero(mask))
        for mask in (prediction, ground_truth, np.logical_and(prediction, ground_truth))
    )
    if not (predicted_count or true_count):
        return Overlap(math.nan, math.nan, math.nan)
    return Overlap(
        dice=2 * shared_count / (predicted_count + true_count),
        sensitivity=shared_count / true_count if true_count else math.nan,
        precision=shared_count / predicted_count if predicted_count else 0.0,
    )


def compute_distances(
    prediction: np.ndarray,
    ground_truth: np.ndarray,
    spacing: Sequence[float],
    sheared_steps: np.ndarray | None = None,
) -> SurfaceDistances:
    """Compute surface distances in 3D, or in 2D if there is only one slice.

    Args:
        prediction: A boolean mask, (slices, rows, columns).
        ground_truth: A boolean mask of the same shape.
        spacing: The voxel size along the three axes.
        sheared_steps: If the axes are not perpendicular, the 3×3 matrix of their steps.

    Returns:
        Distances in the unit of `spacing`. If one mask is empty, they are the image's diagonal
        and the surface Dice is 0. If both are, all values are NaN.
    """
    is_2d = len(ground_truth) == 1  # in 3D, every pixel of a single slice would lie on the surface
    if not (prediction.any() or ground_truth.any()):
        return SurfaceDistances(math.nan, math.nan, math.nan, math.nan)
    if not (prediction.any() and ground_truth.any()):
        diagonal = math.hypot(*np.multiply(ground_truth.shape, spacing)[int(is_2d) :])
        return SurfaceDistances(diagonal, diagonal, diagonal, 0.0)
    bounding_box = _find_bounding_box(prediction | ground_truth)
    predicted_surface, true_surface = (
        find_surface(mask[bounding_box][0])[None] if is_2d else find_surface(mask[bounding_box])
        for mask in (prediction, ground_truth)
    )
    pairs = (predicted_surface, true_surface), (true_surface, predicted_surface)
    distances = itertools.chain.from_iterable(
        generate_distances(*pair, spacing)
        if sheared_steps is None
        else generate_sheared_distances(*pair, sheared_steps)
        for pair in pairs
    )
    point_count = int(np.count_nonzero(predicted_surface) + np.count_nonzero(true_surface))
    return _summarize_distances(distances, point_count)


def compute_row_hausdorff(prediction: np.ndarray, ground_truth: np.ndarray) -> float:
    """Compute the "HD" of the authors' release, which is not a distance between contours.

    It is the Hausdorff distance between two slices' sets of rows, where the distance between two
    rows is their number of unequal pixels.

    Returns:
        The maximum over the slices, or NaN if both masks are empty.
    """
    max_distance = math.nan
    for predicted_slice, true_slice in zip(prediction, ground_truth, strict=True):
        if predicted_slice.any() or true_slice.any():
            predicted_rows = predicted_slice.astype(np.float32)
            true_rows = true_slice.astype(np.float32)
            # The Hamming distance of each pair of rows: |a| + |b| - 2 a·b.
            pixel_counts = predicted_rows.sum(1)[:, None] + true_rows.sum(1)
            distances = pixel_counts - 2 * predicted_rows @ true_rows.T
            max_distance = np.nanmax([max_distance, distances.min(0).max(), distances.min(1).max()])
    return float(max_distance)


def _find_bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    projection = np.asarray(mask.any(0))
    profiles = mask.any((1, 2)), projection.any(1), projection.any(0)
    return tuple(slice(indices[0], indices[-1] + 1) for indices in map(np.flatnonzero, profiles))


def _summarize_distances(chunks: Iterable[np.ndarray], point_count: int) -> SurfaceDistances:
    """Reduce `point_count` distances to their statistics, storing only about the largest tenth."""
    percentile_rank = 0.95 * (point_count - 1)
    tail_count = point_count - math.floor(percentile_rank)
    total, matching_count, tail_chunks, stored_count = 0.0, 0, [], 0
    for chunk in chunks:
        total += float(chunk.sum())
        matching_count += int(np.count_nonzero(chunk <= _MAX_MATCHING_DISTANCE))
        tail_chunks.append(chunk)
        stored_count += len(chunk)
        if stored_count > 2 * tail_count:
            tail_chunks, stored_count = [_select_largest(tail_chunks, tail_count)], tail_count
    tail = np.sort(_select_largest(tail_chunks, tail_count))
    hd95 = tail[0] + (tail[1] - tail[0]) * (percentile_rank % 1)  # as `np.percentile` interpolates
    return SurfaceDistances(
        float(tail[-1]), float(hd95), total / point_count, matching_count / point_count
    )


def _select_largest(chunks: Sequence[np.ndarray], count: int) -> np.ndarray:
    values = np.concatenate(chunks)
    values.partition(-count)
    return values[-count:].copy()


def _resize_to_raster_grid(mask: np.ndarray) -> np.ndarray:
    """Resize a boolean mask. If no pixel is over half covered, keep all partly covered pixels."""
    coverage = np.concatenate(
        [resize_slices(plane[None].astype(np.float32), RASTER_GRID_SHAPE) for plane in mask]
    )
    resized: np.ndarray = coverage > (0.5 if coverage.max() > 0.5 else 0)
    return resized
