import pytest
import torch
from helpers import BACKBONES, FIXES, create_tiny_model

from convformer.analysis.attention_capture import capture_attention


@pytest.mark.parametrize("fix", FIXES)
@pytest.mark.parametrize("backbone", BACKBONES)
def test_capture_attention_visits_every_block_and_removes_hooks(backbone, fix):
    model, captures = create_tiny_model(backbone, fix).eval(), []
    capture_attention(model, torch.rand(1, 64, 64), captures.append)
    assert len(captures) == (4 if backbone == "patcher" else 2)
    for capture in captures:
        weights, (left, right, bottom, top) = capture.get_query_weights(40.5, 9.5)
        assert left < 9.5 < right
        assert top < 40.5 < bottom
        if fix in ("none", "layerscale"):
            assert torch.allclose(weights.sum((1, 2)), torch.ones(()))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("backbone", ["setr", "patcher"])
def test_narrow_gaussian_peaks_at_query_position(backbone):
    model, captures = create_tiny_model(backbone, "convformer").eval(), []
    for name, parameter in model.named_parameters():
        if name.endswith("theta"):
            parameter.data.fill_(-9)
    capture_attention(model, torch.rand(1, 64, 64), captures.append)
    weights, (left, right, _, top) = captures[0].get_query_weights(44.5, 20.5)
    row, column = divmod(int(weights[0].abs().argmax()), weights.shape[2])
    key_spacing_px = (right - left) / weights.shape[2]
    peak_position = (top + (row + 0.5) * key_spacing_px, left + (column + 0.5) * key_spacing_px)
    assert peak_position == pytest.approx((44.5, 20.5), abs=key_spacing_px / 2)
