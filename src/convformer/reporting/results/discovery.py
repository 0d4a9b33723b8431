"""Find run directories and read their results."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from convformer.errors import InputError
from convformer.reporting.options import SplitName
from convformer.runs.directory import Run
from convformer.runs.record import RunRecord
from convformer.runs.scores import Score, read_scores

Status = Literal["finished", "failed", "unfinished", "unreadable", "duplicate", "left out"]


@dataclass(frozen=True)
class RunStatus:
    """A run's row in the `runs` table.

    Attributes:
        run: The run.
        status: "left out" is a complete run that has no scores of the report's split.
        error_message: The cause of the status. Unless that is "left out", it can contain paths
            and case names.
        record: The run's record, if it is valid.
    """

    run: Run
    status: Status
    error_message: str = ""
    record: RunRecord | None = None


@dataclass(frozen=True, kw_only=True)
class RunResult(RunStatus):
    """A run with a valid record. `scores` is empty unless its status is "finished"."""

    record: RunRecord
    scores: list[Score] = field(default_factory=list)

    @property
    def seed(self) -> int:
        """The training seed; 0 for external masks and ensembles."""
        return int(self.record.settings["seed"]) if self.record.external is None else 0

    @property
    def fold(self) -> int | None:
        """The index of the cross-validation fold; None for a single split and for `fold=all`."""
        fold = self.record.settings["dataset"].get("fold")
        return fold if isinstance(fold, int) else None


def find_runs(root_directory: Path) -> list[Run]:
    """Return every directory under `root_directory` that has a `run.json`, sorted by path."""
    runs = []
    for directory, subdirectories, file_names in os.walk(root_directory, followlinks=True):
        run = Run(Path(directory))
        if run.record_path.name in file_names:
            runs.append(run)
            excluded_name = run.predictions_directory.name
            subdirectories[:] = [name for name in subdirectories if name != excluded_name]
    return sorted(runs, key=lambda run: run.directory)


def read_result(run: Run, split: SplitName = "test") -> RunResult:
    """Read a run's record and, if it has them, its scores of `split` and of no other split.

    An unreadable score file gives a result with the status "unreadable".

    Raises:
        InputError: If `run.json` is missing or damaged, or lacks a setting that reports need.
    """
    record = run.read_record()
    if record is None:
        raise InputError("run.json lacks 'settings'")
    _validate_settings(record)
    if reason := _explain_absent_scores(run, record, split):
        return RunResult(run, "left out", reason, record=record)
    if record.status == "failed":
        return RunResult(run, "failed", record.error or "", record=record)
    if record.status == "running":
        return RunResult(run, "unfinished", record.error or "", record=record)
    try:
        scores = read_scores(run.scores_path if split == "test" else run.validation_scores_path)
    except InputError as error:
        return RunResult(run, "unreadable", str(error), record=record)
    return RunResult(run, "finished", record=record, scores=scores)


def _explain_absent_scores(run: Run, record: RunRecord, split: SplitName) -> str | None:
    if split == "test":
        return "trained with score_test=false" if record.status == "validated" else None
    if record.external is not None or record.settings["dataset"].get("fold") == "all":
        return "no validation split"
    if record.status in ("validated", "finished") and not run.validation_scores_path.exists():
        return f"no {run.validation_scores_path.name}"
    return None


def _validate_settings(record: RunRecord) -> None:
    """`RunRecord` does not validate the nested keys of `settings`."""
    required_keys = ["dataset.name"]
    if record.external is None:
        required_keys += ["backbone.name", "fix.name", "seed"]
        if "scale" in record.settings:
            required_keys += ["scale.name", "recipe.name", "trainer.epochs"]
    for dotted_key in required_keys:
        value: Any = record.settings
        for key in dotted_key.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is None:
            raise InputError(f"run.json lacks 'settings.{dotted_key}'")
