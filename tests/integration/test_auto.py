"""`experiment=auto` and patch training, through the commands."""

from statistics import fmean

import pytest
from helpers import compose_requests, create_overrides, plan_run, run_cli, train_run

from convformer.data import plan
from convformer.runs.scores import read_scores
from convformer.training import loop
from convformer.training.job import plan_jobs

SHORT_RUN = ("experiment=auto", "trainer.epoch_steps=60", "trainer.epochs=4", "recipe.tta=false")


def test_auto_learns_from_patches_and_stores_its_plan(phantom, tmp_path, capsys):
    overrides = create_overrides("phantom", phantom, tmp_path, *SHORT_RUN)
    run = train_run(*overrides)
    assert fmean(score.dice for score in read_scores(run.scores_path)) > 0.85
    record, config = run.require_record(), run.read_config()
    assert record.data.preprocessing["patches"]
    assert record.settings["dataset"]["spacing_mm"] == "auto"
    assert record.plan["dataset.spacing_mm"] == config["dataset"]["spacing_mm"] > 0

    assert run_cli("train", "--from-config", run.config_path) == 0
    assert len(list(tmp_path.glob("*/run.json"))) == 1
    assert run_cli("check", *overrides) == 0
    assert "240 steps, about" in capsys.readouterr().out
    assert run_cli("report", tmp_path) == 0
    assert "auto" not in (tmp_path / "report/methods.md").read_text().split()


def test_patches_recipe_derives_sampling_and_keeps_backbone(phantom, tmp_path):
    options = ("recipe=patches", "backbone=transunet", "trainer.epochs=1", "trainer.epoch_steps=2")
    run = train_run(*create_overrides("phantom", phantom, tmp_path, *options))
    record = run.require_record()
    assert run.is_finished()
    assert record.data.preprocessing["patches"]
    assert record.data.preprocessing["size"] == 64  # of scale=tiny
    assert record.data.preprocessing["spacing_mm"] == record.plan["dataset.spacing_mm"] > 0
    assert not any(key.startswith(("backbone.", "trainer.")) for key in record.plan)


def test_interrupted_run_keeps_its_plan_when_the_rules_change(phantom, tmp_path, monkeypatch):
    overrides = create_overrides("phantom", phantom, tmp_path, *SHORT_RUN, "trainer.epoch_steps=1")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.Monitor, "record_epoch", lambda *arguments: 1 / 0)
        run_cli("train", *overrides)
    stored = plan_run(*overrides).require_record()
    monkeypatch.setattr(plan, "MIN_SPACING_RATIO", 2)
    (job,) = plan_jobs(compose_requests(*overrides))
    assert job.config.get_plan() == stored.plan
    assert job.data.cache.preprocessing.spacing_mm == stored.plan["dataset.spacing_mm"]
