"""Expansion of file and directory paths into the scans to predict."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from convformer.data import names
from convformer.data.formats.loading import open_channels
from convformer.data.input_search import InputSearch, is_dicom
from convformer.data.modalities import (
    KITS_IMAGE_STEM,
    get_modality,
    sort_channel_files,
    split_modality,
)
from convformer.data.scan import Source
from convformer.errors import InputError

if TYPE_CHECKING:
    from convformer.data.formats.dicom.frames import Frame
    from convformer.data.formats.dicom.series import Stack


@dataclass(frozen=True)
class Input:
    """The files of one scan.

    Attributes:
        name: The file stem, or the directory name of a DICOM series. It need not be unique.
        files: One file for each channel, or the files of a DICOM series, as they were found.
        series: The DICOM series UID, with what distinguishes this scan from others of that UID;
            None for other formats.
        location: The resolved file, or directory of a series; None resolves the first file.
        channel_count: The model's channel count, which tells channels from time frames.
        stack: The frames of a DICOM scan; None for other formats.
    """

    name: str
    files: tuple[Path, ...]
    series: str | None = None
    location: Path | None = None
    channel_count: int = 1
    stack: Stack | None = field(default=None, repr=False, compare=False)

    @property
    def origin(self) -> str:
        """A unique identifier, whichever path led to the scan: `location`, then any `series`."""
        location = self.location or self.files[0].resolve()
        return f"{location} (series {self.series})" if self.series else str(location)

    def open(self) -> Source:
        """Decode the files.

        Raises:
            InputError: If they are unreadable or inconsistent.
        """
        if self.stack is None:
            return open_channels(self.files, channel_count=self.channel_count)
        from convformer.data.formats.dicom.source import open_stack

        return open_stack(self.stack)


def find_inputs(
    paths: Sequence[Path],
    channels: int,
    output_directory: Path | None = None,
    channel_names: Sequence[str] = (),
) -> tuple[list[Input], list[str]]:
    """Find the scans in `paths`, without decoding their pixels.

    A scan that several paths lead to is one input, which is named after the first.

    Args:
        paths: Files, and directories to search recursively. Masks and earlier outputs in the
            directories are skipped.
        channels: If above 1, the files `name_0000`, `name_0001`, … form one input, and so do
            `name_t1`, `name_flair`, ….
        output_directory: Skipped if it is inside one of the directories.
        channel_names: The model's modalities, which select and order files such as `name_t1`.
            Without them, several such files are refused, because their order is unknown.

    Returns:
        The inputs, and an error message for each invalid path.
    """
    search = InputSearch(output_directory)
    problems: list[str] = []
    files: dict[tuple[Path, str], Path] = {}
    for path in paths:
        try:
            for file in _list_files(path, search):
                name = (file if file.is_symlink() else search.resolve_path(file)).name
                files.setdefault((search.resolve_directory(file.parent), name), file)
        except InputError as error:
            problems.append(str(error))
    other_files = [file for file in files.values() if names.get_extension(file)]
    inputs = _group_channel_files(other_files, channels, channel_names, search, problems)
    if dicom_files := [file for file in files.values() if not names.get_extension(file)]:
        inputs += group_dicom_files(dicom_files, set(paths), search, problems)
    if not inputs and not problems:
        problems.append(f"There are no images in {', '.join(map(str, paths))}. Check the path.")
    return _merge_aliases(inputs), problems


def _list_files(path: Path, search: InputSearch) -> list[Path]:
    if path.is_dir():
        return search.list_scan_files(path)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    if not (names.get_extension(path) or is_dicom(path)):
        raise InputError(f"{path} is not a NIfTI, NRRD, MHA, DICOM, PNG, JPEG, TIFF or BMP file.")
    return [path]


def _group_channel_files(
    files: Iterable[Path],
    channel_count: int,
    channel_names: Sequence[str],
    search: InputSearch,
    problems: list[str],
) -> list[Input]:
    groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in files:
        stem = names.get_stem(path)
        prefix, modality = split_modality(stem)
        if channel_count > 1 and (modality or names.CHANNEL_SUFFIX.search(stem)):
            name = prefix if modality else names.CHANNEL_SUFFIX.sub("", stem)
            groups[search.resolve_directory(path.parent), name].append(path)
        else:
            groups[path, "" if stem.lower() == KITS_IMAGE_STEM else stem].append(path)
    inputs = []
    for (_, name), group in groups.items():
        group = sort_channel_files(sorted(group, key=lambda path: path.name))
        name = name or search.resolve_directory(group[0].parent).name
        if len(group) > 1 and any(map(get_modality, group)):
            try:
                group = _select_modalities(group, channel_count, channel_names)
            except InputError as error:
                problems.append(str(error))
                continue
        elif get_modality(group[0]):  # one file with all channels
            name = names.get_stem(group[0])
        location = search.resolve_path(group[0])
        inputs.append(Input(name, tuple(group), location=location, channel_count=channel_count))
    return inputs


def _select_modalities(
    files: Sequence[Path], channel_count: int, channel_names: Sequence[str]
) -> list[Path]:
    """Return one of `files` for each channel, or raise `InputError`."""
    paths_by_modality = {get_modality(path): path for path in files}
    expected = [split_modality(name)[1] for name in channel_names]
    if len(set(expected) - {None}) != channel_count:
        if channel_count > 1:
            raise InputError(
                f"The model's channels have no known modalities, so the order of the files in "
                f"{files[0].parent} is unknown. Name them name_0000, name_0001 and so on."
            )
        expected = list(paths_by_modality)
    is_unique = len(paths_by_modality.keys() - {None}) == len(files)
    if not (is_unique and len(expected) == channel_count and {*expected} <= {*paths_by_modality}):
        detail = f" ({', '.join(channel_names)})" if channel_names else ""
        raise InputError(
            f"{files[0].parent} has {', '.join(path.name for path in files)}, but the model takes "
            f"one file for each of {channel_count} modalities{detail}. Add or remove files."
        )
    return [paths_by_modality[modality] for modality in expected]


def group_dicom_files(
    files: Iterable[Path], given_paths: set[Path], search: InputSearch, problems: list[str]
) -> list[Input]:
    """Return an input for each DICOM scan, and add each unreadable file's message to `problems`.

    A file in `given_paths` that is a whole scan is named after itself, not after its directory.
    """
    from convformer.data.formats.dicom.frames import read_frames
    from convformer.data.formats.dicom.headers import get_dicom_stem
    from convformer.data.formats.dicom.series import assemble_stacks

    frames_by_directory: dict[Path, list[Frame]] = defaultdict(list)
    directory_names: dict[Path, str] = {}  # as typed, which may be the name of a link
    for path in files:
        directory = search.resolve_directory(path.parent)
        if path.parent.name not in ("", ".."):
            directory_names.setdefault(directory, path.parent.name)
        try:
            frames_by_directory[directory] += read_frames(path)
        except InputError as error:
            problems.append(str(error))
    stacks = assemble_stacks(frames_by_directory)
    scan_counts = Counter(stack.directory for stack in stacks)
    inputs = []
    for stack in stacks:
        name, location = directory_names.get(stack.directory, stack.directory.name), stack.directory
        if stack.is_self_contained:
            location = search.resolve_path(path := stack.files[0])
            if path in given_paths or scan_counts[stack.directory] > 1:
                name = get_dicom_stem(path)
        name = "_".join([name, *stack.qualifiers])
        inputs.append(Input(name, stack.files, stack.identifier, location, stack=stack))
    return inputs


def _merge_aliases(inputs: Iterable[Input]) -> list[Input]:
    """Keep one of the inputs that have the same files, and make every origin unique."""
    unique_inputs: dict[Hashable, Input] = {}
    for item in inputs:
        file_ids = tuple(map(_get_file_id, item.files))
        key = item.series, frozenset(file_ids) if item.stack else file_ids
        first = unique_inputs.setdefault(key, item)
        if item.origin < first.origin:  # hard links: independent of the order of the paths
            unique_inputs[key] = replace(first, location=item.location)
    origin_counts = Counter(item.origin for item in unique_inputs.values())
    return [
        item if origin_counts[item.origin] == 1 else _qualify_origin(item)
        for item in unique_inputs.values()
    ]


def _qualify_origin(item: Input) -> Input:
    """Distinguish series with one UID, or scans whose first channels link to one file."""
    if item.stack:
        return replace(item, series=f"{item.series} {min(path.name for path in item.files)}")
    return replace(item, location=item.files[0].parent.resolve() / item.name)


def _get_file_id(path: Path) -> Hashable:
    """Return a value that is equal for all paths of one file, including hard links."""
    status = path.stat() if path.exists() else None
    return (status.st_dev, status.st_ino) if status and status.st_ino else path.absolute()
