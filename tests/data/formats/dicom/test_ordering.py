import numpy as np
import pytest
from dicom_helpers import VOLUME, create_series, open_only_input, read_gray_pixels, save_images
from pydicom.uid import RLELossless

from convformer import InputError


def test_distinct_slices_with_one_instance_uid_are_all_read(tmp_path):
    save_images(tmp_path, create_series(SOPInstanceUID="1.2.3"))
    assert np.array_equal(read_gray_pixels(tmp_path), VOLUME)


@pytest.mark.parametrize("copy_count", [1, 4])
def test_slices_exported_twice_are_read_once(tmp_path, copy_count):
    copies = create_series(SeriesInstanceUID="1.2", InstanceNumber=9)[:copy_count]
    copies[0].compress(RLELossless)
    save_images(tmp_path, create_series(SeriesInstanceUID="1.2") + copies)
    assert np.array_equal(read_gray_pixels(tmp_path), VOLUME)


@pytest.mark.parametrize("attributes", [{}, {"InstanceNumber": 9}])
def test_different_images_at_one_position_are_both_named(tmp_path, attributes):
    other = create_series(VOLUME + 1, SeriesInstanceUID="1.2", **attributes)[2]
    paths = save_images(tmp_path, [*create_series(SeriesInstanceUID="1.2"), other])
    with pytest.raises(InputError, match="different images") as error:
        open_only_input(tmp_path)
    assert str(paths[2]) in str(error.value)
    assert str(paths[4]) in str(error.value)


@pytest.mark.parametrize(
    "keyword", ["TriggerTime", "TemporalPositionIdentifier", "AcquisitionNumber", "InstanceNumber"]
)
def test_images_at_each_position_become_time_frames(tmp_path, keyword):
    for value in (10, 2, 9):
        slices = create_series(VOLUME + value, SeriesInstanceUID="1.2", **{keyword: value})
        save_images(tmp_path, slices)
    assert np.array_equal(read_gray_pixels(tmp_path), [VOLUME + 2, VOLUME + 9, VOLUME + 10])


def test_equal_images_at_different_times_are_kept(tmp_path):
    for time_ms in (0, 40, 40):
        save_images(tmp_path, create_series(SeriesInstanceUID="1.2", TriggerTime=time_ms))
    assert np.array_equal(read_gray_pixels(tmp_path), [VOLUME, VOLUME])
