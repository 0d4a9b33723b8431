import highdicom as hd
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_helpers import VOLUME, create_image, create_series, open_only_input, save_images
from PIL import Image
from scipy.spatial.transform import Rotation

from convformer import InputError
from convformer.data.formats.loading import open_file
from convformer.data.preprocess import Preprocessing

LABELS = (VOLUME > 2000).astype(np.uint8)


def save_thresholded_masks(directory):
    source = open_only_input(directory / "in")
    masks = [(scan.pixels[..., 0] > 2000).astype(np.uint8) for scan in source.frames]
    source.save_masks(masks, directory, "mask", {1: "bone"})
    return source, masks


def list_mask_names(directory):
    return sorted(path.name for path in directory.glob("mask*"))


@pytest.mark.parametrize("seed", range(6))
def test_oblique_or_tilted_series_agrees_with_nifti(tmp_path, seed):
    row, column, normal = Rotation.random(rng=seed).as_matrix().T
    step = 5 * normal + (seed % 2) * 1.5 * column
    slices = create_series(ImageOrientationPatient=[*row.round(8), *column.round(8)])
    for index, image in enumerate(slices):
        image.ImagePositionPatient = list((10 + index * step).round(8))
    save_images(tmp_path / "in", slices)
    affine = np.eye(4)
    affine[:3] = np.column_stack([3 * row, 2 * column, step, [10] * 3]) * [[-1], [-1], [1]]
    nib.Nifti1Image(VOLUME.T, affine).to_filename(tmp_path / "scan.nii")

    source, (mask,) = save_thresholded_masks(tmp_path)
    for name, expected in (("scan.nii", source.scan.pixels[..., 0]), ("mask.nii.gz", mask)):
        scan = open_file(tmp_path / name).scan
        assert np.array_equal(scan.pixels[..., 0], expected)
        assert scan.spacing_mm == pytest.approx(source.scan.spacing_mm, rel=1e-4)
        assert np.allclose(scan.affine, source.scan.affine, atol=1e-4)
    assert np.allclose(nib.load(tmp_path / "mask.nii.gz").affine, affine, atol=1e-4)
    assert source.compute_volume_ml(mask > 0) == pytest.approx(LABELS.sum() * 30 / 1000)


def test_mask_of_tilted_series_overlays_it_in_simpleitk(tmp_path):
    slices = create_series(ImageOrientationPatient=[1, 0, 0, 0, 0.96, 0.28])
    paths = save_images(tmp_path / "in", slices)
    save_thresholded_masks(tmp_path)
    series, mask = sitk.ReadImage(list(map(str, paths))), sitk.ReadImage(tmp_path / "mask.nii.gz")
    expected = series.TransformIndexToPhysicalPoint((9, 11, 3))
    assert mask.TransformIndexToPhysicalPoint((9, 11, 3)) == pytest.approx(expected, abs=1e-3)


def test_positions_rounded_to_one_decimal_are_even(tmp_path):
    save_images(tmp_path / "in", create_series(VOLUME, [0, 0.6, 1.3, 1.9]))
    save_thresholded_masks(tmp_path)
    assert list_mask_names(tmp_path) == ["mask.dcm", "mask.nii.gz"]


def test_uneven_series_gets_seg_and_volume_of_true_positions(tmp_path):
    save_images(tmp_path / "in", create_series(VOLUME, [0, 4, 8, 20]))
    source, (mask,) = save_thresholded_masks(tmp_path)
    assert list_mask_names(tmp_path) == ["mask.dcm"]
    expected_ml = LABELS.sum((1, 2)) @ [4, 4, 8, 12] * 6 / 1000
    assert source.compute_volume_ml(mask > 0) == pytest.approx(expected_ml)


@pytest.mark.parametrize(("last_z_mm", "has_position"), [(15, True), (30, False)])
def test_seg_failure_keeps_nifti_mask(tmp_path, monkeypatch, last_z_mm, has_position):
    def fail_construction(*arguments, **options):
        raise KeyError("unexpected")

    monkeypatch.setattr(hd.seg, "Segmentation", fail_construction)
    save_images(tmp_path / "in", create_series(VOLUME, [0, 5, 10, last_z_mm]))
    with pytest.raises(InputError, match=r"No DICOM SEG .*unexpected.*mask\.nii\.gz"):
        save_thresholded_masks(tmp_path)
    assert list_mask_names(tmp_path) == ["mask.nii.gz"]
    image = nib.load(tmp_path / "mask.nii.gz")
    assert np.array_equal(image.dataobj, LABELS.T)
    assert bool(image.header["sform_code"] or image.header["qform_code"]) == has_position


def test_cine_gets_4d_nifti(tmp_path):
    for time_ms, volume in ((0, VOLUME), (40, VOLUME[::-1])):
        slices = create_series(volume, SeriesInstanceUID="1.2", TriggerTime=time_ms)
        save_images(tmp_path / "in", slices)
    source, masks = save_thresholded_masks(tmp_path)
    assert list_mask_names(tmp_path) == ["mask.nii.gz"]
    image = nib.load(tmp_path / "mask.nii.gz")
    assert np.array_equal(np.asarray(image.dataobj).T, [LABELS, LABELS[::-1]])
    assert np.array_equal(source.restore_layout(masks), [LABELS, LABELS[::-1]])
    assert image.affine @ [1, 1, 1, 1] == pytest.approx([2, -9, 5, 1])


def test_radiograph_gets_png_and_seg_but_no_volume(tmp_path):
    image = create_image(VOLUME[0], Modality="CR", ImagerPixelSpacing=[0.2, 0.2])
    save_images(tmp_path / "in", [image])
    source, (mask,) = save_thresholded_masks(tmp_path)
    assert np.array_equal(Image.open(tmp_path / "mask.png"), LABELS[0])
    segmentation = hd.seg.segread(tmp_path / "mask.dcm")
    actual = segmentation.get_pixels_by_source_instance([image.SOPInstanceUID])
    assert np.array_equal(actual.squeeze(), LABELS[0])
    assert source.compute_volume_ml(mask > 0) is None


def test_ultrasound_loop_gets_4d_nifti(tmp_path):
    save_images(tmp_path / "in", [create_image(VOLUME, Modality="US", PixelSpacing=[2, 3])])
    save_thresholded_masks(tmp_path)
    image = nib.load(tmp_path / "mask.nii.gz")
    assert np.array_equal(image.dataobj, LABELS[:, None].T)
    assert image.header.get_zooms()[:2] == (3, 2)


@pytest.mark.parametrize("preprocessing", [Preprocessing(8), Preprocessing(8, 3, colour=True)])
def test_calibrated_colour_image_is_preprocessed_like_png(tmp_path, preprocessing):
    rgb = np.moveaxis(VOLUME[:3] // 32, 0, -1).astype(np.uint8, order="C")
    save_images(tmp_path / "in", [create_image(rgb, "RGB", Modality="US", PixelSpacing=[2, 3])])
    Image.fromarray(rgb).save(tmp_path / "image.png")
    expected = preprocessing.resample(open_file(tmp_path / "image.png").scan)
    assert np.array_equal(preprocessing.resample(open_only_input(tmp_path / "in").scan), expected)
