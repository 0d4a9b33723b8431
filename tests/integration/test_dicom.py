"""`convformer predict` and SEG output on DICOM series."""

import numpy as np
from dicom_helpers import (
    create_series,
    open_only_input,
    read_segment_numbers,
    read_sorted_slices,
    save_images,
)
from helpers import load_nifti, run_cli, save_nifti

from convformer.runtime.files import read_csv


def test_dicom_cine_gets_masks_and_volumes_of_nifti(trained_run, phantom, tmp_path):
    source = open_only_input(min(phantom.rglob("*_frame01.nii.gz")))
    volume = source.scan.pixels[..., 0].clip(0).astype(np.uint16, order="C")
    slice_mm, row_mm, column_mm = source.scan.spacing_mm
    directory = tmp_path / "scans"
    save_nifti(
        directory / "nifti/cine.nii", np.stack([volume] * 2).T, (column_mm, row_mm, slice_mm)
    )
    z_positions_mm = [index * slice_mm for index in range(len(volume))]
    for time_ms in (0, 40):
        attributes = {"SeriesInstanceUID": "1.2", "PixelSpacing": [row_mm, column_mm]}
        slices = create_series(volume, z_positions_mm, TriggerTime=time_ms, **attributes)
        save_images(directory / "dicom", slices)
    for _ in range(2):  # the second call must not take the first one's outputs for scans
        assert (
            run_cli("predict", trained_run.best_path, "--input", directory, "--out", directory) == 0
        )

    expected = load_nifti(directory / "cine.nii.gz")
    assert expected.any()
    assert np.array_equal(load_nifti(directory / "dicom.nii.gz"), expected)
    volumes_ml = {"cine": [], "dicom": []}
    for row in read_csv(directory / "volumes.csv"):
        volumes_ml[row["case"]].append(float(row["volume_ml"]))
    assert np.allclose(volumes_ml["dicom"], volumes_ml["cine"], rtol=1e-4)


def test_tilted_head_ct_gets_aligned_seg_and_no_nifti(trained_run, real_data, tmp_path):
    directory = real_data / "head_ct" / "dicom_series"
    assert run_cli("predict", trained_run.best_path, "--input", directory, "--out", tmp_path) == 0
    assert read_segment_numbers(tmp_path / "dicom_series.dcm", directory).shape == (28, 512, 512)
    assert not list(tmp_path.glob("*.nii.gz"))

    source = open_only_input(directory)
    bone_mask = (source.scan.pixels[..., 0] > 300).astype(np.uint8)
    source.save_masks([bone_mask], tmp_path, "bone", {1: "bone"})
    expected = np.stack([image.pixel_array > 300 for image in read_sorted_slices(directory)])
    assert np.array_equal(read_segment_numbers(tmp_path / "bone.dcm", directory), expected)
