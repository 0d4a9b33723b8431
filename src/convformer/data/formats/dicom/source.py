"""DICOM stacks as sources: volumes and cines, and 2D images and loops."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
from typing_extensions import override

from convformer.data.formats.dicom.frames import Frame
from convformer.data.formats.dicom.geometry import Grid, compute_grid
from convformer.data.formats.dicom.ordering import arrange_frames
from convformer.data.formats.dicom.pixels import decode_frames
from convformer.data.formats.dicom.series import Stack
from convformer.data.formats.loading import translate_read_errors
from convformer.data.formats.volume import VolumeSource
from convformer.data.names import get_stem
from convformer.data.overlay import save_png
from convformer.data.scan import Scan, Source, check_size, fill_non_finite
from convformer.errors import InputError, summarize_exception
from convformer.runtime.files import write_atomically


def open_stack(stack: Stack, always_save_nifti: bool = False) -> Source:
    """Decode a stack.

    Args:
        stack: The scan's frames.
        always_save_nifti: Whether unevenly spaced slices also get a NIfTI mask, with the
            scan's affine, which has the mean spacing. `load_mask` can read that one.

    Raises:
        InputError: If a file is unreadable, or the frames do not form one scan.
    """
    source: Source
    with translate_read_errors(stack.files[0]):
        if len(stack.files) == 1 and not any(frame.position for frame in stack.frames):
            source = DicomImageSource(stack.frames)
        else:
            source = DicomVolumeSource(stack, always_save_nifti)
        source.frames = [fill_non_finite(scan) for scan in source.frames]
    return source


class DicomVolumeSource(VolumeSource):
    """Parallel slices with one or more time frames. They are never resampled to a uniform grid.

    Masks are saved as NIfTI if the slices are evenly spaced, and as SEG if there is one time frame.
    If there is no SEG, uneven slices get a NIfTI without a position or an orientation.
    """

    def __init__(self, stack: Stack, always_save_nifti: bool = False) -> None:
        self._always_save_nifti = always_save_nifti
        path = stack.files[0] if stack.is_self_contained else stack.directory
        check_size(path, (*stack.frames[0].shape, len(stack.frames)))
        time_frames = arrange_frames(stack.frames)
        self._slices, self._grid = time_frames[0], compute_grid(time_frames[0])
        pixels = decode_frames([frame for frames in time_frames for frame in frames], np.float32)
        if pixels.shape[3] == 3 and not any(np.ptp(plane, axis=2).any() for plane in pixels):
            pixels = pixels[..., :1].copy()  # grayscale that was exported as RGB
        volumes = [volume.transpose(2, 1, 0, 3) for volume in np.split(pixels, len(time_frames))]
        super().__init__(path, volumes, self._grid.affine, self._grid.spacing_mm)

    @override
    def restore_layout(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        volumes = [self.restore_orientation(frame).T for frame in frames]
        return np.stack(volumes) if len(volumes) > 1 else volumes[0]

    @override
    def compute_volume_ml(self, region: np.ndarray) -> float:
        column_mm, row_mm, _ = self._grid.spacing_mm
        areas_mm2 = self.restore_layout([region]).sum((1, 2)) * row_mm * column_mm
        return float(areas_mm2 @ self._grid.slice_spacings_mm) / 1000

    @override
    def save_masks(
        self, masks: Sequence[np.ndarray], directory: Path, name: str, classes: Mapping[int, str]
    ) -> None:
        labels, nifti_path = self.restore_layout(masks), directory / f"{name}.nii.gz"
        is_cine = len(masks) > 1
        grid = replace(self._grid, is_regular=True) if self._always_save_nifti else self._grid
        if grid.is_regular or is_cine:
            _save_nifti(nifti_path, labels, grid.spacing_mm, grid)
        if is_cine:
            return
        try:
            _save_seg(nifti_path, labels, classes, self._slices, self._grid)
        except InputError:
            if not grid.is_regular:
                _save_nifti(nifti_path, labels, self._grid.spacing_mm, self._grid)
            raise


class _CalibratedRaster(Scan):
    """A display image, which is preprocessed like a PNG even if its pixel spacing is known."""

    @property
    @override
    def is_raster(self) -> bool:
        return True


class DicomImageSource(Source):
    """One file without a position, such as a radiograph or an ultrasound loop.

    Masks are saved as PNG and SEG for one frame, and as 4D NIfTI for several.
    """

    def __init__(self, frames: Sequence[Frame]) -> None:
        self._first_frame = first = frames[0]
        spacing_mm = first.pixel_spacing_mm and (1.0, *first.pixel_spacing_mm)
        scan_class = Scan if first.series.modality == "CT" else _CalibratedRaster
        planes = decode_frames(frames)
        self.frames = [scan_class(first.path, plane[None], spacing_mm) for plane in planes]
        self.suffix = ".png" if len(frames) == 1 else ".nii.gz"

    @override
    def restore_layout(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(frames)

    @override
    def compute_volume_ml(self, region: np.ndarray) -> None:
        return None

    @override
    def save_masks(
        self, masks: Sequence[np.ndarray], directory: Path, name: str, classes: Mapping[int, str]
    ) -> None:
        path = directory / f"{name}{self.suffix}"
        if len(masks) > 1:
            spacing_mm = self.frames[0].spacing_mm or (1.0, 1.0, 1.0)
            _save_nifti(path, np.stack(masks), spacing_mm[::-1], None)
        else:
            save_png(masks[0][0], path)
            _save_seg(path, masks[0], classes, [self._first_frame], None)


def _save_seg(
    mask_path: Path,
    labels: np.ndarray,
    classes: Mapping[int, str],
    frames: Sequence[Frame],
    grid: Grid | None,
) -> None:
    """Write the SEG beside `mask_path`, and convert any failure to an `InputError`."""
    try:
        from convformer.data.formats.dicom.seg import write_seg

        write_seg(mask_path.with_name(f"{get_stem(mask_path)}.dcm"), labels, classes, frames, grid)
    except Exception as error:
        raise InputError(
            f"No DICOM SEG can be written for {frames[0].path} ({summarize_exception(error)}). "
            f"Use the mask {mask_path.name} instead."
        ) from error


def _save_nifti(
    path: Path, labels: np.ndarray, spacing_mm: Sequence[float], grid: Grid | None
) -> None:
    """Write ([time,] slices, rows, columns) labels, with a position only if `grid` is regular."""
    image = nib.Nifti1Image(labels.T, None)
    image.header["pixdim"][1:4] = spacing_mm
    if grid and grid.is_regular:
        image.header.set_sform(grid.affine, "aligned")
        image.header.set_qform(grid.unsheared_affine, "scanner")  # a qform cannot hold shear
    image.header.set_xyzt_units("mm")
    with write_atomically(path) as temporary_path:
        image.to_filename(temporary_path)
