"""Writing of masks as DICOM SEG."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import DA, TM, DSfloat

from convformer._version import __version__
from convformer.data.formats.dicom.frames import Frame
from convformer.data.formats.dicom.geometry import Grid
from convformer.data.formats.dicom.headers import Attributes, read_dataset
from convformer.runtime.files import write_atomically

_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
# The groups of the Patient and Study modules, from which highdicom selects what to copy.
_CONTEXT_GROUPS = (0x0008, 0x0010, 0x0012, 0x0032, 0x0038)
# A SEG requires these attributes, even if empty, and de-identification often removes them.
_REQUIRED_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)


def write_seg(
    path: Path,
    labels: np.ndarray,
    classes: Mapping[int, str],
    frames: Sequence[Frame],
    grid: Grid | None,
) -> None:
    """Write a binary SEG, with each of its frames at the position of its source frame.

    Args:
        path: The output file.
        labels: (frames, rows, columns).
        classes: Class names by label. Segments are numbered from 1 in this order.
        frames: The source frames, at distinct positions.
        grid: The geometry of `frames`; None for one image without a position.
    """
    segment_numbers = np.zeros(labels.shape, np.uint8)
    for number, label in enumerate(classes, 1):
        segment_numbers[labels == label] = number
    algorithm = hd.AlgorithmIdentificationSequence(
        "convformer", _ARTIFICIAL_INTELLIGENCE, __version__
    )
    segments = [
        hd.seg.SegmentDescription(
            number, name.replace("\\", "/")[:64], _TISSUE, _TISSUE, "AUTOMATIC", algorithm
        )
        for number, name in enumerate(classes.values(), 1)
    ]
    attributes = Attributes(frames[0].path, header := read_dataset(frames[0].path))
    images = _create_source_images(attributes, frames, grid)
    _copy_context(header, images[0])
    segmentation = hd.seg.Segmentation(
        images,
        segment_numbers,
        "BINARY",
        segments,
        series_instance_uid=hd.UID(),
        series_number=1000 + int(attributes.get_number("SeriesNumber")) % 10**9,
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="convformer",
        manufacturer_model_name="convformer",
        software_versions=__version__,
        device_serial_number="none",
        omit_empty_frames=False,
    )
    segmentation.SpecificCharacterSet = "ISO_IR 192"  # UTF-8, for the class names
    _restore_references(segmentation, images, frames)
    with write_atomically(path) as temporary_path:
        segmentation.save_as(temporary_path)


def _create_source_images(
    attributes: Attributes, frames: Sequence[Frame], grid: Grid | None
) -> list[Dataset]:
    """Describe each frame as a conformant single-frame image with placeholder UIDs.

    highdicom rejects missing and repeated UIDs, and orientations that differ by rounding.
    """

    def format_numbers(numbers: Sequence[float] | None) -> list[DSfloat]:
        return [DSfloat(float(number), auto_format=True) for number in numbers or ()]

    first = frames[0]
    shared = {
        "SOPClassUID": uid.SecondaryCaptureImageStorage,
        "StudyInstanceUID": attributes.get_text("StudyInstanceUID") or hd.UID(),
        "SeriesInstanceUID": hd.UID(),
        "Modality": first.series.modality
        if re.fullmatch("[A-Z]{2,12}", first.series.modality)
        else "OT",
        "Rows": first.shape[0],
        "Columns": first.shape[1],
        "LossyImageCompression": "01" if attributes.get_number("LossyImageCompression") else "00",
        "PixelSpacing": format_numbers(first.pixel_spacing_mm),
        "SliceThickness": format_numbers([first.thickness_mm or 1]),
    }
    if grid:
        step_mm = round(grid.slice_spacings_mm.mean(), 6)
        shared |= {
            "FrameOfReferenceUID": attributes.get_text("FrameOfReferenceUID") or hd.UID(),
            "ImageOrientationPatient": format_numbers(first.orientation),
            "SliceThickness": format_numbers([first.thickness_mm or step_mm]),
            "SpacingBetweenSlices": format_numbers([step_mm] if grid.is_regular else None),
        }
    images = [Dataset() for _ in frames]
    for image, frame in zip(images, frames, strict=True):
        own = {"SOPInstanceUID": hd.UID(), "ImagePositionPatient": format_numbers(frame.position)}
        for keyword, value in (shared | own).items():
            if value:
                setattr(image, keyword, value)
    return images


def _copy_context(header: Dataset, image: Dataset) -> None:
    """Add the valid patient and study attributes of `header` to `image`, decoded to Unicode."""
    for tag in list(header.keys()):
        is_context = tag.group in _CONTEXT_GROUPS or tag == "StudyID"
        if not is_context or tag.is_private or tag in image or tag == "SpecificCharacterSet":
            continue
        with suppress(Exception):  # pydicom raises many types for invalid values
            element = header[tag]
            for item in element.value if element.VR == "SQ" else ():
                item.decode()
            if element.VR in ("DA", "TM"):
                element.value = (DA if element.VR == "DA" else TM)(element.value)
            if element.VR != "DS" or not isinstance(element.value, str):
                image.add(element)
    if image.get("PatientSex") not in ("M", "F", "O"):
        image.pop("PatientSex", None)
    for keyword in _REQUIRED_KEYWORDS:
        image.setdefault(keyword, "")


def _restore_references(
    segmentation: Dataset, images: Sequence[Dataset], frames: Sequence[Frame]
) -> None:
    """Replace the placeholder UIDs of `images` by those of `frames`, where they have any."""
    frames_by_placeholder = {
        image.SOPInstanceUID: frame for image, frame in zip(images, frames, strict=True)
    }

    def restore_uids(reference: Dataset) -> Frame:
        frame = frames_by_placeholder[reference.ReferencedSOPInstanceUID]
        reference.ReferencedSOPClassUID = frame.sop_class_uid or reference.ReferencedSOPClassUID
        if frame.sop_instance_uid:
            reference.ReferencedSOPInstanceUID = frame.sop_instance_uid
        return frame

    # The SEG's frames of one slice share one item.
    frame_references = {
        id(reference): reference
        for groups in segmentation.PerFrameFunctionalGroupsSequence
        for reference in groups.DerivationImageSequence[0].SourceImageSequence
    }
    for reference in frame_references.values():
        if (frame := restore_uids(reference)).frame_count > 1:
            reference.ReferencedFrameNumber = frame.index + 1

    instances = {}
    for reference in segmentation.SourceImageSequence:
        series_uid = restore_uids(reference).series.uid or images[0].SeriesInstanceUID
        instances[reference.ReferencedSOPInstanceUID] = series_uid, reference
    segmentation.SourceImageSequence = [reference for _, reference in instances.values()]
    series_items: dict[str, Dataset] = defaultdict(Dataset)
    for series_uid, reference in instances.values():
        series_items[series_uid].SeriesInstanceUID = series_uid
        series_items[series_uid].setdefault("ReferencedInstanceSequence", []).value.append(
            reference
        )
    segmentation.ReferencedSeriesSequence = list(series_items.values())
