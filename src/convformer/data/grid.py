"""Matching of a mask, or another channel, to the voxels of its image."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from convformer.data.scan import SPACING_TOLERANCE, Scan, check_same_grid, describe_grid_difference
from convformer.errors import InputError


def align_to_grid(reference: Scan, other: Scan) -> Scan:
    """Return `other` with the axis order and the geometry of `reference`, without resampling.

    nibabel and ITK read an incomplete or inconsistent header differently, and save what they read.
    So the grids also match if one of them is among the other's `alternative_affines`.

    Raises:
        InputError: If the grids differ, or match in two ways that pair different voxels.
    """
    # Imported here, because skipping a finished run would otherwise take 0.3 s longer.
    from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

    matches = {}
    for expected, actual in _list_grid_pairs(reference, other):
        assert expected.affine is not None and actual.affine is not None
        orientation = io_orientation(np.linalg.inv(expected.affine) @ actual.affine)
        if np.isnan(orientation).any():
            continue
        orientation[np.equal(other.shape, 1), 1] = 1  # flipping one voxel has no effect
        affine = actual.affine @ inv_ornt_aff(orientation, other.shape)
        pixels = apply_orientation(other.pixels, orientation)
        if not describe_grid_difference(expected, _replace_affine(other, affine, pixels)):
            matches[orientation.tobytes()] = pixels
    if len(matches) > 1:
        raise InputError(
            f"{other.path} matches the grid of {reference.path} both as stored and mirrored, "
            "because the qform and the sform of one of them disagree. Make those two equal."
        )
    if not matches:
        check_same_grid(reference, other)
        return other
    return replace(
        other,
        pixels=matches.popitem()[1],
        spacing_mm=reference.spacing_mm,
        affine=reference.affine,
        alternative_affines=reference.alternative_affines,
    )


def _list_grid_pairs(reference: Scan, other: Scan) -> Iterator[tuple[Scan, Scan]]:
    """Yield each interpretation of the two headers under which the grids may be equal."""
    if reference.affine is None or other.affine is None:
        return
    yield reference, other
    # A file that a library saved from its own interpretation has a consistent header.
    if not other.alternative_affines:
        for affine in reference.alternative_affines:
            yield _replace_affine(reference, affine, reference.pixels), other
    # Results use the spacing of `reference`, so that must not be the one that a library lost.
    spacings = [sorted(scan.spacing_mm or ()) for scan in (reference, other)]
    is_same_spacing = np.allclose(spacings[0], spacings[1], rtol=SPACING_TOLERANCE)
    if is_same_spacing and not reference.alternative_affines:
        for affine in other.alternative_affines:
            yield reference, _replace_affine(other, affine, other.pixels)


def _replace_affine(scan: Scan, affine: np.ndarray, pixels: np.ndarray) -> Scan:
    spacing_mm = tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist())
    return replace(scan, pixels=pixels, affine=affine, spacing_mm=spacing_mm)
