"""Training, scoring and reporting on nnU-Net data with regions and an ignore label."""

import json

import numpy as np
from helpers import create_disk_mask, create_overrides, load_nifti, run_cli, save_nifti, train_run

from convformer import registry
from convformer.runs.scores import read_scores
from convformer.training.losses import Loss

REGIONS = {"whole_tumor": [1, 2, 3], "tumor_core": [2, 3], "enhancing_tumor": 3}


def write_dataset(root):
    """Three nested disks in each slice. Every second slice has the ignore label 4."""
    random = np.random.default_rng(0)
    for index in range(6):
        centres = random.uniform(24, 40, (4, 2))
        disks = [[create_disk_mask((64, 64), c, radius) for radius in (20, 14, 8)] for c in centres]
        mask = np.sum(disks, 1, np.uint8).T
        image = np.float32(mask + random.normal(0, 0.1, mask.shape))
        mask[..., ::2] = 4
        save_nifti(root / "imagesTr" / f"case{index}_0000.nii.gz", image, (1, 1, 5))
        save_nifti(root / "labelsTr" / f"case{index}.nii.gz", mask, (1, 1, 5))
    labels = {"background": 0, **REGIONS, "ignore": 4}
    description = {"labels": labels, "regions_class_order": [1, 2, 3]}
    (root / "dataset.json").write_text(json.dumps(description))
    return root


def test_run_learns_from_sparse_masks_and_reports_regions(tmp_path, capsys):
    root, output_root = write_dataset(tmp_path / "data"), tmp_path / "runs"
    settings = ("trainer.epochs=20", "trainer.batch_size=4", "trainer.learning_rate=1e-2")
    run = train_run(*create_overrides("folder", root, output_root, *settings))
    scores = read_scores(run.scores_path)
    assert [(score.label, score.class_name) for score in scores] == list(enumerate(REGIONS, 1))
    assert scores[0].dice > 0.8
    prediction = load_nifti(next(run.predictions_directory.iterdir()))
    assert prediction.max() <= 3
    assert prediction.any((0, 1)).all()

    arguments = ("--pred", run.predictions_directory, "--out", output_root / "rescored")
    assert run_cli("score", "--like", run.directory, *arguments) == 0
    assert read_scores(output_root / "rescored" / "scores.csv") == scores
    assert run_cli("report", output_root, "--tables-only") == 0
    page = next((output_root / "report").glob("*.html")).read_text("utf-8")
    for text in (page, capsys.readouterr().out):
        assert "tumor_core" in text
        assert "tumor without" not in text


def test_plugin_loss_without_support_is_refused_before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(registry, "_plugins", {})
    registry.register("loss", "dense")(type("DenseLoss", (Loss,), {}))
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss" / "dense.yaml").write_text("name: dense")
    overrides = create_overrides("folder", write_dataset(tmp_path / "data"), tmp_path / "runs")
    assert run_cli("train", "--config-dir", tmp_path, *overrides, "loss=dense") != 0
    assert "which the loss dense does not support" in capsys.readouterr().err
