import cv2
import numpy as np
import pytest
from helpers import create_disk_mask, save_raster
from PIL import ExifTags, Image, ImageOps

from convformer import InputError
from convformer.data.formats.loading import open_file
from convformer.data.formats.raster import open_raster
from convformer.data.scan import check_same_grid


def test_exif_orientation_is_applied(tmp_path):
    rotated, exif = np.rot90(create_disk_mask().astype(np.uint8) * 255), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = open_file(save_raster(tmp_path / "a.jpg", rotated, exif=exif)).scan
    assert np.array_equal(image.pixels[0, ..., 0] > 127, create_disk_mask())
    with pytest.raises(InputError, match="EXIF"):
        check_same_grid(image, open_file(save_raster(tmp_path / "mask.png", rotated)).scan)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_depth_is_preserved(tmp_path, suffix, channel_count):
    pixels = np.random.default_rng(0).integers(0, 2**16, (9, 8, channel_count), np.uint16)
    cv2.imwrite(str(tmp_path / f"a{suffix}"), pixels[..., ::-1])
    assert np.array_equal(open_file(tmp_path / f"a{suffix}").scan.pixels[0], pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_every_orientation_is_applied_or_ignored_on_request(tmp_path, suffix, orientation):
    pixels, exif = np.arange(6 * 7 * 3, dtype=np.uint8).reshape(6, 7, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    with Image.open(save_raster(tmp_path / "reference.png", pixels, exif=exif)) as reference:
        expected = np.asarray(ImageOps.exif_transpose(reference))
    path = save_raster(tmp_path / f"a{suffix}", pixels, exif=exif)
    assert np.array_equal(open_file(path).scan.pixels[0], expected)
    assert np.array_equal(open_raster(path, False, apply_exif=False).scan.pixels[0], pixels)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_alpha_of_16_bit_file_is_dropped_from_images_and_applied_to_masks(tmp_path, suffix):
    rgb = np.random.default_rng(0).integers(1, 2**16, (48, 64, 3), np.uint16)
    path, disk = tmp_path / f"a{suffix}", create_disk_mask()
    cv2.imwrite(str(path), np.dstack([rgb[..., ::-1], disk * np.uint16(20000)]))
    assert np.array_equal(open_file(path).scan.pixels[0], rgb)
    assert np.array_equal(open_file(path, as_mask=True).scan.pixels[0], rgb * disk[..., None])


def test_12_bit_colour_is_scaled_to_16_bits(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 4096, (9, 8, 3), np.uint16)
    cv2.imwrite(str(tmp_path / "a.png"), pixels[..., ::-1])
    assert np.allclose(
        open_file(tmp_path / "a.png").scan.pixels[0] / 65535, pixels / 4095, atol=1e-5
    )


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_is_converted_to_rgb(tmp_path, suffix):
    Image.new("CMYK", (16, 8), (0, 255, 255, 55)).save(tmp_path / f"a{suffix}")
    assert np.allclose(open_file(tmp_path / f"a{suffix}").scan.pixels, (200, 0, 0), atol=2)


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
def test_palette_image_is_converted_to_rgb(tmp_path, suffix):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette(range(10, 19))
    image.save(tmp_path / f"a{suffix}")
    assert open_file(tmp_path / f"a{suffix}").scan.pixels.ravel().tolist() == list(range(10, 19))
