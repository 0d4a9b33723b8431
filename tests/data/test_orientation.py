import itertools
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import LPS, save_nifti
from scipy.spatial.transform import Rotation

from convformer import load
from convformer.data.formats.loading import open_file
from convformer.data.orientation import SliceTransform, find_display_transform
from convformer.data.scan import Scan

# The long axis from base to apex, in LPS, of typical, vertical and horizontal hearts.
LONG_AXES = [(0.74, -0.5, -0.44), (0.45, -0.45, -0.77), (0.4, -0.88, -0.2)]


def create_short_axis_affine(long_axis, spacing, degrees=0):
    """(i, j, k) run towards the back and left, towards the feet, and along the long axis."""
    normal = np.divide(long_axis, np.linalg.norm(long_axis))
    right = np.array([-normal[1], normal[0], 0]) / np.hypot(*normal[:2])
    down = np.cross(right, normal)
    assert down[2] < 0
    rotation = Rotation.from_rotvec(normal * degrees, degrees=True).as_matrix()
    affine = np.eye(4)
    affine[:3, :3] = rotation @ np.column_stack([right, down, normal]) * spacing
    return LPS @ affine


def load_displayed_slices(path):
    scan = open_file(path).scan
    return find_display_transform(scan).apply_forward(scan.pixels)[..., 0]


@pytest.mark.parametrize("degrees", [-35, 0, 35])
@pytest.mark.parametrize("long_axis", LONG_AXES)
def test_short_axis_slices_are_displayed_alike_in_every_storage_order(long_axis, degrees, tmp_path):
    plane = np.arange(20, dtype=np.int16).reshape(4, 5)
    affine = create_short_axis_affine(long_axis, (1.5, 1.5, 8), degrees)
    image = nib.Nifti1Image(np.dstack([plane.T] * 3), affine)
    for order, signs in itertools.product(
        [(0, 1, 2), (2, 0, 1), (1, 0, 2)], [(1, 1, 1), (-1, 1, -1)]
    ):
        image.as_reoriented(np.column_stack([order, signs])).to_filename(tmp_path / "a.nii")
        assert np.array_equal(load_displayed_slices(tmp_path / "a.nii")[0], plane)


@pytest.mark.parametrize("tilt_degrees", [0, 25])
def test_axial_slices_keep_the_standard_orientation(tilt_degrees, tmp_path):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("x", tilt_degrees, degrees=True).as_matrix() * (1, 1, 5)
    scan = open_file(save_nifti(tmp_path / "a.nii", np.zeros((4, 5, 3), "i2"), affine=affine)).scan
    assert find_display_transform(scan) == SliceTransform()


@pytest.mark.parametrize("spacing", [(5, 1, 1), (1, 5, 1)], ids=["sagittal", "coronal"])
def test_head_is_at_the_top_of_other_slices(spacing, tmp_path):
    heights = np.indices((4, 5, 6), np.int16)[2]
    slices = load_displayed_slices(save_nifti(tmp_path / "a.nii", heights, spacing))
    assert slices[0, :, 0].tolist() == [5, 4, 3, 2, 1, 0]


def test_scan_without_an_orientation_is_not_transformed():
    scan = Scan(Path("a"), np.zeros((2, 3, 4, 1)), (5, 1, 1), np.diag([5.0, 1, 1, 1]))
    assert find_display_transform(scan) == SliceTransform()


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("flipped_axes", [(), (1,), (2,), (1, 2)])
def test_inverse_restores_the_array(transpose, flipped_axes):
    array, transform = np.arange(48).reshape(2, 3, 4, 2), SliceTransform(transpose, flipped_axes)
    assert np.array_equal(transform.apply_inverse(transform.apply_forward(array)), array)


@pytest.mark.parametrize("long_axis", LONG_AXES)
def test_true_header_gives_the_mask_of_the_placeholder(long_axis, phantom, trained_run, tmp_path):
    path = phantom / "training/patient001/patient001_frame01.nii.gz"
    image, predictor = nib.load(path), load(trained_run.directory, device="cpu")
    affine = create_short_axis_affine(long_axis, image.header.get_zooms())
    expected = predictor.predict(path)
    actual = predictor.predict(save_nifti(tmp_path / "a.nii", image.get_fdata(), affine=affine))
    assert np.count_nonzero(actual != expected) < 0.001 * np.count_nonzero(expected)
