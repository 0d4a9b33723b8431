import copy
import itertools
import math
from functools import partial

import pytest
import timm
import torch
from helpers import compute_output_and_gradients, compute_relative_error, run_python
from torch.nn import functional as F

from convformer import (
    AccelerationOptions,
    ConvFormer,
    ConvFormerBlock,
    InputError,
    apply_acceleration,
)
from convformer.acceleration import activation_checkpointing
from convformer.acceleration.freezing import freeze_model
from convformer.models.attention import Grid
from convformer.models.fixes.convformer import WindowedCosine
from convformer.ops import csa


def compute_reference_csa(block, x, alpha, window):
    """Evaluate Eq. 1-4 with a loop over the positions of one (C, H, W) or (C, D, H, W) image."""
    size, padded = x.shape[1:], F.pad(x, (1, 1) * (x.ndim - 1))
    positions = list(itertools.product(*map(range, size)))
    projections = []
    for position in positions:
        neighborhood = padded[:, *(slice(index, index + 3) for index in position)]
        projections.append((block.qkv.weight * neighborhood).flatten(1).sum(1))
    queries, keys, values = torch.stack(projections).unflatten(1, (3, block.heads, -1)).unbind(1)
    theta = block.rule.theta.sigmoid()
    std_by_window = {"gaussian": 0.003 + (alpha - 0.003) * theta, "unnormalised": theta * alpha}
    std, outputs = std_by_window.get(window, theta + math.inf), []
    for query, query_position in zip(queries, positions, strict=True):
        squared_distances = [
            sum(((i - j) / n) ** 2 for i, j, n in zip(query_position, position, size, strict=True))
            for position in positions
        ]
        gaussian = torch.exp(-x.new_tensor(squared_distances)[:, None] / (2 * std**2))
        normalizer = 1 if window == "unnormalised" else gaussian.sum(0)
        squared_norms = (query.square().sum(-1) + 1e-4) * (keys.square().sum(-1) + 1e-4)
        weights = (query * keys).sum(-1) / squared_norms.sqrt() * gaussian / normalizer
        outputs.append((weights[..., None] * values).sum(0).flatten())
    return torch.stack(outputs, 1).unflatten(1, size)


@pytest.mark.parametrize("window", ["gaussian", "unnormalised", "none"])
@pytest.mark.parametrize(
    ("size", "is_separable"),
    [
        *((size, False) for size in [(4, 4), (3, 5), (1, 6), (1, 2, 3)]),
        *itertools.product([(2, 3, 4), (5, 1, 2)], [False, True]),
    ],
)
def test_csa_and_gradients_match_paper_equations(size, is_separable, window, monkeypatch):
    monkeypatch.setattr(csa, "SEPARABLE_TOKENS_PER_CHANNEL", 0 if is_separable else math.inf)
    options = {"head_dim": 4, "alpha": 0.6, "window": window, "spatial_dims": len(size)}
    block = ConvFormerBlock(6, heads=2, **options).double()
    x = torch.randn(2, 6, *size, dtype=torch.float64, requires_grad=True)

    def apply_reference(images):
        return torch.stack([compute_reference_csa(block, image, 0.6, window) for image in images])

    parameters = [block.qkv.weight, *block.rule.parameters()]
    actual, expected = (
        compute_output_and_gradients(function, [x], parameters)
        for function in (block.apply_attention, apply_reference)
    )
    assert max(map(compute_relative_error, actual, expected)) < 1e-6


@pytest.mark.parametrize(
    ("spatial_dims", "shape", "expected_shape"),
    [
        (2, (2, 17, 8), "B, 8, H, W"),
        (2, (2, 4, 4, 8), "B, 8, H, W"),
        (2, (2, 8, 4, 4, 4), "B, 8, H, W"),
        (3, (8, 8, 4, 4), "B, 8, D, H, W"),
    ],
)
@pytest.mark.parametrize("module_type", [ConvFormerBlock, partial(ConvFormer, dim=8, depth=1)])
def test_error_states_expected_shape(module_type, spatial_dims, shape, expected_shape):
    with pytest.raises(InputError, match=rf"expected shape \({expected_shape}\), but got"):
        module_type(8, spatial_dims=spatial_dims)(torch.zeros(shape))


def test_3d_encoder_matches_its_accelerated_copy(monkeypatch):
    monkeypatch.setattr(activation_checkpointing, "MAX_SAVED_ELEMENTS", 0)
    model = ConvFormer(1, 8, 1, 2, patch_size=2, pooling_width=4, spatial_dims=3).double()
    accelerated = apply_acceleration(copy.deepcopy(model), AccelerationOptions(recompute=True))
    x = torch.rand(2, 1, 5, 8, 6, dtype=torch.float64, requires_grad=True)
    actual, expected = (
        compute_output_and_gradients(module, [x], module.parameters())
        for module in (accelerated, model)
    )
    assert expected[0].shape == (2, 8, 3, 4, 3)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(freeze_model(accelerated)(x), model.eval()(x))


def test_gaussian_window_uses_key_stride_and_offset():
    rule, ones = WindowedCosine(1, 0.4, "gaussian"), torch.ones(1, 1, 16, 4)
    weights = rule.weights(ones, ones[:, :, :4], Grid(4, 4, key_stride=2, key_offset=1.0))[0, 0]
    # Keys are at coordinates 1 and 3, so all four are equidistant from query (2, 2).
    assert torch.allclose(weights[2 * 4 + 2], torch.full((4,), 0.25), atol=1e-4)
    assert weights[1 * 4 + 3].argmax() == 1


@pytest.mark.parametrize(
    ("patch_size", "output_size"), [(1, (13, 22)), (2, (7, 11)), (4, (4, 6)), (16, (1, 2))]
)
def test_output_size_is_input_size_over_patch_size_rounded_up(patch_size, output_size):
    model = ConvFormer(3, 8, depth=1, heads=2, patch_size=patch_size, pooling_width=4)
    assert model(torch.rand(2, 3, 13, 22)).shape == (2, 8, *output_size)


@pytest.mark.parametrize(
    "arguments", [{"patch_size": 6}, {"alpha": 0}, {"window": "box"}, {"spatial_dims": 1}]
)
def test_constructor_rejects_invalid_arguments(arguments):
    with pytest.raises(InputError):
        ConvFormer(1, 8, depth=1, heads=2, **arguments)


def test_import_does_not_load_heavy_dependencies():
    packages = {"timm", "hydra", "nibabel", "cv2", "scipy", "medpy", "matplotlib", "torchvision"}
    packages |= {"transformers", "monai", "einops"}
    names = "ConvFormer, convert_model, measure_attention_collapse"
    code = f"import sys; from convformer import {names}; print({packages} & set(sys.modules))"
    assert run_python("-c", code).strip() == "set()"


@pytest.mark.parametrize("size", [(9, 7), (7, 9, 10)])
def test_autocast_and_compilation_match_eager_float32(size):
    block, x = ConvFormerBlock(16, heads=2, spatial_dims=len(size)), torch.randn(2, 16, *size)

    def compute_output_and_gradient(module, use_autocast=False):
        with torch.autocast("cpu", enabled=use_autocast):
            y = module(x)
        return y, torch.autograd.grad(y.square().sum(), block.qkv.weight)[0]

    expected = compute_output_and_gradient(block)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    for actual, tolerance in (
        (compute_output_and_gradient(compiled), 1e-4),
        (compute_output_and_gradient(block, use_autocast=True), 0.15),
    ):
        assert max(map(compute_relative_error, actual, expected)) < tolerance


def test_block_trains_inside_timm_resnet():
    model = timm.create_model("resnet18", num_classes=2)
    model.layer3.append(ConvFormerBlock(256, heads=4))
    images, labels = torch.rand(4, 3, 48, 80), torch.tensor([0, 1, 0, 1])
    optimizer, losses = torch.optim.Adam(model.layer3[-1].parameters(), 1e-3), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(images), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]


def test_3d_projection_has_the_right_bfloat16_gradient_at_a_depth_of_2():
    conv, x = ConvFormerBlock(32, heads=2, spatial_dims=3).qkv, torch.randn(1, 32, 2, 4, 4)
    (expected,) = torch.autograd.grad(conv(x).square().sum(), conv.weight)
    with torch.autocast("cpu"):
        output = conv(x)
    (actual,) = torch.autograd.grad(output.float().square().sum(), conv.weight)
    assert compute_relative_error(actual, expected) < 0.02
