"""How `convformer check` and `convformer train` report on valid, invalid and missing data."""

import nibabel as nib
import numpy as np
import pytest
from helpers import (
    create_disk_mask,
    create_overrides,
    load_nifti,
    run_cli,
    save_raster,
    write_raster_dataset,
)

MASK_PATH = "training/patient002/patient002_frame01_gt.nii.gz"
IMAGE_PATH = MASK_PATH.replace("_gt", "")


def transform_nifti(path, transform):
    image = nib.load(path)
    nib.Nifti1Image(transform(np.asarray(image.dataobj)), None, image.header).to_filename(path)


# Expected phrase in the error message -> (file, function that corrupts it)
CORRUPTIONS = {
    "truncated": (IMAGE_PATH, lambda path: path.write_bytes(path.read_bytes()[:9000])),
    "label 4": (MASK_PATH, lambda path: transform_nifti(path, lambda mask: mask + (mask == 3))),
    "no mask": (MASK_PATH, lambda path: path.unlink()),
    "shape": (MASK_PATH, lambda path: transform_nifti(path, lambda mask: mask[1:])),
}


@pytest.mark.parametrize("phrase", CORRUPTIONS)
def test_invalid_file_is_reported_before_training(writable_phantom_root, tmp_path, capsys, phrase):
    relative_path, corrupt_file = CORRUPTIONS[phrase]
    path = writable_phantom_root / relative_path
    corrupt_file(path)
    assert run_cli("train", *create_overrides("acdc", writable_phantom_root, tmp_path / "out")) == 1
    message = capsys.readouterr().err
    assert path.name in message
    assert phrase in message
    assert not list(tmp_path.glob("out/*/run.json"))


def test_check_reports_all_problems_together(writable_phantom_root, tmp_path, capsys):
    for number, (relative_path, corrupt_file) in enumerate(CORRUPTIONS.values(), 1):
        corrupt_file(writable_phantom_root / relative_path.replace("002", f"00{number}"))
    assert run_cli("check", *create_overrides("acdc", writable_phantom_root, tmp_path)) == 1
    message = capsys.readouterr().err
    assert "4 problems" in message
    assert all(phrase in message for phrase in CORRUPTIONS)


def test_check_prints_a_summary_and_saves_overlays(phantom, tmp_path, capsys):
    assert run_cli("check", *create_overrides("phantom", phantom, tmp_path)) == 0
    voxel_count = sum((load_nifti(path) == 2).sum() for path in phantom.rglob("*_gt.nii.gz"))
    assert f"MYO: {voxel_count:,} voxels, in 12 cases" in capsys.readouterr().out
    assert len(list(tmp_path.glob("checks/*.png"))) == 1


def test_missing_data_prints_download_instructions(tmp_path, capsys):
    assert run_cli("train", f"data_root={tmp_path}", f"output_root={tmp_path}") == 1
    message = capsys.readouterr().err
    assert all(hint in message for hint in ("https://", str(tmp_path / "acdc"), "dataset=phantom"))


@pytest.mark.parametrize(
    ("overrides", "red_name"),
    [
        ([], "#ff0000"),
        (["dataset.classes={1: 'spleen #00ff00', 2: 'liver #ff0000'}"], "liver #ff0000"),
    ],
)
def test_check_reads_colour_codes_as_classes(tmp_path, capsys, overrides, red_name):
    write_raster_dataset(tmp_path / "images", tmp_path / "masks", list("abcde"))
    disk = create_disk_mask()
    for name in "abcde":
        colour = np.array((255, 0, 0) if name in "ab" else (0, 255, 0), np.uint8)
        save_raster(tmp_path / f"masks/{name}.png", disk[..., None] * colour)
    assert (
        run_cli("check", *create_overrides("folder", tmp_path, tmp_path / "out", *overrides)) == 0
    )
    assert f"{red_name}: {2 * disk.sum():,} voxels, in 2 cases" in capsys.readouterr().out
