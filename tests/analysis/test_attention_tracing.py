"""The recorded maps against each library's own attention weights and token layout."""

import pytest
import torch
from library_networks import (
    create_segformer,
    create_swin_unetr,
    create_timm_network,
    create_torchvision_vit,
    create_unetr,
)

from convformer import measure_attention_collapse

SWIN = "swin_tiny_patch4_window7_224"


def measure_maps(model, images):
    return [layer.maps for layer in measure_attention_collapse(model, images)]


@torch.no_grad()
def record_inputs(model, images, name_suffix):
    """Return the modules with this name suffix, each with its first input for the first image."""
    records = []
    for name, module in model.named_modules():
        if name.endswith(name_suffix):
            module.register_forward_pre_hook(lambda layer, args: records.append((layer, args[0])))
    model.eval()(images[:1])
    return list(records)


def randomize_weights(model, images):
    """Make the maps far from uniform, so that comparisons are sensitive."""
    for parameter in model.parameters():
        parameter.data.normal_(std=0.4)
    return model.eval(), images


def assert_weights_match(maps, expected_weights):
    assert maps
    torch.testing.assert_close([x.weights for x in maps], list(expected_weights))


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "prefix_count"),
    [
        ("vit_tiny_patch16_224", {"reg_tokens": 2, "qk_norm": True}, 3),
        ("deit_tiny_distilled_patch16_224", {}, 2),
        (SWIN, {}, 0),
    ],
)
def test_timm_maps_match_unfused_softmax(name, options, prefix_count, is_fused):
    model, images = randomize_weights(*create_timm_network(name, **options))
    attention_layers = [module for module in model.modules() if hasattr(module, "fused_attn")]
    for layer in attention_layers:
        layer.fused_attn = is_fused
    maps = measure_maps(model, images)
    for layer in attention_layers:
        layer.fused_attn = False
    records = record_inputs(model, images, "attn_drop")
    assert_weights_match(maps, (weights[:, :, prefix_count:] for _, weights in records))
    assert maps[0].key_positions_px[0, :, 0].isnan().sum() == prefix_count


def test_torchvision_maps_match_multihead_attention():
    model, images = randomize_weights(*create_torchvision_vit())
    maps, records = measure_maps(model, images), record_inputs(model, images, "self_attention")
    expected = (layer(x, x, x, average_attn_weights=False)[1][:, :, 1:] for layer, x in records)
    assert_weights_match(maps, expected)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_segformer_maps_match_output_attentions(implementation):
    model, images = randomize_weights(*create_segformer(attn_implementation=implementation))
    maps = measure_maps(model, images)
    model.set_attn_implementation("eager")
    assert_weights_match(maps, model(images[:1], output_attentions=True).attentions)
    # A key covers 2×2 patches of 4 px.
    assert maps[0].key_positions_px[0, :2].tolist() == [[4, 4], [4, 12]]


def test_unetr_maps_match_saved_attention():
    model, images = randomize_weights(*create_unetr(save_attn=True))
    maps = measure_maps(model, images)
    model(images)
    assert_weights_match(maps, (block.attn.att_mat for block in model.vit.blocks))
    assert maps[0].query_positions_px[0, :3].tolist() == [[8, 8, 8], [8, 8, 24], [24, 8, 8]]


@pytest.mark.parametrize("library", ["timm", "monai"])
def test_swin_maps_and_positions_match_padded_shifted_windows(library):
    if library == "timm":
        model, images = create_timm_network(SWIN, (40, 56))
    else:
        model, images = create_swin_unetr((32, 32, 64), depths=(1, 2, 2, 1), window_size=(3, 4, 5))
    layers = measure_attention_collapse(model, images)
    normalized_grids = []
    for layer in layers:
        norm = model.get_submodule(layer.name).norm1
        norm.register_forward_hook(lambda _, inputs, output: normalized_grids.append(output[0]))
    windows = record_inputs(model, images, ".attn")
    for layer, (_, expected), grid in zip(layers, windows, normalized_grids, strict=False):
        indices = layer.maps.key_indices
        tokens = grid.flatten(0, -2)[indices] * (indices >= 0)[..., None]
        assert torch.equal(tokens, expected)
    records = record_inputs(model, images, "attn_drop")
    assert_weights_match([layer.maps for layer in layers], (weights for _, weights in records))
