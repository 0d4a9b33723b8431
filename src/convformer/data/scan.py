"""Decoded images with their geometry, the base class of file readers, and input checks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from convformer.errors import InputError

MAX_PIXELS = 150_000_000  # per raster image or slice
MAX_VOXELS = 1_000_000_000  # per file or series
SPACING_TOLERANCE = 5e-3  # relative
SHEAR_TOLERANCE = 1e-3  # the cosine between two axes that still count as perpendicular


@dataclass(frozen=True)
class Scan:
    """An image in the standard orientation (see `VolumeSource`), whatever its file's orientation.

    Attributes:
        path: The source file or directory, for error messages.
        pixels: (slices, rows, columns, channels).
        spacing_mm: The distance between neighbours along the first three axes; None for raster
            images.
        affine: The 4×4 matrix from (slice, row, column, 1) to RAS coordinates in mm, if known.
        has_exif_rotation: Whether an EXIF orientation was applied to `pixels`.
        has_orientation: Whether the header relates the axes to the patient. If not, the stored
            axes are taken to be in the standard orientation already.
        alternative_affines: What nibabel or ITK reads in place of `affine`, where a header is
            incomplete or inconsistent. A mask that was saved through that library has this affine.
        format_1_flips: The axes along which format 1 read this file in reverse. Stored fingerprints
            and checkpoints depend on that reading.
    """

    path: Path
    pixels: np.ndarray
    spacing_mm: tuple[float, ...] | None = None
    affine: np.ndarray | None = None
    has_exif_rotation: bool = False
    has_orientation: bool = False
    alternative_affines: tuple[np.ndarray, ...] = ()
    format_1_flips: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """(slices, rows, columns)."""
        return self.pixels.shape[:3]

    @property
    def is_raster(self) -> bool:
        """Whether the image has no physical spacing, like a PNG or a JPEG."""
        return self.spacing_mm is None

    @property
    def sheared_steps_mm(self) -> np.ndarray | None:
        """The 3×3 matrix from an index offset to mm, if the axes are not perpendicular.

        A tilted gantry gives such a grid. For any other it is None, and `spacing_mm` suffices.
        """
        if self.affine is None or self.spacing_mm is None:
            return None
        directions = compute_directions(self.affine)
        if np.allclose(directions.T @ directions, np.eye(3), atol=SHEAR_TOLERANCE):
            return None
        return directions * self.spacing_mm

    @property
    def voxel_volume_mm3(self) -> float | None:
        """The volume of one voxel; None for raster images."""
        if (steps := self.sheared_steps_mm) is not None:
            return abs(float(np.linalg.det(steps)))
        return None if self.spacing_mm is None else math.prod(self.spacing_mm)


class Source:
    """A decoded file or series, which can also write masks on its own grid.

    Attributes:
        frames: One scan for each time frame.
        suffix: The extension of the mask files that `save_masks` writes.
    """

    frames: list[Scan]
    suffix = ".nii.gz"

    @property
    def scan(self) -> Scan:
        """The only frame.

        Raises:
            InputError: If there are several frames.
        """
        if len(self.frames) > 1:
            raise InputError(
                f"{self.frames[0].path} has {len(self.frames)} time frames. "
                "Training and scoring require one 3D volume per file. If these are modalities, "
                'list them under "channel_names" in the dataset.json of an nnU-Net layout.'
            )
        return self.frames[0]

    def convert_frames_to_channels(self, channel_count: int | None) -> None:
        """Merge the frames into one, if they are `channel_count` single-channel volumes.

        A 4D file does not state whether its fourth axis holds times or, as in the Medical
        Segmentation Decathlon, modalities. After merging, masks are written in 3D.
        """
        first = self.frames[0]
        is_scalar_volume = not first.is_raster and first.pixels.shape[3] == 1
        if is_scalar_volume and 1 < len(self.frames) == channel_count:
            self.frames = [concatenate_channels(self.frames)]

    def restore_layout(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        """Convert one (slices, rows, columns) array per frame to the format library's layout."""
        raise NotImplementedError

    def write_frames(self, frames: Sequence[np.ndarray], path: Path) -> None:
        """Write one (slices, rows, columns) array per frame, with the source's geometry."""
        raise NotImplementedError

    def save_masks(
        self, masks: Sequence[np.ndarray], directory: Path, name: str, classes: Mapping[int, str]
    ) -> None:
        """Write masks in the output format that corresponds to the source's format.

        Args:
            masks: One (slices, rows, columns) array of labels per frame.
            directory: The output directory.
            name: The output file's stem.
            classes: Class names by label, for formats that store them.
        """
        self.write_frames(masks, directory / f"{name}{self.suffix}")

    def compute_volume_ml(self, region: np.ndarray) -> float | None:
        """Return the volume of a boolean (slices, rows, columns) array; None without a spacing."""
        volume_mm3 = self.frames[0].voxel_volume_mm3
        return None if volume_mm3 is None else np.count_nonzero(region) * volume_mm3 / 1000


def concatenate_channels(scans: Sequence[Scan]) -> Scan:
    """Return the first scan with the channels of all `scans`, which must share its grid."""
    return replace(scans[0], pixels=np.concatenate([scan.pixels for scan in scans], -1))


def compute_directions(affine: np.ndarray) -> np.ndarray:
    """Return the unit vectors of the three axes of a 4×4 affine, as columns."""
    return affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)


def round_spacing(spacing_mm: Iterable[float]) -> tuple[float, ...]:
    """Round a spacing so that it resamples identically whether stored as float32 or as text."""
    return tuple(float(f"{step:.6g}") for step in spacing_mm)


def check_size(path: Path, shape: Sequence[int]) -> None:
    """Check the shape in a file's header, before its pixels are decoded.

    Args:
        path: The file, for the error message.
        shape: The two in-plane sizes, followed by any others.

    Raises:
        InputError: If the image is empty or exceeds `MAX_PIXELS` or `MAX_VOXELS`.
    """
    sizes = [int(size) for size in shape]
    if math.prod(sizes[:2]) > MAX_PIXELS or math.prod(sizes) > MAX_VOXELS:
        raise InputError(
            f"{path} has shape {format_shape(sizes)}, above the limit of {MAX_PIXELS:,} pixels per "
            f"slice and {MAX_VOXELS:,} voxels. Crop or downsample it."
        )
    if min(sizes) < 1:
        raise InputError(f"{path} has shape {format_shape(sizes)}, so no pixels. Export it again.")


def fill_non_finite(scan: Scan, as_mask: bool = False) -> Scan:
    """Return the scan with background in place of NaN and infinite values.

    Reslicing tools leave these outside the field of view. In a mask they become 0. In an image
    they become the channel's minimum if that is negative (air in CT, the background of z-scored
    data), and otherwise 0 (no signal in MRI and PET). `scan` itself is not modified.

    Raises:
        InputError: If the pixels are not real numbers, or a channel of an image has no finite one.
    """
    pixels = scan.pixels
    if pixels.dtype.kind not in "uif":
        raise InputError(f"{scan.path} has dtype {pixels.dtype}. Save it as real numbers.")
    if pixels.dtype.kind != "f" or np.isfinite([pixels.min(), pixels.max()]).all():
        return scan
    pixels = pixels.copy("K")
    for index, channel in enumerate(np.moveaxis(pixels, -1, 0)):
        is_finite = np.isfinite(channel)
        if not (as_mask or is_finite.any()):
            raise InputError(
                f"{scan.path} has only NaN or infinite values in channel {index}. Export it again."
            )
        np.copyto(
            channel, 0 if as_mask else channel.min(where=is_finite, initial=0), where=~is_finite
        )
    return replace(scan, pixels=pixels)


def check_same_grid(reference: Scan, other: Scan) -> None:
    """Raise `InputError` if shape, spacing, axis directions or origin differ beyond rounding.

    `grid.align_to_grid` also accepts a scan that another library saved from the same header.
    """
    if difference := describe_grid_difference(reference, other):
        raise InputError(
            f"{other.path} is not on the grid of {reference.path}: {difference}. "
            "Export both on the same grid."
        )


def describe_grid_difference(reference: Scan, other: Scan) -> str | None:
    """Return the first difference of `other`'s grid as a clause; None if there is none."""

    def format_mismatch(actual: Sequence[float], expected: Sequence[float]) -> str:
        return f"{format_shape(actual[::-1])}, expected {format_shape(expected[::-1])}"

    if reference.shape != other.shape:
        is_rotated = reference.has_exif_rotation or other.has_exif_rotation
        note = " after applying the EXIF rotation" if is_rotated else ""
        return f"its shape is {format_mismatch(other.shape, reference.shape)}{note}"
    if reference.affine is None or reference.spacing_mm is None:
        return None
    if other.affine is None or other.spacing_mm is None:
        return None
    if not np.allclose(reference.spacing_mm, other.spacing_mm, rtol=SPACING_TOLERANCE):
        return f"its spacing in mm is {format_mismatch(other.spacing_mm, reference.spacing_mm)}"
    directions = compute_directions(reference.affine)
    if not np.allclose(directions, compute_directions(other.affine), atol=1e-2):
        return "its axis directions differ"
    offset_mm = float(np.linalg.norm(reference.affine[:3, 3] - other.affine[:3, 3]))
    if offset_mm > min(reference.spacing_mm) / 2:
        return f"its origin differs by {offset_mm:.3g} mm"
    return None


def format_shape(sizes: Iterable[float]) -> str:
    """Format sizes as "216×256×10", with four significant digits for floats."""
    return "×".join(str(size) if isinstance(size, int) else f"{size:.4g}" for size in sizes)
