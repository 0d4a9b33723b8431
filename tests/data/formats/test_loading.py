import errno
import gzip
import struct

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import save_nifti, save_raster

from convformer import InputError
from convformer.data.formats.loading import open_file, translate_read_errors


def test_oversized_header_is_rejected_before_decoding(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((9000, 9000, 9000))
    header["vox_offset"] = 352
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(600)))
    nrrd = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9000 9000 9000\nencoding: raw\n\n"
    (tmp_path / "a.nrrd").write_text(nrrd)
    bitmap = bytearray(save_raster(tmp_path / "a.bmp", np.zeros((2, 2), np.uint8)).read_bytes())
    for size in (13_000, 60_000):
        bitmap[18:26] = struct.pack("<ii", size, size)
        (tmp_path / f"{size}.bmp").write_bytes(bitmap)
    for file_name in ("a.nii.gz", "a.nrrd", "13000.bmp", "60000.bmp"):
        with pytest.raises(InputError, match="above the limit"):
            open_file(tmp_path / file_name)


@pytest.mark.parametrize(
    ("minimum", "expected_fill"), [(-1024, -1024), (-1.5, -1.5), (0, 0), (20, 0)]
)
def test_non_finite_voxels_become_background(tmp_path, voxels, minimum, expected_fill):
    volume = voxels.astype(np.float32) + minimum
    volume[-1, -1, -3:] = np.nan, np.inf, -np.inf
    path = save_nifti(tmp_path / "a.nii", volume)
    for as_mask, fill in ((False, expected_fill), (True, 0)):
        pixels = open_file(path, as_mask).scan.pixels[..., 0].T
        assert np.array_equal(pixels, np.where(np.isfinite(volume), volume, fill))


def test_only_nan_is_an_invalid_image_and_an_empty_mask(tmp_path):
    path = save_nifti(tmp_path / "a.nii", np.full((3, 3, 3), np.nan))
    with pytest.raises(InputError, match=r"a\.nii has only NaN"):
        open_file(path)
    assert not open_file(path, as_mask=True).scan.pixels.any()


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        RuntimeError("itkImportImageContainer.hxx:190:\nFailed to allocate memory for image."),
        RuntimeError("Exception thrown in SimpleITK ImageFileReader_Execute: std::bad_alloc"),
        RuntimeError("[nrrd] _nrrdCalloc: couldn't allocate 78643200 things of size 2"),
    ],
)
def test_allocation_failure_is_not_reported_as_corruption(tmp_path, error):
    with pytest.raises(InputError, match="not enough memory"), translate_read_errors(tmp_path):
        raise error


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_truncated_file_is_rejected(tmp_path, suffix, compress):
    volume = np.random.default_rng(0).integers(0, 1000, (8, 32, 32), np.int16)
    path = tmp_path / f"a{suffix}"
    sitk.WriteImage(sitk.GetImageFromArray(volume), path, compress)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match="truncated"):
        open_file(path)
