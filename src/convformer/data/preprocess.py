"""Conversion of a scan to the model's square input and back, for training and prediction."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from convformer.data import intensity
from convformer.data.orientation import SliceTransform, find_display_transform
from convformer.data.scan import MAX_PIXELS, MAX_VOXELS, Scan, format_shape
from convformer.errors import InputError

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

# A crop's top-left (row, column) on the resampled grid; negative where the scan is padded.
Corner = tuple[int, int]


@dataclass(frozen=True)
class Preprocessing:
    """Intensity normalization, in-plane resampling and cropping. Checkpoints store the fields.

    Attributes:
        size: The height and width of the model's input, in pixels.
        channels: The model's input channel count.
        colour: Whether the three channels are RGB.
        spacing_mm: The pixel spacing to resample to. If None, `downsampling` applies to patches,
            and otherwise each whole slice is resized to `size`.
        window: The level and width of a CT window for all channels, in Hounsfield units.
        normalization: Without a window, one entry for each channel; None is "percentile" for all.
        patches: Whether the model sees patches of each resampled slice, instead of one crop.
        downsampling: The side of a resampled pixel, in source pixels.
        orientation: "display" applies `find_display_transform`. "standard", which version 0.1.0
            trained with, is the orientation of the `Scan` as that version read it.
    """

    size: int
    channels: int = 1
    colour: bool = False
    # `int | float` stops pydantic from converting stored integers to floats.
    spacing_mm: int | float | None = None
    window: list[int | float] | None = None
    normalization: list[intensity.Normalization] | None = None
    patches: bool = False
    downsampling: int | float = 1
    orientation: Literal["standard", "display"] = "standard"

    def find_transform(self, scan: Scan) -> SliceTransform:
        """Return the transform from the result of `resample` to the model's orientation."""
        if self.orientation == "display":
            return find_display_transform(scan)
        return SliceTransform(flipped_axes=tuple(axis for axis in scan.format_1_flips if axis))

    def describe_resampling(self) -> str:
        """Describe the model's input grid."""
        side = f"patches of {self.size} px" if self.patches else f"{self.size} px"
        if self.spacing_mm:
            return f"{side}, at {self.spacing_mm} mm"
        return (
            f"{side}, at {self.downsampling} source px"
            if self.patches
            else f"{side}, resized whole"
        )

    def describe_normalization(self) -> str:
        """Describe how intensities are mapped to [0, 1]."""
        if self.colour:
            return "the full range of the RGB values"
        descriptions = [
            intensity.describe_normalization(item) for item in self._list_normalizations()
        ]
        return descriptions[0] if len(set(descriptions)) == 1 else "; ".join(descriptions)

    def compute_resampled_shape(self, scan: Scan) -> tuple[int, int]:
        """Return the (rows, columns) of the result of `resample`.

        Raises:
            InputError: If `spacing_mm` is set and the scan's spacing is missing or implausible.
        """
        if self.spacing_mm is None:
            rows, columns = (max(1, round(size / self.downsampling)) for size in scan.shape[1:])
            return (rows, columns) if self.patches else (self.size, self.size)
        if scan.spacing_mm is None:
            raise InputError(
                f"{scan.path} has no pixel spacing, but this model resamples to {self.spacing_mm} "
                "mm per pixel. Provide the scan as NIfTI, NRRD, MHA or DICOM."
            )
        extent_mm = np.multiply(scan.shape[1:], scan.spacing_mm[1:])
        height, width = (round(length / self.spacing_mm) for length in extent_mm)
        max_voxel_count = MAX_VOXELS if self.patches else MAX_PIXELS
        if min(height, width) < 2 or height * width * scan.shape[0] > max_voxel_count:
            raise InputError(
                f"{scan.path} measures {format_shape(extent_mm)} mm according to its header, which "
                f"cannot be resampled to {self.spacing_mm} mm. Check its spacing and unit."
            )
        return height, width

    def resample(self, scan: Scan) -> np.ndarray:
        """Return the uncropped scan as float32 in [0, 1], (slices, rows, columns, channels).

        Raises:
            InputError: If the scan's spacing, channel count or intensities do not suit the model.
        """
        shape = (*self.compute_resampled_shape(scan), self.channels)
        return np.fromiter(self.resample_slices(scan), (np.float32, shape), scan.shape[0])

    def resample_slices(self, scan: Scan) -> Iterator[np.ndarray]:
        """Yield the slices of `resample` one by one."""
        shape = self.compute_resampled_shape(scan)
        groups = zip(self._group_channels(scan), self._list_normalizations(), strict=False)
        resampled = (self._resample_group(scan, *group, shape) for group in groups)
        for planes in zip(*resampled, strict=True):
            plane = planes[0] if len(planes) == 1 else np.concatenate(planes, 2)
            yield plane if plane.shape[2] == self.channels else plane.repeat(3, 2)  # gray to RGB

    def crop(self, array: np.ndarray, corner: Corner) -> np.ndarray:
        """Crop (slices, rows, columns, ...) to (slices, size, size, ...), padding with zeros."""
        return crop_with_padding(array, corner, (self.size, self.size))

    def get_center_corner(self, shape: tuple[int, ...]) -> Corner:
        """Return the corner of the central crop of a (slices, rows, columns, ...) array."""
        return (shape[1] - self.size) // 2, (shape[2] - self.size) // 2

    def find_covering_corner(self, labels: np.ndarray) -> Corner:
        """Return the corner of the most central crop that contains all nonzero `labels`."""
        corner = list(self.get_center_corner(labels.shape))
        for axis, indices in enumerate(np.nonzero(labels.any(0))):
            if indices.size:
                min_start, max_start = indices.max() + 1 - self.size, indices.min()
                corner[axis] = int(min(max(corner[axis], min_start), max_start))
        return corner[0], corner[1]

    def _group_channels(self, scan: Scan) -> list[np.ndarray]:
        """Return the channel groups that are normalized jointly: (slices, rows, columns, n)."""
        pixels, channel_count = scan.pixels, scan.pixels.shape[3]
        if self.colour and channel_count in (1, 3):
            return [pixels]
        if scan.is_raster and channel_count == 3 and self.channels == 1:
            luma = pixels @ LUMA_WEIGHTS
            luma = luma if pixels.dtype.kind == "f" else luma.round()
            return [luma.astype(pixels.dtype)[..., None]]
        if channel_count != self.channels:
            raise InputError(
                f"{scan.path} has {channel_count} channels, but the model takes {self.channels}. "
                "Name a scan's channel files name_0000, name_0001 and so on."
            )
        return np.split(pixels, channel_count, 3)

    def _list_normalizations(self) -> list[intensity.Normalization]:
        default: intensity.Normalization = {"method": "percentile"}
        if self.window:
            default = {"method": "ct", "limits": intensity.convert_window(self.window)}
        return self.normalization or [default] * self.channels

    def _resample_group(
        self,
        scan: Scan,
        pixels: np.ndarray,
        normalization: intensity.Normalization,
        shape: tuple[int, int],
    ) -> Iterator[np.ndarray]:
        if scan.is_raster and (self.colour or self.window):
            # Photographs, and CT slices saved as raster images, are already scaled for display.
            if self.window and pixels.dtype != np.uint8:
                raise InputError(
                    f"{scan.path} is a {pixels.dtype} image, whose Hounsfield offset is unknown. "
                    "Save the CT as NIfTI, or as windowed 8-bit images."
                )
            white_level = np.float32(intensity.find_white_level(pixels))
            for plane in pixels if pixels.dtype.kind == "u" else pixels.astype(np.float32):
                scaled = np.divide(resize_slices(plane[None], shape)[0], white_level, dtype="f4")
                yield scaled.clip(0, 1, out=scaled)
            return
        low, high = map(float, intensity.find_intensity_range(scan, pixels, normalization))
        for plane in pixels:
            scaled = (plane.astype(np.float32, order="C") - low) / (high - low or 1.0)
            yield resize_slices(scaled.clip(0, 1, out=scaled)[None], shape)[0]


def resize_slices(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize (slices, rows, columns, ...) to (slices, *shape, ...), aligning pixel centres.

    Downsampling averages by area. If either axis grows, interpolation is bilinear.
    """
    if array.shape[1:3] == tuple(shape):
        return array
    is_downsampling = shape[0] <= array.shape[1] and shape[1] <= array.shape[2]
    method = cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR
    planes = [cv2.resize(plane, (shape[1], shape[0]), interpolation=method) for plane in array]
    return np.stack(planes).reshape(len(array), *shape, *array.shape[3:])


def resize_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize (slices, rows, columns) class indices to (slices, *shape), by area."""
    if labels.shape[1:] == shape:
        return labels
    return resample_labels_by_area(labels, lambda indicator: resize_slices(indicator, shape))


def resample_labels_by_area(
    labels: np.ndarray, resample: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Give each output pixel the class that covers most of it.

    This creates no new labels and, unlike nearest-neighbour interpolation, no spatial offset.

    Args:
        labels: uint8 class indices.
        resample: Resamples one class's uint8 indicator array, whose values are 0 and 255.
    """
    present = np.union1d(labels[labels != 0], np.zeros(1, np.uint8))
    coverages = (resample((labels == label).view(np.uint8) * np.uint8(255)) for label in present)
    resampled: np.ndarray = present[compute_argmax(coverages)]
    return resampled


def compute_argmax(scores: Iterable[np.ndarray]) -> np.ndarray:
    """Return `np.argmax(scores, 0)` as uint8, for up to 256 arrays, with two in memory at a time.

    `np.argmax` is several times slower over such a short axis.
    """
    iterator = iter(scores)
    max_score = next(iterator).copy()
    indices = np.zeros(max_score.shape, np.uint8)
    for index, score in enumerate(iterator, 1):
        indices[score > max_score] = index
        np.maximum(max_score, score, out=max_score)
    return indices


def undo_crop(probabilities: np.ndarray, corner: Corner, shape: tuple[int, ...]) -> np.ndarray:
    """Map (slices, size, size, classes), cropped at `corner`, to (slices, *shape, classes).

    Pixels outside the crop get a background probability of 1.
    """
    offset = (-corner[0], -corner[1])
    uncropped = crop_with_padding(probabilities, offset, shape)
    is_inside = crop_with_padding(np.ones((1, *probabilities.shape[1:3]), bool), offset, shape)
    uncropped[..., 0] += ~is_inside
    return uncropped


def compute_class_indices(probabilities: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize (slices, rows, columns, classes) and return its uint8 argmax, (slices, *shape).

    Only two resized probability planes are in memory at a time.
    """
    indices = np.zeros((len(probabilities), *shape), np.uint8)
    for slice_probabilities, output in zip(probabilities, indices, strict=True):
        planes = np.moveaxis(slice_probabilities, -1, 0)
        output[:] = compute_argmax(resize_slices(plane[None], shape)[0] for plane in planes)
    return indices


def crop_with_padding(array: np.ndarray, corner: Corner, shape: tuple[int, ...]) -> np.ndarray:
    """Return the in-plane region of `shape` that starts at `corner`, with zeros outside `array`."""
    cropped = np.zeros((len(array), *shape, *array.shape[3:]), array.dtype)
    top, left = corner
    overlap = array[:, max(top, 0) : top + shape[0], max(left, 0) : left + shape[1]]
    top, left = max(-top, 0), max(-left, 0)
    cropped[:, top : top + overlap.shape[1], left : left + overlap.shape[2]] = overlap
    return cropped
