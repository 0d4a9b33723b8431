"""The description of each frame of a DICOM file, whether classic or enhanced."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom.uid import UID

from convformer.data.formats.dicom.headers import Attributes, read_dataset
from convformer.data.formats.loading import translate_read_errors
from convformer.data.formats.volume import compute_unit_normal
from convformer.data.scan import check_size
from convformer.errors import InputError

# Their images have no position in the patient, whatever placeholder the header holds.
_PROJECTION_MODALITIES = ("CR", "DX", "MG", "IO", "PX", "RG", "RF", "XA", "US")
_FUNCTIONAL_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "FramePixelDataPropertiesSequence"),
    *("FrameContentSequence", "CardiacSynchronizationSequence", "MREchoSequence"),
    *("MRImageFrameTypeSequence", "CTImageFrameTypeSequence"),
)
_SERIES_KEYWORDS = ("SeriesInstanceUID", "SeriesNumber", "PatientID", "StudyInstanceUID")
_REGION_FORMAT_2D, _REGION_UNIT_CM = 1, 3


class SeriesKey(NamedTuple):
    """The attributes that are equal in one series. De-identification may blank or repeat any."""

    uid: str
    number: str
    patient_id: str
    study_uid: str
    modality: str


@dataclass(frozen=True, slots=True)
class Frame:
    """One 2D image in a DICOM file, without its pixels.

    Attributes:
        path: The file.
        index: The frame's index in the file.
        frame_count: The number of frames in the file.
        shape: (rows, columns).
        series: The series that the file belongs to.
        sop_class_uid: The file's SOPClassUID; it may be empty.
        sop_instance_uid: The file's SOPInstanceUID; it may be empty or shared with other files.
        instance_number: The file's InstanceNumber, or 0.
        position: The first pixel's LPS coordinates in mm; None unless there is an orientation too.
        orientation: The LPS unit vectors along a row and along a column.
        pixel_spacing_mm: The distances between rows and between columns.
        thickness_mm: The slice thickness, or 0.
        rescale: The slope and the intercept that apply to the stored values.
        contrast: The echo number, echo time and image type, as parts of a file name.
        time_key: The temporal position, acquisition number, cardiac phase and times; 0 if absent.
        is_localizer: Whether the image type is LOCALIZER.
    """

    path: Path
    index: int
    frame_count: int
    shape: tuple[int, int]
    series: SeriesKey
    sop_class_uid: str
    sop_instance_uid: str
    instance_number: float
    position: tuple[float, ...] | None
    orientation: tuple[float, ...] | None
    pixel_spacing_mm: tuple[float, ...] | None
    thickness_mm: float
    rescale: tuple[float, float]
    contrast: tuple[str, str, str]
    time_key: tuple[float, ...]
    is_localizer: bool

    @property
    def normal(self) -> np.ndarray:
        """The unit normal of the image plane. It requires `orientation`."""
        return compute_unit_normal(*np.array(self.orientation).reshape(2, 3))

    @property
    def time_order(self) -> tuple[tuple[float, ...], float, int]:
        """`time_key`, then the order of storage for headers without times."""
        return self.time_key, self.instance_number, self.index

    def __str__(self) -> str:
        return f"{self.path} (frame {self.index + 1})" if self.frame_count > 1 else str(self.path)


def read_frames(path: Path) -> list[Frame]:
    """Read a file's header. A DICOMDIR, report, dose or segmentation has no frames.

    Raises:
        InputError: If the file is unreadable or too large, or its frames are tiled.
    """
    with translate_read_errors(path):
        header = read_dataset(path)
        is_image = _is_image(Attributes(path, header, header.file_meta))
        return describe_frames(path, header) if is_image else []


def describe_frames(path: Path, header: pydicom.Dataset) -> list[Frame]:
    """Return the frames of an image or a SEG. Call it within `translate_read_errors`."""
    frame_count = _read_frame_count(Attributes(path, header, header.file_meta))
    shared_items = _list_group_items(header, "SharedFunctionalGroupsSequence", 0)
    shared_items += [header, header.file_meta]
    shared_items += header.get("DetectorInformationSequence", [])[:1]  # nuclear medicine
    if header.get("PerFrameFunctionalGroupsSequence"):
        frames = []
        for index in range(frame_count):
            items = _list_group_items(header, "PerFrameFunctionalGroupsSequence", index)
            frame_attributes = Attributes(path, *items, *shared_items)
            frames.append(_create_frame(header, frame_attributes, index, frame_count))
        return frames
    attributes = Attributes(path, *shared_items)
    return _expand_classic_frames(_create_frame(header, attributes, 0, frame_count), attributes)


def _is_image(attributes: Attributes) -> bool:
    sop_class = UID(attributes.get_text("SOPClassUID", "MediaStorageSOPClassUID"))
    if sop_class.name != sop_class:  # a class of the standard
        return "Image Storage" in sop_class.name or "US Volume" in sop_class.name
    if attributes.get_text("Modality") in ("SEG", "RTDOSE"):
        return False
    # A file without a class or rows counts as an image, so that it is reported as corrupt.
    return not sop_class or bool(attributes.get_number("Rows"))


def _read_frame_count(attributes: Attributes) -> int:
    """Return NumberOfFrames, after checking the size and the layout of the frames."""
    path = attributes.path
    shape = [int(attributes.get_number(keyword)) for keyword in ("Rows", "Columns")]
    if not all(shape):
        raise ValueError("no Rows or Columns")
    frame_count = int(attributes.get_checked_number("NumberOfFrames")) or 1
    check_size(path, (*shape, frame_count))
    if frame_count > path.stat().st_size:
        raise ValueError(f"too short for NumberOfFrames={frame_count}")
    is_mosaic = "MOSAIC" in attributes.get_values("ImageType")
    if is_mosaic or attributes.get_number("TotalPixelMatrixColumns") > shape[1]:
        raise InputError(f"{path} is a mosaic or a tiled slide. Convert it to NIfTI or TIFF.")
    return frame_count


def _list_group_items(header: pydicom.Dataset, keyword: str, index: int) -> list[pydicom.Dataset]:
    """Return the functional groups in item `index` of the sequence `keyword`."""
    if not (sequence := header.get(keyword)):
        return []
    groups = sequence[index]
    return [item for name in _FUNCTIONAL_GROUPS for item in groups.get(name, [])[:1]]


def _create_frame(
    header: pydicom.Dataset, attributes: Attributes, index: int, frame_count: int
) -> Frame:
    get_text, get_number = attributes.get_text, attributes.get_number
    modality = get_text("Modality").upper()
    position = attributes.get_numbers("ImagePositionPatient", 3)
    orientation = _read_orientation(attributes)
    is_projection = (
        modality in _PROJECTION_MODALITIES and "PerFrameFunctionalGroupsSequence" not in header
    )
    if is_projection or not (position and orientation):
        position = orientation = None
    image_type = get_text("FrameType", "ImageType").split("\\")[2:]
    image_type += attributes.get_values("ComplexImageComponent")
    return Frame(
        path=attributes.path,
        index=index,
        frame_count=frame_count,
        shape=(int(get_number("Rows")), int(get_number("Columns"))),
        series=SeriesKey._make([*map(get_text, _SERIES_KEYWORDS), modality]),
        sop_class_uid=get_text("SOPClassUID", "MediaStorageSOPClassUID"),
        sop_instance_uid=get_text("SOPInstanceUID", "MediaStorageSOPInstanceUID"),
        instance_number=get_number("InstanceNumber"),
        position=position,
        orientation=orientation,
        pixel_spacing_mm=_read_pixel_spacing(header, attributes),
        thickness_mm=abs(get_number("SliceThickness", "SpacingBetweenSlices")),
        rescale=(
            attributes.get_checked_number("RescaleSlope") or 1.0,
            attributes.get_checked_number("RescaleIntercept"),
        ),
        contrast=(
            f"echo{get_number('EchoNumbers'):g}",
            f"te{get_number('EffectiveEchoTime', 'EchoTime'):g}",
            "_".join("".join(filter(str.isalnum, value)).lower() for value in image_type),
        ),
        time_key=(
            get_number("TemporalPositionIndex", "TemporalPositionIdentifier"),
            get_number("AcquisitionNumber"),
            get_number("NominalPercentageOfCardiacPhase"),
            get_number("NominalCardiacTriggerDelayTime", "TriggerTime"),
            get_number("FrameAcquisitionDateTime", "AcquisitionTime"),
        ),
        is_localizer="LOCALIZER" in image_type,
    )


def _read_orientation(attributes: Attributes) -> tuple[float, ...] | None:
    """Return ImageOrientationPatient as unit vectors; None unless they are nearly perpendicular."""
    vectors = np.reshape(attributes.get_numbers("ImageOrientationPatient", 6) or [0] * 6, (2, 3))
    lengths = np.linalg.norm(vectors, axis=1)
    if abs(vectors[0] @ vectors[1]) >= 0.05 * lengths.prod():
        return None
    return tuple((vectors / lengths[:, None]).ravel().tolist())


def _read_pixel_spacing(
    header: pydicom.Dataset, attributes: Attributes
) -> tuple[float, ...] | None:
    """Return the best available calibration, as the distances between rows and between columns."""
    magnification = attributes.get_number("EstimatedRadiographicMagnificationFactor") or 1.0
    for keyword, divisor in (
        ("PixelSpacing", 1.0),
        ("ImagerPixelSpacing", magnification),
        ("NominalScannedPixelSpacing", 1.0),
    ):
        if (spacing := attributes.get_numbers(keyword, 2)) and min(spacing) > 0:
            return tuple(step / divisor for step in spacing)
    spacings = set()
    for item in header.get("SequenceOfUltrasoundRegions", []):
        get_number = Attributes(attributes.path, item).get_number
        units = {get_number(f"PhysicalUnits{axis}Direction") for axis in "YX"}
        if get_number("RegionSpatialFormat") == _REGION_FORMAT_2D and units == {_REGION_UNIT_CM}:
            spacings.add(tuple(round(10 * abs(get_number(f"PhysicalDelta{a}")), 6) for a in "YX"))
    # Regions at different scales have no common spacing.
    return spacings.pop() if len(spacings) == 1 and min(min(spacings)) > 0 else None


def _expand_classic_frames(first: Frame, attributes: Attributes) -> list[Frame]:
    """Derive all frames from the first: slices if the header gives their spacing, else a loop."""
    step_mm = attributes.get_number("SpacingBetweenSlices")
    if attributes.get_text("FrameTime", "FrameTimeVector"):
        step_mm = 0
    slice_numbers = attributes.get_numbers("SliceVector", first.frame_count)
    frames = [first]
    for index in range(1, first.frame_count):
        frame = replace(first, index=index)
        slice_index = slice_numbers[index] - slice_numbers[0] if slice_numbers else index
        if first.position and step_mm:
            position = np.add(first.position, slice_index * step_mm * first.normal)
            frame = replace(frame, position=tuple(position.tolist()))
        if slice_numbers or not (first.position and step_mm):
            frame = replace(frame, time_key=(*first.time_key, index))
        frames.append(frame)
    return frames
