"""`recipe=best`, from its augmentation to its predictions."""

import numpy as np
import pytest
from helpers import (
    compose_config,
    create_disk_mask,
    create_overrides,
    load_nifti,
    run_cli,
    train_run,
)
from scipy import ndimage

from convformer import load
from convformer.data.augment import Augmentation
from convformer.inference.model_bundle import InferenceOptions
from convformer.runs.scores import read_scores


def test_warp_keeps_image_and_mask_aligned():
    arguments = compose_config("recipe=best").augmentation.to_dict() | {
        "gamma": [1, 1],
        "contrast": [1, 1],
    }
    augment, mask = (
        Augmentation(**arguments),
        3 * create_disk_mask((48, 64), (24, 32), 12).astype(np.uint8),
    )
    centres = []
    for key in range(30):
        image, moved = augment(mask[..., None] / np.float32(3), mask, [key])
        assert set(np.unique(moved)) == {0, 3}
        assert ((image[..., 0] > 0.5) != (moved == 3)).sum() <= 4
        assert 0.6 < moved.sum() / mask.sum() < 1.6
        centres.append(ndimage.center_of_mass(moved))
    assert np.ptp(centres, axis=0) == pytest.approx([9.6, 12.8], rel=0.3)


def test_laptop_model_learns_and_predicts_its_scored_masks(phantom, tmp_path):
    extra_overrides = (
        "experiment=laptop",
        "dataset.spacing_mm=3",
        "trainer.epochs=20",
        "trainer.batch_size=4",
    )
    run = train_run(*create_overrides("phantom", phantom, tmp_path, *extra_overrides))
    scores = read_scores(run.scores_path)
    assert np.mean([score.dice for score in scores]) > 0.6
    assert load(run.best_path).members[0].inference_options == InferenceOptions(True, [1, 2, 3])
    name = f"{scores[0].case}.nii.gz"
    for flags, same in (([], True), (["--no-tta"], False)):
        arguments = ("--input", next(phantom.rglob(name)), "--out", tmp_path / "masks", *flags)
        assert run_cli("predict", run.best_path, *arguments) == 0
        masks = (
            load_nifti(directory / name)
            for directory in (tmp_path / "masks", run.predictions_directory)
        )
        assert np.array_equal(*masks) == same
