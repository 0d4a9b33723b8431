"""Decoding of DICOM frames into modality values, such as Hounsfield units, or into RGB."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pydicom
from pydicom import encaps, uid
from pydicom.pixels import apply_color_lut, iter_pixels

from convformer.data.formats.dicom.frames import Frame
from convformer.data.formats.dicom.headers import Attributes, read_dataset
from convformer.data.formats.loading import translate_read_errors
from convformer.errors import InputError

_JPEG_SYNTAXES = (
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
)


def decode_frames(frames: Sequence[Frame], min_dtype: type = np.uint8) -> np.ndarray:
    """Decode frames of one shape, reading each file once.

    Higher values are brighter, so MONOCHROME1 is inverted. Padding gets the lowest other value.

    Args:
        frames: The frames to decode.
        min_dtype: The narrowest dtype of the result. Rescaled values are float32.

    Returns:
        (frames, rows, columns, channels), with 1 channel, or 3 for RGB.

    Raises:
        InputError: If a file is corrupt or has an unsupported codec, or only some are in colour.
    """
    pixels: np.ndarray | None = None
    inversion_sum = None
    for index, stored, dataset in iterate_stored_values(frames):
        frame = frames[index]
        with translate_read_errors(frame.path):
            plane = _convert_stored_values(stored, dataset, frame)
            if dataset.PhotometricInterpretation == "MONOCHROME1":
                if inversion_sum is None:  # shared, because the rescale may differ between slices
                    limits = _apply_modality_lut(_get_stored_limits(dataset), dataset, frame)
                    inversion_sum = limits.sum().item()
                plane = inversion_sum - plane
        if pixels is None:
            dtype = np.result_type(min_dtype, plane.dtype)
            pixels = np.empty((len(frames), *plane.shape), _limit_precision(dtype))
        if plane.shape != pixels.shape[1:]:
            raise InputError(
                f"{frame} and {frames[0]} are in one series, but only one is in colour. "
                "Move one of them to another directory."
            )
        pixels = pixels.astype(_limit_precision(np.result_type(pixels, plane)), copy=False)
        pixels[index] = plane
    assert pixels is not None
    if pixels.dtype.kind == "f":
        lowest_value = np.nan_to_num(np.fmin.reduce(pixels, axis=None))
        for plane in pixels:
            plane[np.isnan(plane)] = lowest_value
    return pixels


def iterate_stored_values(
    frames: Sequence[Frame],
) -> Iterator[tuple[int, np.ndarray, pydicom.Dataset]]:
    """Yield each frame's index in `frames`, its stored values and its data set, file by file.

    Raises:
        InputError: If a file is corrupt or has an unsupported codec.
    """
    indices_by_path: dict[Path, dict[int, int]] = defaultdict(dict)
    for index, frame in enumerate(frames):
        indices_by_path[frame.path][frame.index] = index
    for path, indices in indices_by_path.items():
        with translate_read_errors(path):
            dataset = read_dataset(path, include_pixels=True)
            _complete_pixel_attributes(dataset, frames[min(indices.values())])
            planes = _iterate_planes(path, dataset)
            for frame_index in range(max(indices) + 1):
                if (plane := next(planes, None)) is None:
                    raise ValueError(f"frame {frame_index + 1} is missing")
                if frame_index in indices:
                    yield indices[frame_index], plane, dataset


def _limit_precision(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.kind == "f" else dtype


def _complete_pixel_attributes(dataset: pydicom.Dataset, frame: Frame) -> None:
    """Give absent or empty attributes of the Image Pixel module their usual values."""
    dataset.add_new("NumberOfFrames", "IS", frame.frame_count)
    for keyword, default in {
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "RGB"
        if dataset.get("SamplesPerPixel") == 3
        else "MONOCHROME2",
        "PlanarConfiguration": 0,
        "PixelRepresentation": 0,
        "BitsStored": dataset.BitsAllocated,
    }.items():
        if not dataset.get(keyword):
            setattr(dataset, keyword, default)


def _iterate_planes(path: Path, dataset: pydicom.Dataset) -> Iterator[np.ndarray]:
    """Yield each frame's stored values, with YBR converted to RGB."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax not in (*_JPEG_SYNTAXES, *uid.UncompressedTransferSyntaxes, uid.RLELossless):
        raise InputError(
            f"{path} has the unsupported transfer syntax {syntax.name}. Export it uncompressed."
        )
    if syntax in _JPEG_SYNTAXES:
        # Without `indices`, pydicom 3.0 fails on signed values that need sign extension.
        planes = iter_pixels(dataset, indices=range(dataset.NumberOfFrames))
        try:
            return itertools.chain([next(planes)], planes)
        except RuntimeError:  # no installed plugin decodes it, as for lossless and 12-bit JPEG
            return _decode_with_gdcm(dataset)
    if dataset.BitsAllocated == 1 and not syntax.is_compressed:
        return _unpack_bit_planes(dataset)
    shift = (dataset.get("HighBit") or 0) + 1 - dataset.BitsStored
    unused_bit_count = dataset.BitsAllocated - dataset.BitsStored
    if not 0 < shift <= unused_bit_count:
        return iter_pixels(dataset)
    # Old files align their values to HighBit. If the bits below are in use, HighBit is wrong.
    planes = iter_pixels(dataset, bits_stored=dataset.BitsStored + shift)
    return (
        plane << unused_bit_count >> unused_bit_count
        if (plane % 2**shift).any()
        else plane >> shift
        for plane in planes
    )


def _unpack_bit_planes(dataset: pydicom.Dataset) -> Iterator[np.ndarray]:
    """Yield the frames of a binary SEG. pydicom 3.0 fails on those that start within a byte."""
    data, pixel_count = np.frombuffer(dataset.PixelData, np.uint8), dataset.Rows * dataset.Columns
    bit_count = pixel_count * dataset.NumberOfFrames
    is_padded_by_frame = pixel_count % 8 and 8 * len(data) >= bit_count + 16
    if 8 * len(data) < bit_count or is_padded_by_frame:
        raise ValueError(f"PixelData has {8 * len(data)} bits, expected {bit_count}")
    for start in range(0, bit_count, pixel_count):
        bits = np.unpackbits(data[start // 8 : (start + pixel_count + 7) // 8], bitorder="little")
        yield bits[start % 8 :][:pixel_count].reshape(dataset.Rows, dataset.Columns)


def _decode_with_gdcm(dataset: pydicom.Dataset) -> Iterator[np.ndarray]:
    """Decode each frame from a file without the attributes that make GDCM rescale or invert it."""
    import SimpleITK as sitk

    single = dataset.group_dataset(0x0028)[:"PixelAspectRatio"]
    single.update(dataset["BitsAllocated":"SmallestImagePixelValue"])
    single.pop("PixelSpacing", None)
    single.pop("FrameIncrementPointer", None)
    single.pop("NumberOfFrames")
    if dataset.SamplesPerPixel == 1:
        single.add_new("PhotometricInterpretation", "CS", "MONOCHROME2")
    single.SOPClassUID, single.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    single.ensure_file_meta()
    single.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    frame_count = dataset.NumberOfFrames
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "frame.dcm")
        for data in encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count):
            if b"\xff\xd9" not in data[-32:]:  # GDCM would pad the missing pixels
                raise ValueError("the JPEG data has no end marker")
            single.add_new("PixelData", "OB", encaps.encapsulate([data]))
            single.save_as(path, enforce_file_format=True)
            yield sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))[0]


def _convert_stored_values(
    stored: np.ndarray, dataset: pydicom.Dataset, frame: Frame
) -> np.ndarray:
    """Return (rows, columns, channels) of RGB or modality values, with NaN for padding."""
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    if stored.ndim == 3:
        return stored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(stored, dataset)[..., :3]
    values = _apply_modality_lut(stored, dataset, frame)
    if (is_padding := _find_padding(stored, dataset, frame)) is not None:
        values = np.where(is_padding, np.nan, values)
    return values[..., None]


def _get_stored_limits(dataset: pydicom.Dataset) -> np.ndarray:
    """Return the lowest and the highest value that BitsStored and PixelRepresentation allow."""
    value_count = 2**dataset.BitsStored
    return np.array([0, value_count - 1]) - dataset.PixelRepresentation * value_count // 2


def _apply_modality_lut(stored: np.ndarray, dataset: pydicom.Dataset, frame: Frame) -> np.ndarray:
    if sequence := dataset.get("ModalityLUTSequence"):
        # pydicom's `apply_modality_lut` fails for tables that are not of 8 or 16 bits.
        table, first_value = sequence[0].LUTData, sequence[0].LUTDescriptor[1]
        if isinstance(table, bytes):
            is_little_endian = dataset.file_meta.TransferSyntaxUID.is_little_endian
            is_8_bit = len(table) == sequence[0].LUTDescriptor[0]
            table = np.frombuffer(table, "u1" if is_8_bit else "<u2" if is_little_endian else ">u2")
        return np.array(table, np.float32).take(stored.astype(int) - first_value, mode="clip")
    slope, intercept = frame.rescale
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def _find_padding(stored: np.ndarray, dataset: pydicom.Dataset, frame: Frame) -> np.ndarray | None:
    """Return the mask of the padding pixels, or None if there are none."""
    attributes = Attributes(frame.path, dataset)
    if not (value := attributes.get_numbers("PixelPaddingValue", 1)):
        return None
    range_limit = attributes.get_numbers("PixelPaddingRangeLimit", 1) or value
    # The modulo corrects a value that was written as US instead of SS, or the reverse.
    lowest = _get_stored_limits(dataset)[0]
    low, high = np.sort(
        (np.array([*value, *range_limit]) - lowest) % 2**dataset.BitsStored + lowest
    )
    is_padding = (stored >= low) & (stored <= high)
    # A padding value within the range of the image, such as 0 in a CT, also matches tissue.
    is_within_range = stored.min() < low and stored.max() > high
    return is_padding if is_padding.any() and not is_within_range else None
