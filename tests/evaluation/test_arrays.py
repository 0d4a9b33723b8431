import math

import numpy as np
import pytest
import torch
from helpers import run_cli, save_nifti, save_raster

from convformer.errors import InputError
from convformer.evaluation.arrays import compute_metrics
from convformer.runs.scores import read_scores


@pytest.mark.parametrize(
    ("shape", "spacing_mm"),
    [
        ((12, 9, 5), (0.7, 0.7, 3)),
        ((12, 1, 9), (0.5, 4, 0.8)),
        ((12, 9), (0.5, 0.8)),
        ((30, 40), None),
    ],
)
def test_metrics_equal_scores_csv(tmp_path, shape, spacing_mm):
    masks = np.random.default_rng(0).choice(np.uint8([0, 0, 0, 1, 4]), (2, *shape))
    for name, mask in zip(("pred", "truth"), masks, strict=True):
        if spacing_mm:
            save_nifti(tmp_path / name / "a.nii", mask, (*spacing_mm, 1)[:3])
        else:
            save_raster(tmp_path / name / "a.png", mask)
    directories = ("--pred", tmp_path / "pred", "--truth", tmp_path / "truth")
    assert run_cli("score", *directories, "--out", tmp_path / "out") == 0
    metrics = compute_metrics(torch.from_numpy(masks[0]).bfloat16(), masks[1], spacing_mm)
    assert list(metrics) == [1, 4]
    for score in read_scores(tmp_path / "out/scores.csv"):
        actual = metrics[score.label]._asdict()
        assert actual == pytest.approx({name: getattr(score, name) for name in actual})


def test_labels_select_classes_including_absent_ones():
    metrics = compute_metrics(np.eye(4, dtype=bool), np.eye(4), (1, 1), labels=[2, 1])
    assert (list(metrics), metrics[1].dice, metrics[1].hd) == ([1, 2], 1, 0)
    assert math.isnan(metrics[2].dice)


@pytest.mark.parametrize(
    ("prediction", "spacing_mm", "cause"),
    [
        (np.zeros((1, 1, 4, 4)), None, "without batch or channel axes"),
        (np.zeros((4, 5)), None, "prediction has shape 4×5"),
        (np.eye(4) * 0.7, None, "has the value 0.7"),
        (np.full((4, 4), np.nan), None, "has the value nan"),
        (np.eye(4), (1, 1, 1), "must have 2 positive numbers"),
        (np.eye(4), (1, 0), "must have 2 positive numbers"),
    ],
)
def test_invalid_arguments_are_named(prediction, spacing_mm, cause):
    with pytest.raises(InputError, match=cause):
        compute_metrics(prediction, np.eye(4), spacing_mm)
