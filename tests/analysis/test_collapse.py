import math

import pytest
import torch
from helpers import create_tiny_model
from library_networks import NETWORKS, create_swin_unetr, create_timm_network
from torch import nn

from convformer import ConvFormerBlock, InputError, convert_model, measure_attention_collapse
from convformer.analysis.attention_capture import capture_attention
from convformer.analysis.collapse import (
    compute_effective_rank,
    compute_head_distances,
    compute_layer_similarity,
    compute_mean_cosine,
    compute_row_similarity,
)

N = 16  # token count
UNIFORM = torch.full((1, N, N), 1 / N)
IDENTITY = torch.eye(N)[None]
CIRCULANT_BAND = (IDENTITY + IDENTITY.roll(1, 2) + IDENTITY.roll(-1, 2)) / 3


@pytest.mark.parametrize(
    ("maps", "similarity", "rank", "distance"),
    [
        (UNIFORM, 1, 1, (N * N - 1) / (3 * N)),
        (IDENTITY, 0, N, 0),
        # Rows 1 and 2 apart share 2 and 1 of their 3 keys: the Gram band is (1 2 3 2 1) / 9.
        (CIRCULANT_BAND, 2 / (N - 1), N * 9 / 19, (2 * (N - 1) + 2 * (N - 1)) / (3 * N)),
    ],
)
@pytest.mark.parametrize("is_signed", [False, True])
def test_metrics_match_closed_form_values(maps, similarity, rank, distance, is_signed):
    maps = maps * torch.randn(N, N).sign() * torch.rand(N, 1) if is_signed else maps
    assert compute_row_similarity(maps) == pytest.approx(similarity, abs=1e-5)
    assert compute_effective_rank(maps) == pytest.approx(rank, rel=1e-4)
    positions = torch.arange(float(N))[:, None]
    distances = compute_head_distances(maps, positions, positions)
    assert distances.item() == pytest.approx(distance, rel=1e-4)


def test_layer_similarity_matches_closed_form_values():
    assert compute_layer_similarity(CIRCULANT_BAND, -CIRCULANT_BAND) == pytest.approx(1)
    assert compute_layer_similarity(IDENTITY, UNIFORM) == pytest.approx(N**-0.5)


def test_layer_similarity_is_nan_for_different_grids():
    assert math.isnan(compute_layer_similarity(IDENTITY, UNIFORM[..., :4]))


def test_mean_cosine_averages_distinct_pairs():
    assert compute_mean_cosine(torch.tensor([[1.0, 0], [2, 0], [0, 3]])) == pytest.approx(1 / 3)


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_measurement_covers_every_block_and_keeps_model_state(name, is_converted):
    model, images = NETWORKS[name]()
    names = [layer.name for layer in measure_attention_collapse(model, images[:1])]
    model = convert_model(model, images) if is_converted else model
    state = {key: value.clone() for key, value in model.state_dict().items()}
    hook_counts = [len(module._forward_hooks) for module in model.modules()]
    layers = measure_attention_collapse(model, images)
    assert [layer.name for layer in layers] == names
    assert len(layers) == {"segformer": 3, "unetr": 12}.get(name, 4 if "swin" in name else 2)
    for layer in layers:
        assert 0 <= layer.metrics.row_similarity <= 1.0001
        assert 0.9999 <= layer.metrics.effective_rank <= layer.maps.weights.shape[2]
        assert 0 <= layer.metrics.distance_px < math.hypot(*images.shape[2:])
        assert -1 <= layer.metrics.token_similarity <= 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    assert [len(module._forward_hooks) for module in model.modules()] == hook_counts


def create_uniform_attention_network(name, size, **options):
    model, images = create_timm_network(name, size, **options)
    for parameter_name, parameter in model.named_parameters():
        if ".attn." in parameter_name:
            parameter.data.zero_()
    return model, images


def test_uniform_attention_is_fully_collapsed():
    model, images = create_uniform_attention_network("vit_tiny_patch16_224", (8, 32))
    _, layer = measure_attention_collapse(model, images)
    # Four patches in a row, 8 px apart: the mean of |i - j| is 20 / 16.
    assert layer.metrics[:4] == pytest.approx((1, 1, 1, 8 * 20 / 16), rel=1e-5)


def test_layer_similarity_aligns_shifted_windows():
    model, images = create_uniform_attention_network("swin_tiny_patch4_window7_224", (16, 32))
    _, shifted, *_ = measure_attention_collapse(model, images)
    # Columns 0-3 and 4-7 become 0-1, 2-5 and 6-7. A query's two column sets share two columns.
    expected = (2 / math.sqrt(4 * 2) + 2 / math.sqrt(4 * 4)) / 2
    assert shifted.metrics.layer_similarity == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("fix", ["none", "refiner", "convformer"])
@pytest.mark.parametrize("backbone", ["setr", "patcher"])
def test_own_models_match_report_captures(backbone, fix):
    model, images, captures = create_tiny_model(backbone, fix).eval(), torch.rand(1, 1, 64, 64), []
    capture_attention(model, images[0], captures.append)
    for layer, capture in zip(measure_attention_collapse(model, images), captures, strict=True):
        torch.testing.assert_close(layer.maps.weights, capture.maps)
        assert layer.metrics.row_similarity == pytest.approx(compute_row_similarity(capture.maps))
        assert layer.metrics.token_similarity == pytest.approx(compute_mean_cosine(capture.tokens))
        first_centre_px = capture.query_spacing_px / 2 - capture.margin_px
        assert layer.maps.query_positions_px[0, 0].tolist() == pytest.approx([first_centre_px] * 2)


def test_sampled_queries_estimate_exact_metrics():
    model = nn.Sequential(*(ConvFormerBlock(8, 2, spatial_dims=3) for _ in range(2)))
    images, max_elements = torch.randn(1, 8, 8, 10, 12), 2 * 960 * 200
    _, exact = measure_attention_collapse(model, images)
    _, sampled = measure_attention_collapse(model, images, max_elements)
    assert exact.maps.weights.shape == (1, 2, 960, 960)
    assert sampled.maps.weights.shape == (1, 2, 200, 960)
    assert sampled.metrics == pytest.approx(exact.metrics, rel=0.1)


def test_sampled_windows_stay_within_limit():
    model, images = create_swin_unetr((64, 64), depths=(2, 1, 1, 1), window_size=7)
    max_elements = 25 * 3 * 49 * 20
    _, exact, *_ = measure_attention_collapse(model, images)
    _, sampled, *_ = measure_attention_collapse(model, images, max_elements)
    assert sampled.maps.weights.shape == (25, 3, 20, 49)
    assert sampled.metrics == pytest.approx(exact.metrics, rel=0.2)


def test_compiled_model_is_measured_eagerly():
    block, images = ConvFormerBlock(8, 2).eval(), torch.randn(1, 8, 4, 4)
    (expected,) = measure_attention_collapse(block, images)
    compiled = torch.compile(block, backend="eager", fullgraph=True)
    (actual,) = measure_attention_collapse(compiled, images)
    assert torch.equal(actual.maps.weights, expected.maps.weights)


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (nn.Conv2d(8, 1, 1), (1, 8, 4, 4), "no supported attention layer.*SwinUNETR"),
        (ConvFormerBlock(8), (8, 4, 4), r"images has shape \(8, 4, 4\), expected"),
        (ConvFormerBlock(8), (1, 3, 4, 4), r"expected shape \(B, 8, H, W\)"),
    ],
)
def test_error_states_expected_input(model, shape, message):
    with pytest.raises(InputError, match=message):
        measure_attention_collapse(model, torch.zeros(shape))
