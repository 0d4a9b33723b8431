"""A run's identity: the settings that decide its result, and the directory name that they give."""

import re
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

from convformer.runtime.files import compute_digest

IDENTITY_GROUPS = (
    "dataset",
    "backbone",
    "fix",
    "loss",
    "scale",
    "recipe",
    "trainer",
    "augmentation",
)

# These change how a run is computed or where its data is, but not its result.
EXECUTION_ONLY_KEYS = frozenset(
    ["dataset.root", *(f"trainer.{k}" for k in ("device", "workers", "graph", "compile", "triton"))]
)

# A key is omitted from the identity while it has this value. Never change an entry. For a new
# setting, add the value that reproduces the earlier behavior; its default is then free.
FORMAT_1_VALUES: Mapping[str, Any] = MappingProxyType(
    {
        "dataset.split_file": None,
        "dataset.fold": None,
        "dataset.spacing_mm": None,
        "dataset.window": None,
        "dataset.official_test": False,
        "dataset.classes": None,
        "dataset.patient_pattern": None,
        "backbone.pretrained": None,
        "backbone.timm_encoder": None,
        "backbone.quick_start": False,
        "backbone.gate_limit": None,
        "fix.pooling": False,
        "loss.name": "dice_cross_entropy",
        "loss.dice_weight": 1,
        "loss.class_weights": None,
        "recipe.tta": False,
        "recipe.largest_component": False,
        "trainer.muon": False,
        "trainer.average": None,
        "trainer.precision": "auto",
        "trainer.optimizer": "adam",
        "trainer.momentum": 0.9,
        "trainer.nesterov": False,
        "trainer.polynomial_power": 0.9,
        "trainer.accumulation_steps": 1,
        "trainer.epoch_steps": None,
        "trainer.foreground_fraction": None,
        "dataset.normalization": None,
        "dataset.patches": False,
        "dataset.downsampling": 1,
        "augmentation.shift": None,
        "augmentation.flip": "none",
        "augmentation.elastic": 0,
    }
)


def normalize_settings(value: Any) -> Any:
    """Give equal settings an equal form: 1.0 becomes 1, keys become text and tuples lists."""
    if isinstance(value, Mapping):
        return {str(key): normalize_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [normalize_settings(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def select_identity(config: Mapping[str, Any], plugin_keys: Collection[str] = ()) -> dict[str, Any]:
    """The settings that decide a run's result. A group with no remaining key is absent.

    Args:
        config: A config as plain data, with each file replaced by a hash of its contents.
        plugin_keys: The dotted keys that belong to plugins. They are never omitted.
    """

    def is_omitted(key: str, value: Any) -> bool:
        if key in EXECUTION_ONLY_KEYS or (key == "dataset.folds" and is_single_split):
            return True
        if key in plugin_keys:
            return False
        if key == "loss.class_weights" and value and len(set(value)) == 1:  # equal weights cancel
            return True
        return key in FORMAT_1_VALUES and FORMAT_1_VALUES[key] == value

    is_single_split = config["dataset"]["fold"] is None
    identity: dict[str, Any] = {}
    for group in IDENTITY_GROUPS:
        if section := {k: v for k, v in config[group].items() if not is_omitted(f"{group}.{k}", v)}:
            identity[group] = section
    identity["seed"] = config["seed"]
    if config["init_from"]:
        identity["init_from"] = config["init_from"]
    normalized: dict[str, Any] = normalize_settings(identity)
    return normalized


def convert_to_format_1(settings: Any) -> Any:
    """Omit every null and false value, as the run names of format 1 did for a plugin's keys."""
    if isinstance(settings, Mapping):
        present = (
            item for item in settings.items() if item[1] is not None and item[1] is not False
        )
        return {key: convert_to_format_1(value) for key, value in present}
    return list(map(convert_to_format_1, settings)) if isinstance(settings, list) else settings


def compute_run_name(settings: Mapping[str, Any]) -> str:
    """The directory name for a result of `select_identity`: its main settings and a hash."""
    words = [settings[group]["name"] for group in ("dataset", "backbone", "fix", "scale")]
    if "alpha" in settings["fix"]:
        words[2] += f"-a{settings['fix']['alpha']}"
    if "fold" in settings["dataset"]:
        words.append(f"fold{settings['dataset']['fold']}")
    words += [f"seed{settings['seed']}", compute_digest(settings)[:8]]
    return re.sub(r"[^\w.-]", "-", "_".join(map(str, words)))
