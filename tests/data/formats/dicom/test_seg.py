import highdicom as hd
import numpy as np
import pydicom
import pytest
from dicom_helpers import (
    VOLUME,
    create_enhanced_image,
    create_series,
    open_only_input,
    read_segment_numbers,
    replace_raw_value,
    save_images,
)

SEGMENT_NUMBERS = np.digitize(VOLUME, [1500, 3000])


def save_segmentation(input_directory):
    source = open_only_input(input_directory)
    mask = np.array([0, 4, 9], np.uint8)[SEGMENT_NUMBERS]
    source.save_masks([mask], input_directory.parent, "mask", {4: "Leber", 9: "肿瘤"})
    return input_directory.parent / "mask.dcm"


def read_segment_numbers_by_position(path):
    volume = hd.seg.segread(path).get_volume(combine_segments=True)
    return volume.to_patient_orientation("HPL").array


@pytest.mark.parametrize(
    ("z_positions_mm", "cosines"), [([0, 5, 10, 15], [1, 0]), ([0, 4, 8, 20], [0.96, 0.28])]
)
def test_seg_preserves_slice_positions(tmp_path, z_positions_mm, cosines):
    slices = create_series(VOLUME, z_positions_mm, ImageOrientationPatient=[1, 0, 0, 0, *cosines])
    slices[2].ImageOrientationPatient[1] = 1e-6
    save_images(tmp_path / "in", slices)
    path = save_segmentation(tmp_path / "in")
    assert np.array_equal(read_segment_numbers(path, tmp_path / "in"), SEGMENT_NUMBERS)
    segmentation = pydicom.dcmread(path)
    assert segmentation.SegmentSequence[1].SegmentLabel == "肿瘤"
    assert segmentation.StudyInstanceUID == slices[0].StudyInstanceUID
    assert segmentation.FrameOfReferenceUID == slices[0].FrameOfReferenceUID
    (series,) = segmentation.ReferencedSeriesSequence
    assert series.SeriesInstanceUID == slices[0].SeriesInstanceUID
    assert len(series.ReferencedInstanceSequence) == len(slices)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "values",
    [
        {"FrameOfReferenceUID": b"", "StudyInstanceUID": b"", "SeriesInstanceUID": b""},
        {"SOPInstanceUID": b"1.2.3"},
        {"SOPInstanceUID": b"", "SOPClassUID": b"", "Modality": b""},
        {"StudyInstanceUID": b"ANON-01", "SeriesInstanceUID": b"1.02.3/" + b"4" * 70},
        {"StudyDate": b"2020-13-45", "StudyTime": b"noon", "PatientBirthDate": b"00000000"},
        {"PatientSex": b"Female", "PatientWeight": b"70,5", "SeriesNumber": b"-2000"},
        {"SpecificCharacterSet": b"UNKNOWN", "PatientName": b"\xff\xfe"},
    ],
)
def test_non_conformant_series_gets_seg(tmp_path, values):
    for path in save_images(tmp_path / "in", create_series()):
        for keyword, value in values.items():
            replace_raw_value(path, keyword, value)
    path = save_segmentation(tmp_path / "in")
    assert np.array_equal(read_segment_numbers_by_position(path), SEGMENT_NUMBERS)


@pytest.mark.parametrize(
    ("character_set", "text"),
    [
        ("ISO_IR 100", "Müller"),
        ("ISO_IR 144", "Иванов"),
        ("GB18030", "王"),
        (["", "ISO 2022 IR 87"], "山田"),
    ],
)
def test_seg_keeps_text_of_any_character_set(tmp_path, character_set, text):
    texts = {"PatientName": text, "StudyDescription": text, "StudyID": text}
    save_images(tmp_path / "in", create_series(SpecificCharacterSet=character_set, **texts))
    segmentation = pydicom.dcmread(save_segmentation(tmp_path / "in"))
    assert {keyword: str(segmentation.get(keyword)) for keyword in texts} == texts


def test_seg_references_frames_of_enhanced_file(tmp_path):
    image = create_enhanced_image(create_series()[::-1])
    save_images(tmp_path / "in", [image])
    segmentation = hd.seg.segread(save_segmentation(tmp_path / "in"))
    actual = segmentation.get_pixels_by_source_frame(
        image.SOPInstanceUID, [4, 3, 2, 1], combine_segments=True
    )
    assert np.array_equal(actual, SEGMENT_NUMBERS)
