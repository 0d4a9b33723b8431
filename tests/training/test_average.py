"""The moving average of the weights."""

import pytest
import torch

from convformer.training.average import WeightAverager


def test_average_covers_latest_fraction_of_steps():
    model = torch.nn.BatchNorm1d(1)
    average = WeightAverager(model, window_fraction=0.1)
    for step in range(1, 1001):
        model.weight.data.fill_(step)
        model.running_mean.fill_(-step)
        average.update_average()
    # Step s counts as s⁹, so the mean lies at 10/11 of the way.
    assert average.model.weight.item() == pytest.approx(1000 * 10 / 11, abs=1)
    assert average.model.running_mean == -average.model.weight
