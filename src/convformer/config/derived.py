"""Settings that may be `auto`, for `data.plan` to derive from the training split.

Until then a config holds valid placeholders, and `RunConfig.derived` lists their keys.
"""

from collections.abc import Mapping
from typing import Any

from convformer.config.defaults import load_defaults, load_image_size
from convformer.config.schema import RunConfig

_PLACEHOLDERS = {
    "dataset.patches": True,
    "dataset.spacing_mm": None,
    "dataset.downsampling": 1,
    "dataset.normalization": None,
    "scale.image_size": 256,
    "backbone.widths": [16],
    "backbone.timm_encoder": "resnet18",
    "backbone.pretrained": None,
    "trainer.epochs": 1,
    "augmentation.gamma": [1, 1],
    "augmentation.contrast": [1, 1],
    "augmentation.rotation_degrees": 0,
    "augmentation.flip": "none",
}


def insert_placeholders(values: dict[str, Any], is_plugin_backbone: bool) -> None:
    """Replace each `auto` in a composed config by a placeholder, and list its key as `derived`.

    Only the Hourglass has a derived architecture and size. Another backbone keeps its defaults.
    """
    backbone, scale = values["backbone"], values["scale"]
    if backbone["name"] != "hourglass":
        if scale["image_size"] == "auto":
            scale["image_size"] = load_image_size(scale["name"])
        if backbone.get("timm_encoder") == "auto":
            del backbone["timm_encoder"]
        if backbone.get("widths") == "auto":
            del backbone["widths"]
            if not is_plugin_backbone:
                defaults = load_defaults("backbone", backbone["name"], scale["name"])
                backbone |= {key: value for key, value in defaults.items() if key == "widths"}
    for dotted_key, placeholder in _PLACEHOLDERS.items():
        group, key = dotted_key.split(".")
        if isinstance(values[group], dict) and values[group].get(key) == "auto":
            values[group][key] = placeholder
            values.setdefault("derived", []).append(dotted_key)


def restore_auto(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config as it was requested: with `auto` for each derived setting."""
    restored = {key: value for key, value in values.items() if key != "derived"}
    for dotted_key in values.get("derived", ()):
        group, key = dotted_key.split(".")
        restored[group] = restored[group] | {key: "auto"}
    return restored


def apply_plan(config: RunConfig, plan: Mapping[str, Any]) -> RunConfig:
    """Return `config` with the values of `plan`, which are given by dotted key."""
    for dotted_key, value in plan.items():
        group, key = dotted_key.split(".")
        section = getattr(config, group).model_copy(update={key: value})
        config = config.model_copy(update={group: section})
    return config
