import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import load_nifti, save_nifti

from convformer import InputError
from convformer.data.formats.loading import open_channels, open_file
from convformer.data.grid import align_to_grid


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_itk_formats_match_nifti(tmp_path, voxels, suffix):
    expected = open_file(save_nifti(tmp_path / "a.nii.gz", voxels, (1, 2, 3))).scan
    sitk.WriteImage(sitk.ReadImage(tmp_path / "a.nii.gz"), tmp_path / f"a{suffix}")
    source = open_file((tmp_path / f"a{suffix}").rename(tmp_path / f"Müller 1.2{suffix.upper()}"))
    assert source.scan.spacing_mm == expected.spacing_mm == (3, 2, 1)
    assert np.array_equal(source.scan.pixels, expected.pixels)
    source.write_frames([expected.pixels[..., 0]], tmp_path / "restored.nii.gz")
    assert np.array_equal(load_nifti(tmp_path / "restored.nii.gz"), voxels)
    assert sitk.ReadImage(tmp_path / "restored.nii.gz").GetSpacing() == (1, 2, 3)


DIRECTIONS = "(1,0,0) (0,2,0) (0,0,3)"


def save_nrrd(path, voxels, *lines, encoding="raw"):
    sizes = " ".join(map(str, voxels.shape))
    header = ["NRRD0005", "type: short", f"dimension: {voxels.ndim}", f"sizes: {sizes}", *lines]
    header += ["endian: little", f"encoding: {encoding}"]
    content = voxels.astype("<i2").tobytes("F")
    content = gzip.compress(content) if encoding == "gzip" else content
    if path.suffix == ".nhdr":
        path.with_name("the voxels.raw").write_bytes(content)
        header, content = [*header, "data file: the voxels.raw"], b""
    path.write_bytes("\n".join([*header, "", ""]).encode() + content)
    return path


def save_metaimage(path, voxels, *lines):
    header = ["ObjectType = Image", "NDims = 3", "DimSize = 5 6 7", "ElementSpacing = 1 2 3"]
    header += [*lines, "ElementType = MET_SHORT", "ElementDataFile = LOCAL", ""]
    path.write_bytes("\n".join(header).encode() + voxels.tobytes("F"))
    return path


def assert_mask_overlays_in_itk(source, path):
    mask_path = path.with_name("mask.nii.gz")
    source.write_frames([source.scan.pixels[..., 0]], mask_path)
    difference = sitk.ReadImage(path) - sitk.ReadImage(mask_path)  # ITK compares the geometry
    assert not sitk.GetArrayFromImage(difference).any()
    aligned = align_to_grid(source.scan, open_file(mask_path).scan)
    assert np.array_equal(aligned.pixels, source.scan.pixels)


@pytest.mark.parametrize(
    ("space", "ras_signs", "has_orientation"),
    [
        ("space: right-anterior-superior", (1, 1), True),
        ("space: LAS", (-1, 1), True),
        ("space: LPS", (-1, -1), True),
        ("space: scanner-xyz", (-1, -1), False),
        ("space dimension: 3", (-1, -1), False),
    ],
)
def test_nrrd_space_matches_nifti(tmp_path, voxels, space, ras_signs, has_orientation):
    affine = np.diag([*ras_signs, 1, 1.0]) @ nib.affines.from_matvec(np.diag([1, 2, 3]), (4, 5, 6))
    expected = open_file(save_nifti(tmp_path / "a.nii", voxels, affine=affine)).scan
    lines = (space, f"space directions: {DIRECTIONS}", "space origin: (4,5,6)")
    source = open_file(save_nrrd(tmp_path / "a.nrrd", voxels, *lines))
    assert np.array_equal(source.scan.pixels, expected.pixels)
    assert np.allclose(source.scan.affine, expected.affine)
    assert source.scan.has_orientation == has_orientation
    assert_mask_overlays_in_itk(source, tmp_path / "a.nrrd")


@pytest.mark.parametrize(
    ("lines", "expected_spacing"),
    [
        (["spacings: 1 2 3"], (3, 2, 1)),
        (["spacings: 1 2 3", 'units: "cm" "cm" "inches"'], (76.2, 20, 10)),
        (["spacings: 1 2 3", 'units: "pixel" "pixel" ""'], (3, 2, 1)),
        (["space: LPS", "spacings: 1 2 3"], (3, 2, 1)),
        *(
            (
                [
                    "space: LPS",
                    f"space directions: {DIRECTIONS}",
                    "space units:" + f' "{unit}"' * 3,
                ],
                (0.003, 0.002, 0.001),
            )
            for unit in ("microns", "um", "µm", "Micrometres")
        ),
    ],
)
def test_nrrd_spacing_is_in_mm(tmp_path, voxels, lines, expected_spacing):
    scan = open_file(save_nrrd(tmp_path / "a.nrrd", voxels, *lines)).scan
    assert scan.spacing_mm == expected_spacing
    assert np.array_equal(scan.pixels[..., 0], voxels.T)


def test_unknown_unit_is_rejected(tmp_path, voxels):
    path = save_nrrd(tmp_path / "a.nrrd", voxels, "spacings: 1 2 3", 'units: "mm" "mm" "ms"')
    with pytest.raises(InputError, match='unit "ms"'):
        open_file(path)


def test_sheared_nrrd_has_true_volume(tmp_path, voxels):
    lines = ("space: LPS", "space directions: (1,0,0) (0,2,0) (0,1,3)")
    scan = open_file(save_nrrd(tmp_path / "a.nrrd", voxels, *lines)).scan
    assert scan.voxel_volume_mm3 == pytest.approx(6, rel=1e-5)


@pytest.mark.parametrize(
    ("lines", "flipped_axes", "has_orientation"),
    [
        ([], (), False),
        (["AnatomicalOrientation = ???"], (), False),
        (["AnatomicalOrientation = RAI"], (), True),
        (["AnatomicalOrientation = LPI"], (0, 1), True),
        (["TransformMatrix = 1 0 0 0 1 0 0 0 1", "AnatomicalOrientation = LPI"], (), True),
        (["TransformMatrix = 1 0 0 0 -1 0 0 0 1"], (1,), True),
    ],
)
def test_metaimage_orientation(tmp_path, voxels, lines, flipped_axes, has_orientation):
    source = open_file(save_metaimage(tmp_path / "a.mha", voxels, *lines))
    assert np.array_equal(source.scan.pixels[..., 0], np.flip(voxels, flipped_axes).T)
    assert source.scan.has_orientation == has_orientation
    assert_mask_overlays_in_itk(source, tmp_path / "a.mha")


def test_metaimage_distance_units(tmp_path, voxels):
    path = save_metaimage(tmp_path / "a.mha", voxels, "DistanceUnits = cm")
    assert open_file(path).scan.spacing_mm == (30, 20, 10)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_2d_file_has_a_2d_mask(tmp_path, voxels, suffix):
    image = sitk.GetImageFromArray(voxels[0])
    image.SetSpacing((0.5, 2))
    image.SetOrigin((3, 4))
    sitk.WriteImage(image, tmp_path / f"a{suffix}")
    source = open_file(tmp_path / f"a{suffix}")
    assert (source.scan.spacing_mm, source.scan.has_orientation) == ((1, 2, 0.5), False)
    assert np.array_equal(source.restore_layout([source.scan.pixels[..., 0]]), voxels[0])
    assert_mask_overlays_in_itk(source, tmp_path / f"a{suffix}")


def test_2d_nrrd_in_3d_space(tmp_path, voxels):
    lines = ("space: LPS", "space directions: (0.5,0,0) (0,0,2)")
    scan = open_file(save_nrrd(tmp_path / "a.nrrd", voxels[..., 0], *lines)).scan
    assert scan.spacing_mm == (1, 2, 0.5)
    assert np.array_equal(scan.pixels[0, ..., 0], voxels[..., 0].T)


@pytest.mark.parametrize(("name", "encoding"), [("a.nrrd", "gzip"), ("a.nhdr", "raw")])
@pytest.mark.parametrize("axis", [0, 3])
@pytest.mark.parametrize(
    ("kind", "is_sequence", "frame_count"),
    [("vector", 0, 1), ("list", 0, 1), ("list", 1, 2), ("time", 0, 2), ("domain", 0, 2)],
)
def test_fourth_nrrd_axis(tmp_path, voxels, name, encoding, axis, kind, is_sequence, frame_count):
    kinds, directions = ["domain"] * 3, DIRECTIONS.split()
    kinds.insert(axis, kind)
    directions.insert(axis, "none")
    lines = ["space: LPS", f"space directions: {' '.join(directions)}", f"kinds: {' '.join(kinds)}"]
    lines += [f"axis {axis} index type:=numeric"] * is_sequence
    path = save_nrrd(tmp_path / name, np.stack([voxels, -voxels], axis), *lines, encoding=encoding)
    assert len(open_file(path).frames) == frame_count
    source = open_channels([path], channel_count=2)
    assert np.array_equal(source.scan.pixels, np.stack([voxels.T, -voxels.T], -1))
    assert source.scan.spacing_mm == (3, 2, 1)
    assert source.restore_layout([source.scan.pixels[..., 0]]).shape == (7, 6, 5)


def test_nrrd_space_with_time_is_reoriented(tmp_path, voxels):
    lines = ("space: RAST", "space directions: (1,0,0,0) (0,2,0,0) (0,0,3,0) (0,0,0,40)")
    source = open_file(save_nrrd(tmp_path / "a.nrrd", np.stack([voxels, -voxels], -1), *lines))
    assert np.array_equal(source.frames[1].pixels[..., 0], -voxels[::-1, ::-1].T)
    assert source.frames[1].spacing_mm == (3, 2, 1)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_4d_image_has_a_4d_mask(tmp_path, voxels, suffix):
    cine = np.stack([voxels.T, -voxels.T])
    sitk.WriteImage(sitk.GetImageFromArray(cine, isVector=False), tmp_path / f"a{suffix}")
    source = open_file(tmp_path / f"a{suffix}")
    masks = [frame.pixels[..., 0] for frame in source.frames]
    assert np.array_equal(source.restore_layout(masks), cine)
    source.write_frames(masks, tmp_path / "mask.nii.gz")
    assert np.array_equal(load_nifti(tmp_path / "mask.nii.gz"), cine.T)
