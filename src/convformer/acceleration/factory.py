"""Building the command line's models from Python, for a training loop of one's own."""

from collections.abc import Mapping
from difflib import get_close_matches
from os import PathLike, fspath
from typing import Any

import numpy as np

from convformer.acceleration.apply import apply_acceleration
from convformer.config.components import ComponentConfig
from convformer.config.defaults import (
    check_scale_name,
    convert_whole_floats,
    list_config_names,
    load_defaults,
    load_image_size,
)
from convformer.config.fields import Count, Section
from convformer.config.validation import (
    check_plugin_arguments,
    list_plugin_parameters,
    select_component_schema,
    validate_section,
)
from convformer.errors import InputError
from convformer.models.build import ModelSpec, build_model
from convformer.models.seam import Backbone
from convformer.registry import Kind, is_plugin, list_plugin_names, load_component


class _ModelSizes(Section):
    in_channels: Count
    num_classes: Count
    image_size: Count


def list_models() -> list[str]:
    """Return the sorted backbone names that `create_model` accepts, including plugins."""
    return sorted({*list_config_names("backbone"), *list_plugin_names("backbone")})


def create_model(
    name: str,
    fix: str = "convformer",
    *,
    in_channels: int = 1,
    num_classes: int = 4,
    image_size: int | None = None,
    scale: str = "paper",
    **overrides: Any,
) -> Backbone:
    """Build the model that `convformer train backbone=<name> fix=<fix> scale=<scale>` trains.

    Args:
        name: A backbone from `list_models`.
        fix: A value of the config group `fix`, or a registered plugin.
        in_channels: The number of input channels.
        num_classes: The number of output channels, including the background.
        image_size: The side of the square input, in pixels. Defaults to the scale's.
        scale: "paper", "compact" or "tiny".
        **overrides: Keys of the backbone's or the fix's config file, such as `depth=6` or
            `alpha=0.2`. A key that both have must be dotted: `**{"fix.window": "none"}`.
            FAT-Net at paper scale downloads its ResNet's weights, unless `pretrained=None`.

    Returns:
        A module in training mode, after `apply_acceleration`. It maps images
        (B, in_channels, image_size, image_size) with values in [0, 1] to logits
        (B, num_classes, image_size, image_size).

    Raises:
        InputError: If a name, a key or a value is invalid, or pretrained weights cannot be loaded.
    """
    check_scale_name(scale)
    image_size = load_image_size(scale) if image_size is None else image_size
    sizes = {"in_channels": in_channels, "num_classes": num_classes, "image_size": image_size}
    sizes = validate_section(_ModelSizes, _convert_to_plain(sizes), "").to_dict()
    sections: dict[Kind, dict[str, Any]] = {
        "backbone": _load_section("backbone", name, scale),
        "fix": _load_section("fix", fix, scale),
    }
    if not overrides.get("pretrained", True):  # None, or False as in timm, suits every backbone
        del overrides["pretrained"]
        if "pretrained" in sections["backbone"]:
            sections["backbone"]["pretrained"] = None
    for key, value in _convert_to_plain(overrides).items():
        kind, setting = _locate_key(key, sections)
        sections[kind][setting] = value
    backbone_config, fix_config = (_validate_component(*item) for item in sections.items())
    arguments = backbone_config.to_dict("pretrained"), fix_config.to_dict()
    model = build_model(ModelSpec(*arguments, *sizes.values()))
    if pretrained := sections["backbone"].get("pretrained"):
        model.load_pretrained(pretrained)
    return apply_acceleration(model)


def _load_section(kind: Kind, name: str, scale: str) -> dict[str, Any]:
    """A built-in component's defaults. A plugin's are those of its constructor."""
    is_built_in = name in list_config_names(kind) and name not in list_plugin_names(kind)
    if is_built_in or not is_plugin(kind, name):  # `is_plugin` refuses an unknown name
        return load_defaults(kind, name, scale)
    return {"name": name}


def _list_setting_keys(kind: Kind, section: dict[str, Any]) -> list[str]:
    if not is_plugin(kind, section["name"]):
        return list(section)
    parameters = list_plugin_parameters(kind, load_component(kind, section["name"]))
    return [parameter.name for parameter in parameters]


def _locate_key(key: str, sections: Mapping[Kind, dict[str, Any]]) -> tuple[Kind, str]:
    """An override's section and key. An unknown key goes to the section with the nearest one."""
    for kind in sections:
        if key.startswith(f"{kind}."):
            return kind, key.removeprefix(f"{kind}.")
    backbone_keys, fix_keys = (_list_setting_keys(*item) for item in sections.items())
    if key in backbone_keys and key in fix_keys:
        raise InputError(
            f"Both the backbone and the fix have the key {key}. "
            f'Pass **{{"backbone.{key}": ...}} or **{{"fix.{key}": ...}}.'
        )
    nearest_keys = get_close_matches(key, ["pretrained", *backbone_keys, *fix_keys], n=1)
    return ("fix" if nearest_keys and nearest_keys[0] in fix_keys else "backbone"), key


def _validate_component(kind: Kind, section: dict[str, Any]) -> ComponentConfig:
    name = section["name"]
    if is_plugin(kind, name):
        check_plugin_arguments(kind, section, load_component(kind, name))
    schema = select_component_schema(kind, name, is_plugin(kind, name))
    return validate_section(schema, section, f"{kind}.")


def _convert_to_plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give tuples, paths and NumPy numbers the types that YAML would."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, list | tuple):
            return list(map(convert_value, value))
        return fspath(value) if isinstance(value, PathLike) else value

    return convert_whole_floats({key: convert_value(value) for key, value in values.items()})
