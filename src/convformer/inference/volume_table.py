"""`volumes.csv`, which is derived from a hidden log so that it never contradicts the masks."""

import csv
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from convformer.data.formats.loading import open_file
from convformer.data.labels import Classes
from convformer.data.scan import Source
from convformer.runtime.files import (
    append_json_line,
    compute_file_digest,
    read_csv,
    read_json_lines,
    write_csv,
    write_json_lines,
)
from convformer.runtime.manifest import VOLUMES_FILE_NAME, list_mask_files
from convformer.runtime.outputs import OutputDirectory

VOLUME_COLUMNS = ("case", "frame", "label", "class", "voxels", "volume_ml")

VolumeRows = list[list[Any]]


class _Entry(BaseModel):
    """One case's rows, and the digests of the mask files that they describe, by file name."""

    name: str
    digests: dict[str, str]
    rows: VolumeRows


class VolumeTable:
    """The volumes of the masks in an output directory.

    Rows are logged before their masks are published, and are listed only while the masks have the
    logged digests. A killed process therefore loses no rows, and an edited mask has none.

    Args:
        output: The output directory.

    Raises:
        InputError: If `volumes.csv` exists and was edited or not written by `predict`.
    """

    def __init__(self, output: OutputDirectory) -> None:
        self._output, self._log_path = output, output.state_directory / "volumes.jsonl"
        if output.manifest.is_unverified(VOLUMES_FILE_NAME):
            self._import_legacy_table()
        output.check_replaceable([VOLUMES_FILE_NAME])

    def append_rows(self, name: str, rows: VolumeRows, mask_directory: Path) -> None:
        """Log the rows of the masks that are called `name` in `mask_directory`."""
        entry = _Entry(name=name, digests=_compute_mask_digests(mask_directory, name), rows=rows)
        append_json_line(self._log_path, entry.model_dump())

    def write_table(self, excluded_names: Collection[str] = ()) -> None:
        """Write the rows of every unedited mask, sorted by case, except `excluded_names`.

        Raises:
            InputError: If `volumes.csv` was edited.
        """
        entries = {}
        for entry in read_json_lines(self._log_path, _Entry.model_validate):
            digests = _compute_mask_digests(self._output.path, entry.name)
            if digests and digests.items() <= entry.digests.items():
                entries[entry.name] = entry
        write_json_lines(self._log_path, (entry.model_dump() for entry in entries.values()))
        names = sorted(name for name in entries if name not in excluded_names)
        rows = [row for name in names for row in entries[name].rows]
        staging_directory = self._output.create_staging_directory()
        write_csv(staging_directory / VOLUMES_FILE_NAME, [VOLUME_COLUMNS, *rows])
        self._output.publish_files(staging_directory)

    def _import_legacy_table(self) -> None:
        """Adopt a table of version 0.1.0 if it is formatted exactly as `predict` formats it."""
        path = self._output.path / VOLUMES_FILE_NAME
        try:
            rows = [[row[column] for column in VOLUME_COLUMNS] for row in read_csv(path)]
        except (KeyError, ValueError, csv.Error):
            return
        rewritten_path = self._output.create_staging_directory() / VOLUMES_FILE_NAME
        write_csv(rewritten_path, [VOLUME_COLUMNS, *rows])
        if rewritten_path.read_bytes() != path.read_bytes():
            return
        rows_by_name = defaultdict(list)
        for row in rows:
            rows_by_name[row[0]].append(row)
        for name, case_rows in rows_by_name.items():
            if _agrees_with_mask(case_rows, self._output.path, name):
                self.append_rows(name, case_rows, self._output.path)
        self._output.adopt_file(VOLUMES_FILE_NAME)


def compute_volume_rows(
    name: str, source: Source, masks: Sequence[np.ndarray], classes: Classes
) -> VolumeRows:
    """Measure each class in each frame's class indices, as rows of `VOLUME_COLUMNS`."""
    rows = []
    for frame_number, mask in enumerate(masks, 1):
        for class_index, (label, class_name) in enumerate(classes.items(), 1):
            region = mask == class_index
            voxel_count, volume_ml = int(np.count_nonzero(region)), source.compute_volume_ml(region)
            rows.append([name, frame_number, label, class_name, voxel_count, volume_ml])
    return rows


def _compute_mask_digests(directory: Path, name: str) -> dict[str, str]:
    paths = (directory / file_name for file_name in list_mask_files(name))
    return {path.name: compute_file_digest(path) for path in paths if path.is_file()}


def _agrees_with_mask(rows: VolumeRows, directory: Path, name: str) -> bool:
    """Whether the rows' voxel counts are those of the NIfTI or PNG mask, if there is one."""
    paths = [directory / file_name for file_name in list_mask_files(name)]
    try:
        sources = [
            open_file(path, as_mask=True)
            for path in paths
            if path.suffix != ".dcm" and path.exists()
        ]
        return all(
            np.count_nonzero(source.frames[int(frame) - 1].pixels == int(label)) == int(voxel_count)
            for source in sources
            for _, frame, label, _, voxel_count, _ in rows
        )
    except (ValueError, IndexError):
        return False
