"""TIFF through tifffile, including the dimensions in ImageJ and OME metadata."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from convformer.data.formats.decoded_raster import DecodedRaster
from convformer.data.scan import check_size, format_shape
from convformer.errors import InputError

_GRAY_MODELS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_DIRECT_MODELS = (*_GRAY_MODELS, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
# Data fingerprints hash the decoded bytes, so these dtypes are part of the stored format.
_DTYPES = {"bool": np.uint8, "int16": np.int32, "float16": np.float32}


def decode_tiff(path: Path) -> DecodedRaster:
    """Decode the full-resolution pages, without previews and pyramid levels.

    Pages are slices, unless the metadata declares them as channels. Time points are slices too,
    unless each of them has several slices.

    Raises:
        InputError: If the file is too large or holds several unrelated images.
    """
    with tifffile.TiffFile(path) as file:
        images = _select_images(path, file)
        first, page = images[0], images[0].keyframe
        axis_groups = _group_axes(first.axes)
        frame_count, slice_count, height, width, channel_count = (
            math.prod(first.shape[axis] for axis in group) for group in axis_groups
        )
        slice_count *= len(images)
        check_size(path, (width, height, frame_count * slice_count, channel_count))
        if page.photometric not in _DIRECT_MODELS:
            return _convert_to_rgb(path, images, frame_count * slice_count)
        axis_order = [axis for group in axis_groups for axis in group]
        arrays = [
            image.asarray().transpose(axis_order).reshape(-1, height, width, channel_count)
            for image in images
        ]
        samples = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        pixels, alpha = _interpret_samples(samples, page)
        has_palette = page.photometric == PHOTOMETRIC.PALETTE and pixels.shape[3] == 1
        return DecodedRaster(
            pixels,
            alpha,
            _read_palette(page) if has_palette else None,
            int(page.tags.valueof("Orientation", 1)),
            frame_count if slice_count > len(images) == 1 else 1,
            _is_lossy(page),
        )


def _select_images(path: Path, file: tifffile.TiffFile) -> list[Any]:
    """Return the series or pages that make up the image, all of one shape and colour model."""
    # tifffile only logs a link to a page beyond the end of the file.
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if any(file.filehandle.read(file.tiff.offsetsize)):
        raise ValueError("some of its pages are missing")
    # Each file of an OME data set with one file per plane describes all of the files.
    kind = "generic" if file.is_ome and len(file.pages) == 1 else file.series[0].kind
    images: list[Any] = (
        [page.aspage() for page in file.pages] if kind in ("generic", "uniform") else file.series
    )
    if kind == "ome" and (len(images[0].pages) > len(file.pages) or None in images[0].pages):
        raise InputError(f"{path} holds only part of an OME data set. Export it as one file.")
    images = [
        image for image in images if not (image.keyframe.is_reduced or image.keyframe.is_mask)
    ] or images
    largest = max((image.keyframe for image in images), key=lambda page: page.imagewidth)
    images = [image for image in images if not _is_preview(image.keyframe, largest)]
    layouts = {(image.shape, image.dtype, image.keyframe.photometric) for image in images}
    if len(layouts) > 1 or (kind == "ome" and len(images) > 1):
        shapes = ", ".join(f"{format_shape(image.shape)} {image.dtype}" for image in images[:4])
        raise InputError(
            f"{path} holds several images that are not slices of one stack ({shapes}). "
            "Save each image in its own file."
        )
    return images


def _is_preview(page: Any, largest: Any) -> bool:
    """Whether `page` is at most half the size of `largest`, with the same aspect ratio."""
    scale = max(page.shaped[2:4]) / max(largest.shaped[2:4])
    expected_size = np.multiply(largest.shaped[2:4], scale)
    is_smaller = 2 * max(page.shaped[2:4]) <= max(largest.shaped[2:4]) + 1
    return is_smaller and np.allclose(page.shaped[2:4], expected_size, atol=1)


def _group_axes(axes: str) -> list[list[int]]:
    """Return the indices of the time, slice, row, column and channel axes, in five lists."""
    group_indices = {"T": 0, "Y": 2, "X": 3, "C": 4, "S": 4}
    return [
        [index for index, axis in enumerate(axes) if group_indices.get(axis, 1) == group_index]
        for group_index in range(5)
    ]


def _interpret_samples(samples: np.ndarray, page: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Split off the alpha channel, and convert the others so that 0 is black."""
    samples = samples.astype(_DTYPES.get(samples.dtype.name, samples.dtype.name), copy=False)
    is_float, bit_count = samples.dtype.kind == "f", int(np.max(page.bitspersample))
    white_level = 1 if is_float else 2**bit_count - 1
    is_rgb, is_gray = page.photometric == PHOTOMETRIC.RGB, page.photometric in _GRAY_MODELS
    colour_count, alpha = 3 if is_rgb else 1, None
    if samples.shape[3] == page.samplesperpixel > colour_count:
        extra_sample = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
        # The extra samples of a grayscale image are channels, unless they are one alpha channel.
        if not is_gray or (extra_sample and samples.shape[3] == 2):
            alpha = samples[..., colour_count] if extra_sample else None
            samples = samples[..., :colour_count]
        if alpha is not None and extra_sample == EXTRASAMPLE.ASSOCALPHA:
            straight = samples * float(white_level) / np.where(alpha, alpha, 1)[..., None]
            samples = straight.clip(max=white_level).astype(samples.dtype)
    if page.photometric == PHOTOMETRIC.MINISWHITE and not _is_saved_boolean_array(samples, page):
        if is_float:
            samples = samples.max(where=np.isfinite(samples), initial=1) - samples
        else:
            samples = ~samples if samples.dtype.kind == "i" else white_level - samples
    if is_gray and bit_count < 8:
        samples = samples * np.uint8(255 // white_level)
    return samples, alpha


def _is_saved_boolean_array(samples: np.ndarray, page: Any) -> bool:
    """Whether True is the foreground: tifffile labels a Boolean array WhiteIsZero by default."""
    if page.bitspersample != 1 or not page.software.startswith("tifffile"):
        return False
    borders = (samples[:, [0, -1]].ravel(), samples[:, :, [0, -1]].ravel())
    return bool(np.concatenate(borders).mean() < 0.5)


def _read_palette(page: Any) -> np.ndarray:
    colours = page.colormap.T
    colours = colours >> 8 if colours.max() > 255 else colours  # some writers store 8 bits
    return np.pad(colours.astype(np.uint8), [(0, 0), (0, 1)], constant_values=255)


def _convert_to_rgb(path: Path, images: list[Any], plane_count: int) -> DecodedRaster:
    """Decode CMYK, YCbCr or CIELAB pages with Pillow, which also applies their orientation."""
    pages = [page for image in images for page in getattr(image, "pages", None) or [image]]
    planes = []
    with Image.open(path) as file:
        for page in pages[:plane_count]:
            file.seek(page.index)
            planes.append(np.asarray(file.convert("RGB")))
    return DecodedRaster(np.stack(planes), is_lossy=_is_lossy(images[0].keyframe))


def _is_lossy(page: Any) -> bool:
    return page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
