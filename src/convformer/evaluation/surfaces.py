"""Exact distances between the surfaces of two masks, in a few bytes per voxel.

A 3D distance transform needs about 60 bytes per voxel. Here, each slice of one surface gets a 2D
transform, and the search across slices runs only at the points of the other surface.
"""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

# Up to this side length, squaring and rounding OpenCV's float32 distances gives exact integers.
_MAX_OPENCV_SIDE = 1024


def find_surface(mask: np.ndarray) -> np.ndarray:
    """Return the voxels of a boolean mask that share a face with the background or the border."""
    core = (slice(1, -1),) * mask.ndim
    is_interior = mask[core].copy()
    for axis in range(mask.ndim):
        for neighbours in (slice(None, -2), slice(2, None)):
            is_interior &= mask[(*core[:axis], neighbours, *core[axis + 1 :])]
    surface = mask.copy()
    surface[core] ^= is_interior
    return surface


def generate_distances(
    source: np.ndarray, target: np.ndarray, spacing: Sequence[float]
) -> Iterator[np.ndarray]:
    """Yield, slice by slice, the distance from each voxel of `source` to the nearest of `target`.

    Args:
        source: A boolean array, (slices, rows, columns).
        target: A boolean array of the same shape that is not empty.
        spacing: The voxel size along the three axes.
    """
    slice_step, row_step = spacing[0] / spacing[2], spacing[1] / spacing[2]  # in column steps
    target_indices = np.flatnonzero(target.any((1, 2)))
    in_plane = np.empty((len(target_indices), target[0].size), np.float32)
    for output, slice_index in zip(in_plane, target_indices, strict=True):
        output[:] = _compute_squared_distance_map(target[slice_index], row_step).ravel()
    min_in_plane = in_plane.min(0)
    for slice_index in np.flatnonzero(source.any((1, 2))):
        points = np.flatnonzero(source[slice_index])
        across_planes = ((target_indices - slice_index) * slice_step) ** 2
        squared = _search_planes(points, in_plane, min_in_plane, across_planes)
        yield np.sqrt(squared) * spacing[2]


def generate_sheared_distances(
    source: np.ndarray, target: np.ndarray, steps: np.ndarray
) -> Iterator[np.ndarray]:
    """As `generate_distances`, where the 3×3 matrix `steps` maps indices to positions."""
    tree = KDTree(np.argwhere(target) @ steps.T)
    for slice_index in np.flatnonzero(source.any((1, 2))):
        indices = np.insert(np.argwhere(source[slice_index]), 0, slice_index, axis=1)
        yield tree.query(indices @ steps.T)[0]


def _compute_squared_distance_map(plane: np.ndarray, row_step: float) -> np.ndarray:
    """Compute each pixel's squared distance to the nearest true pixel, in column steps."""
    background = np.ascontiguousarray(~plane)
    if row_step == 1 and max(plane.shape) <= _MAX_OPENCV_SIDE:  # ten times faster than SciPy
        distances = cv2.distanceTransform(background.view("u1"), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        return np.rint(distances**2)
    return ndimage.distance_transform_edt(background, (row_step, 1)) ** 2


def _search_planes(
    points: np.ndarray, in_plane: np.ndarray, min_in_plane: np.ndarray, across_planes: np.ndarray
) -> np.ndarray:
    """Minimize `in_plane[k, point] + across_planes[k]` over the planes k, nearest plane first.

    Args:
        points: Flat pixel indices.
        in_plane: Squared in-plane distances, (planes, pixels).
        min_in_plane: Their minimum over the planes, which bounds the search.
        across_planes: The squared distance to each plane, as float64.

    Returns:
        The minima, in no particular order.
    """
    finished = []
    minima, lower_bounds = np.full(len(points), math.inf), min_in_plane[points].astype(float)
    for plane_index in np.argsort(across_planes):
        can_improve = lower_bounds + across_planes[plane_index] < minima
        active_count = np.count_nonzero(can_improve)
        if not active_count:
            break
        if active_count < 0.7 * len(points):  # compaction costs more than a few extra lookups
            finished.append(minima[~can_improve])
            points, minima = points[can_improve], minima[can_improve]
            lower_bounds = lower_bounds[can_improve]
        candidates = in_plane[plane_index].take(points) + across_planes[plane_index]
        np.minimum(minima, candidates, out=minima)
    return np.concatenate([*finished, minima])
