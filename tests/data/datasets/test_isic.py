import numpy as np
import pytest
from helpers import create_disk_mask, create_overrides, prepare_test_dataset, save_raster
from PIL import ExifTags, Image

from convformer.data.datasets.isic import IMAGE_DIRECTORY, MASK_DIRECTORY, Isic


def test_default_split_has_520_test_images(tmp_path):
    patients = [str(number) for number in range(2594)]
    split = Isic(tmp_path, classes=None, split_seed=0).create_default_split(patients, [])
    assert list(map(len, split)) == [1867, 207, 520]


def test_real_isic_loads_at_full_resolution(real_data, tmp_path):
    dataset = prepare_test_dataset(*create_overrides("isic", real_data / "isic_fullsize", tmp_path))
    assert len(dataset.cases) == 38
    assert max(entry.shape[2] for entry in dataset.cache.entries.values()) == 3872


@pytest.mark.parametrize("orientation", [3, 6])
def test_exif_orientation_is_ignored(tmp_path, orientation):
    lesion, exif = create_disk_mask(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = lesion * np.uint8(255)
    save_raster(tmp_path / IMAGE_DIRECTORY / "ISIC_1.jpg", pixels, exif=exif)
    save_raster(tmp_path / MASK_DIRECTORY / "ISIC_1_segmentation.png", pixels, exif=exif)
    (case,) = Isic(tmp_path, classes=None, split_seed=0).find().cases
    image = case.open().scan
    assert np.array_equal(image.pixels[0, ..., 0] > 127, lesion)
    assert np.array_equal(case.load_ground_truth(image, {1: "lesion"})[0], lesion)
