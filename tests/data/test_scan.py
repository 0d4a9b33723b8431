import nibabel as nib
import numpy as np
import pytest
from helpers import save_nifti

from convformer import InputError
from convformer.data.formats.loading import open_file
from convformer.data.scan import check_same_grid


@pytest.mark.parametrize(
    ("affine", "expected_message"),
    [
        (np.diag([-1, -2, 3.3, 1]), "spacing"),
        (nib.affines.from_matvec(np.diag([-1.0, -2, 3]), (0, 0, 4)), "origin"),
        (np.diag([1.0, -2, 3, 1]), "origin"),
        (nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2) * (-1, -2, 3)), "directions"),
        (np.diag([-1.0001, -2, 3, 1]) + 1e-5, None),
    ],
)
def test_check_same_grid_rejects_differences_beyond_rounding(
    tmp_path, voxels, affine, expected_message
):
    image = open_file(save_nifti(tmp_path / "a.nii", voxels, (1, 2, 3))).scan
    affine[3] = (0, 0, 0, 1)
    mask = open_file(save_nifti(tmp_path / "b.nii", voxels, affine=affine)).scan
    if expected_message is None:
        assert check_same_grid(image, mask) is None
    else:
        with pytest.raises(InputError, match=rf"b\.nii.*{expected_message}"):
            check_same_grid(image, mask)
