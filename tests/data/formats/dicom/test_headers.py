import numpy as np
import pydicom
import pytest
from dicom_helpers import (
    VOLUME,
    create_series,
    open_only_input,
    read_gray_pixels,
    replace_raw_value,
    save_images,
)

from convformer.data.inputs import find_inputs


@pytest.mark.parametrize(
    ("is_implicit_vr", "is_little_endian"), [(True, True), (False, True), (False, False)]
)
def test_files_without_preamble_or_extension_are_read(tmp_path, is_implicit_vr, is_little_endian):
    for index, image in enumerate(create_series()):
        del image.file_meta
        image.PixelData = VOLUME[index].astype("<u2" if is_little_endian else ">u2").tobytes()
        image.save_as(
            tmp_path / f"1.2.{index}", implicit_vr=is_implicit_vr, little_endian=is_little_endian
        )
    (tmp_path / "README").write_text("Exported for research.")
    assert np.array_equal(read_gray_pixels(tmp_path), VOLUME)


def test_decimal_commas_and_empty_values_are_read(tmp_path):
    for index, path in enumerate(save_images(tmp_path, create_series())):
        replace_raw_value(path, "PixelSpacing", b"0,5\\0,75")
        replace_raw_value(path, "ImagePositionPatient", b"0\\0\\%d,5" % (2 * index))
        replace_raw_value(path, "RescaleIntercept", b"-1024,0\0")
        for keyword in ("RescaleSlope", "NumberOfFrames", "SliceThickness", "InstanceNumber"):
            replace_raw_value(path, keyword, b"")
    scan = open_only_input(tmp_path).scan
    assert scan.spacing_mm == (2, 0.5, 0.75)
    assert np.array_equal(scan.pixels[..., 0], VOLUME - 1024.0)


@pytest.mark.parametrize(
    ("keyword", "value", "cause"),
    [
        ("RescaleSlope", b"REMOVED", "RescaleSlope='REMOVED'"),
        ("NumberOfFrames", b"2000000000", "above the limit"),
        ("NumberOfFrames", b"1000000", "too short for NumberOfFrames"),
        ("ImageType", b"ORIGINAL\\PRIMARY\\M\\MOSAIC", "mosaic"),
    ],
)
def test_unusable_header_is_reported(tmp_path, keyword, value, cause):
    (path,) = save_images(tmp_path, create_series()[:1])
    replace_raw_value(path, keyword, value)
    inputs, (message,) = find_inputs([tmp_path], channels=1)
    assert not inputs
    assert str(path) in message
    assert cause in message


def test_empty_file_is_reported_and_non_images_are_skipped(tmp_path):
    report = create_series(SOPClassUID=pydicom.uid.BasicTextSRStorage)[0]
    save_images(tmp_path, [*create_series(SOPClassUID="1.2.3.4"), report])
    (tmp_path / "empty.dcm").touch()
    (item,), (message,) = find_inputs([tmp_path], channels=1)
    assert len(item.files) == len(VOLUME)
    assert "empty.dcm cannot be read" in message
