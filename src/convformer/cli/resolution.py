"""From one composed Hydra config to a validated `JobRequest`."""

from pathlib import Path
from typing import Any, get_args

from omegaconf import DictConfig, OmegaConf

from convformer.config.components import find_ignored_keys
from convformer.config.defaults import check_scale_name, convert_whole_floats, load_defaults
from convformer.config.derived import insert_placeholders
from convformer.config.schema import RunConfig
from convformer.config.sizes import check_model_sizes
from convformer.config.validation import check_plugin_arguments, validate_config
from convformer.data.prepare import PREPARATION_KEYS
from convformer.errors import InputError
from convformer.registry import Kind, is_plugin, load_component, uses_attention
from convformer.runs.identity import FORMAT_1_VALUES, normalize_settings
from convformer.training.job import JobRequest

PATH_KEYS = ("data_root", "output_root", "init_from", "dataset.root", "dataset.split_file")
# train.yaml declares these for every component, so that a sweep can set them for all.
SWEEPABLE_KEYS = {"backbone": "pretrained", "fix": "alpha"}


def resolve_config(composed: DictConfig) -> JobRequest:
    """Validate a config, make its paths absolute, and reset the settings that have no effect.

    Raises:
        InputError: If a key or a value is invalid.
    """
    check_scale_name(composed.scale.name)
    job_keys = [str(key) for key in composed if key != "hydra"]
    values = convert_whole_floats(
        OmegaConf.to_container(OmegaConf.masked_copy(composed, job_keys), resolve=True)
    )
    plugin_kinds = [kind for kind in get_args(Kind) if _names_plugin(values, kind)]
    insert_placeholders(values, "backbone" in plugin_kinds)
    defaults = {kind: _load_defaults(values, kind, plugin_kinds) for kind in SWEEPABLE_KEYS}
    for kind, key in SWEEPABLE_KEYS.items():
        if key not in defaults[kind] and (defaults[kind] or values[kind].get(key) is None):
            values[kind].pop(key, None)
    if "backbone" not in plugin_kinds and not uses_attention(values["backbone"]["name"]):
        _remove_fix(values, defaults, plugin_kinds)
    validate_config(values, plugin_kinds)
    for kind in plugin_kinds:
        factory = load_component(kind, values[kind]["name"])
        check_plugin_arguments(kind, values[kind], factory, PREPARATION_KEYS)
    if "backbone" not in plugin_kinds:
        fix = {} if "fix" in plugin_kinds else values["fix"]
        uses_pooling = fix.get("name") == "convformer" or fix.get("pooling", False)
        check_model_sizes(values["backbone"], values["scale"]["image_size"], uses_pooling)
    _make_paths_absolute(values)
    requested_config = validate_config(values, plugin_kinds)

    used_attributes = (
        _probe_plugin_backbone(requested_config) if "backbone" in plugin_kinds else None
    )
    if used_attributes == set():
        _remove_fix(values, defaults, plugin_kinds)
    uses_encoder = used_attributes is None or "encoder" in used_attributes
    for dotted_key in find_ignored_keys(
        requested_config.backbone, requested_config.fix, uses_encoder
    ):
        kind, key = dotted_key.split(".")
        if key in values[kind]:
            values[kind][key] = defaults[kind][key]
    for dotted_key in requested_config.find_ignored_training_keys():
        group, key = dotted_key.split(".")
        values[group][key] = FORMAT_1_VALUES[dotted_key]
    changes = {
        f"{kind}.{key}": values[kind].get(key)
        for kind in defaults
        for key, default in defaults[kind].items()
        if normalize_settings(values[kind].get(key)) != normalize_settings(default)
        and f"{kind}.{key}" not in requested_config.derived
    }
    return JobRequest(validate_config(values, plugin_kinds), requested_config, changes)


def _names_plugin(values: dict[str, Any], kind: Kind) -> bool:
    section = values.get(kind)
    if not isinstance(section, dict):
        raise InputError(f"{kind} must name a file of the config group {kind}, not {section!r}.")
    return is_plugin(kind, str(section.get("name")))


def _load_defaults(values: dict[str, Any], kind: str, plugin_kinds: list[Kind]) -> dict[str, Any]:
    """A built-in component's own file at this config's scale; empty for a plugin."""
    if kind in plugin_kinds:
        return {}
    return load_defaults(kind, values[kind]["name"], values["scale"]["name"])


def _remove_fix(values: dict[str, Any], defaults: dict[str, Any], plugin_kinds: list[Kind]) -> None:
    plugin_kinds[:] = [kind for kind in plugin_kinds if kind != "fix"]
    values["fix"] = {"name": "none"}
    defaults["fix"] = _load_defaults(values, "fix", plugin_kinds)
    values["fix"] = dict(defaults["fix"])


def _make_paths_absolute(values: dict[str, Any]) -> None:
    """With absolute paths, a run's config.yaml works from any directory."""
    for dotted_key in PATH_KEYS:
        group, _, key = dotted_key.rpartition(".")
        section = values[group] if group else values
        section[key] = section[key] and str(Path(section[key]).absolute())
    weights = values["backbone"].get("pretrained")
    if isinstance(weights, str) and Path(weights).is_file():
        values["backbone"]["pretrained"] = str(Path(weights).absolute())


def _probe_plugin_backbone(config: RunConfig) -> set[str] | None:
    """The fix's attributes that the backbone uses; None if it cannot be built without its data."""
    from convformer.models.build import create_model_spec, find_used_fix_attributes

    try:
        return find_used_fix_attributes(create_model_spec(config, channels=3, classes=2))
    except Exception:  # a plugin may raise anything; its run reports the error with real shapes
        return None
