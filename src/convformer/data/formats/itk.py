"""NRRD and MetaImage, through SimpleITK."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from typing_extensions import override

from convformer.data import names
from convformer.data.formats import itk_headers
from convformer.data.formats.nifti import write_nifti
from convformer.data.formats.volume import LPS_TO_RAS, VolumeSource
from convformer.data.scan import check_size, format_shape
from convformer.errors import InputError

# The keys by which 3D Slicer marks an NRRD's list axis as a sequence of volumes.
_SEQUENCE_KEY = re.compile(r"axis \d index type|MultiVolume\.NumberOfFrames")
# ITK converts the other anatomical spaces to LPS itself.
_SPACE_TO_LPS = {
    "right-anterior-superior-time": np.diag([-1.0, -1.0, 1.0, 1.0]),
    "left-anterior-superior-time": np.diag([1.0, -1.0, 1.0, 1.0]),
}


class _HeaderGeometry(NamedTuple):
    """What a file's header states and its `sitk.Image` lacks.

    Attributes:
        space_units: The unit of each physical coordinate.
        directions: The LPS axis directions, as columns, that replace ITK's default.
        is_unoriented: Whether the header has no axis directions at all.
    """

    space_units: Sequence[str] = ()
    directions: np.ndarray | None = None
    is_unoriented: bool = False


class ItkSource(VolumeSource):
    """A 2D, 3D or 4D NRRD or MetaImage. Masks are saved as NIfTI.

    A time axis, a fourth axis or a 3D Slicer sequence holds frames. Other components are channels.

    Args:
        path: The file, or a name for error messages if `image` is given.
        image: An image to use in place of the file's contents.
    """

    def __init__(self, path: Path, image: sitk.Image | None = None) -> None:
        if image is None:
            image, header = _read_file(path)
            array = np.asarray(_ImageBuffer(image))
        else:
            _check_image_size(path, image.GetSize(), image.GetNumberOfComponentsPerPixel())
            header, array = _HeaderGeometry(), sitk.GetArrayFromImage(image)
        metadata = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
        size = image.GetSize()
        axes = [axis for axis in range(len(size)) if metadata.get(f"NRRD_kinds[{axis}]") != "time"]
        axes = axes[:3]
        if len(axes) < 2 or len(size) > len(axes) + 1:
            raise InputError(
                f"{path} has shape {format_shape(size)}, expected two or three spatial axes and at "
                "most one other. Save one volume per file."
            )
        self._spatial_shape = [size[axis] for axis in axes]

        # The array's axes are those of `size` in reverse, followed by any components.
        self._frame_axis = next(
            (len(size) - 1 - a for a in range(len(size)) if a not in axes), None
        )
        has_components = array.ndim > len(size)
        is_sequence = has_components and any(map(_SEQUENCE_KEY.fullmatch, metadata))
        if is_sequence and self._frame_axis is None:
            self._frame_axis = len(size)
        volumes = [array] if self._frame_axis is None else np.moveaxis(array, self._frame_axis, 0)
        reversed_shape = [*self._spatial_shape, 1][2::-1]
        frames = [volume.reshape(*reversed_shape, -1).transpose(2, 1, 0, 3) for volume in volumes]

        itk_affine = _get_spatial_affine(image, axes)
        scaled_affine = _convert_to_mm(itk_affine, path, axes, metadata, header.space_units)
        lps_affine = _SPACE_TO_LPS.get(metadata.get("NRRD_space", ""), np.eye(4)) @ scaled_affine
        if header.directions is not None and len(axes) == 3:
            lps_affine[:3, :3] = header.directions @ lps_affine[:3, :3]
        # Masks have the directions that ITK reads, so that its viewers overlay them on the input.
        self._mask_affine = LPS_TO_RAS @ scaled_affine
        spacing_mm = np.linalg.norm(lps_affine[:3, :3], axis=0)
        is_identity = np.array_equal(lps_affine[:3, :3], np.diag(spacing_mm))
        is_default = is_identity and (header.is_unoriented or _is_unoriented(metadata))
        has_orientation = len(axes) == 3 and not is_default
        alternatives = [self._mask_affine, LPS_TO_RAS @ itk_affine]
        super().__init__(
            path,
            frames,
            LPS_TO_RAS @ lps_affine,
            spacing_mm.tolist(),
            has_orientation,
            alternatives,
        )

    @override
    def restore_layout(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        volumes = [
            self.restore_orientation(frame).reshape(self._spatial_shape).T for frame in frames
        ]
        if self._frame_axis is None or len(volumes) == 1:
            return volumes[0].copy()
        return np.stack(volumes, self._frame_axis)

    @override
    def write_frames(self, frames: Sequence[np.ndarray], path: Path) -> None:
        voxels = np.stack([self.restore_orientation(frame) for frame in frames], -1)
        if len(frames) == 1:
            voxels = voxels.reshape(self._spatial_shape)
        write_nifti(voxels, self._mask_affine, path)


class _ImageBuffer:
    """Exposes an image's pixels to NumPy without a copy, and keeps the image alive meanwhile."""

    def __init__(self, image: sitk.Image) -> None:
        self.image = image
        interface = sitk.GetArrayViewFromImage(image).__array_interface__
        address, is_read_only = interface["data"][0], False
        self.__array_interface__ = interface | {"data": (address, is_read_only)}


def _read_file(path: Path) -> tuple[sitk.Image, _HeaderGeometry]:
    if names.get_extension(path) in (".mha", ".mhd"):
        image = _decode_image(path, path, "MetaImageIO")
        fields = itk_headers.read_metaimage_fields(path)
        directions = itk_headers.parse_anatomical_orientation(fields)
        is_unoriented = directions is None and not itk_headers.has_transform_matrix(fields)
        return image, _HeaderGeometry((), directions, is_unoriented)
    fields, line_count = itk_headers.read_nrrd_fields(path)
    with itk_headers.provide_readable_nrrd(path, fields, line_count) as header_path:
        image = _decode_image(path, header_path, "NrrdImageIO")
    return image, _HeaderGeometry(itk_headers.parse_space_units(fields))


def _decode_image(path: Path, header_path: Path, image_io: str) -> sitk.Image:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(header_path))
    reader.SetImageIO(image_io)
    reader.ReadImageInformation()
    _check_image_size(path, reader.GetSize(), reader.GetNumberOfComponents())
    if not all(reader.GetSpacing()):
        spacing = format_shape(reader.GetSpacing())
        raise InputError(f"{path} has a spacing of {spacing} mm. Repair its header.")
    return reader.Execute()


def _check_image_size(path: Path, size: Sequence[int], component_count: int) -> None:
    check_size(path, size if component_count == 1 else (*size, component_count))


def _get_spatial_affine(image: sitk.Image, axes: Sequence[int]) -> np.ndarray:
    """Return the 4×4 matrix from the indices along `axes` to ITK's spatial coordinates."""
    dimension = image.GetDimension()
    steps = (np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing())[:, axes]
    # The time coordinate, if there is one, is that which changes least along the spatial axes.
    coordinates = np.sort(np.argsort(-np.abs(steps).max(1))[: len(axes)])
    affine = np.eye(4)
    affine[: len(axes), : len(axes)] = steps[coordinates]
    affine[: len(axes), 3] = np.take(image.GetOrigin(), coordinates)
    return affine


def _convert_to_mm(
    affine: np.ndarray,
    path: Path,
    axes: Sequence[int],
    metadata: Mapping[str, str],
    space_units: Sequence[str],
) -> np.ndarray:
    """Apply NRRD's `space units` or `units`, or MetaImage's `DistanceUnits`."""
    default_unit = metadata.get("ITK_VoxelUnits", "")
    units = space_units or [metadata.get(f"NRRD_units[{axis}]", default_unit) for axis in axes]
    scales = np.ones((4, 1))
    for coordinate, unit in enumerate(units[: len(axes)]):
        scales[coordinate] = itk_headers.parse_unit(unit, path)
    return scales * affine


def _is_unoriented(metadata: Mapping[str, str]) -> bool:
    """Whether ITK read the image from an NRRD or NIfTI header without an anatomical space."""
    if metadata.get("ITK_InputFilterName") == "NrrdImageIO":
        return "superior" not in metadata.get("NRRD_space", "")
    return metadata.get("qform_code") == metadata.get("sform_code") == "0"
