"""`convformer predict`, and its Python equivalent."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import compute_dice, load_nifti, run_cli, save_nifti

from convformer import InputError, load
from convformer.runs.checkpoints import load_checkpoint, save_checkpoint
from convformer.runtime.files import read_csv


@pytest.fixture
def scan_path(phantom, tmp_path):
    """One phantom frame, saved with its true spacing in the affine."""
    image = nib.load(phantom / "training/patient001/patient001_frame01.nii.gz")
    return save_nifti(tmp_path / "in/a.nii.gz", np.asarray(image.dataobj), image.header.get_zooms())


def run_predict(run, output_directory, *arguments):
    return run_cli("predict", run.best_path, "--out", output_directory, "--input", *arguments)


def test_prediction_is_independent_of_storage_format(trained_run, scan_path, tmp_path):
    image, orientation = nib.load(scan_path), np.array([[2, -1], [0, 1], [1, -1]])
    input_directory, output_directory = scan_path.parent, tmp_path / "out"
    image.as_reoriented(orientation).to_filename(input_directory / "b.nii")
    (input_directory / "b.nii").rename(input_directory / "reoriented é.NII")
    sitk.WriteImage(sitk.ReadImage(scan_path), input_directory / "c.nrrd")
    save_nifti(input_directory / "scaled.nii", image.get_fdata() * 0.37 + 5, affine=image.affine)
    save_nifti(input_directory / "cine.nii", np.stack([image.dataobj] * 2, -1), affine=image.affine)
    assert run_predict(trained_run, output_directory, input_directory) == 0

    mask = nib.load(output_directory / "a.nii.gz")
    labels = np.asarray(mask.dataobj)
    assert set(np.unique(labels)) == {0, 1, 2, 3}
    reoriented_mask = nib.load(output_directory / "reoriented é.nii.gz")
    assert np.array_equal(reoriented_mask.dataobj, mask.as_reoriented(orientation).dataobj)
    assert np.allclose(reoriented_mask.affine, image.as_reoriented(orientation).affine)
    assert np.array_equal(load_nifti(output_directory / "c.nii.gz"), labels)
    assert compute_dice(load_nifti(output_directory / "scaled.nii.gz") == 2, labels == 2) > 0.999
    assert np.array_equal(load_nifti(output_directory / "cine.nii.gz"), np.stack([labels] * 2, -1))
    volumes_ml = {
        (row["case"], row["frame"], row["class"]): row["volume_ml"]
        for row in read_csv(output_directory / "volumes.csv")
    }
    expected_ml = (labels == 3).sum() * np.prod(image.header.get_zooms()) / 1000
    assert float(volumes_ml["cine", "2", "LV"]) == pytest.approx(expected_ml, rel=1e-4)
    assert len(list(output_directory.glob("overlays/*.png"))) == 5

    ensemble = load(trained_run.directory, trained_run.best_path)  # the same model twice
    assert np.array_equal(ensemble.predict(scan_path), labels)
    array = np.asarray(image.dataobj).T
    assert np.array_equal(ensemble.predict(array, image.header.get_zooms()[::-1]), labels.T)
    with pytest.raises(InputError, match="no pixel spacing"):
        ensemble.predict(array)


def test_predict_continues_after_invalid_inputs(trained_run, scan_path, tmp_path, capsys):
    scan_path.with_name("0.nii.gz").write_bytes(scan_path.read_bytes()[:500])
    input_paths = (scan_path.parent, tmp_path / "absent.nii")
    assert run_predict(trained_run, tmp_path / "out", *input_paths) == 1
    message = capsys.readouterr().err
    assert "0.nii.gz cannot be read" in message
    assert "absent.nii does not exist" in message
    assert [path.name for path in tmp_path.glob("out/*.nii.gz")] == ["a.nii.gz"]


def test_predict_does_not_overwrite_input(trained_run, scan_path):
    original_bytes = scan_path.read_bytes()
    assert run_predict(trained_run, scan_path.parent, scan_path) == 1
    assert scan_path.read_bytes() == original_bytes


def test_output_names_are_unique_across_calls(trained_run, scan_path, tmp_path):
    input_directory = tmp_path / "copies"
    for name in ("x", "y"):
        shutil.copytree(scan_path.parent, input_directory / name)
    output_directory = input_directory / "out"
    assert run_predict(trained_run, output_directory, input_directory) == 0
    assert run_predict(trained_run, output_directory, scan_path) == 0
    # A repeated call reuses its names, and does not take the earlier masks as inputs.
    assert run_predict(trained_run, output_directory, input_directory) == 0
    mask_names = sorted(path.name for path in output_directory.glob("*.gz"))
    assert mask_names == ["a.nii.gz", "x_a.nii.gz", "y_a.nii.gz"]
    assert len(read_csv(output_directory / "volumes.csv")) == 3 * 3


def test_saved_probabilities_match_tta_mask(trained_run, scan_path, tmp_path):
    assert run_predict(trained_run, tmp_path / "out", scan_path, "--tta", "--probabilities") == 0
    probabilities = np.load(tmp_path / "out/probabilities/a.npz")["probabilities"]
    mask = load_nifti(tmp_path / "out/a.nii.gz")
    assert np.allclose(probabilities.sum(0), 1, atol=5e-3)
    assert (probabilities.argmax(0) == mask).mean() > 0.9999
    mask_without_tta = load(trained_run.best_path).predict(scan_path)
    assert 0.8 < compute_dice(mask > 0, mask_without_tta > 0) < 1


def test_checkpoint_without_inference_options_predicts_same_mask(trained_run, scan_path, tmp_path):
    checkpoint = load_checkpoint(trained_run.best_path)
    del checkpoint["finishing"]
    save_checkpoint(tmp_path / "best.pt", checkpoint)
    expected = load(trained_run.best_path).predict(scan_path)
    assert np.array_equal(load(tmp_path / "best.pt").predict(scan_path), expected)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("spec", "channels", "one"), ("preprocessing", "unknown", 1), ("finishing", "one_piece", 3)],
)
def test_load_names_invalid_checkpoint_field(trained_run, tmp_path, section, key, value):
    checkpoint = load_checkpoint(trained_run.best_path)
    checkpoint[section][key] = value
    save_checkpoint(tmp_path / "best.pt", checkpoint)
    with pytest.raises(InputError, match=rf"best\.pt has invalid metadata \({section}\.{key}:"):
        load(tmp_path / "best.pt")


def test_export_keeps_foreign_file(trained_run, tmp_path, capsys):
    path = tmp_path / "model.onnx"
    path.write_text("another model")
    assert run_cli("export", trained_run.directory, "--out", path) == 1
    assert "model.onnx exists" in capsys.readouterr().err
    assert path.read_text() == "another model"
