import pytest
import torch
from helpers import BACKBONES, DEVICES, FIXES, compute_relative_error, create_tiny_model
from torch import nn

from convformer.acceleration.freezing import freeze_model
from convformer.ops import matmul, winograd

PAIRS = [*zip(BACKBONES, FIXES, strict=True), ("setr", "convformer"), ("hourglass", "convformer")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("use_onednn", [False, True])
@pytest.mark.parametrize(("backbone", "fix"), PAIRS)
@torch.no_grad()
def test_frozen_copy_matches_and_leaves_the_model_plain(
    backbone, fix, use_onednn, device, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 1)
    monkeypatch.setattr(matmul, "MIN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: use_onednn)
    model = create_tiny_model(backbone, fix).to(device, memory_format=torch.channels_last).eval()
    for layer in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            tensor.uniform_(0.5, 1)
    images, layer_types = torch.rand(2, 1, 64, 64, device=device), list(map(type, model.modules()))
    expected = model(images)
    assert compute_relative_error(freeze_model(model)(images), expected) < 1e-4
    assert list(map(type, model.modules())) == layer_types
    assert torch.equal(model(images), expected)
