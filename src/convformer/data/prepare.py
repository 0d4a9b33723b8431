"""From a data set's settings to checked, cached and split cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from convformer.config.components import DatasetConfig
from convformer.config.derived import apply_plan
from convformer.config.schema import RunConfig
from convformer.data import names
from convformer.data.assignment import assign_cases, split_cases
from convformer.data.cache import Cache, Entry, open_cache
from convformer.data.case import Case, Dataset, DiscoveryResult
from convformer.data.intensity import Normalization, fit_normalization
from convformer.data.labels import IGNORE_INDEX, Classes, clear_ignored_voxels
from convformer.data.overlay import find_max_foreground_slice
from convformer.data.plan import DataSummary, derive_plan, select_stated_normalization
from convformer.data.preprocess import Preprocessing
from convformer.data.splits import Split
from convformer.errors import DataErrors, InputError
from convformer.registry import load_component
from convformer.runtime.files import compute_digest

# This module handles these keys of `dataset`. The others are arguments of the data set's class.
PREPARATION_KEYS = tuple(key for key in DatasetConfig.model_fields if key != "split_seed")
# Settings that are fitted to the training split come from the entries of a cache of this size.
SURVEY_SIZE_PX = 8
MIN_RETAINED_FRACTION = 0.5


@dataclass(frozen=True)
class PreparedDataset:
    """A data set's cases, its patients by split, and its cache of resampled slices."""

    cases: list[Case]
    split: Split
    cache: Cache
    channel_names: Sequence[str] = ()

    def get_split_cases(self, split_name: str) -> list[Case]:
        """The cases of "train", "validation" or "test"."""
        patients = set(getattr(self.split, split_name))
        return [case for case in self.cases if case.patient in patients]

    def get_split_entries(self, split_name: str) -> list[Entry]:
        """The cache entries of a split's cases."""
        return [self.cache.entries[case.name] for case in self.get_split_cases(split_name)]

    def list_slice_indices(self, split_name: str) -> list[int]:
        """The cache indices of a split's slices, case by case."""
        entries = self.get_split_entries(split_name)
        return [index for entry in entries for index in entry.slice_indices]

    def load_examples(self, split_name: str, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Model-sized image and mask of the most labelled slice, for up to `count` spaced cases."""
        cases, examples = self.get_split_cases(split_name), []
        preprocessing = self.cache.preprocessing
        for case in cases[:: max(1, len(cases) // count)][:count]:
            images, masks = self.cache.map_case(case.name)
            index = find_max_foreground_slice(masks)
            images, masks = images[index : index + 1], masks[index : index + 1]
            corner = preprocessing.find_covering_corner(clear_ignored_voxels(masks))
            image, mask = preprocessing.crop(images, corner), preprocessing.crop(masks, corner)
            examples.append((image[0].astype(np.float32), mask[0]))
        return examples

    @property
    def has_ignore_label(self) -> bool:
        """Whether the cached masks may contain `IGNORE_INDEX`."""
        schemes, classes = {case.label_scheme for case in self.cases}, self.cache.classes
        return any(IGNORE_INDEX in scheme.find_extra_labels(classes).values() for scheme in schemes)

    @property
    def fingerprint(self) -> str:
        """A hash of the decoded files, independent of their paths and their compression."""
        contents = sorted(
            (name, entry.content_digest) for name, entry in self.cache.entries.items()
        )
        return compute_digest(contents)[:16]


class _DiscoveredDataset:
    """A run's assigned cases, which can be cached with any preprocessing."""

    def __init__(self, run_config: RunConfig) -> None:
        self.config, self.output_root = run_config.dataset, Path(run_config.output_root)
        self.dataset, discovered = find_cases(self.config)
        self.discovered = assign_cases(self.config, discovered)

    def cache_and_split(self, preprocessing: Preprocessing) -> PreparedDataset:
        config, dataset, discovered = self.config, self.dataset, self.discovered
        cache = cache_cases(config, preprocessing, self.output_root, discovered, dataset.classes)
        cases, split = split_cases(config, dataset, discovered.cases, cache.entries)
        return PreparedDataset(cases, split, cache, dataset.channel_names)

    def summarize_training_split(self) -> DataSummary:
        survey = self.cache_and_split(Preprocessing(SURVEY_SIZE_PX))
        entries, preprocessing = survey.get_split_entries("train"), survey.cache.preprocessing
        return DataSummary(
            entries, self.dataset.channel_names, preprocessing.channels, preprocessing.colour
        )

    def fit_normalizations(self) -> list[Normalization] | None:
        """None if every channel has the default."""
        config = self.config
        settings: Any = config.normalization
        if settings is None and not config.window:
            settings = select_stated_normalization(self.dataset.channel_names)
        if settings == "percentile" or all(item == "percentile" for item in settings or ()):
            return None
        data = self.summarize_training_split()
        if isinstance(settings, str) or isinstance(settings[0], int | float):
            settings = [settings] * data.channel_count
        if data.colour or len(settings) != data.channel_count:
            found = "RGB images" if data.colour else f"{data.channel_count} channel(s)"
            raise InputError(
                f"dataset.normalization={settings} does not suit {config.root}, which has {found}. "
                "Give one entry for each channel, or null for RGB."
            )
        quantiles = [e.foreground_quantiles for e in data.entries if e.foreground_quantiles]
        return [
            fit_normalization(setting, [channels[index] for channels in quantiles])
            for index, setting in enumerate(settings)
        ]


def complete_config(config: RunConfig) -> RunConfig:
    """Replace the placeholders of the settings that were `auto` by values that suit the data.

    Raises:
        InputError: With every problem in the data.
    """
    if not config.derived:
        return config
    summary = _DiscoveredDataset(config).summarize_training_split()
    return apply_plan(config, derive_plan(summary, config))


def prepare_dataset(run_config: RunConfig) -> PreparedDataset:
    """Find, check, cache and split the data of a config that `complete_config` has returned.

    Raises:
        InputError: With every problem that was found.
    """
    config, dataset = run_config.dataset, _DiscoveredDataset(run_config)
    preprocessing = Preprocessing(
        run_config.scale.image_size,
        spacing_mm=config.spacing_mm,
        window=config.window,
        normalization=dataset.fit_normalizations(),
        patches=config.patches,
        downsampling=config.downsampling,
        orientation="display",
    )
    data = dataset.cache_and_split(preprocessing)
    _check_classes_are_retained(data)
    return data


def _check_classes_are_retained(data: PreparedDataset) -> None:
    entries, preprocessing = data.get_split_entries("train"), data.cache.preprocessing
    source_counts = np.sum([entry.voxel_counts for entry in entries], 0)
    retained_counts = np.sum([entry.retained_counts for entry in entries], 0)
    remedy = "Raise scale.image_size, or use experiment=auto"
    if preprocessing.spacing_mm or preprocessing.patches:
        remedy = f"Lower dataset.{'spacing_mm' if preprocessing.spacing_mm else 'downsampling'}"
    problems = [
        f"Resampling erases the class {name}: only {retained / source:.0%} of its area in the "
        f"training masks remains at {preprocessing.describe_resampling()}. {remedy}."
        for name, source, retained in zip(
            data.cache.classes.values(), source_counts, retained_counts, strict=True
        )
        if retained < MIN_RETAINED_FRACTION * source
    ]
    if problems:
        raise DataErrors(problems)


def find_cases(config: DatasetConfig) -> tuple[Dataset, DiscoveryResult]:
    """Build the data set's class and match its files, or raise `InputError` if there are none."""
    dataset_class = load_component("dataset", config.name)
    dataset: Dataset = dataset_class(root=Path(config.root), **config.to_dict(*PREPARATION_KEYS))
    cases, problems = dataset.find()
    if not cases and not problems:
        raise InputError(
            f"There is no {config.name} data in {dataset.root}.\n{dataset.download_instructions}"
        )
    return dataset, DiscoveryResult(cases, problems + _find_duplicate_names(cases))


def cache_cases(
    config: DatasetConfig,
    preprocessing: Preprocessing,
    output_root: Path,
    discovered: DiscoveryResult,
    classes: Classes | None,
) -> Cache:
    """Open or build the cache of these cases under `output_root`. See `open_cache`."""
    parent = output_root / "cache" / config.name
    return open_cache(parent, discovered.cases, preprocessing, classes, discovered.problems)


def _find_duplicate_names(cases: Sequence[Case]) -> list[str]:
    first_cases: dict[str, Case] = {}
    return [
        f"{case.images[0]} and {other.images[0]} are both the case {case.name}. Rename one."
        for case in cases
        if (other := first_cases.setdefault(names.normalize_name(case.name), case)) is not case
    ]
