"""Learning rate schedules."""

import pytest
from helpers import compose_config

from convformer.training.schedules import compute_learning_rate


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("recipe=short trainer.schedule=linear", {0.05: 1e-3, 0.1: 2e-3, 0.55: 1e-3, 1: 0}),
        ("recipe=short", {0: 8e-5, 0.3: 2e-3, 0.65: 1e-3, 1: 0}),
        ("recipe=paper", {0.7: 1e-4}),
        ("trainer.schedule=cosine", {0: 1e-4, 1 / 3: 7.5e-5, 0.5: 5e-5, 1: 0}),
        ("trainer.schedule=polynomial", {0: 1e-4, 0.5: 5.358867e-5, 1: 0}),
        ("trainer.schedule=polynomial trainer.polynomial_power=2", {0.5: 2.5e-5}),
    ],
)
def test_learning_rate_follows_schedule(overrides, expected):
    trainer = compose_config(*overrides.split()).trainer
    actual = {progress: compute_learning_rate(trainer, progress) for progress in expected}
    assert actual == pytest.approx(expected)
