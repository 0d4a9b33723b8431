"""Run names."""

import pytest
import torch
from helpers import REPOSITORY, compose_requests, create_overrides, plan_run

from convformer.models.build import build_model, create_model_spec
from convformer.runs import identity
from convformer.runs.directory import Run
from convformer.runs.identity import compute_run_name, select_identity


@pytest.fixture
def get_name(phantom, tmp_path):
    common = create_overrides("phantom", phantom, tmp_path)
    return lambda overrides="": plan_run(*common, *overrides.split()).directory.name


def test_name_depends_only_on_settings_that_change_result(get_name):
    assert get_name() == get_name("fix.alpha=0.40 trainer.compile=true trainer.device=auto")
    assert get_name("fix.alpha=1") == get_name("fix.alpha=1.0")
    assert get_name("fix=none") == get_name("fix=none fix.alpha=0.8 dataset.folds=3")
    assert get_name("backbone=unet") == get_name("backbone=unet fix=refiner")
    changes = ["seed=0", "seed=1", "fix.alpha=1", "trainer.epochs=3", "dataset.split_seed=1"]
    assert len(set(map(get_name, changes))) == len(changes)
    # Stored runs are found by name, so a change to this value would orphan them all.
    assert get_name() == "phantom_setr_convformer-a0.4_tiny_seed0_db74b894"


@pytest.mark.parametrize(
    ("model", "setting", "is_ignored"),
    [
        ("backbone=patcher", "fix.projection=1", True),
        ("backbone=patcher fix=none", "fix.pooling=true", True),
        ("backbone=patcher", "backbone.dropout=0.5", False),
        ("backbone=setr", "backbone.dropout=0.5", True),
        ("backbone=fatnet", "backbone.dropout=0.5", True),
        ("backbone=transfuse", "backbone.dropout=0.5", True),
        ("backbone=transunet", "backbone.embedding_dropout=0.5", True),
        ("fix=none", "backbone.dropout=0.5", False),
        ("fix=refiner", "backbone.pooling_width=4", True),
        ("fix=none fix.pooling=true", "backbone.pooling_width=4", False),
        ("fix.window=none", "fix.alpha=0.8", True),
    ],
)
def test_setting_is_reset_exactly_if_model_ignores_it(model, setting, is_ignored):
    def compute_logits(request):
        torch.manual_seed(0)
        spec = create_model_spec(request.requested_config, channels=1, classes=2)
        return build_model(spec)(torch.rand(2, 1, 64, 64))

    (default,) = compose_requests("scale=tiny", *model.split())
    (changed,) = compose_requests("scale=tiny", *model.split(), setting)
    assert torch.equal(compute_logits(default), compute_logits(changed)) == is_ignored
    assert (changed.config == default.config) == is_ignored
    assert (changed.changes == default.changes) == is_ignored


@pytest.mark.parametrize(
    ("overrides", "expected_keys"),
    [
        ("trainer.momentum=0.5 trainer.nesterov=true trainer.polynomial_power=2", []),
        ("loss.class_weights=[2,2,2,2] augmentation.elastic=0.0", []),
        ("augmentation.probability=0 augmentation.flip=both", ["augmentation.probability"]),
        ("trainer.optimizer=sgd trainer.momentum=0.5", ["trainer.optimizer", "trainer.momentum"]),
        ("trainer.accumulation_steps=2", ["trainer.accumulation_steps"]),
        ("loss.class_weights=[1,2,2,2]", ["loss.class_weights"]),
        ("loss=focal", ["loss.name", "loss.gamma", "loss.dice_weight"]),
    ],
)
def test_training_setting_enters_identity_only_if_it_has_an_effect(overrides, expected_keys):
    def list_settings(*overrides):
        (request,) = compose_requests(*overrides)
        groups = select_identity(request.config.to_dict())
        del groups["seed"]
        return {(f"{g}.{key}", str(value)) for g in groups for key, value in groups[g].items()}

    differences = list_settings(*overrides.split()) - list_settings()
    assert {key for key, _ in differences} == set(expected_keys)


def test_new_setting_keeps_names_at_its_format_1_value(monkeypatch):
    (request,) = compose_requests()
    values = request.config.to_dict()
    expected = select_identity(values)
    monkeypatch.setattr(
        identity, "FORMAT_1_VALUES", {**identity.FORMAT_1_VALUES, "trainer.sampler": "uniform"}
    )
    values["trainer"]["sampler"] = "uniform"
    assert select_identity(values) == expected
    values["trainer"]["sampler"] = None
    assert select_identity(values) != expected


def test_published_runs_keep_their_names():
    runs = [Run(path.parent) for path in REPOSITORY.glob("results/*/*/run.json")]
    runs = [run for run in runs if not run.require_record().external]
    assert len(runs) == 85
    for run in runs:
        settings = run.require_record().settings
        # A config has every key, where the stored settings omit those at their format-1 values.
        config = {"init_from": None} | settings
        for key, value in identity.FORMAT_1_VALUES.items():
            group, name = key.split(".")
            config[group] = {name: value} | config.get(group, {})
        assert compute_run_name(select_identity(config)) == run.directory.name
