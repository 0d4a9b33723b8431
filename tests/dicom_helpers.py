"""Writers and readers shared by the DICOM tests."""

import highdicom as hd
import numpy as np
import pydicom
import pytest
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import CTImageStorage, EnhancedMRImageStorage, generate_uid

from convformer.data.inputs import find_inputs

VOLUME = np.random.default_rng(0).integers(1, 4000, (4, 12, 10)).astype(np.uint16)
AXIAL, SAGITTAL = [1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, -1]


def create_item(**attributes):
    item = pydicom.Dataset()
    item.update(attributes)
    return item


def create_image(pixels, photometric="MONOCHROME2", bits_stored=None, **attributes):
    image = create_item(SOPClassUID=CTImageStorage)
    image.set_pixel_data(pixels, photometric, bits_stored or 8 * pixels.itemsize)
    image.update(attributes)
    return image


def create_series(volume=VOLUME, z_positions_mm=None, **attributes):
    """CT slices with 2 mm between rows, 3 mm between columns and, by default, 5 mm between them."""
    shared = {
        "Modality": "CT",
        "StudyInstanceUID": "1.2.5",
        "SeriesInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
        "PixelSpacing": [2, 3],
        "ImageOrientationPatient": AXIAL,
    }
    z_positions_mm = z_positions_mm or range(0, 5 * len(volume), 5)
    return [
        create_image(pixels, **shared | {"ImagePositionPatient": [-5, 7, z]} | attributes)
        for pixels, z in zip(volume, z_positions_mm, strict=True)
    ]


def create_enhanced_image(slices):
    """Combine classic slices, with their positions, rescales and trigger times, in one file."""
    first = slices[0]
    shared = create_item(
        PlaneOrientationSequence=[create_item(ImageOrientationPatient=AXIAL)],
        PixelMeasuresSequence=[create_item(PixelSpacing=first.PixelSpacing)],
    )
    per_frame = [
        create_item(
            PlanePositionSequence=[create_item(ImagePositionPatient=image.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                create_item(RescaleSlope=1, RescaleIntercept=image.get("RescaleIntercept", 0))
            ],
            CardiacSynchronizationSequence=[
                create_item(NominalCardiacTriggerDelayTime=float(image.get("TriggerTime", 0)))
            ],
        )
        for image in slices
    ]
    return create_image(
        np.stack([image.pixel_array for image in slices]),
        SOPClassUID=EnhancedMRImageStorage,
        SeriesInstanceUID=first.SeriesInstanceUID,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=per_frame,
    )


def replace_raw_value(path, keyword, value):
    """Store bytes that pydicom would not accept as the attribute's value."""
    image = pydicom.dcmread(path)
    value += b" " * (len(value) % 2)
    vr = pydicom.datadict.dictionary_VR(keyword)
    image[keyword] = RawDataElement(Tag(keyword), vr, len(value), value, 0, False, True)
    image.save_as(path)


def save_images(directory, images):
    """Save the images under shuffled names without an extension, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    numbers = np.random.default_rng(1).permutation(len(images)) + len(list(directory.iterdir()))
    paths = [directory / f"IM{number}" for number in numbers]
    for image, path in zip(images, paths, strict=True):
        image.save_as(path, enforce_file_format=True)
    return paths


def find_valid_inputs(*paths):
    inputs, error_messages = find_inputs(paths, channels=1)
    assert not error_messages
    return inputs


def open_only_input(path):
    (item,) = find_valid_inputs(path)
    return item.open()


def read_gray_pixels(path):
    """Decode the only scan at `path` as (time frames, slices, rows, columns), squeezed."""
    return np.stack([scan.pixels[..., 0] for scan in open_only_input(path).frames]).squeeze()


def read_sorted_slices(series_directory):
    """Read a DICOM series in order of increasing z position."""
    slices = map(pydicom.dcmread, series_directory.iterdir())
    return sorted(slices, key=lambda image: image.ImagePositionPatient[2])


def read_segment_numbers(path, series_directory):
    """Read a SEG as (slices, rows, columns), asserting that each frame lies on its source slice."""
    positions = {
        image.SOPInstanceUID: image.ImagePositionPatient
        for image in read_sorted_slices(series_directory)
    }
    segmentation = hd.seg.segread(path)
    for frame in segmentation.PerFrameFunctionalGroupsSequence:
        uid = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert frame.PlanePositionSequence[0].ImagePositionPatient == pytest.approx(positions[uid])
    return segmentation.get_pixels_by_source_instance(list(positions), combine_segments=True)
