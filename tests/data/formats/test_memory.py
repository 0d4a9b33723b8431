import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from helpers import DEVICES, LPS

from convformer import InputError
from convformer.data.formats.loading import open_channels
from convformer.data.formats.memory import open_in_memory

OBLIQUE = nib.affines.from_matvec(nib.eulerangles.euler2mat(2, 0.3, 0.2) * (1.1, 1.3, 7), (4, 5, 6))


def assert_same_frames(source, expected_source):
    for scan, expected in zip(source.frames, expected_source.frames, strict=True):
        assert scan.pixels.dtype == expected.pixels.dtype
        assert np.array_equal(scan.pixels, expected.pixels)
        assert scan.spacing_mm == expected.spacing_mm
        assert scan.has_orientation == expected.has_orientation
        assert np.allclose(scan.affine, expected.affine, atol=1e-5)


@pytest.mark.parametrize("affine", [OBLIQUE, LPS, None])
@pytest.mark.parametrize(("volume_count", "channels"), [(1, 1), (2, 1), (2, 2)])
def test_library_images_match_their_file(tmp_path, voxels, affine, volume_count, channels):
    stored = np.stack([voxels, -voxels], -1) if volume_count == 2 else voxels
    image, path = nib.Nifti1Image(stored, affine), tmp_path / "a.nii.gz"
    image.header["pixdim"][1:4] = 1.1, 1.3, 7
    image.to_filename(path)
    expected_labels = voxels if channels == 2 else stored
    for candidate in (image, nib.load(path), sitk.ReadImage(path)):
        source = open_in_memory(candidate, channels, None)
        assert_same_frames(source, open_channels([path], channels))
        labels = source.restore_layout([frame.pixels[..., 0] for frame in source.frames])
        is_reversed = isinstance(candidate, sitk.Image)
        assert np.array_equal(labels.T if is_reversed else labels, expected_labels)


def test_other_nibabel_classes_use_their_affine(voxels):
    expected = open_in_memory(nib.Nifti1Image(voxels, OBLIQUE), 1, None)
    for image_class in (nib.MGHImage, nib.Nifti1Pair, nib.Nifti2Image):
        assert_same_frames(open_in_memory(image_class(voxels, OBLIQUE), 1, None), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_tensor_matches_array(voxels, dtype, device):
    tensor = torch.tensor(voxels, dtype=dtype, device=device, requires_grad=dtype.is_floating_point)
    source = open_in_memory(tensor, 1, torch.tensor([3, 1.3, 1.3]))
    assert np.array_equal(source.restore_layout([source.scan.pixels[..., 0]]), voxels)
    assert (source.scan.spacing_mm, source.scan.has_orientation) == ((3, 1.3, 1.3), False)


def test_nan_is_filled_without_modifying_the_input(voxels):
    array = np.where(voxels == 7, np.nan, voxels)
    for image in (array, torch.from_numpy(array), nib.Nifti1Image(array, LPS)):
        assert open_in_memory(image, 1, None).scan.pixels.sum() == voxels.sum() - 7
        assert np.isnan(array).sum() == 1


@pytest.mark.parametrize(
    ("image", "spacing_mm", "expected_message"),
    [
        ([[1, 2]], None, "type list"),
        (np.zeros((2, 2, 2, 2)), None, "shape 2×2×2×2"),
        (np.zeros((2, 2)), (1, np.nan), "2 positive numbers"),
        (np.zeros((2, 2)), 1.5, "2 positive numbers"),
        (nib.Nifti1Image(np.zeros((2, 2, 2)), LPS), (1, 1, 1), "only for arrays"),
    ],
)
def test_invalid_input_is_rejected(image, spacing_mm, expected_message):
    with pytest.raises(InputError, match=expected_message):
        open_in_memory(image, 1, spacing_mm)
