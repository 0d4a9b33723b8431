"""The hidden record of which files in a directory were generated, and with which contents."""

from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter

from convformer.runtime.files import append_json_line, read_json, read_json_lines, write_json_lines

STATE_DIRECTORY_NAME = ".convformer"
# The files of `predict`, which version 0.1.0 wrote without a manifest.
SOURCES_FILE_NAME = "sources.json"
VOLUMES_FILE_NAME = "volumes.csv"
OVERLAY_NAME_FORMAT = "overlays/{}.png"
PROBABILITIES_NAME_FORMAT = "probabilities/{}.npz"


def _check_relative_name(name: str) -> str:
    if PurePath(name).anchor or ".." in PurePath(name).parts:
        raise ValueError(f"{name} is outside the output directory")
    return name


# The files that were written together: the SHA-256 digests that each may have, by relative POSIX
# path. A file of version 0.1.0, which recorded none, has an empty list.
FileGroup = dict[Annotated[str, AfterValidator(_check_relative_name)], list[str]]
_GROUP_ADAPTER: TypeAdapter[FileGroup] = TypeAdapter(FileGroup)


class Manifest:
    """An append-only log of file groups. A group supersedes those with which it shares a file.

    Invalid lines are skipped, so the files that they listed count as the user's.

    Args:
        directory: The output directory. It need not exist.

    Attributes:
        groups_by_name: The current group of each file.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / STATE_DIRECTORY_NAME / "manifest.jsonl"
        self.groups_by_name: dict[str, FileGroup] = {}
        for group in read_json_lines(self._path, _GROUP_ADAPTER.validate_python):
            self._apply_group(group)
        if SOURCES_FILE_NAME not in self.groups_by_name:
            for names in _list_legacy_groups(directory):
                if self.groups_by_name.keys().isdisjoint(names):
                    self._apply_group({name: [] for name in names if (directory / name).exists()})

    def get_digests(self, name: str) -> list[str] | None:
        """Return the digests that the file had when generated, or None if it is not listed."""
        return self.groups_by_name.get(name, {}).get(name)

    def is_unverified(self, name: str) -> bool:
        """Whether the file exists and is listed without digests, so that edits are undetectable."""
        return self.get_digests(name) == [] and (self._directory / name).is_file()

    def merge_groups(self, names: Iterable[str]) -> FileGroup:
        """Return the union of the groups that contain any of `names`."""
        merged: FileGroup = {}
        for name in names:
            if name not in merged:
                merged |= self.groups_by_name.get(name, {})
        return merged

    def append_group(self, group: FileGroup) -> None:
        """Store a group, in time proportional to its size."""
        append_json_line(self._path, group)
        self._apply_group(group)

    def compact_log(self) -> None:
        """Rewrite the log without its superseded and invalid lines."""
        groups = {id(group): group for group in self.groups_by_name.values()}
        write_json_lines(self._path, groups.values())

    def _apply_group(self, group: FileGroup) -> None:
        for name in self.merge_groups(group):
            del self.groups_by_name[name]
        self.groups_by_name |= dict.fromkeys(group, group)


def list_mask_files(name: str) -> list[str]:
    """List the masks that `predict` may write for the output name `name`, in any format."""
    return [f"{name}{suffix}" for suffix in (".nii.gz", ".png", ".dcm")]


def list_prediction_files(name: str) -> list[str]:
    """List every file that `predict` may write for the output name `name`."""
    name_formats = OVERLAY_NAME_FORMAT, PROBABILITIES_NAME_FORMAT
    return [*list_mask_files(name), *(name_format.format(name) for name_format in name_formats)]


def _list_legacy_groups(directory: Path) -> list[list[str]]:
    """List the files that `predict` of version 0.1.0 may have written, from its `sources.json`."""
    if not ((directory / VOLUMES_FILE_NAME).exists() or (directory / "overlays").exists()):
        return []
    try:
        origins_by_name = read_json(directory / SOURCES_FILE_NAME)
        if not all(Path(origin).is_absolute() for origin in origins_by_name.values()):
            return []
        groups = [list_prediction_files(_check_relative_name(name)) for name in origins_by_name]
    except (OSError, ValueError, AttributeError, TypeError):  # absent, or another program's file
        return []
    return [[SOURCES_FILE_NAME], [VOLUMES_FILE_NAME], *groups]
