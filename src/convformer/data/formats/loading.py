"""Open any supported file as a `Source`. Each format's library is imported when it is needed."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from convformer.data import names
from convformer.data.grid import align_to_grid
from convformer.data.scan import Source, concatenate_channels, fill_non_finite
from convformer.errors import InputError

# How C++, ITK, NrrdIO, OpenCV and Pillow word a failed allocation.
_ALLOCATION_FAILURE = re.compile(
    r"bad.alloc|(failed to|couldn't|cannot) allocate|[cm]alloc\(.*failed"
    r"|(insufficient|out of) memory",
    re.IGNORECASE,
)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception from a decoder to an `InputError` that names `path` and the cause."""
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{path} cannot be read ({error}). Grant read permission.") from error
    except Exception as error:
        if _is_allocation_failure(error):
            raise InputError(
                f"There is not enough memory to read {path}. Close other programs, raise the "
                "job's memory limit, or crop the scan."
            ) from error
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise InputError(
            f"{path} cannot be read ({cause}). It may be truncated or corrupt: copy it again."
        ) from error


def _is_allocation_failure(error: Exception) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_ALLOCATION_FAILURE.search(str(error)))


def open_file(path: Path, as_mask: bool = False) -> Source:
    """Decode a file, choosing the format by its extension. DICOM is read by `dicom.source`.

    Args:
        path: A NIfTI, NRRD, MetaImage, PNG, JPEG, TIFF or BMP file.
        as_mask: Whether to keep palette indices instead of converting them to RGB, and to treat
            transparent pixels as background. See also `fill_non_finite`.

    Raises:
        InputError: If the file is missing, unsupported, corrupt or too large, or memory runs out.
    """
    extension = names.get_extension(path)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    source: Source
    with translate_read_errors(path):
        if extension in names.NIFTI_EXTENSIONS:
            from convformer.data.formats.nifti import NiftiSource

            source = NiftiSource(path)
        elif extension in names.ITK_EXTENSIONS:
            from convformer.data.formats.itk import ItkSource

            source = ItkSource(path)
        elif extension in names.RASTER_EXTENSIONS:
            from convformer.data.formats.raster import open_raster

            source = open_raster(path, as_mask)
        else:
            raise InputError(f"{path} is not a NIfTI, NRRD, MHA, PNG, JPEG, TIFF or BMP file.")
        source.frames = [fill_non_finite(scan, as_mask) for scan in source.frames]
    return source


def open_channels(paths: Sequence[Path], channel_count: int | None = None) -> Source:
    """Open a scan from one file, or from one file for each channel, as in nnU-Net.

    Args:
        paths: The files, in the order of their channels.
        channel_count: The number of channels that the model or the data set has, if known. A
            single 4D file with that many frames is read as one frame with that many channels.

    Raises:
        InputError: If a file is invalid or the grids differ.
    """
    first, *others = (open_file(path) for path in paths)
    with translate_read_errors(paths[0]):
        if others:
            aligned = [align_to_grid(first.scan, other.scan) for other in others]
            first.frames = [concatenate_channels([first.scan, *aligned])]
        first.convert_frames_to_channels(channel_count)
    return first
