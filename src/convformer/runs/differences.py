"""The settings in which runs differ."""

from collections.abc import Mapping, Sequence
from typing import Any

from convformer.runs.identity import FORMAT_1_VALUES

_ABSENT = object()


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings by dotted key. A mapping inside a group stays one value."""
    flattened: dict[str, Any] = {}
    for group, section in settings.items():
        if isinstance(section, Mapping):
            flattened |= {f"{group}.{key}": value for key, value in section.items()}
        else:
            flattened[group] = section
    return flattened


def find_differing_settings(settings: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return, for each run, its values of the dotted keys that are not equal in all runs.

    Args:
        settings: The `RunRecord.settings` of each run. An absent key has its value in
            `FORMAT_1_VALUES`; if it has none there, it is also absent from that run's result.
    """
    flattened = list(map(flatten_settings, settings))
    differences: list[dict[str, Any]] = [{} for _ in settings]
    for key in dict.fromkeys(key for values in flattened for key in values):
        values = [run.get(key, FORMAT_1_VALUES.get(key, _ABSENT)) for run in flattened]
        if any(value != values[0] for value in values):
            for difference, value in zip(differences, values, strict=True):
                if value is not _ABSENT:
                    difference[key] = value
    return differences
