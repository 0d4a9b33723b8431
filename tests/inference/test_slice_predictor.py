import numpy as np
import pytest
import torch
from helpers import DEVICES
from scipy.special import softmax

from convformer.acceleration.freezing import freeze_model
from convformer.inference.slice_predictor import SlicePredictor
from convformer.models.layers import Conv


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [1.0, 1e6], ids=["in range", "overflowing"])
def test_float16_prediction_matches_float32(scale, device):
    model = torch.nn.Sequential(Conv(1, 1, 1, bias=False), Conv(1, 2, 1, bias=False)).to(device)
    model[0].weight.data.fill_(scale)
    model[1].weight.data.copy_(torch.tensor([1, -1]).view(2, 1, 1, 1) / scale)
    predictor = SlicePredictor(freeze_model(model), 256, "float16", graph=device == "cuda")
    images = np.random.default_rng(0).random((37, 8, 8, 1), np.float32)
    expected = softmax(np.concatenate([images, -images], -1), -1)
    assert predictor.predict_slices(images) == pytest.approx(expected, abs=2e-3)
