"""Accelerated models against plain ones."""

import copy

import pytest
import torch
from helpers import BACKBONES, FIXES, compute_relative_error, create_spec, create_tiny_model
from torch import nn

from convformer import AccelerationOptions, apply_acceleration
from convformer.acceleration import activation_checkpointing
from convformer.acceleration.apply import find_plugin_layer
from convformer.models.build import build_model
from convformer.models.layers import Conv
from convformer.ops import matmul, winograd

PAIRS = [
    *((backbone, "convformer") for backbone in [*BACKBONES, "hourglass", "unet"]),
    *((backbone, fix) for backbone in ("setr", "patcher") for fix in FIXES[:-1]),
]


def compute_training_results(model, images):
    """The training outputs, all gradients and all buffers, each flattened into one vector."""
    torch.manual_seed(0)
    logits = torch.stack([output for _, output in model.train().compute_supervised_logits(images)])
    gradients = torch.autograd.grad(logits.square().mean(), list(model.parameters()))
    groups = ([logits], gradients, [images, *model.buffers()])
    return [torch.cat([x.flatten() for x in group]) for group in groups]


@pytest.mark.parametrize(("backbone", "fix"), PAIRS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 2e-2)])
def test_accelerated_model_matches_plain_model(backbone, fix, dtype, tolerance, monkeypatch):
    # oneDNN takes only float32, in which rounding flips a few ReLUs and changes their gradients.
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: True)
    monkeypatch.setattr(matmul, "MIN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(activation_checkpointing, "MAX_SAVED_ELEMENTS", 0)
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 1)
    plain = create_tiny_model(backbone, fix).to(dtype, memory_format=torch.channels_last)
    for module in plain.modules():
        if type(module) is nn.Dropout:  # the optimized layer draws other random numbers
            module.p = 0
    accelerated = apply_acceleration(copy.deepcopy(plain), AccelerationOptions(recompute=True))
    assert list(accelerated.state_dict()) == list(plain.state_dict())
    images = torch.rand(2, 1, 64, 64, dtype=dtype)
    actual, expected = (compute_training_results(model, images) for model in (accelerated, plain))
    assert max(map(compute_relative_error, actual, expected)) < tolerance
    with torch.no_grad():
        assert compute_relative_error(accelerated.eval()(images), plain.eval()(images)) < tolerance


@pytest.mark.parametrize(("backbone", "fix"), PAIRS)
def test_forward_hooks_fire_on_every_layer_of_plain_model(backbone, fix):
    model, called = create_tiny_model(backbone, fix).to(memory_format=torch.channels_last), set()
    layers = {
        name: module
        for name, module in model.named_modules()
        if name and type(module).forward is not nn.Module.forward
    }
    for name, layer in layers.items():
        layer.register_forward_hook(lambda *_, name=name: called.add(name))
    model.compute_supervised_logits(torch.rand(2, 1, 64, 64))
    assert called == set(layers)


def test_plugin_subclass_keeps_its_forward():
    class Negated(Conv):
        def forward(self, x):
            return -super().forward(x)

    model, x = nn.Sequential(Negated(2, 2, 3)), torch.rand(1, 2, 4, 4)
    expected = model(x)
    assert torch.equal(apply_acceleration(model)(x), expected)
    assert find_plugin_layer(model) == "Negated"


@pytest.mark.parametrize("backbone", [*BACKBONES, "hourglass", "unet"])
def test_built_in_models_have_no_plugin_layer(backbone):
    assert find_plugin_layer(apply_acceleration(create_tiny_model(backbone, "none"))) is None


@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [
        ("backbone=setr backbone.depth=4", 2),  # the stem and the block
        ("backbone=patcher backbone.depths=[3,3,3,3]", 4),  # one block for each stage
    ],
)
def test_equal_blocks_share_one_compiled_graph(overrides, expected_count, monkeypatch):
    def count_graph(graph, _):
        graphs.append(graph)
        return graph

    graphs, compile_module = [], nn.Module.compile
    monkeypatch.setattr(
        nn.Module,
        "compile",
        lambda module, **options: compile_module(module, backend=count_graph, **options),
    )
    model = build_model(create_spec("scale=tiny", *overrides.split()))
    model.to(memory_format=torch.channels_last)
    apply_acceleration(model, AccelerationOptions(compile=True))(torch.rand(2, 1, 64, 64))
    assert len(graphs) == expected_count
