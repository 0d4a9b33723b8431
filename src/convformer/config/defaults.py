"""The default values in `configs/`, read without Hydra."""

from pathlib import Path
from typing import Any, get_args

from omegaconf import DictConfig, OmegaConf

from convformer.config.schema import ScaleName
from convformer.errors import InputError

# In a wheel the configs are inside the package, and in a checkout at its top.
_PACKAGED_CONFIGS = Path(__file__).parents[1] / "configs"
CONFIG_DIRECTORY = (
    _PACKAGED_CONFIGS if _PACKAGED_CONFIGS.is_dir() else Path(__file__).parents[3] / "configs"
)
SCALES = get_args(ScaleName)


def _select_by_scale(*values: Any, _root_: DictConfig) -> Any:
    return values[SCALES.index(_root_.scale.name)]


OmegaConf.register_new_resolver("by_scale", _select_by_scale, replace=True)


def check_scale_name(name: object) -> None:
    """Raise `InputError` unless `by_scale` has a value for this scale."""
    if name not in SCALES:
        raise InputError(f"scale.name must be one of {', '.join(SCALES)}, not {name!r}.")


def list_config_names(group: str) -> list[str]:
    """The sorted names of a config group's built-in files."""
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


def load_defaults(group: str, name: str, scale_name: str) -> dict[str, Any]:
    """The values of a backbone's or a fix's built-in file at one scale."""
    section = OmegaConf.load(CONFIG_DIRECTORY / group / f"{name}.yaml")
    parent = OmegaConf.create({"scale": {"name": scale_name}, group: section})
    values = convert_whole_floats(OmegaConf.to_container(parent[group], resolve=True))
    for base_name in reversed(values.pop("defaults", [])):
        values = load_defaults(group, base_name, scale_name) | values
    return values


def load_image_size(scale_name: str) -> int:
    """The default `scale.image_size` of a scale."""
    values: Any = OmegaConf.load(CONFIG_DIRECTORY / "scale" / f"{scale_name}.yaml")
    return values.get("scale", values).image_size  # a file of the global package nests it


def convert_whole_floats(value: Any) -> Any:
    """Turn 1e2 into 100 outside lists, so that it is a valid count. Keys keep their types."""
    if isinstance(value, dict):
        return {key: convert_whole_floats(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value
