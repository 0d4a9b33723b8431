"""What the cache records about each case."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convformer.data.digests import compute_image_digest
from convformer.data.intensity import compute_foreground_quantiles
from convformer.data.labels import clear_ignored_voxels
from convformer.data.scan import Scan


class Entry(NamedTuple):
    """One case in the cache. The index stores the fields by position.

    Attributes:
        start: The index of the case's first slice in the cache.
        shape: The source scan's (slices, rows, columns).
        spacing_mm: The source scan's spacing along those axes; None for raster images.
        voxel_counts: The voxel count of each foreground class in the source mask.
        content_digest: A hash of the decoded image, mask and spacing.
        image_digest: The result of `compute_image_digest`.
        offset: The number of cached pixels before the case's first one.
        plane_shape: The (rows, columns) of its cached slices.
        class_slices: For each foreground class, the case's cached slices that contain it.
        boundary_counts: For each foreground class, its in-plane pixel edges in the source mask.
        min_values: The source scan's minimum in each channel.
        retained_counts: `voxel_counts` after resampling, converted back to source voxels.
        foreground_quantiles: The result of `compute_foreground_quantiles`; [] for raster images.
    """

    start: int
    shape: Sequence[int]
    spacing_mm: Sequence[float] | None
    voxel_counts: list[int]
    content_digest: str
    image_digest: str
    offset: int
    plane_shape: Sequence[int]
    class_slices: list[list[int]]
    boundary_counts: list[int]
    min_values: list[float]
    retained_counts: list[float]
    foreground_quantiles: list[list[float]]

    @property
    def slice_indices(self) -> range:
        """The indices of the case's slices in the cache."""
        return range(self.start, self.start + self.shape[0])


def describe_case(
    scan: Scan, ground_truth: np.ndarray, mask: np.ndarray, resampled_size: int, class_count: int
) -> Entry:
    """Return a case's entry, with `start` and `offset` at 0. Ignored voxels are in no class.

    Args:
        scan: The source image.
        ground_truth: Class indices on the scan's grid.
        mask: The cached class indices.
        resampled_size: The scan's voxel count after resampling and before cropping.
        class_count: The number of foreground classes.
    """

    def count_classes(indices: np.ndarray) -> np.ndarray:
        indices = clear_ignored_voxels(indices)
        return np.bincount(indices[indices != 0], minlength=class_count + 1)[1:]

    digest = hashlib.sha256(repr((scan.shape, scan.spacing_mm)).encode())
    for plane in np.flip(scan.pixels, scan.format_1_flips):
        digest.update(np.ascontiguousarray(plane).data)
    voxel_counts, boundary_counts = np.zeros((2, class_count), int)
    for plane in map(np.ascontiguousarray, np.flip(ground_truth, scan.format_1_flips)):
        digest.update(plane.data)
        voxel_counts += count_classes(plane)
        for first, second in ((plane[1:], plane[:-1]), (plane[:, 1:], plane[:, :-1])):
            is_edge = first != second
            boundary_counts += count_classes(first[is_edge]) + count_classes(second[is_edge])
    slice_counts = np.array([count_classes(plane) for plane in mask])
    return Entry(
        start=0,
        shape=scan.shape,
        spacing_mm=scan.spacing_mm,
        voxel_counts=voxel_counts.tolist(),
        content_digest=digest.hexdigest()[:16],
        image_digest=compute_image_digest(scan),
        offset=0,
        plane_shape=mask.shape[1:],
        class_slices=[np.flatnonzero(counts).tolist() for counts in slice_counts.T],
        boundary_counts=boundary_counts.tolist(),
        min_values=[float(scan.pixels[..., index].min()) for index in range(scan.pixels.shape[3])],
        retained_counts=(slice_counts.sum(0) * ground_truth.size / resampled_size).tolist(),
        foreground_quantiles=(
            []
            if scan.is_raster
            else compute_foreground_quantiles(scan, clear_ignored_voxels(ground_truth))
        ),
    )
