"""PNG, JPEG, BMP and TIFF. The EXIF orientation is applied, as in image viewers."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image
from typing_extensions import override

from convformer.data.formats.decoded_raster import DecodedRaster, render_image, render_mask
from convformer.data.formats.nifti import write_nifti
from convformer.data.formats.volume import LPS_TO_RAS
from convformer.data.mask_values import MaskScan
from convformer.data.overlay import save_png
from convformer.data.scan import MAX_PIXELS, Scan, Source, check_size
from convformer.errors import InputError

# `check_size` enforces the size limit instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_TIFF_BYTE_ORDER_MARKS = (b"II", b"MM")
# EXIF orientation -> the axes to flip, after transposing rows and columns for orientations 5 to 8
_FLIPPED_AXES = {2: (2,), 3: (1, 2), 4: (1,), 5: (), 6: (2,), 7: (1, 2), 8: (1,)}


class RasterSource(Source):
    """A raster image, whose mask is a PNG, or a stack, whose mask is a NIfTI with unit spacing.

    Args:
        frames: One scan for each time frame.
    """

    def __init__(self, *frames: Scan) -> None:
        self.frames = list(frames)
        self.suffix = ".png" if frames[0].shape[0] == 1 else ".nii.gz"

    @override
    def restore_layout(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        if len(frames) > 1:
            return np.stack(frames)
        return frames[0][0] if len(frames[0]) == 1 else frames[0]

    @override
    def write_frames(self, frames: Sequence[np.ndarray], path: Path) -> None:
        if self.suffix != ".png":
            return write_nifti(self.restore_layout(frames).T, LPS_TO_RAS, path)
        save_png(self.restore_layout(frames), path)


def open_raster(path: Path, as_mask: bool, apply_exif: bool = True) -> RasterSource:
    """Decode a raster image at its full bit depth.

    Args:
        path: The file. Its content, not its extension, selects the decoder.
        as_mask: Whether to keep palette indices that are labels, and to treat transparent pixels
            as background.
        apply_exif: Whether to rotate and mirror the pixels according to the EXIF orientation.
    """
    with path.open("rb") as file:
        is_tiff = file.read(2) in _TIFF_BYTE_ORDER_MARKS
    if is_tiff:
        from convformer.data.formats.tiff import decode_tiff

        raster = decode_tiff(path)
    else:
        raster = _decode_with_pillow(path, as_mask)
    raster = render_mask(path, raster) if as_mask else raster
    pixels = raster.pixels if as_mask else render_image(raster)
    is_rotated = apply_exif and raster.orientation in _FLIPPED_AXES
    if is_rotated:
        pixels = pixels.swapaxes(1, 2) if raster.orientation > 4 else pixels
        pixels = np.flip(pixels, _FLIPPED_AXES[raster.orientation])
    frames = np.split(np.ascontiguousarray(pixels), raster.frame_count)
    if not as_mask:
        return RasterSource(*(Scan(path, frame, has_exif_rotation=is_rotated) for frame in frames))
    palette = None if raster.palette is None else raster.palette[:, :3]
    masks = (
        MaskScan(
            path, frame, has_exif_rotation=is_rotated, palette=palette, is_lossy=raster.is_lossy
        )
        for frame in frames
    )
    return RasterSource(*masks)


def _decode_with_pillow(path: Path, with_alpha: bool) -> DecodedRaster:
    """Decode the first frame. Additional JPEG frames are camera previews."""
    try:
        image_file = Image.open(path)
    except Image.DecompressionBombError:
        raise InputError(
            f"{path} is above the limit of {MAX_PIXELS:,} pixels. Downsample it."
        ) from None
    with image_file as image:
        check_size(path, image.size)
        is_16_bit_colour = image.mode in ("RGB", "RGBA") and ";16B" in str(image.tile)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        palette = _read_palette(image) if image.mode == "P" else None
        if is_16_bit_colour:  # Pillow would keep only 8 of the 16 bits
            bgra = np.asarray(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED))
            samples = bgra[..., [2, 1, 0, 3][: bgra.shape[2]]]
        else:
            samples = _convert_to_array(image, with_alpha)
        is_lossy = image.format in ("JPEG", "MPO")
    has_alpha = samples.shape[2] in (2, 4)
    pixels, alpha = (samples[..., :-1], samples[None, ..., -1]) if has_alpha else (samples, None)
    return DecodedRaster(pixels[None], alpha, palette, orientation, is_lossy=is_lossy)


def _read_palette(image: Image.Image) -> np.ndarray:
    """Return 256 RGBA colours, including the transparency in a PNG's tRNS chunk."""
    ramp = image.crop((0, 0, 256, 1))
    ramp.frombytes(bytes(range(256)))
    return np.asarray(ramp.convert("RGBA"))[0]


def _convert_to_array(image: Image.Image, with_alpha: bool) -> np.ndarray:
    """Return (H, W, C) in native byte order: indices, gray or RGB, then alpha if there is one."""
    transparent_colour = image.info.get("transparency") if image.mode != "P" else None
    converted = (
        image.convert(mode) if (mode := {"1": "L", "CMYK": "RGB"}.get(image.mode)) else image
    )
    samples = np.atleast_3d(np.asarray(converted))
    samples = samples.astype(samples.dtype.newbyteorder("="), copy=False)
    if with_alpha and transparent_colour is not None:
        return np.dstack([samples, (samples != transparent_colour).any(2)])
    return samples
