"""Building a `RunConfig` from plain data, with an error message for each invalid setting."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from convformer.config.components import BUILT_IN_SCHEMAS, PLUGIN_SCHEMAS, ComponentConfig
from convformer.config.fields import Section
from convformer.config.losses import LOSS_SCHEMAS, LossConfig
from convformer.config.schema import RunConfig
from convformer.errors import InputError, suggest_nearest

SectionType = TypeVar("SectionType", bound=Section)

# Abbreviations from other tools that are not spelled like the key they mean.
SYNONYMS = {"lr": "learning_rate", "wd": "weight_decay", "bs": "batch_size"}


def validate_config(values: Mapping[str, Any], plugin_kinds: Collection[str]) -> RunConfig:
    """Check every key and value.

    Args:
        values: A resolved config, as nested plain data.
        plugin_kinds: Those of "dataset", "backbone", "fix" and "loss" that name a plugin.

    Raises:
        InputError: With the key, the value and the allowed range.
    """
    sections = dict(values)
    for key, field in RunConfig.model_fields.items():
        schema = field.annotation
        if isinstance(schema, type) and issubclass(schema, Section) and key in values:
            if issubclass(schema, ComponentConfig):
                schema = select_component_schema(key, values[key]["name"], key in plugin_kinds)
            sections[key] = validate_section(schema, values[key], f"{key}.")
    return validate_section(RunConfig, sections, "")


def select_component_schema(kind: str, name: str, is_plugin: bool) -> type[ComponentConfig]:
    """The schema of a registered data set, backbone, fix or loss."""
    if is_plugin:
        plugin_schemas: dict[str, Any] = PLUGIN_SCHEMAS | {"loss": LossConfig}
        return plugin_schemas[kind]
    return LOSS_SCHEMAS[name] if kind == "loss" else BUILT_IN_SCHEMAS[kind, name]


def list_plugin_parameters(kind: str, factory: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters of a plugin's constructor that its config section supplies."""
    parameters = inspect.signature(factory).parameters.values()
    skipped_count = 4 if kind == "backbone" else 0  # see `Backbone`
    return [p for i, p in enumerate(parameters) if i >= skipped_count or _is_variadic(p)]


def check_plugin_arguments(
    kind: str,
    section: Mapping[str, Any],
    factory: Callable[..., Any],
    preparation_keys: Collection[str] = (),
) -> None:
    """Refuse keys that a plugin's constructor does not take, and missing required ones.

    Args:
        kind: The section's key in the config.
        section: The plugin's settings.
        factory: The plugin's class.
        preparation_keys: The keys of a data set's section that are not passed to `factory`.
    """
    parameters = list_plugin_parameters(kind, factory)
    if any(map(_is_variadic, parameters)):
        return
    reserved_keys = {"backbone": ("name", "pretrained"), "dataset": preparation_keys}
    valid_keys = [*reserved_keys.get(kind, ["name"]), *(parameter.name for parameter in parameters)]
    for key in section:
        if key not in valid_keys:
            raise InputError(
                format_unknown_key(f"{kind}.{key}", [f"{kind}.{k}" for k in valid_keys])
            )
    for parameter in parameters:
        if parameter.default is parameter.empty and parameter.name not in section:
            raise InputError(
                f"{kind}.{parameter.name} is missing: the {kind} {section['name']} needs it."
            )


def format_unknown_key(key: str, valid_keys: Collection[str]) -> str:
    """The error message for a dotted key that is not among `valid_keys`."""
    prefix, dot, name = key.rpartition(".")
    siblings = [other for other in valid_keys if other.rpartition(".")[0] == prefix]
    names = [sibling.rpartition(".")[2] for sibling in siblings]
    suggestion = suggest_nearest(SYNONYMS.get(name, name), names).replace(
        "mean ", f"mean {prefix}{dot}"
    )
    suggestion = suggestion or suggest_nearest(key, valid_keys)
    listing = f" The keys of {prefix or 'the top level'} are {', '.join(names)}." if names else ""
    return f"There is no setting {key}.{suggestion}{listing}"


def validate_section(schema: type[SectionType], values: Any, prefix: str) -> SectionType:
    """Build `schema` from `values`, or raise `InputError` with `prefix` before each invalid key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        messages = (_format_problem(schema, values, prefix, item) for item in error.errors())
        raise InputError("\n".join(dict.fromkeys(messages))) from None


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)


def _format_problem(schema: type[Section], values: Any, prefix: str, problem: Any) -> str:
    if not problem["loc"]:
        if problem["type"] == "value_error":  # a rule over several keys, with its own message
            return str(problem["ctx"]["error"])
        return f"{prefix[:-1]} must be a group of settings, not {values!r}."
    name = problem["loc"][0]
    if name not in schema.model_fields:
        return format_unknown_key(f"{prefix}{name}", [prefix + key for key in schema.model_fields])
    field = schema.model_fields[name]
    expected = field.description or "given"
    if get_origin(field.annotation) is Literal:
        expected = f"one of {', '.join(get_args(field.annotation))}"
    actual = f"not {values[name]!r}" if name in values else "but is missing"
    return f"{prefix}{name} must be {expected}, {actual}."
