"""Compare SETR with each fix against reference values computed by the authors' release."""

import re

import numpy as np
import pytest
import torch
from helpers import FIXES, REPOSITORY, compute_relative_error, create_spec

from convformer import AccelerationOptions, apply_acceleration
from convformer.acceleration import activation_checkpointing
from convformer.models.build import build_model
from convformer.ops import matmul, winograd
from convformer.training.losses import compute_dice_cross_entropy

BACKBONE_SETTINGS = (
    "dim=32 depth=2 heads=2 head_dim=8 mlp_dim=64 dropout=0 pooling_width=64 decoder_width=8"
)
NAME_SUBSTITUTIONS = [
    (r"^encoder\.(tokenizer\.)?", ""),
    (r"^blocks\.\d\.(attention|ffn)_gain\.gain", r"gain_\1"),
    (r"^blocks", "block"),
    (r"rule\.", ""),
    (r"(out|ffn_in)\.conv", r"\1"),
    (r"(out|ffn_in)\.bn", r"\1_bn"),
    (r"^coarse", "decoder.a"),
    (r"^fine", "decoder.b"),
    (r"^classify", "decoder.classify"),
]


def convert_to_golden_name(name):
    for pattern, replacement in NAME_SUBSTITUTIONS:
        name = re.sub(pattern, replacement, name)
    return name


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("implementation", ["plain", "small-kernels", "large-kernels"])
@pytest.mark.parametrize("fix", FIXES)
def test_outputs_loss_and_gradients_match_release(fix, implementation, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if implementation == "large-kernels":  # select the kernels that paper-scale tensors use
        monkeypatch.setattr(winograd, "MIN_CHANNELS", 1)
        monkeypatch.setattr(winograd, "MIN_PIXELS", 1)
        monkeypatch.setattr(matmul, "MIN_MULTIPLY_ADDS", 1)
        monkeypatch.setattr(activation_checkpointing, "MAX_SAVED_ELEMENTS", 0)
    golden = np.load(REPOSITORY / "tests" / "golden" / f"setr_{fix}.npz")
    overrides = [f"backbone.{setting}" for setting in BACKBONE_SETTINGS.split()]
    model = build_model(create_spec(f"fix={fix}", "scale=tiny", *overrides))
    weights = [(convert_to_golden_name(name), weight) for name, weight in model.named_parameters()]
    assert {f"weight/{name}" for name, _ in weights} == {key for key in golden if "weight/" in key}
    for name, weight in weights:
        stored = torch.from_numpy(golden[f"weight/{name}"]).float()
        weight.data = (stored.mT if name == "position" else stored).reshape(weight.shape)
    model.to(device, memory_format=torch.channels_last)
    if implementation != "plain":
        apply_acceleration(model, AccelerationOptions(recompute=True))

    image = torch.from_numpy(golden["image"]).float().to(device).requires_grad_()
    logits = model(image)
    loss = compute_dice_cross_entropy(logits, torch.from_numpy(golden["label"]).to(device))
    loss.backward()
    actual = {"loss": loss, "logits_train": logits[..., ::2, ::2], "grad/image": image.grad}
    actual |= {
        f"grad/{name}": weight.grad for name, weight in weights if name.startswith("block.0")
    }
    with torch.no_grad():
        actual["logits_eval"] = model.eval()(image)[..., ::2, ::2]

    assert actual.keys() >= {key for key in golden if key.startswith("grad/")}
    for key, value in actual.items():
        if np.abs(golden[key]).max() < 1e-9:  # a bias before BatchNorm has zero gradient
            assert value.abs().max() < 1e-5, key
        else:
            assert compute_relative_error(value.cpu(), golden[key]) < 1e-3, key
