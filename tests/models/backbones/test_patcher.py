import numpy as np
import pytest
import torch
from helpers import create_spec, create_tiny_model

from convformer.models.build import build_model


def test_stage_pads_margins_with_edge_values():
    stage, embedding_inputs = create_tiny_model("patcher", "none").stages[0], []
    stage.embed.register_forward_pre_hook(lambda _, inputs: embedding_inputs.extend(inputs))
    image = torch.rand(2, 1, 16, 24)
    stage(image)
    expected = np.pad(image, [(0, 0), (0, 0), (2, 2), (2, 2)], mode="edge")
    assert np.array_equal(embedding_inputs[0], expected)


@pytest.mark.parametrize(("gate_limit", "min_weight"), [(1.0, 1 / (1 + 3 * np.e)), (None, 0)])
def test_gate_limit_sets_minimum_expert_weight(gate_limit, min_weight):
    overrides = ("backbone=patcher", "scale=tiny", f"backbone.gate_limit={gate_limit or 'null'}")
    gate = build_model(create_spec(*overrides)).gate
    with torch.no_grad():
        gate[2].bias.copy_(torch.tensor([1e3, 1e3, 1e3, -1e3]))
        gate_weights = gate(torch.zeros(1, gate[0].in_channels, 4, 4)).softmax(1)
    assert gate_weights.min().item() == pytest.approx(min_weight)
