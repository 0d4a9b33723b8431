"""Identify the row of each run of a study from the settings in which the runs differ."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.reporting.results.discovery import RunResult
from convformer.reporting.results.study import Study
from convformer.reporting.results.variant import BASELINE_FIX, ModelVariant
from convformer.runs.differences import find_differing_settings, flatten_settings
from convformer.runs.record import RunRecord
from convformer.runtime.files import compute_digest

# A preset's name stands for the values that it gives to other settings.
_PRESET_KEYS = ("scale.name", "recipe.name")
_FOLD_KEY = "dataset.fold"
_PROTOCOL_FORMATS = {
    "scale.name": "{} scale",
    "recipe.name": "{} recipe",
    "trainer.epochs": "{} epochs",
}
_ABSENT = object()

Settings = Mapping[str, Any]


def identify_variants(study: Study, pseudonymizer: Pseudonymizer) -> list[ModelVariant]:
    """Return the variant of each of `study.results`, and set the study's protocol labels.

    Two runs have equal variants only if their settings differ in nothing but seed and fold. If
    more than half of the rows share a protocol, it labels the study instead of those rows.
    """
    trained_results = [result for result in study.results if result.record.external is None]
    protocols = list(map(get_protocol, trained_results))
    records = [result.record for result in trained_results]
    variants = [
        replace(model, protocol=labels)
        for model, labels in zip(
            _identify_models(records, pseudonymizer),
            _label_protocols(protocols, pseudonymizer),
            strict=True,
        )
    ]
    row_counts = Counter(variant.protocol for variant in set(variants))
    shared = next((key for key, n in row_counts.items() if 2 * n > row_counts.total()), None)
    shared = None if shared and () in row_counts else shared  # the empty label must stay unique
    study.shared_settings = shared or ()
    pairs = zip(protocols, variants, strict=True)
    study.protocol_label = _format_protocol([p for p, v in pairs if shared in (None, v.protocol)])
    trained_variants = (replace(v, protocol=()) if v.protocol == shared else v for v in variants)
    return [
        next(trained_variants)
        if (name := result.record.external) is None
        else ModelVariant(
            pseudonymizer.filter_label(name),
            BASELINE_FIX,
            is_external=True,
            member_count=len(result.record.members),
        )
        for result in study.results
    ]


def get_protocol(result: RunResult) -> dict[str, Any]:
    """Return all settings but the model's and the seed, by dotted key.

    `dataset.fold` describes the use of folds, so that it is equal for the folds of one row.
    """
    settings = {
        k: v for k, v in result.record.settings.items() if k not in ("backbone", "fix", "seed")
    }
    protocol = flatten_settings(settings)
    fold_count = protocol.pop("dataset.folds", None)
    if result.fold is not None:
        protocol[_FOLD_KEY] = f"{fold_count}-fold cross-validation"
    else:
        protocol[_FOLD_KEY] = "fold=all" if protocol.get(_FOLD_KEY) else "single split"
    return protocol


def get_presets(protocol: Settings) -> tuple[Any, ...]:
    """Return the names of the scale and the recipe in a result of `get_protocol`."""
    return tuple(map(protocol.get, _PRESET_KEYS))


def format_settings(settings: Settings, pseudonymizer: Pseudonymizer) -> tuple[str, ...]:
    """Return `key=value` for each dotted key, without its group where that is unambiguous."""
    short_keys = {key: key.removesuffix(".name").rpartition(".")[2] for key in settings}
    key_counts = Counter(short_keys.values())
    labels = []
    for key, value in settings.items():
        is_clear = key_counts[short_keys[key]] == 1 and key.startswith(("trainer.", "dataset."))
        shown_key = short_keys[key] if is_clear else key.removesuffix(".name")
        is_label = key == _FOLD_KEY
        labels.append(
            value if is_label else f"{shown_key}={pseudonymizer.filter_setting(key, value)}"
        )
    return tuple(labels)


def _label_protocols(
    protocols: Sequence[Settings], pseudonymizer: Pseudonymizer
) -> list[tuple[str, ...]]:
    """Label each protocol by its presets, and by how it differs from others with those presets."""
    distinct_protocols = {compute_digest(protocol): protocol for protocol in protocols}
    families: dict[tuple[Any, ...], dict[str, Settings]] = {}
    for digest, protocol in distinct_protocols.items():
        families.setdefault(get_presets(protocol), {})[digest] = protocol
    preset_keys = [
        key for key in (*_PRESET_KEYS, _FOLD_KEY) if len({p.get(key) for p in protocols}) > 1
    ]
    labels = {}
    for family in families.values():
        differences = find_differing_settings(list(family.values()))
        for (digest, protocol), difference in zip(family.items(), differences, strict=True):
            presets = {key: protocol.get(key) for key in preset_keys}
            labels[digest] = format_settings(presets | difference, pseudonymizer)
    return [labels[compute_digest(protocol)] for protocol in protocols]


def _format_protocol(protocols: Sequence[Settings]) -> str:
    """Name the scale, the recipe and the epoch count, each only if all `protocols` share it."""
    labels = (
        template.format(*values)
        for key, template in _PROTOCOL_FORMATS.items()
        if len(values := {protocol.get(key) for protocol in protocols}) == 1 and None not in values
    )
    return ", ".join("1 epoch" if label == "1 epochs" else label for label in labels)


def _identify_models(
    records: Sequence[RunRecord], pseudonymizer: Pseudonymizer
) -> Iterator[ModelVariant]:
    defaults: dict[tuple[Any, ...], list[RunRecord]] = {}
    for record in records:
        for kind in ("backbone", "fix"):
            defaults.setdefault(_get_peer_key(record, kind), []).append(record)
    values_by_peers = {key: _list_default_values(key[0], peers) for key, peers in defaults.items()}
    for record in records:
        changes = dict(record.changes)
        for kind in ("backbone", "fix"):
            for key, values in values_by_peers[_get_peer_key(record, kind)].items():
                value = record.settings[kind].get(key, _ABSENT)
                if any(other != value for other in values):
                    shown = None if value is _ABSENT else "null" if value is None else value
                    changes.setdefault(f"{kind}.{key}", shown)
        labels = (f"{k}={pseudonymizer.filter_setting(k, v)}" for k, v in changes.items())
        backbone, fix = record.settings["backbone"], record.settings["fix"]
        # A plugin's `alpha` can have any type.
        alpha = fix["alpha"] if type(fix.get("alpha")) in (int, float) else None
        yield ModelVariant(backbone["name"], fix["name"], tuple(sorted(labels)), alpha=alpha)


def _get_peer_key(record: RunRecord, kind: str) -> tuple[Any, ...]:
    """Runs with equal keys should have equal defaults for their `kind`, "backbone" or "fix"."""
    return kind, record.settings[kind]["name"], record.settings.get("scale", {}).get("name")


def _list_default_values(kind: str, peers: Sequence[RunRecord]) -> dict[str, list[Any]]:
    """Return the distinct values of each key of `kind` in the runs that did not change it.

    A key has several if its default was edited between the runs, or if it is a plugin's setting or
    `source_digest`. Labels show an absent key as `None`, and a stored None as `null`.
    """
    values: dict[str, list[Any]] = {key: [] for peer in peers for key in peer.settings[kind]}
    for key, distinct_values in values.items():
        for peer in peers:
            value = peer.settings[kind].get(key, _ABSENT)
            if f"{kind}.{key}" not in peer.changes and value not in distinct_values:
                distinct_values.append(value)
    return values
