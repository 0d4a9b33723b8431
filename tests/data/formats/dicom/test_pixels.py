import tracemalloc
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_helpers import (
    VOLUME,
    create_image,
    create_item,
    create_series,
    find_valid_inputs,
    open_only_input,
    read_gray_pixels,
    save_images,
)
from pydicom import uid

from convformer import InputError

BUNDLED_DIRECTORY = Path(pydicom.__file__).parent / "data" / "test_files"


def compress_image(image, codec, temporary_path):
    """Compress with pydicom, or with GDCM for the codecs that pydicom cannot encode."""
    if codec in (uid.RLELossless, uid.JPEGLSLossless):
        image.compress(codec)
    elif codec:
        pixels = sitk.GetImageFromArray(image.pixel_array)
        sitk.WriteImage(pixels, str(temporary_path), useCompression=True, compressor=codec)
        encoded = pydicom.dcmread(temporary_path)
        temporary_path.unlink()
        image["PixelData"] = encoded["PixelData"]
        image.file_meta.TransferSyntaxUID = encoded.file_meta.TransferSyntaxUID


@pytest.mark.parametrize("codec", [None, uid.RLELossless, uid.JPEGLSLossless, "JPEG", "JPEG2000"])
@pytest.mark.parametrize(
    ("dtype", "bits_stored", "limits"),
    [
        ("u1", 8, (0, 255)),
        ("u2", 12, (0, 4095)),
        ("u2", 16, (0, 65535)),
        ("i2", 12, (-2048, 2047)),
        ("i2", 16, (-32768, 32767)),
    ],
)
def test_monochrome1_equals_monochrome2(tmp_path, codec, dtype, bits_stored, limits):
    values = np.linspace(*limits, 32 * 32).round().reshape(1, 32, 32)
    for photometric, stored in {"MONOCHROME2": values, "MONOCHROME1": sum(limits) - values}.items():
        (image,) = create_series(
            stored.astype(dtype),
            photometric=photometric,
            bits_stored=bits_stored,
            RescaleSlope=2,
            RescaleIntercept=-10,
        )
        compress_image(image, codec, tmp_path / "encoded.dcm")
        save_images(tmp_path / photometric, [image])
        assert np.array_equal(read_gray_pixels(tmp_path / photometric), 2 * values[0] - 10)


def test_each_slice_has_its_own_rescale(tmp_path):
    slices = create_series()
    for index, image in enumerate(slices):
        image.RescaleSlope, image.RescaleIntercept = 0.5 + index, -1024 - index
    save_images(tmp_path, slices)
    expected = [plane * (0.5 + index) - 1024 - index for index, plane in enumerate(VOLUME)]
    assert np.array_equal(read_gray_pixels(tmp_path), expected)


@pytest.mark.parametrize(
    ("stored", "high_bit"),
    [
        ([0x0FFF, 0xA005, 0x0800], 11),  # an overlay in the unused bits
        ([0xFFF0, 0x0050, 0x8000], 15),
        ([0x0FFF, 0x0005, 0x0800], 15),  # an incorrect HighBit
    ],
)
def test_signed_12_bit_values_are_extracted(tmp_path, stored, high_bit):
    pixels = np.array([stored], np.uint16).view(np.int16)
    save_images(tmp_path, [create_image(pixels, BitsStored=12, HighBit=high_bit)])
    assert read_gray_pixels(tmp_path).tolist() == [-1, 5, -2048]


@pytest.mark.parametrize("vr", ["US", "OW"])
def test_modality_lut_is_applied_and_clamped(tmp_path, vr):
    item = create_item()
    item.add_new("LUTDescriptor", "US", [3, 10, 12])
    table = [7, 4000, 9]
    item.add_new("LUTData", vr, table if vr == "US" else np.array(table, "<u2").tobytes())
    image = create_image(np.array([[0, 10, 11, 12, 99]], np.uint8), ModalityLUTSequence=[item])
    save_images(tmp_path, [image])
    assert read_gray_pixels(tmp_path).tolist() == [7, 7, 4000, 9, 9]


@pytest.mark.parametrize(
    ("photometric", "padding", "vr", "expected"),
    [
        ("MONOCHROME2", -2000, "SS", [-900, -900, 0, 50]),
        ("MONOCHROME2", 63536, "US", [-900, -900, 0, 50]),
        ("MONOCHROME2", 0, "SS", [-2000, -900, 0, 50]),
        ("MONOCHROME1", -2000, "SS", [-51, 899, -1, -51]),
    ],
)
def test_padding_gets_lowest_value(tmp_path, photometric, padding, vr, expected):
    image = create_image(np.array([[-2000, -900, 0, 50]], np.int16), photometric)
    image.add_new("PixelPaddingValue", vr, padding)
    save_images(tmp_path, [image])
    assert read_gray_pixels(tmp_path).tolist() == expected


def test_colour_encodings_give_rgb(tmp_path):
    red_and_blue = np.array([[[254, 0, 0], [0, 0, 254]]], np.uint8)
    palette = create_image(np.array([[0, 1]], np.uint8), "PALETTE COLOR")
    for name, table in zip(("Red", "Green", "Blue"), red_and_blue[0].T, strict=True):
        palette.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [2, 0, 8])
        palette.add_new(f"{name}PaletteColorLookupTableData", "OW", table.tobytes())
    ybr = create_image(np.array([[[76, 85, 255], [29, 255, 107]]], np.uint8), "YBR_FULL")
    planar = create_image(red_and_blue, "RGB", PlanarConfiguration=1)
    planar.PixelData = np.moveaxis(red_and_blue, -1, 0).tobytes()
    for path in save_images(tmp_path, [palette, ybr, planar]):
        assert np.array_equal(open_only_input(path).scan.pixels[0], red_and_blue)


def test_gray_series_stored_as_rgb_has_one_channel(tmp_path):
    gray = VOLUME.astype(np.uint8)[..., None]
    save_images(tmp_path, create_series(gray.repeat(3, 3), photometric="RGB"))
    assert np.array_equal(open_only_input(tmp_path).scan.pixels, gray)


@pytest.mark.parametrize(
    "name",
    [
        "MR_small_bigendian",
        "MR_small_jp2klossless",
        "J2K_pixelrep_mismatch",
        "JPGExtended",
        "GDCMJ2K_TextGBR",
        "SC_rgb_jpeg_gdcm",
        "SC_ybr_full_422_uncompressed",
        "image_dfl",
    ],
)
def test_bundled_file_decodes_as_in_simpleitk(name):
    path = BUNDLED_DIRECTORY / f"{name}.dcm"
    expected = sitk.GetArrayFromImage(sitk.ReadImage(str(path)))
    assert np.array_equal(open_only_input(path).scan.pixels.squeeze(), expected.squeeze())


@pytest.mark.parametrize("codec", [None, "JPEG", "JPEG2000"])
def test_truncated_pixel_data_is_reported(tmp_path, codec):
    (image,) = create_series(np.tile(VOLUME[:1], (1, 4, 4)))
    compress_image(image, codec, tmp_path / "encoded.dcm")
    (path,) = save_images(tmp_path, [image])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="IM0 cannot be read"):
        open_only_input(path)


def test_peak_memory_is_near_decoded_size(tmp_path):
    volume = np.zeros((60, 128, 128), np.int16)
    save_images(tmp_path, create_series(volume, RescaleSlope=1, RescaleIntercept=-1024))
    (item,) = find_valid_inputs(tmp_path)
    item.open()  # imports the decoders
    tracemalloc.start()
    try:
        item.open()
        assert tracemalloc.get_traced_memory()[1] < 1.3 * 4 * volume.size
    finally:
        tracemalloc.stop()
