import highdicom as hd
import numpy as np
import pytest
from dicom_helpers import SAGITTAL, create_series, save_images
from helpers import compose_config
from pydicom.sr.coding import Code

from convformer.data.assignment import assign_cases
from convformer.data.datasets.dicom_seg import find_dicom_cases
from convformer.data.labels import infer_classes
from convformer.data.masks import load_mask
from convformer.data.prepare import find_cases
from convformer.errors import InputError

CLASSES = {1: "liver", 2: "tumour"}
# A frame's bit count is not a multiple of 8, and the first slice is empty.
LABELS = np.zeros((4, 11, 9), np.uint8)
LABELS[1:, 2:9, 1:6] = 1
LABELS[2, 3:5, 2:5] = 2
TISSUE = Code("85756007", "SCT", "Tissue")


def write_series(directory, positions=None, **attributes):
    """The pixel values equal `LABELS`, so the image is the expected mask in any orientation."""
    keywords = ("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID")
    defaults = dict.fromkeys([*keywords, "StudyDate", "StudyTime", "PatientID"], "")
    images = create_series(LABELS.astype(np.uint16), SliceThickness=5, **defaults | attributes)
    for image, position in zip(images, positions or (), strict=False):
        image.ImagePositionPatient = position
    save_images(directory, images)
    return images


def create_seg(images, segments, segmentation_type="BINARY", **options):
    descriptions = [
        hd.seg.SegmentDescription(number, name, TISSUE, TISSUE, "MANUAL")
        for number, name in enumerate(segments, 1)
    ]
    pixels = np.stack(list(segments.values()), -1)
    if segmentation_type == "FRACTIONAL":
        pixels = np.where(pixels, 0.7, 0.3)
    identifiers = (hd.UID(), 9, hd.UID(), 1, "test", "test", "1", "1")
    return hd.seg.Segmentation(
        images, pixels, segmentation_type, descriptions, *identifiers, **options
    )


def load_only_case(root):
    ((case,), problems), _ = find_dicom_cases(root)
    assert not problems
    source = case.open()
    return source, case.load_ground_truth(source.scan, CLASSES)


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize(
    "geometry",
    [
        {},
        {"positions": [[0, z / 3, z] for z in (9, 7, 1, 0)]},
        {"positions": [[x, 0, 0] for x in (0, 5, 10, 15)], "ImageOrientationPatient": SAGITTAL},
    ],
    ids=["axial", "tilted_uneven", "sagittal"],
)
def test_mask_matches_its_image_and_can_be_saved(tmp_path, segmentation_type, geometry):
    images = write_series(tmp_path / "ct", **geometry)
    write_series(tmp_path / "unlabelled")
    segments = {"Tumour": LABELS == 2, "Liver": LABELS == 1}
    create_seg(images, segments, segmentation_type).save_as(tmp_path / "seg.dcm")
    source, mask = load_only_case(tmp_path)
    np.testing.assert_array_equal(mask, source.scan.pixels[..., 0])
    source.save_masks([mask], tmp_path, "saved", CLASSES)
    np.testing.assert_array_equal(load_mask(tmp_path / "saved.nii.gz", source.scan, CLASSES), mask)
    (tmp_path / "seg.dcm").unlink()
    np.testing.assert_array_equal(load_only_case(tmp_path)[1], mask)


def test_cropped_flipped_and_transposed_frames_are_restored(tmp_path):
    images = write_series(tmp_path / "ct")
    cropped = LABELS[:, 9:0:-1, 1:7].transpose(0, 2, 1)
    create_seg(
        images,
        {"liver": cropped == 1, "tumour": cropped == 2},
        pixel_measures=hd.PixelMeasuresSequence([3, 2], 5),
        plane_orientation=hd.PlaneOrientationSequence("PATIENT", [0, -1, 0, 1, 0, 0]),
        plane_positions=[hd.PlanePositionSequence("PATIENT", [-2, 25, z]) for z in (0, 5, 10, 15)],
    ).save_as(tmp_path / "seg.dcm")
    np.testing.assert_array_equal(load_only_case(tmp_path)[1], LABELS)


def test_frames_without_positions_are_placed_by_source_instance(tmp_path):
    seg = create_seg(write_series(tmp_path / "ct"), {"liver": LABELS == 1, "tumour": LABELS == 2})
    for groups in seg.PerFrameFunctionalGroupsSequence:
        del groups.PlanePositionSequence
    seg.save_as(tmp_path / "seg.dcm")
    np.testing.assert_array_equal(load_only_case(tmp_path)[1], LABELS)


def test_files_of_one_series_are_merged_and_inner_segment_takes_precedence(tmp_path):
    images = write_series(tmp_path / "ct")
    create_seg(images, {"tumour": LABELS == 2}).save_as(tmp_path / "a.dcm")
    create_seg(images, {"liver": LABELS > 0}).save_as(tmp_path / "b.dcm")
    np.testing.assert_array_equal(load_only_case(tmp_path)[1], LABELS)
    ((case,), _), channel_names = find_dicom_cases(tmp_path)
    assert (infer_classes([case.inspect_ground_truth()]), channel_names) == (CLASSES, ["CT"])


@pytest.mark.parametrize(
    ("name", "expected_message"), [("Liver", "both have the segment"), ("tumour", "overlap in")]
)
def test_conflicting_segments_are_refused(tmp_path, name, expected_message):
    images = write_series(tmp_path / "ct")
    create_seg(images, {"liver": LABELS > 0}).save_as(tmp_path / "a.dcm")
    create_seg(images, {name: np.roll(LABELS > 0, 1, 2)}).save_as(tmp_path / "b.dcm")
    with pytest.raises(InputError, match=expected_message):
        load_only_case(tmp_path)


def test_missing_slice_and_missing_series_are_reported(tmp_path):
    images = write_series(tmp_path / "ct")
    root = tmp_path / "root"
    save_images(root / "ct", images[:3])
    create_seg(images, {"liver": LABELS > 0}).save_as(root / "a.dcm")
    with pytest.raises(InputError, match="not on the pixel grid of any slice"):
        load_only_case(root)
    create_seg(write_series(tmp_path / "other"), {"liver": LABELS > 0}).save_as(root / "b.dcm")
    (problem,) = find_dicom_cases(root)[0].problems
    assert "b.dcm refers to a series" in problem


@pytest.mark.parametrize(
    ("patient_ids", "expected"), [("XYYZ", list("XYYZ")), ("XXXX", ["anna", "anna", "ben", "cleo"])]
)
def test_patient_id_is_used_if_it_distinguishes_patients(tmp_path, patient_ids, expected):
    directories = ["anna/ct1", "anna/ct2", "ben/ct1", "cleo/ct1"]
    for name, patient_id in zip(directories, patient_ids, strict=True):
        images = write_series(tmp_path / name, PatientID=patient_id)
        create_seg(images, {"liver": LABELS > 0}).save_as(tmp_path / name / "seg.dcm")
    config = compose_config("dataset=folder", f"dataset.root={tmp_path}").dataset
    cases, problems = assign_cases(config, find_cases(config)[1])
    assert [case.name for case in cases] == [name.replace("/", "_") for name in directories]
    assert ([case.patient for case in cases], problems) == (expected, [])
