"""Each fix under compilation, SyncBatchNorm and autocast, against plain float32."""

import copy
import functools

import pytest
import torch
from helpers import (
    DEVICES,
    FIXES,
    compose_config,
    compute_output_and_gradients,
    compute_relative_error,
)
from torch import nn

from convformer import AccelerationOptions, apply_acceleration
from convformer.acceleration import activation_checkpointing
from convformer.models.attention import Grid
from convformer.models.fixes.reattention import Reattention
from convformer.models.fixes.refiner import Refiner
from convformer.models.seam import Stage
from convformer.ops import head_mixing
from convformer.registry import load_component

# SETR's 1,024 tokens at paper scale, in one narrow block.
STAGE = Stage(
    in_channels=8, input_size=32, patch_size=1, dim=32, depth=1, heads=2, head_dim=16, mlp_dim=32
)
LOSS_SCALE = 2**-6  # keeps Refiner's gradients within float16's range, as GradScaler would
TOLERANCES = {"float32": (1e-3, 1e-2), "bfloat16": (0.03, 0.2), "float16": (0.01, 0.1)}


@functools.cache
def compute_reference(fix):
    """A plain encoder, an input, and its float32 output and input gradient."""
    arguments = compose_config(f"fix={fix}").fix.to_dict()
    encoder = load_component("fix", arguments.pop("name"))(**arguments).encoder(STAGE)
    x = torch.randn(2, 8, 32, 32, requires_grad=True)
    return (
        encoder,
        x,
        compute_output_and_gradients(lambda x: copy.deepcopy(encoder)(x) * LOSS_SCALE, [x]),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("batch_norm", ["local", "synchronized"])
@pytest.mark.parametrize("mode", ["plain", "accelerated", "compiled"])
@pytest.mark.parametrize("fix", FIXES)
def test_fix_matches_float32(fix, mode, batch_norm, precision, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    plain, x, expected = compute_reference(fix)
    encoder = copy.deepcopy(plain).to(device, memory_format=torch.channels_last)
    if batch_norm == "synchronized":
        nn.SyncBatchNorm.convert_sync_batchnorm(encoder)
    if mode != "plain":
        apply_acceleration(encoder)
    if mode == "compiled":  # Inductor takes minutes on a CPU, and traces the same graph
        encoder.compile(backend="inductor" if device == "cuda" else "aot_eager")

    def forward(x):
        with torch.autocast(device, getattr(torch, precision), enabled=precision != "float32"):
            return encoder(x.to(device)).float() * LOSS_SCALE

    errors = map(compute_relative_error, compute_output_and_gradients(forward, [x]), expected)
    for error, tolerance in zip(errors, TOLERANCES[precision], strict=True):
        assert error < tolerance


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("create_rule", [lambda: Reattention(3), lambda: Refiner(3, 2)])
def test_recomputing_rule_matches_plain_rule(create_rule, training, is_compiled, monkeypatch):
    monkeypatch.setattr(head_mixing, "get_tile_element_count", lambda _: 1)
    monkeypatch.setattr(activation_checkpointing, "MAX_SAVED_ELEMENTS", 0)
    plain = create_rule().double().train(training)
    for tensor in plain.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.2, 1.5)
    accelerated = apply_acceleration(copy.deepcopy(plain), AccelerationOptions(recompute=True))
    if is_compiled:
        accelerated.compile(backend="aot_eager", fullgraph=True)
    inputs = [torch.randn(2, 3, count, 4).double().requires_grad_() for count in (70, 35, 35)]

    def compute_results(rule):
        forward = functools.partial(rule, grid=Grid(0, 0))
        return [*compute_output_and_gradients(forward, inputs, rule.parameters()), *rule.buffers()]

    torch.testing.assert_close(compute_results(accelerated), compute_results(plain))


def test_reattention_evaluates_as_it_trained_while_its_bias_drifts():
    rule, inputs = apply_acceleration(Reattention(3)), (*torch.randn(3, 2, 3, 256, 4), Grid(16, 16))
    for _ in range(100):  # as Adam moves a bias that has no gradient but its decay
        rule.mix.bias.data -= 1e-3
        training_output = rule(*inputs)
    rule.prepare_for_evaluation(rule)
    torch.testing.assert_close(rule.eval()(*inputs), training_output, atol=0.01, rtol=0.5)
