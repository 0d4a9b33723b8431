import nibabel as nib
import numpy as np
import pytest
import tifffile
from PIL import Image

from convformer import InputError
from convformer.data.formats.loading import open_file

# (frames, slices, rows, columns, channels)
HYPERSTACK = np.random.default_rng(0).integers(0, 2**16, (3, 5, 16, 24, 2), np.uint16)
STACK, PLANE = HYPERSTACK[0, ..., 0], HYPERSTACK[0, 0, ..., 0]
RGB = np.moveaxis(STACK[:3], 0, -1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def read_pixels(path):
    return open_file(path).scan.pixels


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "zstd"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2"])
def test_white_is_zero_is_inverted(path, compression, dtype):
    expected = PLANE.astype(dtype)
    stored = (np.iinfo(dtype).max - expected).astype(dtype)
    tifffile.imwrite(path, stored, photometric="miniswhite", compression=compression)
    assert np.array_equal(read_pixels(path)[0, ..., 0], expected)


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_signed_white_is_zero_reverses_the_intensity_order(path, dtype):
    tifffile.imwrite(path, np.array([[-5, 0, 7]], dtype), photometric="miniswhite")
    assert np.diff(read_pixels(path).ravel()).tolist() == [-5, -7]


@pytest.mark.parametrize("compression", ["raw", "group3", "group4", "tiff_ccitt", "tiff_lzw"])
@pytest.mark.parametrize("photometric", [0, 1])
def test_1_bit_file_decodes_as_displayed(path, compression, photometric):
    is_white = PLANE > 2**15
    Image.fromarray(is_white).save(path, compression=compression, tiffinfo={262: photometric})
    assert np.array_equal(read_pixels(path)[0, ..., 0], is_white * 255)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("L", "jpeg"), ("RGB", "jpeg"), ("YCbCr", "jpeg"), ("I", "tiff_lzw"), ("F", "tiff_lzw")],
)
def test_decoded_bytes_equal_those_of_pillow(path, mode, compression):
    Image.fromarray(RGB.astype(np.uint8)).convert(mode).save(path, compression=compression)
    with Image.open(path) as image:
        expected = np.asarray(image.convert("RGB") if mode == "YCbCr" else image)
    assert read_pixels(path).tobytes() == expected.tobytes()


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_planar_configuration_does_not_change_the_pixels(path, planarconfig):
    stored = STACK[:3] if planarconfig == "separate" else RGB
    tifffile.imwrite(path, stored, photometric="rgb", planarconfig=planarconfig)
    assert np.array_equal(read_pixels(path), RGB[None])


@pytest.mark.parametrize("white_level", [1, 255, 4095])
def test_float_colour_is_scaled_to_1(path, white_level):
    tifffile.imwrite(path, (RGB / 65535 * white_level).astype(np.float32), photometric="rgb")
    assert np.allclose(read_pixels(path)[0], RGB / 65535, atol=1e-6)


def test_premultiplied_alpha_is_undone(path):
    pixels = np.full((4, 5, 4), (51, 17, 0, 51), np.uint8)
    tifffile.imwrite(path, pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert (read_pixels(path) == (255, 85, 0)).all()


@pytest.mark.parametrize(
    ("flavour", "axes"),
    [("imagej", "TZCYX"), ("ome", "TZCYX"), ("ome", "CZTYX"), ("shaped", "ZTCYX")],
)
def test_hyperstack_axes_follow_the_metadata(path, tmp_path, flavour, axes):
    stored = HYPERSTACK.transpose(["TZYXC".index(axis) for axis in axes])
    options = {flavour: True, "photometric": "minisblack"}
    tifffile.imwrite(path, stored, metadata={"axes": axes}, **options)
    source = open_file(path)
    assert np.array_equal([frame.pixels for frame in source.frames], HYPERSTACK)
    source.save_masks(list(HYPERSTACK[..., 0]), tmp_path, "mask", {})
    assert np.array_equal(nib.load(tmp_path / "mask.nii.gz").dataobj, HYPERSTACK[..., 0].T)


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
@pytest.mark.parametrize(("axis", "expected_axis"), [("C", 3), ("Z", 0), ("T", 0)])
def test_only_channel_pages_are_not_slices(path, flavour, axis, expected_axis):
    tifffile.imwrite(path, STACK, metadata={"axes": f"{axis}YX"}, **{flavour: True})
    assert np.array_equal(np.moveaxis(read_pixels(path), expected_axis, 0).squeeze(), STACK)
    assert read_pixels(path).shape[expected_axis] == len(STACK)


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("subfiletype", [0, 1])
def test_previews_are_skipped(path, metadata, subfiletype):
    with tifffile.TiffWriter(path) as writer:
        for plane in STACK:
            writer.write(plane[::4, ::4], subfiletype=subfiletype, metadata=metadata)
            writer.write(plane, metadata=metadata)
    assert np.array_equal(read_pixels(path)[..., 0], STACK)


@pytest.mark.parametrize("is_ome", [False, True])
def test_pyramid_levels_are_skipped(path, is_ome):
    with tifffile.TiffWriter(path, ome=is_ome) as writer:
        writer.write(STACK, subifds=1, metadata={"axes": "ZYX"})
        writer.write(STACK[:, ::2, ::2], subfiletype=1)
    assert np.array_equal(read_pixels(path)[..., 0], STACK)


def test_unrelated_pages_are_rejected(path):
    tifffile.imwrite(path, PLANE)
    tifffile.imwrite(path, PLANE[:12], append=True)
    with pytest.raises(InputError, match="not slices of one stack"):
        open_file(path)


def test_stack_truncated_between_pages_is_rejected(path):
    for plane in STACK:
        tifffile.imwrite(path, plane, append=True, metadata=None)
    with tifffile.TiffFile(path) as file:
        offset = file.pages[3].offset
    path.write_bytes(path.read_bytes()[:offset])
    with pytest.raises(InputError, match="truncated"):
        open_file(path)


def test_size_is_checked_before_decoding(path):
    tifffile.imwrite(path, PLANE, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages.first.tags[name].overwrite(60000)
    with pytest.raises(InputError, match="above the limit"):
        open_file(path)


def test_boolean_array_keeps_its_foreground(path):
    mask = np.pad(np.ones((3, 4), bool), 2)
    tifffile.imwrite(path, mask)
    assert np.array_equal(read_pixels(path)[0, ..., 0], mask * 255)
    tifffile.imwrite(path, ~mask, photometric="miniswhite")
    assert np.array_equal(read_pixels(path)[0, ..., 0], mask * 255)
