"""From the command line to one `JobRequest` for each run."""

import argparse
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from convformer.cli.resolution import PATH_KEYS, resolve_config
from convformer.cli.stored_config import StoredConfig, format_override_value
from convformer.config.defaults import CONFIG_DIRECTORY
from convformer.config.derived import restore_auto
from convformer.config.validation import format_unknown_key
from convformer.errors import InputError
from convformer.training.job import JobRequest

_TEXT_KEYS = (*PATH_KEYS, "backbone.pretrained", "dataset.patient_pattern", "tag")


class ComposedConfig(NamedTuple):
    """One run of a command, and the overrides that select it alone."""

    overrides: list[str]
    request: JobRequest


class Composition(NamedTuple):
    """All runs of a command. A sweep's `hydra_config` has Hydra's own section, for launchers."""

    runs: list[ComposedConfig]
    is_sweep: bool
    hydra_config: DictConfig


@contextmanager
def compose_command(arguments: argparse.Namespace) -> Iterator[Composition]:
    """Compose every run of the command line. Hydra stays initialized within the context.

    Raises:
        InputError: If an override or a config file is invalid.
    """
    overrides = [_quote_text_override(override) for override in arguments.overrides]
    if arguments.config_dir:
        if not arguments.config_dir.is_dir():
            raise InputError(f"--config-dir {arguments.config_dir} is not a directory.")
        url = _quote_text(f"file://{arguments.config_dir.resolve()}")
        overrides.append(f"hydra.searchpath=[{url}]")
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        try:
            stored = StoredConfig(arguments.from_config) if arguments.from_config else None
            composition = _compose_runs(overrides, arguments.multirun, stored)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            message = str(error) or str(error.__cause__)
            raise InputError(message.split("\nConfig search path")[0].strip()) from None
        if arguments.cfg:
            configs = (restore_auto(run.request.config.to_dict()) for run in composition.runs)
            print(yaml.safe_dump_all(configs, sort_keys=False), end="")
            raise SystemExit(0)
        yield composition


def _quote_text(text: str) -> str:
    return str(QuotedString(text, Quote.single).with_quotes())


def _quote_text_override(override: str) -> str:
    """Quote a path, a pattern or a tag, so that it may contain any character."""
    key, equals, value = override.partition("=")
    if not equals or key.lstrip("+") not in _TEXT_KEYS or re.fullmatch(r"null|['\"].*['\"]", value):
        return override
    if key == "tag":
        return f"tag={format_override_value(value)}"
    return f"{key}={_quote_text(str(Path(value).expanduser()) if value.startswith('~') else value)}"


def _expand_overrides(overrides: Sequence[str]) -> dict[str, list[str]]:
    """`fix=a,b` -> {"fix": ["fix=a", "fix=b"]}."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    alternatives = {}
    for override in parser.parse_overrides(list(overrides)):
        key = override.get_key_element()
        if override.is_sweep_override():
            alternatives[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
        else:
            alternatives[key] = [str(override.input_line)]
    return alternatives


def _compose_runs(
    overrides: Sequence[str], multirun: bool, stored: StoredConfig | None
) -> Composition:
    explicit = _expand_overrides(overrides)
    if stored and (
        presets := [key for key in explicit if key.lstrip("+") in ("experiment", "control")]
    ):
        raise InputError(f"--from-config and {presets[0]} both define the run. Drop one of them.")
    if not multirun and (
        swept_keys := [key for key, values in explicit.items() if len(values) > 1]
    ):
        raise InputError(f"{swept_keys[0]} has several values. Add -m to sweep over them.")
    runs, is_sweep, hydra_config = [], multirun, DictConfig({})
    # One experiment at a time, because each defines its own sweep.
    for experiment in explicit.pop("experiment", ["experiment=null"]):
        selection = [] if experiment == "experiment=null" else [experiment]
        hydra_overrides = [
            values[0]
            for key, values in explicit.items()
            if key.startswith("hydra") or key.lstrip("+") == "experiment"
        ]
        parameters: dict[str, str] = {}
        if is_sweep or selection or hydra_overrides:  # composing takes a quarter of a second
            hydra_config = compose("train", selection + hydra_overrides, return_hydra_config=True)
            parameters = hydra_config.hydra.sweeper.params or {}
        swept = _expand_overrides([f"{key}={values}" for key, values in parameters.items()])
        is_sweep |= bool(swept)
        for combination in itertools.product(*(swept | explicit).values()):
            earlier_overrides = stored.list_overrides(combination) if stored else selection
            run_overrides = [*earlier_overrides, *combination]
            runs.append(ComposedConfig(run_overrides, resolve_config(_compose_run(run_overrides))))
    if any(key.startswith("hydra/launcher") for key in explicit):
        hydra_config, is_sweep = compose("train", runs[0].overrides, return_hydra_config=True), True
    return Composition(runs, is_sweep, hydra_config)


def _compose_run(overrides: list[str]) -> DictConfig:
    try:
        return compose("train", overrides)
    except ConfigCompositionException as error:
        match = re.match(r"Could not override '([\w.]+)'\.\nTo append", str(error))
        if not match:
            raise
    config = _compose_run([item for item in overrides if not item.startswith(f"{match[1]}=")])
    valid_keys = ["experiment", "control", *map(str, config)]
    for group, section in config.items_ex(resolve=False):
        if isinstance(section, DictConfig):
            valid_keys += [f"{group!s}.{key!s}" for key in section]
    raise InputError(format_unknown_key(match[1], valid_keys))
