"""Parameter counts, FLOP counts and trainability of every backbone with every fix."""

import numpy as np
import pytest
import torch
from helpers import (
    BACKBONES,
    FIXES,
    compose_configs,
    create_disk_mask,
    create_spec,
    create_tiny_model,
)

from convformer import InputError
from convformer.models.build import build_model, count_parameters_and_flops, create_model_spec
from convformer.training.losses import Objective

PAPER_PAIRS = [(backbone, fix) for backbone in BACKBONES for fix in FIXES]
ALL_PAIRS = [*PAPER_PAIRS, *(("hourglass", fix) for fix in FIXES), ("unet", "none")]

# The authors' release with one input channel and four classes, in the order of FIXES.
RELEASE_PARAMETER_COUNTS = {
    "setr": (39_106_052, 39_107_588, 39_107_076, 39_114_788, 115_609_124),
    "transunet": (105_294_788, 105_296_948, 105_296_324, 105_311_348, 281_276_756),
    "transfuse": (143_187_518, 143_189_678, 143_189_054, 143_204_078, 317_772_686),
    "fatnet": (34_110_180, 34_112_340, 34_110_564, 34_126_740, 78_822_516),
    "patcher": (24_689_928, 24_690_484, 24_698_248, 24_694_889, 24_689_993),
}


def count_parameters(spec):
    with torch.device("meta"):
        return sum(weight.numel() for weight in build_model(spec).parameters())


@pytest.mark.parametrize(("backbone", "fix"), PAPER_PAIRS)
def test_parameter_count_matches_release(backbone, fix):
    expected = RELEASE_PARAMETER_COUNTS[backbone][FIXES.index(fix)]
    if backbone == "fatnet":  # the release has an unused decoder block
        expected -= 4_640
    if (backbone, fix) == ("setr", "reattention"):
        # For h heads: h² + 3h parameters per block, as on other backbones. The release has 2h².
        expected += 12 * (3 * 8 - 8**2)
    if fix == "layerscale" and backbone != "patcher":  # the release shares one pair of gains
        expected += 11 * 2 * {"setr": 512, "fatnet": 192}.get(backbone, 768)
    assert count_parameters(create_spec(f"backbone={backbone}", f"fix={fix}")) == expected


@pytest.mark.parametrize("channels", [1, 3], ids=["grayscale", "rgb"])
@pytest.mark.parametrize(("backbone", "fix"), ALL_PAIRS)
def test_model_overfits_one_batch_with_gradients_on_all_parameters(backbone, fix, channels):
    model = create_tiny_model(backbone, fix, channels).to(memory_format=torch.channels_last)
    disks = np.stack(
        [create_disk_mask((64, 64), (22, 24), 17), create_disk_mask((64, 64), (40, 38), 20)]
    )
    masks = torch.from_numpy(disks) * torch.tensor([1, 3])[:, None, None]
    images = (masks[:, None] / 4 + torch.rand(2, channels, 64, 64) / 8).float()
    optimizer = torch.optim.Adam(
        model.parameters(), 4e-3 if backbone == "patcher" else 1e-2, fused=True
    )
    names_with_gradient = set()
    for step in range(400):
        optimizer.zero_grad()
        Objective(model.train())(images, masks).backward()
        assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
        names_with_gradient |= {
            name
            for name, weight in model.named_parameters()
            if name not in names_with_gradient and weight.grad.any()
        }
        optimizer.step()
        if step % 5 == 4 and (model.eval()(images).argmax(1) == masks).float().mean() > 0.95:
            break
    else:
        # Predicting only background gives 0.74.
        pytest.fail("pixel accuracy did not exceed 0.95 within 400 steps")
    non_bias_names = {name for name, _ in model.named_parameters() if "bias" not in name}
    assert non_bias_names - names_with_gradient == set()


@pytest.mark.parametrize("scale", ["paper", "compact", "tiny"])
def test_matched_control_is_within_3_percent_of_convformer_parameter_count(scale):
    matched, full = compose_configs("control=matched,full", f"scale={scale}")
    assert matched.fix.name == "none"
    matched_count = count_parameters(create_model_spec(matched, 1, 4))
    full_count = count_parameters(create_model_spec(full, 1, 4))
    assert matched_count / full_count == pytest.approx(1, abs=0.03)


def test_flop_count_is_twice_the_multiply_add_count():
    token_count, dim, mlp_dim, width = 1024, 512, 2048, 128
    block_multiply_adds = token_count * dim * (4 * dim + 2 * mlp_dim) + 2 * token_count**2 * dim
    decoder_multiply_adds = token_count * width * (9 * dim + 4 * (9 * width + 4))
    embedding_multiply_adds = token_count * 64 * dim
    _, flop_count = count_parameters_and_flops(create_spec("fix=none"))
    assert flop_count == 2 * (
        embedding_multiply_adds + 12 * block_multiply_adds + decoder_multiply_adds
    )


def test_invalid_image_size_error_suggests_nearest_valid_size():
    with pytest.raises(InputError, match="image_size=96"):
        build_model(create_spec("backbone=transunet", "scale=tiny", "scale.image_size=100"))
