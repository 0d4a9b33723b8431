"""The settings and the identity of plugins."""

import sys

import pytest
import torch
from helpers import compose_requests, create_overrides

from convformer import InputError, registry
from convformer.training.job import plan_jobs
from convformer.training.losses import create_loss

PLUGIN = """
import convformer
from convformer.models.layers import Conv
from convformer.models.seam import Backbone, Fix
from convformer.training.losses import Loss

@convformer.register("loss", "brier")
class Brier(Loss):
    def forward(self, logits, mask):
        return (1 - logits.softmax(1).gather(1, mask[:, None])).pow(2).mean()

@convformer.register("fix", "local")
class Local(Fix):
    def __init__(self, window, bias=True):
        super().__init__()
        self.gain_scale = 1

@convformer.register("backbone", "pixelwise")
class Pixelwise(Backbone):
    def __init__(self, fix, channels, classes, image_size):
        super().__init__()
        self.classify = Conv(channels, classes, 1)
"""


@pytest.fixture
def plan_job(phantom, tmp_path, monkeypatch):
    """Plan one job as a new process would, with `source` as the plugin file."""
    for name, text in {
        "fix/local": "name: local\nwindow: 7",
        "backbone/pixelwise": "name: pixelwise",
        "loss/brier": "name: brier",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(text)
    monkeypatch.setenv("CONVFORMER_PLUGINS", str(tmp_path / "plugin.py"))
    monkeypatch.setattr(registry, "_plugins", {})

    def plan_with_source(*overrides, source=PLUGIN):
        (tmp_path / "plugin.py").write_text(source)
        registry._run_plugin_file.cache_clear()
        common = create_overrides("phantom", phantom, tmp_path / "runs")
        return plan_jobs(compose_requests(*common, *overrides, config_directory=tmp_path))[0]

    return plan_with_source


def test_plugin_keys_are_checked_against_its_constructor(plan_job):
    assert plan_job("fix=local").config.fix.to_dict() == {"name": "local", "window": 7}
    with pytest.raises(InputError, match=r"no setting fix\.bais\. Did you mean fix\.bias"):
        plan_job("fix=local", "+fix.bais=false")
    with pytest.raises(InputError, match=r"fix\.window is missing"):
        plan_job("fix=local", "~fix.window")


def test_plugin_false_null_and_absent_are_different_runs(plan_job):
    variants = ([], ["+fix.bias=false"], ["+fix.bias=null"])
    runs = []
    for overrides in variants:
        job = plan_job("fix=local", *overrides)
        job.update_record()
        runs.append(job.run)
    assert len(set(runs)) == 3


def test_plugin_code_changes_its_run_but_comments_do_not(plan_job):
    original = plan_job("fix=local").run
    edited = PLUGIN.replace("gain_scale = 1", "gain_scale = 2")
    assert plan_job("fix=local", source=edited).run != original
    assert plan_job("fix=local", source=f"# a comment\n{PLUGIN}\n\n").run == original
    assert plan_job("fix=none", source=edited).run == plan_job("fix=none").run


def test_imported_user_module_counts_as_plugin_code(plan_job, tmp_path, monkeypatch):
    def plan_with_constant(value):
        (tmp_path / "plugin_constants.py").write_text(f"SCALE = {value}")
        run = plan_job("fix=local", source=f"import plugin_constants\n{PLUGIN}").run
        del sys.modules["plugin_constants"]
        return run

    monkeypatch.syspath_prepend(tmp_path)
    assert plan_with_constant(1) != plan_with_constant(2)


def test_backbone_that_never_uses_fix_has_none(plan_job):
    job = plan_job("backbone=pixelwise")
    assert job.record.settings["fix"] == {"name": "none"}
    assert job.run == plan_job("backbone=pixelwise", "fix=refiner").run


def test_loss_plugin_is_checked_named_and_applied(plan_job):
    job = plan_job("loss=brier")
    assert job.record.settings["loss"]["name"] == "brier"
    loss = create_loss(job.config.loss, class_count=4)
    assert loss(torch.zeros(1, 4, 2, 2), torch.ones(1, 2, 2, dtype=torch.int64)) == 0.75**2
    with pytest.raises(InputError, match=r"no setting loss\.gamma"):
        plan_job("loss=brier", "+loss.gamma=2")
