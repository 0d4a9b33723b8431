from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from dicom_helpers import create_series, find_valid_inputs, save_images

from convformer.data.inputs import find_inputs


def test_paths_of_one_file_give_one_input_and_origin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    Path("scans/a.png").touch()
    Path("link.png").symlink_to("scans/a.png")
    Path("linked").symlink_to("scans")
    paths = [Path(path) for path in ("link.png", "scans", "scans/../scans/a.png", "linked/a.png")]
    (item,) = find_valid_inputs(*paths)
    assert item.name == "link"
    assert {find_valid_inputs(path)[0].origin for path in paths} == {str(tmp_path / "scans/a.png")}


def test_hard_links_give_one_origin_in_any_order(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    paths[0].touch()
    paths[1].hardlink_to(paths[0])
    (forward,), (backward,) = find_valid_inputs(*paths), find_valid_inputs(*paths[::-1])
    assert forward.origin == backward.origin == str(paths[0])


def test_paths_of_one_series_give_one_input_and_origin(tmp_path):
    (first_path, *_) = save_images(tmp_path / "series", create_series(SeriesInstanceUID="1.2"))
    (tmp_path / "link").symlink_to("series")
    (tmp_path / "series/empty").mkdir()
    (item,) = find_valid_inputs(tmp_path / "link", first_path, tmp_path / "series")
    (other,) = find_valid_inputs(tmp_path / "series/empty/..")
    assert (item.name, other.name, len(item.files)) == ("link", "series", 4)
    assert item.origin == other.origin == f"{tmp_path / 'series'} (series 1.2)"


@pytest.mark.parametrize("shared_channel", [0, 1])
def test_scans_may_share_one_linked_channel(tmp_path, shared_channel):
    for name in ("a_0000", "a_0001", f"b_000{1 - shared_channel}"):
        (tmp_path / f"{name}.nii").touch()
    (tmp_path / f"b_000{shared_channel}.nii").symlink_to(f"a_000{shared_channel}.nii")
    (first, second), _ = find_inputs([tmp_path], channels=2)
    assert [path.name for path in second.files] == ["b_0000.nii", "b_0001.nii"]
    assert first.origin != second.origin


@pytest.mark.parametrize(("channel_count", "frame_count"), [(1, 2), (2, 1)])
def test_channel_count_decides_fourth_axis(tmp_path, channel_count, frame_count):
    nib.Nifti1Image(np.ones((5, 4, 3, 2), np.int16), np.eye(4)).to_filename(tmp_path / "a.nii")
    (item,), _ = find_inputs([tmp_path], channel_count)
    shapes = [scan.pixels.shape for scan in item.open().frames]
    assert shapes == [(3, 4, 5, channel_count)] * frame_count
