import pytest
import torch
from helpers import BACKBONES, create_tiny_model

from convformer.models.attention import AttentionRule


@pytest.mark.parametrize("backbone", BACKBONES)
def test_identity_has_every_weight_of_the_plain_model_except_its_blocks(backbone):
    model, plain_model = (create_tiny_model(backbone, fix) for fix in ("identity", "none"))
    assert not any(isinstance(module, AttentionRule) for module in model.modules())
    expected_keys = [key for key in plain_model.state_dict() if ".blocks." not in key]
    assert list(model.state_dict()) == expected_keys
    outputs = model.compute_supervised_logits(torch.rand(2, 1, 64, 64))
    sum(logits.square().mean() for _, logits in outputs).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
