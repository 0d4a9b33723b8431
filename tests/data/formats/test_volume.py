import itertools

import nibabel as nib
import numpy as np
import pytest
from helpers import load_nifti, save_nifti

from convformer.data.formats.loading import open_file
from convformer.data.scan import check_same_grid


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1.5, 1.5, 8), (6, 1, 1)])
def test_all_48_orientations_load_identically_and_round_trip(tmp_path, voxels, spacing):
    original = nib.load(save_nifti(tmp_path / "original.nii", voxels, spacing))
    expected = open_file(tmp_path / "original.nii").scan
    for axis_order, signs in itertools.product(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    ):
        reoriented = original.as_reoriented(np.column_stack([axis_order, signs]))
        reoriented.to_filename(tmp_path / "reoriented.nii")
        source = open_file(tmp_path / "reoriented.nii")
        assert np.array_equal(source.scan.pixels, expected.pixels)
        check_same_grid(expected, source.scan)
        source.write_frames([expected.pixels[..., 0]], tmp_path / "restored.nii")
        assert np.array_equal(load_nifti(tmp_path / "restored.nii"), reoriented.dataobj)
