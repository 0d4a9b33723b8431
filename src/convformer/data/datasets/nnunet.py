"""The raw layout of nnU-Net and the Medical Segmentation Decathlon, and its `dataset.json`."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from typing_extensions import override

from convformer.data import names
from convformer.data.case import Case, DiscoveryResult, pair_files
from convformer.data.datasets.nnunet_labels import parse_integer, parse_labels
from convformer.data.formats.loading import open_channels
from convformer.data.label_scheme import LabelScheme
from convformer.data.labels import Classes, parse_classes
from convformer.data.scan import Source
from convformer.errors import InputError


@dataclass(frozen=True)
class NnUnetCase(Case):
    """A case whose channels may lie along the fourth axis of one file.

    Attributes:
        channel_count: The number of channels in `dataset.json`; 0 if it lists none.
    """

    channel_count: int = 0

    @override
    def open(self) -> Source:
        source = open_channels(self.images, self.channel_count)
        scan = source.frames[0]
        actual_count = len(source.frames) * scan.pixels.shape[3]
        if self.channel_count > 1 and actual_count != self.channel_count and not scan.is_raster:
            raise InputError(
                f"{scan.path} has {actual_count} channel(s), but dataset.json lists "
                f"{self.channel_count}. Add the missing channels, or correct dataset.json."
            )
        return source


def find_nnunet_cases(root: Path) -> DiscoveryResult:
    """Pair the files of `imagesTr` and `labelsTr`, and of the test set if it has labels.

    Raises:
        InputError: If `dataset.json` is invalid.
    """
    path, description = _read_description(root)
    channel_count = len(_parse_channel_names(path, description))
    file_ending = str(description.get("file_ending") or "")
    scheme, cases, problems = read_label_scheme(root), [], []
    for suffix, split_name in (("Tr", None), ("Ts", "test")):
        images = names.find_subdirectory(root, f"images{suffix}")
        masks = names.find_subdirectory(root, f"labels{suffix}")
        if not (images and masks):
            continue
        named_masks = [(names.get_stem(path), path) for path in _list_files(masks, file_ending)]
        if split_name and not named_masks:
            continue
        mask_names = {names.normalize_name(name) for name, _ in named_masks}
        channel_files = defaultdict(list)
        for path in _list_files(images, file_ending):
            name = names.get_stem(path)
            has_own_mask = names.normalize_name(name) in mask_names
            case_name = name if has_own_mask else names.CHANNEL_SUFFIX.sub("", name)
            channel_files[case_name].append(path)
        named_images = [(name, tuple(paths)) for name, paths in channel_files.items()]
        paired = pair_files(named_images, named_masks, masks)
        cases += [
            NnUnetCase(
                **vars(replace(case, split_name=split_name, label_scheme=scheme)),
                channel_count=channel_count,
            )
            for case in paired.cases
        ]
        problems += paired.problems
    return DiscoveryResult([*cases], problems + _check_channel_files(cases, channel_count))


def _list_files(directory: Path, file_ending: str) -> list[Path]:
    """List scan files, without the copies in other formats of those that have `file_ending`."""
    paths, ending = names.find_scan_files(directory), file_ending.strip().lower()
    preferred = {path for path in paths if path.name.lower().endswith(ending)}
    stems = {names.get_stem(path) for path in preferred}
    return [path for path in paths if path in preferred or names.get_stem(path) not in stems]


def _check_channel_files(cases: Sequence[Case], channel_count: int) -> list[str]:
    """Return a message for each case of several files that are not the expected channels."""
    suffixes = {
        case: [names.get_stem(path).removeprefix(case.name) for path in case.images]
        for case in cases
        if len(case.images) > 1
    }
    # Without a list in dataset.json, the channels are those that most cases have.
    counts = Counter(tuple(sorted(set(actual))) for actual in suffixes.values())
    expected = [f"_{index:04d}" for index in range(channel_count)]
    expected = expected or list(max(counts, key=counts.__getitem__, default=()))
    return [
        f"{case.images[0].parent} has {', '.join(path.name for path in case.images)}, but "
        f"{'dataset.json' if channel_count else 'the data set'} requires one file for each of the "
        f"channels {', '.join(expected)}. Add, rename or remove files."
        for case, actual in suffixes.items()
        if actual != expected
    ]


def read_channel_names(root: Path) -> list[str]:
    """Return the modality of each channel, such as "CT"; empty if `dataset.json` lists none.

    Raises:
        InputError: If `dataset.json` is invalid, or its channel indices are not 0, 1, 2, ….
    """
    return _parse_channel_names(*_read_description(root))


def _parse_channel_names(path: Path | None, description: dict[str, Any]) -> list[str]:
    keys = ("channel_names", "modality", "modalities")
    channels: Any = next(filter(None, map(description.get, keys)), [])
    if isinstance(channels, str):
        channels = [channels]
    if isinstance(channels, dict):
        by_index = {parse_integer(index): name for index, name in channels.items()}
        channels = [by_index.get(index) for index in range(len(channels))]
    if not (isinstance(channels, list) and all(isinstance(name, str) for name in channels)):
        raise InputError(
            f'The "channel_names" or "modality" in {path} must map consecutive indices from 0 to '
            'names, as in {"0": "T2", "1": "ADC"}.'
        )
    return [name.strip().rstrip(".") for name in channels]


def read_classes(root: Path) -> Classes | None:
    """Return the classes in `dataset.json`; None if `root` has no such file.

    Raises:
        InputError: If the file or its labels are invalid.
    """
    path, description = _read_description(root)
    if path is None:
        return None
    try:
        return parse_classes(parse_labels(description)[0])
    except ValueError as error:
        raise InputError(
            f'Cannot read the "labels" from {path} ({error}). Repair it, or set dataset.classes.'
        ) from None


def read_label_scheme(root: Path) -> LabelScheme:
    """Return the ignore label and the regions in `dataset.json`.

    Invalid labels give the default, because `dataset.classes` may replace them. Otherwise
    `read_classes` reports them.

    Raises:
        InputError: If the file is not a JSON object.
    """
    description = _read_description(root)[1]
    try:
        return parse_labels(description)[1]
    except ValueError:
        return LabelScheme()


def _read_description(root: Path) -> tuple[Path | None, dict[str, Any]]:
    """Return the path of `dataset.json`, in any letter case, and its entries by lower-case key."""
    paths = sorted(root.iterdir()) if root.is_dir() else []
    path = next((path for path in paths if path.name.lower() == "dataset.json"), None)
    if path is None:
        return None, {}
    try:
        description = json.loads(path.read_bytes(), object_pairs_hook=_build_unique_object)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 JSON ({error}). Repair it.") from None
    if not isinstance(description, dict):
        raise InputError(f'{path} must hold one JSON object, with "labels" as a key. Repair it.')
    return path, {
        names.normalize_name(key).replace(" ", "_"): value for key, value in description.items()
    }


def _build_unique_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and entries[key] != value:
            raise ValueError(f'the key "{key}" has two different values')
        entries[key] = value
    return entries
