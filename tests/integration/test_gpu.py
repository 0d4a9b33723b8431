"""Whole runs and predictions on a GPU, against the same on a CPU."""

import numpy as np
import pytest
from helpers import (
    create_overrides,
    plan_run,
    train_run,
)

from convformer import load
from convformer.runs.scores import read_scores
from convformer.training import loop

DICE_TOLERANCE = 0.1  # rounding alone moves runs this short by several points


def get_overrides(phantom, output_root, recipe, *extra_overrides):
    schedule = ("trainer.epochs=14", "trainer.learning_rate=1e-2", "trainer.batch_size=4")
    return create_overrides(
        "phantom", phantom, output_root, f"recipe={recipe}", *schedule, *extra_overrides
    )


def compute_test_dice(run):
    return np.mean([score.dice for score in read_scores(run.scores_path)])


@pytest.fixture(scope="session")
def get_cpu_dice(phantom, tmp_path_factory):
    """The test Dice of a float32 CPU run, by recipe. A finished run is not trained again."""
    output_root = tmp_path_factory.mktemp("cpu_runs")
    return lambda recipe: compute_test_dice(
        train_run(*get_overrides(phantom, output_root, recipe, "trainer.precision=float32"))
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "options", "expected_parts"),
    [
        ("short", "", ["graph", "triton"]),
        ("short", "trainer.graph=false trainer.triton=false", []),
        ("short", "trainer.compile=true", ["graph", "triton", "compile"]),
        ("short", "trainer.precision=float16", ["triton"]),
        ("best", "", ["graph", "triton"]),
        ("short", "loss=focal loss.dice_weight=1 trainer.optimizer=adamw", ["graph", "triton"]),
    ],
)
def test_gpu_run_reaches_cpu_dice(phantom, tmp_path, get_cpu_dice, recipe, options, expected_parts):
    run = train_run(
        *get_overrides(phantom, tmp_path, recipe, "trainer.device=cuda", *options.split())
    )
    execution = run.require_record().execution
    assert [part for part in ("graph", "triton", "compile") if execution[part]] == expected_parts
    assert compute_test_dice(run) > get_cpu_dice(recipe) - DICE_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_run_resumes_on_either_device(phantom, tmp_path, monkeypatch, get_cpu_dice, first, second):
    def fail_in_second_epoch(*arguments):
        if plan_run(*overrides).last_path.exists():
            raise RuntimeError("interrupted")
        return validate(*arguments)

    overrides, validate = get_overrides(phantom, tmp_path, "best"), loop.validate_model
    with monkeypatch.context() as patch:
        patch.setattr(loop, "validate_model", fail_in_second_epoch)
        with pytest.raises(RuntimeError, match="interrupted"):
            train_run(*overrides, f"trainer.device={first}")
    (first_epoch,) = plan_run(*overrides).require_record().history
    run = train_run(*overrides, f"trainer.device={second}")
    assert run.require_record().history[0] == first_epoch
    assert compute_test_dice(run) > get_cpu_dice("best") - DICE_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("tta", [False, True])
def test_gpu_prediction_matches_cpu_for_any_slice_count(trained_run, tta):
    cpu, gpu = (load(trained_run.best_path, device=device, tta=tta) for device in ("cpu", "cuda"))
    random = np.random.default_rng(0)
    for slice_count in (1, 5, 6, 1, 5, 300, 300):  # a repeated batch size replays its graph
        scan = random.random((slice_count, 64, 64))
        expected, actual = (model.predict(scan, spacing_mm=(10, 4, 4)) for model in (cpu, gpu))
        assert (actual == expected).mean() > 0.999
