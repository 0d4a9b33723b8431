"""Open an image that is already in memory as a `Source`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convformer.data.formats.array import ArraySource
from convformer.data.formats.loading import translate_read_errors
from convformer.data.scan import Source, fill_non_finite
from convformer.errors import InputError


def open_in_memory(image: object, channels: int, spacing_mm: Sequence[float] | None) -> Source:
    """Open an array or a library's image, without modifying it.

    Args:
        image: A nibabel or SimpleITK image, which gives the same frames as its file. Or a NumPy
            array or torch tensor in the layout of `ArraySource`.
        channels: The model's input channel count. See `Source.convert_frames_to_channels`.
        spacing_mm: For an array or a tensor, one value for each spatial axis, or None.

    Returns:
        A source whose `restore_layout` gives NumPy arrays in the axis order of `image`'s library.

    Raises:
        InputError: If `image` has another type or is invalid, or has a header and `spacing_mm` is
            given too.
    """
    if _is_instance(image, "torch", "Tensor"):
        image = _convert_tensor(image)
    if isinstance(image, np.ndarray):
        return ArraySource(np.asarray(image), channels, spacing_mm)
    source: Source
    path = Path("The image")
    with translate_read_errors(path):  # nibabel reads a loaded image's voxels only now
        if _is_instance(image, "nibabel.spatialimages", "SpatialImage"):
            from convformer.data.formats.nifti import NiftiSource

            source = NiftiSource(path, image)
        elif _is_instance(image, "SimpleITK", "Image"):
            from convformer.data.formats.itk import ItkSource

            source = ItkSource(path, image)  # type: ignore[arg-type]
        else:
            raise InputError(
                f"The scan has type {type(image).__name__}, expected a path, a NumPy array, a "
                "torch tensor, or a nibabel or SimpleITK image."
            )
    if spacing_mm is not None:
        raise InputError(
            f"spacing_mm={spacing_mm} is only for arrays and tensors. Set the spacing in the "
            f"header of the {type(image).__name__} instead."
        )
    source.frames = [fill_non_finite(scan) for scan in source.frames]
    source.convert_frames_to_channels(channels)
    return source


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """`isinstance` without an import: a class has no instances until its module is loaded."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _convert_tensor(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16 or float8
        tensor = tensor.float()
    array: np.ndarray = tensor.numpy(force=True)
    return array
