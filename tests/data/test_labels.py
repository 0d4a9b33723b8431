import tracemalloc
from pathlib import Path

import cv2
import nibabel as nib
import numpy as np
import pytest
from helpers import create_disk_mask, save_nifti, save_raster
from PIL import Image

from convformer import InputError
from convformer.data.formats.loading import open_file
from convformer.data.labels import (
    convert_to_indices,
    convert_to_labels,
    infer_classes,
    inspect_mask_values,
)
from convformer.data.scan import Scan

MASK = create_disk_mask()
WHITE_MASK = MASK.astype(np.uint8) * 255
ZEROS = np.zeros_like(WHITE_MASK)
BINARY_ENCODINGS = {
    "ones.png": MASK.astype(np.uint8),
    "white.png": WHITE_MASK,
    "1_bit.png": MASK,
    "16_bit.png": MASK.astype(np.uint16) * 65535,
    "blurred.png": cv2.GaussianBlur(WHITE_MASK, (3, 3), 0.6),
    "lossy.jpg": WHITE_MASK,
    "rgb.png": np.dstack([WHITE_MASK] * 3),
    "red.png": np.dstack([WHITE_MASK // 2, ZEROS, ZEROS]),
    "alpha.png": np.dstack([ZEROS] * 3 + [WHITE_MASK]),
    "12_bit.png": MASK.astype(np.uint16) * 4095,
    "float.tif": cv2.GaussianBlur(MASK.astype(np.float32), (3, 3), 0.6),
    "gray.jpg": WHITE_MASK // 2,
    "blurred_gray.png": cv2.GaussianBlur(WHITE_MASK // 2, (3, 3), 0.6),
    "blurred_dark_red.png": np.dstack(
        [cv2.GaussianBlur(WHITE_MASK // 2, (3, 3), 0.6), ZEROS, ZEROS]
    ),
}


def read_mask(path):
    return open_file(path, as_mask=True).scan


@pytest.mark.parametrize("file_name", BINARY_ENCODINGS)
def test_binary_encodings_decode_to_the_same_mask(tmp_path, file_name):
    mask = read_mask(save_raster(tmp_path / file_name, BINARY_ENCODINGS[file_name]))
    assert infer_classes([inspect_mask_values(mask)]) == {1: "foreground"}
    assert np.array_equal(convert_to_indices(mask, {1: "lesion"})[0], MASK)


def test_palette_indices_are_labels(tmp_path):
    labels = MASK * np.uint8(2) + create_disk_mask(radius=5)
    image = Image.fromarray(labels)
    image.putpalette([9, 9, 9, 0, 0, 0, 255, 0, 0, 0, 80, 0])
    image.save(tmp_path / "a.png")
    indices = convert_to_indices(read_mask(tmp_path / "a.png"), {1: "a", 2: "b", 3: "c"})
    assert np.array_equal(indices[0], labels)


@pytest.mark.parametrize("values", [(3, 7), (128, 255), (1, 255), (5, 300)])
def test_labels_need_not_be_consecutive(tmp_path, values):
    dtype = np.min_scalar_type(values[1])
    labels = np.select([create_disk_mask(radius=6), MASK], values).astype(dtype)
    mask = read_mask(save_raster(tmp_path / "a.png", labels))
    classes = infer_classes([inspect_mask_values(mask)])
    assert tuple(classes) == values
    assert np.array_equal(convert_to_labels(convert_to_indices(mask, classes), classes)[0], labels)
    with pytest.raises(InputError, match=rf"a\.png has label .*{values[1]}"):
        convert_to_indices(mask, {values[0]: "only"})


def test_fractional_labels_are_rejected(tmp_path):
    mask = read_mask(save_nifti(tmp_path / "a.nii", np.full((3, 3, 3), 1.5)))
    with pytest.raises(InputError, match=r"label 1\.5"):
        convert_to_indices(mask, {1: "a", 2: "b"})


def test_mask_downsampled_by_2_is_binary(tmp_path):
    disk = create_disk_mask((96, 128), (40, 61), 24).astype(np.uint8) * 255
    pixels = cv2.resize(disk, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    mask = read_mask(save_raster(tmp_path / "a.png", pixels))
    assert infer_classes([inspect_mask_values(mask)]) == {1: "foreground"}
    assert np.array_equal(convert_to_indices(mask, {1: "a"})[0], pixels > 127)


def test_jpeg_with_several_gray_labels_is_rejected(tmp_path):
    labels = np.select([create_disk_mask(radius=9), create_disk_mask(radius=18)], [255, 100])
    with pytest.raises(InputError, match="JPEG compression"):
        inspect_mask_values(read_mask(save_raster(tmp_path / "a.jpg", labels.astype(np.uint8))))


@pytest.mark.parametrize("values", [(1, 2), (128, 255), (300, 400), (255, 4095)])
def test_single_values_of_different_files_are_different_classes(tmp_path, values):
    masks = [
        read_mask(save_raster(tmp_path / f"{value}.png", MASK * np.uint16(value)))
        for value in values
    ]
    classes = infer_classes(map(inspect_mask_values, masks))
    assert tuple(classes) == values
    assert [convert_to_indices(mask, classes).max() for mask in masks] == [1, 2]


@pytest.mark.parametrize(("value", "class_label"), [(2, 1), (200, 128)])
def test_other_label_is_not_read_as_the_only_class(tmp_path, value, class_label):
    mask = read_mask(save_raster(tmp_path / "a.png", MASK * np.uint8(value)))
    with pytest.raises(InputError, match=f"has label {value}"):
        convert_to_indices(mask, {class_label: "liver"})


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize("max_label", [1, 2, 13, 100])
def test_labels_scaled_by_nibabel_are_rounded(tmp_path, dtype, max_label):
    labels = np.random.default_rng(0).integers(0, max_label + 1, (12, 11, 10))
    header = nib.Nifti1Header()
    header.set_data_dtype(dtype)
    nib.Nifti1Image(labels.astype(float), np.diag([-1, -1, 1, 1]), header).to_filename(
        tmp_path / "a.nii"
    )
    mask = read_mask(tmp_path / "a.nii")
    classes = infer_classes([inspect_mask_values(mask)])
    assert list(classes) == list(range(1, max_label + 1))
    assert np.array_equal(convert_to_indices(mask, classes), labels.T)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float64"])
def test_conversion_needs_less_than_three_bytes_per_voxel(dtype):
    pixels = np.ones((64, 256, 256, 1), dtype)
    pixels[32:] = 2
    tracemalloc.start()
    indices = convert_to_indices(Scan(Path("a.nii"), pixels, (1, 1, 1)), {1: "a", 2: "b"})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(indices, pixels[..., 0])
    assert peak_bytes < 3 * pixels.size
