"""The schema of `run.json`. Unknown keys are kept, so that no update loses what a file held."""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

if TYPE_CHECKING:  # reading a record does not need the image libraries
    from convformer.data.prepare import PreparedDataset

FORMAT_VERSION = 1


def format_current_time() -> str:
    """The value of `RunRecord.finished_at` for a run that ends now."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")


class EpochRecord(_Record):
    """One training epoch.

    Attributes:
        epoch: Counted from 1.
        loss: The mean training loss.
        dice: The mean of `class_dice`.
        class_dice: Validation Dice in 0–1 on the model's grid, by class name.
        step_s: Seconds per training step.
        seconds: The epoch's duration, including validation.
    """

    epoch: int
    loss: float
    dice: float
    class_dice: dict[str, float]
    step_s: float
    seconds: float


class DataRecord(_Record):
    """The data that a run used.

    Attributes:
        root: The absolute `dataset.root`; None for masks that were scored with `--truth`.
        fingerprint: A hash of the decoded images and masks.
        classes: Class names by label.
        preprocessing: The fields of `Preprocessing`.
        patients: The patient of each case whose name differs from its patient's.
        phases: "ED" or "ES" for each test or validation case that has a cardiac phase.
        groups: The diagnosis of each patient that has one.
    """

    root: str | None = None
    fingerprint: str
    classes: dict[int, str]
    preprocessing: dict[str, Any] | None = None
    patients: dict[str, str] = Field(default_factory=dict)
    phases: dict[str, str] = Field(default_factory=dict)
    groups: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def from_dataset(cls, data: "PreparedDataset", root: Path) -> Self:
        """Describe the data that was loaded from `root`."""
        scored_cases = data.get_split_cases("validation") + data.get_split_cases("test")
        return cls(
            root=str(root.resolve()),
            fingerprint=data.fingerprint,
            classes=data.cache.classes,
            preprocessing=asdict(data.cache.preprocessing),
            patients={case.name: case.patient for case in data.cases if case.name != case.patient},
            phases={case.name: case.phase for case in scored_cases if case.phase},
            groups={case.patient: case.group for case in data.cases if case.group},
        )

    def get_patient(self, case_name: str) -> str:
        """The patient of one of the run's cases."""
        return self.patients.get(case_name, case_name)


class RunRecord(_Record):
    """The contents of `run.json`.

    Attributes:
        format: The format version.
        status: The state after the latest attempt. "validated" is trained, with no test scores.
        error: The message of a failure.
        settings: The run's identity, as nested plain data from `runs.identity`.
        changes: The backbone's and the fix's non-default settings, by dotted key.
        plan: The values of the settings that are "auto" in `settings`, by dotted key.
        source_digests: A hash of the source code of a plugin backbone or fix, by kind.
        data: The data set.
        split: The patients of each split; or, under "scored", the only cases that were scored.
        external: The display name of another tool's masks, or of an ensemble; None for a
            trained run.
        members: The `settings` of each run of an ensemble.
        tag: The user's label for the run.
        fold_role: The split that `dataset.fold` selects: "validation" if the test set is fixed.
        versions: Library versions by name.
        git_commit: The checkout's commit, if there was a checkout.
        hardware: The device's description and the process count.
        parameters: The model's parameter count.
        flops: The FLOPs to predict one slice.
        execution: The fields of the latest `ExecutionPlan`.
        history: The saved epochs.
        best_epoch: The selected epoch, once training has ended.
        train_seconds: The total duration of the epochs.
        finished_at: The ISO 8601 time at which scoring ended.
    """

    format: int = FORMAT_VERSION
    status: Literal["running", "validated", "finished", "failed"]
    error: str | None = None
    settings: dict[str, Any]
    changes: dict[str, Any] = Field(default_factory=dict)
    plan: dict[str, Any] = Field(default_factory=dict)
    source_digests: dict[str, str] | None = None
    data: DataRecord
    split: dict[str, list[str]]
    external: str | None = None
    members: list[dict[str, Any]] = Field(default_factory=list)
    tag: str | None = None
    fold_role: Literal["test", "validation"] = "test"
    versions: dict[str, str] = Field(default_factory=dict)
    git_commit: str | None = None
    hardware: dict[str, Any] = Field(default_factory=dict)
    parameters: int | None = None
    flops: int | None = None
    execution: dict[str, Any] | None = None
    history: list[EpochRecord] = Field(default_factory=list)
    best_epoch: int | None = None
    train_seconds: float | None = None
    finished_at: str | None = None

    def get_split_names(self) -> dict[str, str]:
        """The key of `split` that lists each patient."""
        return {patient: name for name, patients in self.split.items() for patient in patients}
