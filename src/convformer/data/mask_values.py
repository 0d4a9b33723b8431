"""Decoding of one mask into integer codes, with what the file states about each code."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from convformer.data.blocks import find_nonzero_values, map_blocks
from convformer.data.colours import (
    BLACK,
    BLUR_TOLERANCE,
    MIN_VISIBLE_VALUE,
    ROUNDING_TOLERANCE,
    WHITE,
    Colour,
    ColourCodes,
    extract_colours,
    is_grayscale,
)
from convformer.data.edges import find_foreground_level
from convformer.data.scan import Scan
from convformer.errors import InputError

MAX_LABEL = 2**16 - 1
BINARY_VALUES = (1, 255, MAX_LABEL)  # the usual foreground values of a binary mask


@dataclass(frozen=True)
class MaskScan(Scan):
    """A mask whose file says more about its values than `pixels` holds.

    Attributes:
        palette: The (N, 3) colours that the values index, if there are any.
        segment_names: The name of each value, in a 3D Slicer segmentation.
        has_labels: False if the reader numbered the values, so that they are not labels.
        is_lossy: Whether the file has JPEG compression.
    """

    palette: np.ndarray | None = None
    segment_names: Mapping[int, str] = field(default_factory=dict)
    has_labels: bool = True
    is_lossy: bool = False


@dataclass(frozen=True)
class MaskValues:
    """A summary of one decoded mask.

    Attributes:
        path: The file, for error messages.
        is_raster: Whether the file is a raster image.
        codes: The nonzero values of the decoded mask.
        has_labels: Whether the codes are labels that the file stores.
        colours: The colour of each code, including 0, in a palette or colour-coded mask.
        colour_tolerance: The relative error of `colours`.
        segment_names: The name of each code, in a 3D Slicer segmentation.
    """

    path: Path
    is_raster: bool
    codes: frozenset[int] = frozenset()
    has_labels: bool = True
    colours: Mapping[int, Colour] = field(default_factory=dict)
    colour_tolerance: float = ROUNDING_TOLERANCE
    segment_names: Mapping[int, str] = field(default_factory=dict)

    @property
    def is_binary(self) -> bool:
        """Whether the mask is empty or has one label, which is 1 or white."""
        binary_values = BINARY_VALUES if self.is_raster else BINARY_VALUES[:2]
        return self.has_labels and len(self.codes) <= 1 and self.codes.issubset(binary_values)

    def get_visible_colours(self) -> dict[int, Colour] | None:
        """Return the colour of each code that is not black, or None if a label has no colour."""
        if self.colours:
            return {code: colour for code, colour in self.colours.items() if colour != BLACK}
        if self.is_binary and MAX_LABEL in self.codes:
            return {MAX_LABEL: WHITE}
        if all(self.is_raster and MIN_VISIBLE_VALUE <= code <= 255 for code in self.codes):
            return {code: (code,) * 3 for code in self.codes}
        return None


def decode_mask(scan: Scan, allow_blur: bool = True) -> tuple[np.ndarray, MaskValues]:
    """Return a mask's integer codes, (slices, rows, columns), and their summary.

    Args:
        scan: The result of `open_file(path, as_mask=True)`.
        allow_blur: Whether to threshold a grayscale mask that is binary apart from its edges.

    Raises:
        InputError: If the values are neither labels, nor distinct colours, nor a binary mask.
    """
    mask = scan if isinstance(scan, MaskScan) else MaskScan(scan.path, scan.pixels, scan.spacing_mm)
    summary = MaskValues(mask.path, mask.is_raster, has_labels=mask.has_labels)
    if not is_grayscale(mask.pixels):
        colour_codes = extract_colours(mask.path, _convert_to_rgb(mask), mask.is_lossy)
        return _summarize_colours(summary, colour_codes)
    codes, values = _round_labels(mask.pixels[..., 0])
    if not values.size and mask.palette is None:
        return codes, summary
    can_be_blurred = mask.palette is None and (mask.is_raster or values[-1] <= 1)
    if allow_blur and can_be_blurred and (decoded := _threshold(mask, codes, values, summary)):
        return decoded
    _check_labels(mask, values)
    labels = values.astype(int).tolist()
    names = {label: name for label, name in mask.segment_names.items() if label in labels}
    summary = replace(summary, codes=frozenset(labels), segment_names=names)
    if mask.palette is not None:
        indices = labels if codes.all() else [0, *labels]
        summary = replace(summary, colours={i: tuple(mask.palette[i].tolist()) for i in indices})
    return codes, summary


def format_values(values: list[int] | np.ndarray) -> str:
    """Format the first eight values for an error message."""
    return ", ".join(f"{value:g}" for value in values[:8]) + (", …" if len(values) > 8 else "")


def _convert_to_rgb(mask: Scan) -> np.ndarray:
    """Return uint8 colours, from components that range up to 1.0, 255 or 65535."""
    pixels = mask.pixels
    if not mask.is_raster or pixels.shape[3] != 3:
        raise InputError(
            f"{mask.path} has {pixels.shape[3]} channels or colour components. Save the mask with "
            "one channel of integer labels."
        )
    if pixels.dtype == np.uint8:
        return pixels
    max_value = pixels.max()
    scale = 1 / 257 if max_value > 255 else 255 if max_value <= 1 else 1
    return np.rint(pixels * np.float32(scale)).clip(0, 255).astype(np.uint8)


def _summarize_colours(summary: MaskValues, result: ColourCodes) -> tuple[np.ndarray, MaskValues]:
    return result.codes, replace(
        summary,
        codes=frozenset(result.colours),
        has_labels=False,
        colours=result.colours | ({} if result.codes.all() else {0: BLACK}),
        colour_tolerance=result.tolerance,
    )


def _round_labels(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the array, as integers if it is within rounding of labels, and its nonzero values."""
    values = find_nonzero_values(array)
    if array.dtype.kind != "f":
        return array, values
    rounded_values, max_value = np.rint(values), float(values.max(initial=0))
    # A NIfTI that is scaled into 8 bits is off by up to half a step, which is `max_value / 510`.
    tolerance = np.clip(max_value / 500, 0.01, 0.25)
    is_label = (abs(values - rounded_values) <= tolerance) & (rounded_values >= 0)
    if not is_label.all() or round(max_value) > MAX_LABEL:
        return array, values
    labels = map_blocks(np.rint, array, np.min_scalar_type(round(max_value)))
    return labels, np.unique(rounded_values[rounded_values > 0])


def _threshold(
    mask: MaskScan, intensity: np.ndarray, values: np.ndarray, summary: MaskValues
) -> tuple[np.ndarray, MaskValues] | None:
    """Decode a blurred binary mask as white or as a gray colour. Return None for other masks."""
    level = find_foreground_level(intensity, values, mask.is_lossy)
    if level is None:
        return None
    codes = (intensity > level / 2).view(np.uint8)
    if level in BINARY_VALUES:
        codes *= 255
        return codes, replace(summary, codes=frozenset([255]))
    gray = round(level if level <= 255 else level / 257)
    return _summarize_colours(summary, ColourCodes(codes, {1: (gray,) * 3}, BLUR_TOLERANCE))


def _check_labels(mask: MaskScan, values: np.ndarray) -> None:
    if mask.is_lossy and len(values) > 1:
        raise InputError(
            f"{mask.path} has JPEG compression, which changes labels, and is read only as the "
            "binary mask of one class. Export the mask again as PNG."
        )
    invalid_values = values[(values != np.rint(values)) | (values < 0) | (values > MAX_LABEL)]
    if invalid_values.size:
        raise InputError(
            f"{mask.path} has label {format_values(invalid_values)}, but labels must be integers "
            f"from 0 to {MAX_LABEL}. Resample masks with nearest-neighbour interpolation."
        )
