"""Volumes that share a voxel lattice but differ in extent, such as a cropped mask and its image."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from convformer.data.grid import align_to_grid
from convformer.data.scan import Scan, check_size
from convformer.errors import InputError

MAX_OFFSET_VOXELS = 0.1  # the distance from a lattice point that counts as rounding


def move_to_grid(indices: np.ndarray, mask: Scan, image: Scan) -> np.ndarray:
    """Pad or crop `indices`, which are on the grid of `mask`, to the grid of `image`.

    Raises:
        InputError: If the lattices differ, or foreground lies outside the image.
    """
    if not indices.any():  # an empty segmentation has an arbitrary geometry
        return np.zeros(image.shape, np.uint8)
    with suppress(InputError):
        return align_to_grid(image, replace(mask, pixels=indices[..., None])).pixels[..., 0]
    aligned, start = _align_axes(indices, mask, image)
    lower, upper = np.clip([start, start + aligned.shape], 0, image.shape)
    inside = aligned[tuple(map(slice, lower - start, upper - start))]
    if outside_count := np.count_nonzero(aligned) - np.count_nonzero(inside):
        raise InputError(
            f"{mask.path} has {outside_count:,} foreground voxels outside {image.path}. Check that "
            "they belong together, and export the segmentation with the image as reference volume."
        )
    result = np.zeros(image.shape, np.uint8)
    result[tuple(map(slice, lower, upper))] = inside
    return result


def extend_grid(first: Scan, second: Scan) -> Scan:
    """Return a blank scan on the lattice of two masks, which covers the extents of both.

    Raises:
        InputError: If the lattices differ.
    """
    if not (first.pixels.any() and second.pixels.any()):  # an empty mask's geometry is arbitrary
        first = second = max(first, second, key=lambda mask: (mask.pixels.any(), mask.pixels.size))
    aligned, start = _align_axes(second.pixels[..., 0], second, first)
    lower = np.minimum(start, 0)
    shape = (np.maximum(start + aligned.shape, first.shape) - lower).tolist()
    check_size(second.path, shape[::-1])
    translation = np.eye(4)
    translation[:3, 3] = lower
    pixels = np.broadcast_to(np.uint8(0), (*shape, 1))
    return Scan(first.path, pixels, first.spacing_mm, _get_affine(first) @ translation)


def _get_affine(scan: Scan) -> np.ndarray:
    """Return the scan's affine. A raster image has 1 mm pixels at the origin, as in Slicer."""
    raster_affine = np.array([[0, 0, -1, 0], [0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]], float)
    return raster_affine if scan.affine is None else scan.affine


def _align_axes(array: np.ndarray, mask: Scan, image: Scan) -> tuple[np.ndarray, np.ndarray]:
    """Return `array` with the axes of `image`, and the index in `image` of its first voxel."""
    transform = np.linalg.solve(_get_affine(image), _get_affine(mask))[:3]
    rounded = np.rint(transform).astype(int)
    axes, start = rounded[:, :3], rounded[:, 3]
    max_offset = (np.abs(transform - rounded) @ [*mask.shape, 1]).max()
    if max_offset > MAX_OFFSET_VOXELS or not np.array_equal(axes @ axes.T, np.eye(3)):
        raise InputError(
            f"{mask.path} is not on the voxel lattice of {image.path}: their spacings, axes or "
            "voxel centres differ. Export the segmentation with the image as reference volume."
        )
    # A crop that is one voxel thick has another slice axis than its image.
    array = array.transpose(np.abs(axes).argmax(1))
    is_flipped = axes.sum(1) < 0
    start = start - is_flipped * (np.array(array.shape) - 1)
    return np.flip(array, tuple(np.flatnonzero(is_flipped))), start
