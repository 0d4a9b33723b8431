import numpy as np
import pytest
from dicom_helpers import (
    SAGITTAL,
    VOLUME,
    create_image,
    create_series,
    find_valid_inputs,
    open_only_input,
    read_gray_pixels,
    save_images,
)
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

from convformer import InputError


@pytest.mark.parametrize("uid", [None, "", "1.2.3"])
@pytest.mark.parametrize("keyword", ["SeriesNumber", "StudyInstanceUID", "PatientID"])
def test_series_in_one_directory_are_separated_and_sorted(tmp_path, uid, keyword):
    for number, volume in enumerate([VOLUME, VOLUME[1:]]):
        series_uid = generate_uid() if uid is None else uid
        save_images(
            tmp_path, create_series(volume, SeriesInstanceUID=series_uid, **{keyword: str(number)})
        )
    first, second = find_valid_inputs(tmp_path)
    assert first.origin != second.origin
    assert np.array_equal(first.open().scan.pixels[..., 0], VOLUME)
    assert np.array_equal(second.open().scan.pixels[..., 0], VOLUME[1:])


@pytest.mark.parametrize("keyword", ["SeriesInstanceUID", "PatientID"])
def test_identifier_that_differs_in_each_file_does_not_split_series(tmp_path, keyword):
    slices = create_series()
    for image in slices:
        setattr(image, keyword, generate_uid())
    save_images(tmp_path, slices)
    assert np.array_equal(read_gray_pixels(tmp_path), VOLUME)


def test_localizers_and_screen_captures_in_series_are_skipped(tmp_path):
    shared = {"SeriesInstanceUID": "1.2.3", "Modality": "CT"}
    marked = create_series(VOLUME[:2] + 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **shared)
    unmarked = create_series(VOLUME[:1], ImageOrientationPatient=SAGITTAL, **shared)
    capture = create_image(VOLUME[0, :5], SOPClassUID=SecondaryCaptureImageStorage, **shared)
    save_images(tmp_path, [*create_series(**shared), *marked, *unmarked, capture])
    assert np.array_equal(read_gray_pixels(tmp_path), VOLUME)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"ImagePositionPatient": None}, "no valid ImagePositionPatient"),
        ({"PixelSpacing": None}, "no valid PixelSpacing"),
        ({"PixelSpacing": [2, 2]}, "differ in size, spacing"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0.995, 0.1]}, "differ in size, spacing"),
    ],
)
def test_slice_with_other_geometry_is_reported_not_dropped(tmp_path, attributes, cause):
    slices = create_series()
    slices[1].update(attributes)
    path = save_images(tmp_path, slices)[1]
    with pytest.raises(InputError, match=cause) as error:
        open_only_input(tmp_path)
    assert str(path) in str(error.value)


@pytest.mark.parametrize(
    ("keyword", "values", "suffixes"),
    [
        ("EchoNumbers", [1, 2], ["echo1", "echo2"]),
        ("EchoTime", [2.3, 4.6], ["te2.3", "te4.6"]),
        ("ImageType", ["ORIGINAL\\PRIMARY\\M", "ORIGINAL\\PRIMARY\\P"], ["m", "p"]),
    ],
)
def test_each_contrast_is_one_input(tmp_path, keyword, values, suffixes):
    for offset, value in enumerate(values):
        slices = create_series(VOLUME + offset, SeriesInstanceUID="1.2", **{keyword: value})
        save_images(tmp_path / "scan", slices)
    for offset, item in enumerate(find_valid_inputs(tmp_path)):
        assert item.name == f"scan_{suffixes.pop(0)}"
        assert np.array_equal(item.open().scan.pixels[..., 0], VOLUME + offset)
    assert not suffixes


def test_echo_time_that_differs_between_slices_does_not_split_series(tmp_path):
    slices = create_series()
    for index, image in enumerate(slices):
        image.EchoTime = 1.5 + index / 8
    save_images(tmp_path, slices)
    assert np.array_equal(read_gray_pixels(tmp_path), VOLUME)


def save_cine_by_slice(directory, z_positions_mm, patient_ids="aaaa"):
    for index, (z, patient_id) in enumerate(zip(z_positions_mm, patient_ids, strict=True)):
        phases = create_series([VOLUME[index], VOLUME[index] + 1], [z, z], PatientID=patient_id)
        phases[1].TriggerTime = 40
        save_images(directory / f"sax_{index}", phases)


def test_cine_with_one_series_for_each_slice_is_joined(tmp_path):
    save_cine_by_slice(tmp_path / "study", [0, 10, 20, 30])
    assert find_valid_inputs(tmp_path)[0].name == "study"
    assert np.array_equal(read_gray_pixels(tmp_path), [VOLUME, VOLUME + 1])


@pytest.mark.parametrize(
    ("z_positions_mm", "patient_ids"),
    [([0, 10, 20, 20], "aaaa"), ([0, 10, 20, 45], "aaaa"), ([0, 10, 20, 30], "aabb")],
)
def test_cine_slices_that_may_be_unrelated_are_not_joined(tmp_path, z_positions_mm, patient_ids):
    save_cine_by_slice(tmp_path, z_positions_mm, patient_ids)
    assert [item.name for item in find_valid_inputs(tmp_path)] == [f"sax_{i}" for i in range(4)]


def test_each_radiograph_of_series_is_one_input(tmp_path):
    paths = save_images(tmp_path, create_series(Modality="MG"))
    inputs = {item.name: item for item in find_valid_inputs(tmp_path)}
    for path, pixels in zip(paths, VOLUME, strict=True):
        assert np.array_equal(inputs[path.name].open().scan.pixels[0, ..., 0], pixels)
