"""Building a model from the registered names of its backbone and its fix."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from convformer.config.schema import RunConfig
from convformer.models.seam import Backbone, Fix
from convformer.registry import load_component


@dataclass(frozen=True)
class ModelSpec:
    """The plain data that defines a model. Checkpoints store these fields.

    Attributes:
        backbone: The backbone's `name` and keyword arguments.
        fix: The fix's `name` and keyword arguments.
        channels: The number of input channels.
        classes: The number of classes, including the background.
        image_size: The side of the square input, in pixels.
    """

    backbone: dict[str, Any]
    fix: dict[str, Any]
    channels: int
    classes: int
    image_size: int


def create_model_spec(config: RunConfig, channels: int, classes: int) -> ModelSpec:
    """The spec of a config's model, for data with these numbers of channels and classes."""
    backbone, fix = config.backbone.to_dict("pretrained"), config.fix.to_dict()
    return ModelSpec(backbone, fix, channels, classes, config.scale.image_size)


def build_model(spec: ModelSpec) -> Backbone:
    """Build the plain model, with random weights."""
    return _build_backbone(spec, _build_fix(spec))


def count_parameters_and_flops(spec: ModelSpec) -> tuple[int, int]:
    """Parameters, and FLOPs to predict one slice by the plain formulas (2 per multiply-add)."""
    with torch.device("meta"):
        model = build_model(spec).eval()
        image = torch.empty(1, spec.channels, spec.image_size, spec.image_size)
    with FlopCounterMode(display=False) as counter:
        model(image)
    return sum(weight.numel() for weight in model.parameters()), counter.get_total_flops()


def compute_state_shapes(spec: ModelSpec) -> dict[str, torch.Size]:
    """The shape of each `state_dict` entry, without allocating the model."""
    with torch.device("meta"):
        return {key: tensor.shape for key, tensor in build_model(spec).state_dict().items()}


def find_data_dependent_keys(spec: ModelSpec) -> set[str]:
    """The `state_dict` keys whose shapes depend on the classes, or on channels above 3."""
    shapes = compute_state_shapes(spec)
    # With up to three channels, the first layer is narrow, and a backbone may support no others.
    channels = spec.channels + 1 if spec.channels > 3 else spec.channels
    other_shapes = compute_state_shapes(replace(spec, channels=channels, classes=spec.classes + 1))
    return {key for key, shape in shapes.items() if other_shapes.get(key) != shape}


def find_used_fix_attributes(spec: ModelSpec) -> set[str]:
    """The attributes of the fix, such as "encoder", that building the backbone reads."""
    fix, used_names = _build_fix(spec), set()

    def record_access(self: Fix, name: str) -> Any:
        used_names.add(name)
        return object.__getattribute__(self, name)

    fix.__class__ = type(type(fix).__name__, (type(fix),), {"__getattribute__": record_access})
    with torch.random.fork_rng(devices=[]):
        _build_backbone(spec, fix)
    return used_names


def _build_fix(spec: ModelSpec) -> Fix:
    arguments = dict(spec.fix)
    return load_component("fix", arguments.pop("name"))(**arguments)


def _build_backbone(spec: ModelSpec, fix: Fix) -> Backbone:
    arguments = dict(spec.backbone)
    backbone_class = load_component("backbone", arguments.pop("name"))
    return backbone_class(fix, spec.channels, spec.classes, spec.image_size, **arguments)
