"""Epoch selection, resumption and TensorBoard."""

from dataclasses import replace

import pytest
import torch
from helpers import compose_requests, create_overrides
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from convformer.inference.model_bundle import InferenceOptions, ModelBundle
from convformer.models.build import build_model, create_model_spec
from convformer.runs.checkpoints import load_checkpoint
from convformer.runs.record import EpochRecord
from convformer.runtime.distributed import DistributedContext
from convformer.training import loop
from convformer.training.job import plan_jobs


def plan_job(phantom, output_root, overrides=""):
    common = create_overrides("phantom", phantom, output_root, "trainer.epochs=2")
    (job,) = plan_jobs(compose_requests(*common, "backbone.depth=1", *overrides.split()))
    job.update_record()
    return job


def fit_job(job):
    torch.manual_seed(0)
    spec, cache = create_model_spec(job.config, 1, 4), job.data.cache
    options = InferenceOptions(False, [])
    bundle = ModelBundle(build_model(spec), spec, cache.preprocessing, cache.classes, options)
    loop.fit_model(job, bundle, DistributedContext(torch.device("cpu")))
    return load_checkpoint(job.run.last_path)


@pytest.mark.parametrize(
    ("dice_values", "expected_epoch"), [([0, 0.5, 0.5, 0], 2), ([0, 0, 0], 3), ([0.1, 0], 1)]
)
def test_best_epoch_is_first_maximum_or_last_without_dice(dice_values, expected_epoch):
    history = [
        EpochRecord(epoch=epoch, loss=0, dice=dice, class_dice={}, step_s=0, seconds=0)
        for epoch, dice in enumerate(dice_values, 1)
    ]
    assert loop.select_best_epoch(history).epoch == expected_epoch
    assert loop.select_best_epoch(history, uses_patches=True).epoch == len(dice_values)


def test_empty_validation_split_keeps_last_epoch(phantom, tmp_path):
    job = plan_job(phantom, tmp_path)
    job = replace(job, data=replace(job.data, split=job.data.split._replace(validation=[])))
    last, best = fit_job(job), load_checkpoint(job.run.best_path)
    record = job.run.require_record()
    assert best["epoch"] == record.best_epoch == 2
    assert [(epoch.dice, epoch.class_dice) for epoch in record.history] == [(0, {})] * 2
    torch.testing.assert_close(best["weights"], last["weights"], rtol=0, atol=0)


def test_resumed_run_matches_uninterrupted_run_and_its_tensorboard(phantom, tmp_path, monkeypatch):
    overrides = (
        "loss=tversky loss.class_weights=[1,2,3,4] trainer.optimizer=sgd trainer.nesterov=true "
        "trainer.accumulation_steps=2 trainer.average=0.5 trainer.schedule=polynomial "
        "trainer.polynomial_power=1 augmentation.flip=both augmentation.elastic=0.04"
    )
    complete, job = (plan_job(phantom, tmp_path / name, overrides) for name in "ab")
    validate_model = loop.validate_model

    def fail_in_second_epoch(*arguments):
        if job.run.last_path.exists():
            raise RuntimeError("interrupted")
        return validate_model(*arguments)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="interrupted"):
        patch.setattr(loop, "validate_model", fail_in_second_epoch)
        fit_job(job)
    actual, expected = fit_job(job), fit_job(complete)
    for key in ("weights", "average"):
        torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)

    events = EventAccumulator(str(job.run.directory / "tensorboard")).Reload()
    rates, validation_losses, best_dice = (
        [event.value for event in events.Scalars(tag)]
        for tag in ("train/learning_rate", "validation/loss", "best/validation_dice")
    )
    # An epoch's mean rate lies half a step before its midpoint.
    offset = 0.25 / (len(job.data.list_slice_indices("train")) // 8)
    assert rates == pytest.approx([2e-3 * (0.75 + offset), 2e-3 * (0.25 + offset)])
    assert len(validation_losses) == 2 and all(0 < loss < 1 for loss in validation_losses)
    assert best_dice[-1] == pytest.approx(max(epoch["dice"] for epoch in actual["history"]))
    (content,) = events.PluginTagToContent("hparams").values()
    hyperparameters = parse_session_start_info_plugin_data(content).hparams
    assert hyperparameters["trainer.optimizer"].string_value == "sgd"
    assert hyperparameters["loss.beta"].number_value == 0.7
