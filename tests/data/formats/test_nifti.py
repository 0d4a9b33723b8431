import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import LPS, load_nifti, save_nifti

from convformer import InputError
from convformer.data.cache_entry import describe_case
from convformer.data.formats.loading import open_channels, open_file
from convformer.data.grid import align_to_grid
from convformer.data.preprocess import Preprocessing
from convformer.evaluation.metrics import compute_distances


def test_spacing_is_read_from_pixdim_and_preserved_in_masks(tmp_path, voxels):
    image = nib.Nifti1Image(voxels, LPS)
    image.header.set_zooms((1.3, 1.3, 10))
    image.to_filename(tmp_path / "a.nii.gz")
    source = open_file(tmp_path / "a.nii.gz")
    mask = np.zeros(source.scan.shape, np.uint8)
    mask[2, 1:4, 1:4] = 1
    assert compute_distances(mask > 0, np.roll(mask, 1, 0) > 0, source.scan.spacing_mm).hd == 10
    source.write_frames([mask], tmp_path / "mask.nii.gz")
    saved = nib.load(tmp_path / "mask.nii.gz")
    assert saved.header.get_zooms() == pytest.approx((1.3, 1.3, 10))
    assert np.array_equal(saved.affine, LPS)


def test_sheared_sform_is_preserved(tmp_path, voxels):
    affine = np.diag([1.0, 2, 3, 1])
    affine[0, 1] = 0.001
    source = open_file(save_nifti(tmp_path / "a.nii", voxels, affine=affine))
    source.write_frames([source.scan.pixels[..., 0]], tmp_path / "b.nii")
    assert np.allclose(nib.load(tmp_path / "b.nii").affine, affine)


SCANNER = nib.affines.from_matvec(np.diag([-1.0, -2, 3]), (4, 5, 6))
MIRRORED = nib.affines.from_matvec(np.diag([1.0, -2, 3]), (0, 5, 6))
TEMPLATE = nib.affines.from_matvec(np.diag([-1.2, -2.4, 3.6]), (90, 90, -70))
TILTED = nib.affines.from_matvec(np.array([[-1.0, 0, 0], [0, -2, 1], [0, 0, 3]]))
DEGENERATE = np.diag([0.0, 0, 0, 1])


def save_with_header(path, voxels, pixdim, sform=None, qform=None, sform_code=2, units=0):
    """Write the header fields as given, which nibabel's own writer would repair."""
    header = nib.Nifti1Header()
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    if qform is not None:
        header.set_qform(qform, 1)
    if sform is not None:
        header.set_sform(sform, sform_code)
    header["pixdim"][1:4], header["xyzt_units"], header["vox_offset"] = pixdim, units, 352
    path.write_bytes(header.binaryblock + bytes(4) + voxels.tobytes("F"))
    return path


HEADERS = {
    "no codes": ({"pixdim": (1, 2, 3)}, (1, 2, 3)),
    "qform only": ({"pixdim": (1, 2, 3), "qform": SCANNER}, (1, 2, 3)),
    "placeholder sform": ({"pixdim": (1, 2, 3), "sform": LPS}, (1, 2, 3)),
    "default pixdim": ({"pixdim": (1, 1, 1), "sform": SCANNER}, (1, 2, 3)),
    "stale pixdim": ({"pixdim": (2, 4, 6), "sform": SCANNER}, (1, 2, 3)),
    "zero pixdim": ({"pixdim": (1, 2, 0), "sform": SCANNER}, (1, 2, 3)),
    "negative pixdim": ({"pixdim": (-1, 2, 3), "qform": SCANNER}, (1, 2, 3)),
    "registration": ({"pixdim": (1, 2, 3), "qform": SCANNER, "sform": TEMPLATE}, (1, 2, 3)),
    "degenerate sform": ({"pixdim": (1, 2, 3), "qform": SCANNER, "sform": DEGENERATE}, (1, 2, 3)),
    "microns": ({"pixdim": (1, 2, 3), "qform": SCANNER, "units": 3 + 8}, (0.001, 0.002, 0.003)),
    "metres": ({"pixdim": (1, 2, 3), "qform": SCANNER, "units": 1}, (1000, 2000, 3000)),
    "invalid time unit": ({"pixdim": (1, 2, 3), "qform": SCANNER, "units": 2 + 56}, (1, 2, 3)),
}


@pytest.mark.parametrize("name", HEADERS)
def test_header_gives_spacing_and_masks_overlay_in_nibabel_and_itk(tmp_path, voxels, name):
    fields, expected_spacing = HEADERS[name]
    path, mask_path = save_with_header(tmp_path / "a.nii", voxels, **fields), tmp_path / "b.nii"
    source = open_file(path)
    assert source.scan.spacing_mm == expected_spacing[::-1]
    assert np.array_equal(source.scan.pixels[..., 0], voxels.T)
    assert source.scan.has_orientation == (name != "no codes")

    source.write_frames([source.scan.pixels[..., 0]], mask_path)
    assert np.array_equal(load_nifti(mask_path), voxels)
    assert np.array_equal(nib.load(mask_path).affine, nib.load(path).affine)
    image, mask = sitk.ReadImage(path), sitk.ReadImage(mask_path)
    for getter in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert getter(mask) == getter(image)


@pytest.mark.parametrize("library", ["nibabel", "itk"])
@pytest.mark.parametrize("name", [name for name in HEADERS if name != "degenerate sform"])
def test_copy_saved_by_another_library_aligns_voxel_by_voxel(tmp_path, voxels, name, library):
    path = save_with_header(tmp_path / "a.nii", voxels, **HEADERS[name][0])
    if library == "itk":
        sitk.WriteImage(sitk.ReadImage(path), tmp_path / "b.nii")
    else:
        save_nifti(tmp_path / "b.nii", voxels, affine=nib.load(path).affine)
    image = open_file(path).scan
    aligned = align_to_grid(image, open_file(tmp_path / "b.nii").scan)
    assert np.array_equal(aligned.pixels, image.pixels)
    assert aligned.spacing_mm == image.spacing_mm


def test_mirrored_qform_and_sform_are_ambiguous_only_against_another_header(tmp_path, voxels):
    path = save_with_header(tmp_path / "a.nii", voxels, (1, 2, 3), MIRRORED, SCANNER)
    image = open_file(path).scan
    assert np.array_equal(image.pixels[..., 0], voxels[::-1].T)
    assert np.array_equal(align_to_grid(image, open_file(path).scan).pixels, image.pixels)
    sitk.WriteImage(sitk.ReadImage(path), tmp_path / "b.nii")
    with pytest.raises(InputError, match="qform and the sform"):
        align_to_grid(image, open_file(tmp_path / "b.nii").scan)


def test_reference_that_lost_its_spacing_is_rejected(tmp_path, voxels):
    original = open_file(save_with_header(tmp_path / "a.nii", voxels, (1, 2, 3), LPS)).scan
    with pytest.raises(InputError, match="spacing"):
        align_to_grid(open_file(save_nifti(tmp_path / "b.nii", voxels)).scan, original)


def test_zero_pixdim_without_sform_is_rejected_unless_it_is_a_single_slice(tmp_path, voxels):
    for placeholder in (None, LPS):
        with pytest.raises(InputError, match="spacing of 1×2×0 mm"):
            open_file(save_with_header(tmp_path / "a.nii", voxels, (1, 2, 0), placeholder))
    source = open_file(save_with_header(tmp_path / "a.nii", voxels[..., 0], (0.5, 2, 0)))
    assert source.scan.spacing_mm == (1, 2, 0.5)
    assert np.array_equal(source.restore_layout([source.scan.pixels[..., 0]]), voxels[..., 0])


@pytest.mark.parametrize("slice_pixdim", [3, 10**0.5])
def test_tilted_grid_has_true_volume_and_steps(tmp_path, voxels, slice_pixdim):
    path = save_with_header(tmp_path / "a.nii", voxels, (1, 2, slice_pixdim), TILTED, TILTED)
    source = open_file(path)
    volume_ml = source.compute_volume_ml(np.ones(source.scan.shape, bool))
    assert volume_ml == pytest.approx(voxels.size * 6 / 1000, rel=1e-5)
    # One slice and one row further is 1 - 2 mm along y, and 3 mm along z.
    assert source.scan.sheared_steps_mm @ (1, 1, 0) == pytest.approx((0, -1, 3), abs=1e-4)
    assert open_file(save_nifti(tmp_path / "b.nii", voxels)).scan.sheared_steps_mm is None


@pytest.mark.parametrize("layout", ["rgb", "fifth axis", "fourth axis"])
def test_channels_are_read_and_masks_are_3d(tmp_path, voxels, layout):
    channels = np.stack([voxels, voxels + 1, voxels + 2], -1).astype(np.uint8)
    stored = {
        "rgb": channels.view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0],
        "fifth axis": channels[:, :, :, None],
        "fourth axis": channels,
    }[layout]
    source = open_channels([save_nifti(tmp_path / "a.nii.gz", stored)], channel_count=3)
    assert np.array_equal(source.scan.pixels, channels.transpose(2, 1, 0, 3))
    source.write_frames([source.scan.pixels[..., 0]], tmp_path / "b.nii.gz")
    assert np.array_equal(load_nifti(tmp_path / "b.nii.gz"), voxels)


@pytest.mark.parametrize("channel_count", [None, 1, 2])
def test_fourth_axis_is_time_unless_it_has_channel_count_entries(tmp_path, voxels, channel_count):
    cine = np.stack([voxels, voxels + 1, voxels + 2], -1)
    source = open_channels([save_nifti(tmp_path / "a.nii", cine)], channel_count)
    assert np.array_equal(source.restore_layout([f.pixels[..., 0] for f in source.frames]), cine)


@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<u1", "<f4"])
@pytest.mark.parametrize("scaling", [(1, 0), (1, -1024), (0.3, 0), (0.3, 0.7)])
def test_decoded_bytes_equal_those_of_nibabel(tmp_path, voxels, dtype, scaling):
    image = nib.Nifti1Image(voxels.astype(dtype), LPS, nib.Nifti1Header(endianness=dtype[0]))
    image.set_data_dtype(dtype)
    image.header.set_slope_inter(*scaling)
    image.to_filename(tmp_path / "a.nii.gz")
    expected, pixels = (
        load_nifti(tmp_path / "a.nii.gz"),
        open_file(tmp_path / "a.nii.gz").scan.pixels,
    )
    assert (pixels.dtype, pixels.tobytes()) == (expected.dtype, expected.T.tobytes())


def test_decoding_allocates_the_voxels_once(tmp_path):
    volume = np.zeros((256, 256, 200), np.float32)
    path = save_nifti(tmp_path / "a.nii.gz", volume)
    tracemalloc.start()
    open_file(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.4 * volume.nbytes


def test_format_1_checkpoints_see_a_file_without_orientation_as_nibabel_reads_it(tmp_path):
    voxels = np.random.default_rng(0).integers(99, size=(6, 6, 3), dtype=np.int16)
    image = nib.Nifti1Image(voxels, None)
    image.to_filename(tmp_path / "bare.nii")
    nib.Nifti1Image(voxels, nib.load(tmp_path / "bare.nii").affine).to_filename(
        tmp_path / "las.nii"
    )
    results = []
    for name in ("bare.nii", "las.nii"):
        scan = open_file(tmp_path / name).scan
        mask = (scan.pixels[..., 0] > 50).astype(np.uint8)
        slices = Preprocessing(6).find_transform(scan).apply_forward(scan.pixels)
        results.append(
            (slices.tolist(), describe_case(scan, mask, mask, mask.size, 1).content_digest)
        )
    assert results[0] == results[1]
