"""NIfTI, in 2D, 3D or 4D and with any number of channels, through nibabel."""

import gzip
from collections.abc import Sequence
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from typing_extensions import override

from convformer.data import names
from convformer.data.formats.nifti_geometry import read_nifti_geometry
from convformer.data.formats.volume import VolumeSource
from convformer.data.scan import check_size, format_shape
from convformer.errors import InputError
from convformer.runtime.files import write_atomically

_CHUNK_BYTES = 2**22


class NiftiSource(VolumeSource):
    """A NIfTI-1 or NIfTI-2 image. Masks are saved with a copy of its header.

    The fourth axis holds frames. The fifth, or the fields of an RGB data type, hold channels.

    Args:
        path: The file, or a name for error messages if `image` is given.
        image: Any nibabel image, to use in place of the file's contents.
    """

    def __init__(self, path: Path, image: Any = None) -> None:
        self._header, voxels = _read_file(path) if image is None else _read_image(path, image)
        shape = voxels.shape
        if len(shape) < 2 or max(shape[5:], default=1) > 1:
            raise InputError(
                f"{path} has shape {format_shape(shape)}, expected 2 to 5 axes: three in space, "
                "then time, then channels. Save it in that order."
            )
        voxels = voxels.reshape((*shape, 1, 1, 1)[:5], order="F")
        self._mask_shape = shape if voxels.shape[3:] == (1, 1) else shape[:3]
        if voxels.dtype.names:
            voxels = structured_to_unstructured(voxels).reshape(*voxels.shape[:4], -1)
        affine, spacing_mm, has_orientation, alternatives = read_nifti_geometry(self._header)
        frames = list(np.moveaxis(voxels, 3, 0))
        super().__init__(path, frames, affine, spacing_mm, has_orientation, alternatives)
        if not has_orientation:  # format 1 assumed nibabel's default, LAS, and ignored any signs
            flipped_file_axes = {1}.symmetric_difference(self._flipped_axes)
            flips = tuple(map(self._axis_order.index, flipped_file_axes))
            self.frames = [replace(scan, format_1_flips=flips) for scan in self.frames]

    @override
    def restore_layout(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        if len(frames) == 1:
            return self.restore_orientation(frames[0]).reshape(self._mask_shape).copy("K")
        return np.stack([self.restore_orientation(frame) for frame in frames], -1)

    @override
    def write_frames(self, frames: Sequence[np.ndarray], path: Path) -> None:
        voxels = self.restore_layout(frames)
        header = self._header.copy()
        header.set_data_dtype(voxels.dtype)
        header.set_intent("none")
        header["cal_min"] = header["cal_max"] = 0
        # With affine=None, nibabel leaves the geometry unchanged, except that it repairs pixdim.
        header["pixdim"][1:4] = 1
        image = _get_image_class(header)(voxels, None, header)
        image.header["pixdim"][1:4] = self._header["pixdim"][1:4]
        with write_atomically(path) as temporary_path:
            image.to_filename(temporary_path)


def _get_image_class(header: Any) -> Any:
    return nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image


def _read_image(path: Path, image: Any) -> tuple[Any, np.ndarray]:
    """Return the header and the voxels that a file saved from a nibabel image would have."""
    check_size(path, image.shape)
    voxels = np.asarray(image.dataobj)
    header = image.header if isinstance(image.header, nib.Nifti1Header) else None
    dtype = image.get_data_dtype().newbyteorder("=")
    return _get_image_class(header)(voxels, image.affine, header, dtype=dtype).header, voxels


def _read_file(path: Path) -> tuple[Any, np.ndarray]:
    """Return the header, with `pixdim` as stored, and the scaled voxels."""
    opener: Any = gzip.open if names.get_extension(path) == ".nii.gz" else open
    with opener(path, "rb") as file:
        block = file.read(nib.Nifti2Header.sizeof_hdr)
        file.seek(0)
        is_nifti2 = nib.Nifti2Header.may_contain_header(block)
        image = (nib.Nifti2Image if is_nifti2 else nib.Nifti1Image).from_stream(file)
        check_size(path, image.shape)
        voxels = _read_voxels(file, image.dataobj)
        file.read(1)  # gzip verifies its checksum only at the end
    header = image.header
    # nibabel has replaced a zero spacing by 1, and a negative one by its magnitude.
    stored_header = type(header)(block[: header.sizeof_hdr], check=False)
    header["pixdim"][1:4] = stored_header["pixdim"][1:4]
    return header, voxels


def _read_voxels(file: BufferedIOBase, proxy: Any) -> np.ndarray:
    """Return `np.asarray(proxy)` without nibabel's temporary copies or memory mapping."""
    voxels = np.empty(proxy.shape, proxy.dtype, order="F")
    buffer = voxels.ravel("F").view(np.uint8)
    file.seek(proxy.offset)
    for start in range(0, len(buffer), _CHUNK_BYTES):
        chunk = buffer[start : start + _CHUNK_BYTES]
        if file.readinto(chunk.data) < len(chunk):
            raise EOFError(f"it has fewer than the expected {len(buffer):,} bytes of voxels")
    # The format does not scale RGB values.
    if (proxy.slope, proxy.inter) == (1, 0) or voxels.dtype.names:
        return voxels
    # Data fingerprints hash these bytes, so the dtype must remain nibabel's.
    voxels = voxels.astype(np.promote_types(voxels.dtype, np.float64), copy=False)
    voxels *= proxy.slope
    if proxy.inter:
        voxels += proxy.inter
    return voxels


def write_nifti(voxels: np.ndarray, affine: np.ndarray, path: Path) -> None:
    """Write (i, j, k) voxels with a new header. `affine` maps indices to RAS coordinates in mm."""
    image = nib.Nifti1Image(voxels, affine)
    image.set_qform(affine, code="scanner")
    image.header.set_xyzt_units("mm")
    with write_atomically(path) as temporary_path:
        image.to_filename(temporary_path)
