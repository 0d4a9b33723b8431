"""`create_model` against the command line's models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import compose_configs, create_spec
from torch import nn

from convformer import InputError, registry
from convformer.acceleration import factory
from convformer.acceleration.apply import apply_acceleration
from convformer.acceleration.factory import create_model, list_models
from convformer.models.build import build_model
from convformer.models.seam import Backbone


def test_every_pair_has_the_spec_of_the_command_line(monkeypatch):
    monkeypatch.setattr(factory, "build_model", lambda spec: specs.append(spec) or nn.Identity())
    backbones, fixes = list_models(), registry.list_built_in_names("fix")
    assert set(backbones) == {*registry.list_built_in_names("backbone"), "setr_matched"}
    fix_sections = [config.fix.to_dict() for config in compose_configs(f"fix={','.join(fixes)}")]
    for index, backbone in enumerate(backbones):
        scale, specs = ("paper", "compact", "tiny")[index % 3], []
        for fix in fixes:
            create_model(backbone, fix, in_channels=3, num_classes=2, scale=scale, pretrained=None)
        expected = create_spec(f"backbone={backbone}", f"scale={scale}", channels=3, classes=2)
        assert specs == [replace(expected, fix=section) for section in fix_sections]


def test_overrides_give_the_accelerated_model_of_the_command_line():
    overrides = "backbone.blocks=[1,2,1] backbone.depth=1 fix.alpha=0.2 scale.image_size=32"
    spec = create_spec("backbone=transunet", "scale=tiny", *overrides.split())
    torch.manual_seed(0)
    expected = apply_acceleration(build_model(spec)).eval()
    torch.manual_seed(0)
    model = create_model(
        "transunet", scale="tiny", image_size=np.int64(32), blocks=(1, 2, 1), depth=1, alpha=0.2
    )
    assert list(map(type, model.modules())) == list(map(type, expected.modules()))
    images = torch.rand(2, 1, 32, 32)
    assert torch.equal(model.eval()(images), expected(images))


def test_pretrained_weights_follow_the_config_file(monkeypatch):
    sources = []
    backbone_class = registry.load_component("backbone", "fatnet")
    monkeypatch.setattr(backbone_class, "load_pretrained", lambda _, source: sources.append(source))
    with torch.device("meta"):
        create_model("fatnet", depth=1)
        create_model("fatnet", depth=1, pretrained=False)
    assert sources == ["resnet34.tv_in1k"]


def test_plugin_receives_its_arguments(monkeypatch):
    monkeypatch.setattr(registry, "_plugins", {})

    @registry.register("backbone", "pixelwise")
    class Pixelwise(Backbone):
        def __init__(self, fix, channels, classes, image_size, kernel_size):
            super().__init__()
            self.classify = nn.Conv2d(channels, classes, kernel_size)

    assert "pixelwise" in list_models()
    assert create_model("pixelwise", kernel_size=3).classify.weight.shape == (4, 1, 3, 3)
    with pytest.raises(InputError, match=r"backbone\.kernel_size is missing"):
        create_model("pixelwise")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"name": "transunt"}, "Did you mean transunet?"),
        ({"fix": "convformr"}, "Did you mean convformer?"),
        ({"scale": "huge"}, "scale.name must be one of paper, compact, tiny, not 'huge'."),
        ({"num_classes": 0}, "num_classes must be a whole number from 1, not 0."),
        ({"image_size": 100}, "image_size=100 must be a multiple of 8"),
        ({"alpha": "high"}, "fix.alpha must be a number above 0.003, not 'high'."),
        ({"alpah": 0.2}, "no setting fix.alpah. Did you mean fix.alpha?"),
        ({"detph": 2}, "no setting backbone.detph. Did you mean backbone.depth?"),
        ({"pretrained": True}, "no setting backbone.pretrained."),
        ({"name": "patcher", "window": 8}, "Both the backbone and the fix have the key window."),
        ({"name": "patcher", "fix.window": 8}, "fix.window must be one of gaussian"),
    ],
)
def test_invalid_argument_is_named(arguments, expected_message):
    with pytest.raises(InputError) as error:
        create_model(**{"name": "setr", "scale": "tiny"} | arguments)
    assert expected_message in str(error.value)
