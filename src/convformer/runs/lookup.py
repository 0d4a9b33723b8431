"""Finding the directory of a run from its name and its data."""

from collections.abc import Mapping
from pathlib import Path

from convformer.errors import InputError
from convformer.runs.directory import Run
from convformer.runs.record import DataRecord, RunRecord
from convformer.runtime.files import compute_digest

SplitLists = Mapping[str, list[str]]


def find_started_run(
    output_root: Path, name: str, data: DataRecord, split: SplitLists
) -> Run | None:
    """The run of this name that was started on this data and split, under any `dataset.root`."""
    for run, record in _read_started_runs(output_root, name).items():
        if (record.data.fingerprint, record.split) == (data.fingerprint, split):
            return run
    return None


def select_run(output_root: Path, name: str, data: DataRecord, split: SplitLists) -> Run:
    """The started run of this name on this data, or else a directory for a new one.

    Other data under another path gets a directory of its own.

    Raises:
        InputError: If a run of this name has results from other data or another split under
            the same path.
    """
    if run := find_started_run(output_root, name, data, split):
        return run
    started_runs = _read_started_runs(output_root, name)
    for run, record in started_runs.items():
        if record.data.root == data.root:
            if not (run.best_path.exists() or run.scores_path.exists()):
                return run
            if record.data.fingerprint == data.fingerprint:
                raise InputError(
                    f"The run {run.directory} has these settings and this data, but other patients "
                    "in its splits. `convformer evaluate` still scores it. To train on the current "
                    "split, move that directory or set another output_root."
                )
            raise InputError(
                f"The data in {data.root} has changed since the run {run.directory} started. "
                "Restore the data, move or delete that directory, or set another output_root."
            )
    if Run(output_root / name) in started_runs:
        name += f"_{compute_digest([data.fingerprint, split])[:6]}"
    return Run(output_root / name)


def _read_started_runs(output_root: Path, name: str) -> dict[Run, RunRecord]:
    runs = map(Run, [output_root / name, *sorted(output_root.glob(f"{name}_*"))])
    return {run: record for run in runs if (record := run.read_record())}
