import copy
import io
import pickle

import pytest
import torch
from helpers import compute_relative_error
from library_networks import (
    NETWORKS,
    compute_logits,
    create_segformer,
    create_swin_unetr,
    create_timm_network,
    create_unetr,
)
from torch import nn
from torch.nn import functional as F

from convformer import (
    AccelerationOptions,
    ConvFormerBlock,
    InputError,
    TokenAdapter,
    apply_acceleration,
    convert_model,
)
from convformer.acceleration.freezing import freeze_model

VIT = "vit_tiny_patch16_224"
for_each_network = pytest.mark.parametrize("name", NETWORKS)


def create_converted_network(name):
    model, images = NETWORKS[name]()
    return convert_model(model, images), images


def find_adapters(model):
    return {name: x for name, x in model.named_modules() if isinstance(x, TokenAdapter)}


def record_grid_sizes(model):
    sizes = []
    for adapter in find_adapters(model).values():
        adapter.block.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2:]))
    return sizes


def find_parameters_without_gradient(model, images):
    logits = compute_logits(model, images)
    (logits * torch.randn_like(logits)).sum().backward()
    return [name for name, x in model.named_parameters() if x.grad is None or not x.grad.any()]


@for_each_network
def test_conversion_keeps_output_shape_and_other_weights(name):
    model, images = NETWORKS[name]()
    expected_shape = compute_logits(model, images).shape
    original = copy.deepcopy(model.state_dict())
    assert convert_model(model, images) is model
    block_prefixes = tuple(f"{name}." for name in find_adapters(model))
    kept = {key: x for key, x in original.items() if not key.startswith(block_prefixes)}
    assert not [key for key in kept if "attn" in key or "attention" in key]
    torch.testing.assert_close({key: model.state_dict()[key] for key in kept}, kept, rtol=0, atol=0)
    assert compute_logits(model, images).shape == expected_shape
    assert all(module.training for module in model.modules())


@for_each_network
def test_every_parameter_has_gradient_and_small_batch_overfits(name):
    model, images = create_converted_network(name)
    assert find_parameters_without_gradient(model, images) == []
    logits = compute_logits(model, images)
    labels = torch.arange(len(images))
    if logits.ndim > 2:  # the class is the sign of the mean intensity under each output pixel
        images = images + 2 * torch.linspace(-1, 1, images.shape[-1]).sign()
        labels = (F.interpolate(images, logits.shape[2:], mode="area").mean(1) > 0).long()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        loss = F.cross_entropy(compute_logits(model, images), labels)
        if loss < 0.1:
            break
        loss.backward()
        optimizer.step()
    assert loss < 0.1


@for_each_network
@torch.no_grad()
def test_state_dict_and_deepcopy_reproduce_output(name):
    model, images = create_converted_network(name)
    compute_logits(model, images)  # updates BatchNorm's statistics
    expected, file = compute_logits(model.eval(), images), io.BytesIO()
    torch.save(model.state_dict(), file)
    restored, _ = create_converted_network(name)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for other in (restored.eval(), copy.deepcopy(model)):
        assert torch.equal(compute_logits(other, images), expected)


@for_each_network
@torch.no_grad()
def test_pickled_network_reproduces_output(name):
    model, images = create_converted_network(name)
    restored = pickle.loads(pickle.dumps(model.eval()))
    assert torch.equal(compute_logits(restored, images), compute_logits(model, images))


@for_each_network
def test_autocast_and_acceleration_match_plain_float32(name):
    model, images = create_converted_network(name)
    expected = compute_logits(model.eval(), images)
    with torch.autocast("cpu"):
        logits = compute_logits(model, images)
    assert compute_relative_error(logits, expected) < 0.1
    logits.sum().backward()
    assert all(x.grad.isfinite().all() for x in model.parameters())
    with torch.no_grad():
        assert compute_relative_error(compute_logits(freeze_model(model), images), expected) < 1e-4
    accelerated = apply_acceleration(copy.deepcopy(model), AccelerationOptions(recompute=True))
    outputs = []
    for network in (accelerated, model):
        torch.manual_seed(0)
        outputs.append(compute_logits(network.train(), images))
    assert compute_relative_error(*outputs) < 1e-3


@for_each_network
def test_compiled_network_matches_eager(name):
    model, images = create_converted_network(name)
    fullgraph = name != "swin_unetr"  # MONAI's check of the input size breaks the graph
    compiled = torch.compile(model.eval(), backend="eager", fullgraph=fullgraph)
    expected = compute_logits(model, images)
    assert compute_relative_error(compute_logits(compiled, images), expected) < 1e-5


def test_3d_swin_unetr_trains_on_non_cubic_grids():
    model, images = create_swin_unetr()
    sizes = record_grid_sizes(convert_model(model, images))
    assert find_parameters_without_gradient(model, images) == []
    assert sizes == [(16, 16, 32), (8, 8, 16), (4, 4, 8), (2, 2, 4)]


@pytest.mark.parametrize(
    "options",
    [
        {"global_pool": "avg", "reg_tokens": 2},
        {"global_pool": "avg", "class_token": False},
        {"global_pool": "map", "class_token": False, "reg_tokens": 1},
        {"no_embed_class": True, "reg_tokens": 4, "depth": 1},
    ],
)
def test_prefix_tokens_have_gradients_under_every_pooling(options):
    model, images = create_timm_network(VIT, **options)
    assert find_parameters_without_gradient(convert_model(model, images), images) == []


@pytest.mark.parametrize("size", [(16, 64), (64, 16), (32, 32)])
def test_grid_size_comes_from_tokenizer_when_token_count_is_ambiguous(size):
    model, images = create_timm_network(VIT, size, reg_tokens=8)  # 25 tokens, as in a 5×5 grid
    sizes = record_grid_sizes(convert_model(model, images))
    model(images)
    assert set(sizes) == {(size[0] // 8, size[1] // 8)}


@pytest.mark.parametrize("proj_type", ["conv", "perceptron"])
@pytest.mark.parametrize("size", [(48, 32), (32, 16, 48)])
def test_unetr_grid_follows_image_axes(size, proj_type):
    model, images = create_unetr(size, proj_type=proj_type)
    sizes = record_grid_sizes(convert_model(model, images))
    model(images)
    assert set(sizes) == {tuple(length // 16 for length in size)}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_copy_tracks_its_own_input_size(is_compiled):
    model, images = create_timm_network(VIT, dynamic_img_size=True, dynamic_img_pad=True, depth=1)
    clone = copy.deepcopy(convert_model(model, images).eval())
    sizes = record_grid_sizes(model)
    if is_compiled:
        clone.compile(backend="eager", fullgraph=True, dynamic=False)
    for size in [(48, 32), (17, 70)]:
        images = torch.randn(1, 3, *size)
        assert compute_relative_error(clone(images), model(images)) < 1e-5
    assert sizes == [(6, 4), (3, 9)]


@pytest.mark.parametrize("name", ["timm_vit", "timm_swin", "segformer", "swin_unetr"])
def test_converted_network_accepts_another_size(name):
    model, images = create_converted_network(name)
    if name.startswith("timm"):
        model.set_input_size(img_size=(96, 64))
    sizes = record_grid_sizes(model)
    compute_logits(model, torch.randn(2, images.shape[1], 96, 64))
    assert {height / width for height, width in sizes} == {1.5}


def test_blocks_inherit_dtype_mode_and_sizes():
    model, images = create_timm_network(VIT, mlp_ratio=3, num_heads=4)
    wrapper = nn.Sequential(model).double().eval()
    model.blocks[1].train()
    convert_model(wrapper, images.double(), alpha=0.2, projection=1)
    assert {x.dtype for x in wrapper.parameters()} == {torch.float64}
    assert [module.training for module in (wrapper, *model.blocks)] == [False, False, True]
    block = model.blocks[0].block
    assert (block.heads, block.ffn_in.conv.out_channels) == (4, 48)
    assert (block.rule.alpha, block.qkv.kernel_size) == (0.2, (1, 1))


def test_blocks_inherit_device():
    model, images = create_timm_network(VIT)
    convert_model(model.to("meta"), images.to("meta"))
    assert all(x.is_meta for x in model.state_dict().values())


class FailingAfterConversion(nn.Sequential):
    def forward(self, x):
        if isinstance(self[0].blocks[0], TokenAdapter):
            raise RuntimeError("missing attribute attn")
        return super().forward(x)


@pytest.mark.parametrize(
    ("example_input", "options", "message"),
    [
        (torch.zeros(3, 32, 48), {}, r"shape \(3, 32, 48\), expected .*\(B, C, H, W\)"),
        ((1, 3, 32, 48), {}, "type tuple, expected a tensor"),
        (torch.zeros(1, 3, 48, 32), {}, r"shape \(1, 3, 48, 32\).*height \(48\).*\(32\)"),
        (torch.zeros(1, 3, 32, 48), {"alpha": 0}, "alpha=0"),
        (torch.zeros(1, 3, 32, 48), {"alfa": 1}, "Did you mean alpha"),
        (torch.zeros(1, 3, 32, 48), {}, "missing attribute attn"),
    ],
)
def test_failed_conversion_leaves_model_unchanged(example_input, options, message):
    model = FailingAfterConversion(create_timm_network(VIT)[0])
    modules = list(model.modules())
    with pytest.raises(InputError, match=message):
        convert_model(model, example_input, **options)
    assert list(model.modules()) == modules
    assert all(module.training and not module._forward_hooks for module in modules)


def test_error_lists_supported_networks():
    with pytest.raises(InputError, match=r"Conv2d has no supported.*SwinUNETR.*TokenAdapter"):
        convert_model(nn.Conv2d(1, 1, 1), torch.zeros(1, 1, 8, 8))
    with pytest.raises(InputError, match="already converted"):
        convert_model(ConvFormerBlock(8), torch.zeros(1, 8, 4, 4))


def test_error_names_blocks_that_example_does_not_reach():
    model, images = create_segformer()
    model.unused = create_timm_network(VIT)[0]
    with pytest.raises(InputError, match=r"did not reach unused\.blocks\.0, unused\.blocks\.1"):
        convert_model(model, images)


def test_attention_mask_is_rejected():
    model, images = create_converted_network("timm_vit")
    with pytest.raises(InputError, match="attn_mask=None"):
        model(images, attn_mask=torch.ones(27, 27, dtype=torch.bool))
