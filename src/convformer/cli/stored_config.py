"""`--from-config`: the overrides that reproduce a run's `config.yaml`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from convformer.config.derived import restore_auto
from convformer.errors import InputError
from convformer.registry import Kind, list_built_in_names
from convformer.runs.differences import flatten_settings
from convformer.runs.directory import Run, read_config_file
from convformer.runs.identity import FORMAT_1_VALUES

_COMPONENT_GROUPS: tuple[Kind, ...] = ("dataset", "backbone", "fix", "loss")
_PRESET_GROUPS = ("scale", "recipe")


class StoredConfig:
    """A run's config as its config groups and its differences from their files.

    Further overrides therefore act as they would at the end of the run's own command line. Hydra
    must be initialized.

    Args:
        path: A `config.yaml`, or a run's directory.

    Raises:
        InputError: If the file is not a run's config.
    """

    def __init__(self, path: Path) -> None:
        stored = flatten_settings(
            restore_auto(read_config_file(Run(path).config_path if path.is_dir() else path))
        )
        # An absent setting was added later, so the run had its earlier behavior.
        earlier_values = {k: v for k, v in FORMAT_1_VALUES.items() if k not in stored}
        self._names = {
            group: (earlier_values | stored).get(f"{group}.name")
            for group in (*_COMPONENT_GROUPS, *_PRESET_GROUPS)
        }
        if missing := [group for group, name in self._names.items() if not isinstance(name, str)]:
            raise InputError(f"{path} has no {missing[0]}.name. Give a run's config.yaml.")
        self._selections = self._select_groups()
        self._differences: dict[str, Any] = {}
        # The default of dataset.root depends on other settings, so it is compared after them.
        for keys in (stored.keys() - {"dataset.root"}, stored.keys()):
            composed = compose("train", self.list_overrides(()))
            defaults = flatten_settings(OmegaConf.to_container(composed, resolve=True))  # type: ignore[arg-type]
            expected = {k: v for k, v in earlier_values.items() if defaults.get(k) is not None}
            expected |= {key: value for key, value in stored.items() if key in keys}
            self._differences |= {
                key: value
                for key, value in expected.items()
                if key not in defaults or defaults[key] != value
            }

    def list_overrides(self, later_overrides: Collection[str]) -> list[str]:
        """The overrides to put before `later_overrides`, without those of a replaced component."""
        later = dict(override.partition("=")[::2] for override in later_overrides)
        replaced_groups = {
            group for group, name in self._names.items() if later.get(group, name) != name
        }
        return [
            *(override for group, override in self._selections.items() if group not in later),
            *(
                f"++{key}={format_override_value(value)}"
                for key, value in self._differences.items()
                if key.partition(".")[0] not in replaced_groups
            ),
        ]

    def _select_groups(self) -> dict[str, str]:
        """A plugin's file may be unavailable, so its group is emptied and its keys are all set."""
        loader = GlobalHydra.instance().config_loader()
        selections = {
            kind: f"{kind}={name}" if name in list_built_in_names(kind) else f"~{kind}"
            for kind in _COMPONENT_GROUPS
            for name in [self._names[kind]]
        }
        return selections | {
            group: f"{group}={name}"
            for group in _PRESET_GROUPS
            if (name := self._names[group]) in loader.get_group_options(group)
        }


def format_override_value(value: Any) -> str:
    """Write plain data in Hydra's override grammar. Text is literal, without interpolation."""
    if isinstance(value, str):
        return str(QuotedString(value.replace("${", "\\${"), Quote.single).with_quotes())
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{k}:{format_override_value(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(format_override_value, value))}]"
    return "null" if value is None else str(value)
