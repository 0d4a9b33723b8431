"""`convformer score`, and the reports of its results."""

import shutil

import numpy as np
import pytest
from helpers import LPS, create_disk_mask, run_cli, save_nifti, save_raster

from convformer.runs.directory import Run
from convformer.runs.scores import read_scores
from convformer.runtime.files import read_csv


def run_score(directory, *flags):
    """Score `directory/pred` against `directory/truth`, into `directory/out`."""
    inputs = ("--pred", directory / "pred", "--truth", directory / "truth")
    return run_cli("score", *inputs, "--out", directory / "out", *flags)


def create_cardiac_mask(lv_voxel_count, rv_voxel_count, myocardium_voxel_count):
    voxel_counts = [lv_voxel_count, rv_voxel_count, myocardium_voxel_count]
    labels = np.repeat([3, 1, 2, 0], [*voxel_counts, 1000 - sum(voxel_counts)])
    return labels.astype(np.uint8).reshape(10, 10, 10)


@pytest.mark.parametrize("flags", [(), ("--format", "acdc")])
def test_predict_then_score_reproduces_run_scores(trained_run, phantom, tmp_path, flags):
    mask_directory = tmp_path / "masks"
    paths = ("--out", mask_directory, "--input", phantom)
    assert run_cli("predict", trained_run.best_path, *paths, *flags) == 0
    assert (mask_directory / "patient001_ES.nii.gz").exists() == bool(flags)
    assert len(list(mask_directory.glob("*.nii.gz"))) == 12  # the input's masks are skipped
    arguments = ("score", "--pred", mask_directory, "--like", trained_run.directory)
    assert run_cli(*arguments, "--out", tmp_path / "tool") == 0
    assert (tmp_path / "tool/scores.csv").read_text() == trained_run.scores_path.read_text()
    assert run_cli(*arguments, "--out", trained_run.directory) == 1
    shutil.copytree(trained_run.directory, tmp_path / "run")
    assert run_cli("report", tmp_path, "--tables-only") == 0
    run_row, external_row = read_csv(tmp_path / "report/table1.csv")
    assert external_row["Method"] == "tool (external)"
    assert external_row["Phantom Dice"] == run_row["Phantom Dice"]


def test_score_measures_ejection_fraction_and_mass(tmp_path, capsys):
    ed_counts = (100, 200, 80)
    for name, suffix, es_counts in (("truth", "_gt", (40, 100, 90)), ("pred", "", (50, 50, 90))):
        for frame, voxel_counts in (("01", ed_counts), ("12", es_counts)):
            path = tmp_path / name / f"patient007_frame{frame}{suffix}.nii.gz"
            save_nifti(path, create_cardiac_mask(*voxel_counts), (10, 10, 10))  # 1 ml per voxel
    (tmp_path / "truth/Info.cfg").write_text("ED: 1\nES: 12\nGroup: DCM\n")
    assert run_score(tmp_path) == 0
    assert Run(tmp_path / "out").require_record().data.groups == {"patient007": "DCM"}
    (row,) = read_csv(tmp_path / "out/cardiac.csv")
    measurements = [float(cell) for cell in list(row.values())[1:]]
    assert measurements == pytest.approx([50, 75, 84, 60, 50, 84])

    (tmp_path / "pred/patient007_frame12.nii.gz").unlink()
    assert run_score(tmp_path) == 1
    assert "patient007_frame12" in capsys.readouterr().err
    assert run_score(tmp_path, "--only-predicted") == 0
    assert [score.dice for score in read_scores(tmp_path / "out/scores.csv")] == [1, 1, 1]
    assert not (tmp_path / "out/cardiac.csv").exists()  # it described the earlier masks


def test_swapped_phases_in_ground_truth_name_patient(tmp_path, capsys):
    for frame, phase, voxel_counts in (("01", "ES", (100, 200, 80)), ("12", "ED", (40, 90, 80))):
        for name in (f"truth/patient007_frame{frame}_gt", f"pred/patient007_{phase}"):
            save_nifti(tmp_path / f"{name}.nii.gz", create_cardiac_mask(*voxel_counts))
    (tmp_path / "truth/Info.cfg").write_text("ED: 12\nES: 1\n")
    assert run_score(tmp_path) == 1
    assert "patient007 has an impossible LV ejection fraction" in capsys.readouterr().err
    assert not (tmp_path / "out/scores.csv").exists()


def test_ground_truth_may_have_submission_names(tmp_path):
    for phase, voxel_counts in (("ED", (100, 200, 80)), ("ES", (40, 100, 80))):
        for name in ("truth", "pred"):
            path = tmp_path / name / f"patient007_{phase}.nii.gz"
            save_nifti(path, create_cardiac_mask(*voxel_counts))
    assert run_score(tmp_path) == 0
    (row,) = read_csv(tmp_path / "out/cardiac.csv")
    assert float(row["lv_ef_percent"]) == pytest.approx(60)


@pytest.mark.parametrize("file_name", ["scores.csv", "run.json"])
def test_score_keeps_edited_outputs(tmp_path, capsys, file_name):
    mask = create_disk_mask().astype(np.uint8)
    save_raster(tmp_path / "truth/ISIC_0000001.png", mask)
    save_raster(tmp_path / "pred/ISIC_0000001_segmentation.png", mask * 255)
    assert run_score(tmp_path) == 0
    (score,) = read_scores(tmp_path / "out/scores.csv")
    assert (score.dice, score.volume) == (1, mask.sum())
    path = tmp_path / "out" / file_name
    edited_text = path.read_text() + "\n"
    path.write_text(edited_text)
    assert run_score(tmp_path, "--name", "other") == 1
    assert f"{file_name} was edited" in capsys.readouterr().err
    assert path.read_text() == edited_text


def test_score_like_validated_run_records_test_cases(trained_run, tmp_path):
    run = Run(shutil.copytree(trained_run.directory, tmp_path / "run"))
    run.update_record(status="validated")
    run.scores_path.unlink()
    arguments = ("--pred", run.predictions_directory, "--like", run.directory)
    assert run_cli("score", *arguments, "--out", tmp_path / "tool") == 0
    assert (tmp_path / "tool/scores.csv").read_text() == trained_run.scores_path.read_text()
    record = Run(tmp_path / "tool").require_record()
    assert (record.status, record.split) == ("finished", run.require_record().split)


def test_empty_masks_get_worst_or_undefined_scores(tmp_path):
    full, empty = np.ones((4, 4, 3), np.uint8), np.zeros((4, 4, 3), np.uint8)
    masks_by_case = {"both": (empty, empty), "prediction": (empty, full), "truth": (full, empty)}
    affine = LPS @ np.diag([1, 1, 4, 1])
    for case_name, (prediction, ground_truth) in masks_by_case.items():
        save_nifti(tmp_path / f"pred/{case_name}.nii", prediction, affine=affine)
        save_nifti(tmp_path / f"truth/{case_name}.nii", ground_truth, affine=affine)
    assert run_score(tmp_path) == 0
    both_empty, *one_empty = scores = read_scores(tmp_path / "out/scores.csv")
    assert [score.empty for score in scores] == [score.case for score in scores]
    assert np.isnan([both_empty.dice, both_empty.hd]).all()
    assert [(score.dice, score.hd) for score in one_empty] == [(0, pytest.approx(176**0.5))] * 2
    assert run_cli("report", tmp_path / "out", "--tables-only") == 0
    (row,) = read_csv(tmp_path / "out/report/details.csv")
    assert (row["One empty"], row["Both empty"], row["HD mm"]) == ("2", "1", "13.27")
