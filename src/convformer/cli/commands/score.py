"""`convformer score`: score another tool's masks with this project's metrics."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convformer.data.case import Case
from convformer.data.labels import Classes
from convformer.data.preprocess import Preprocessing
from convformer.errors import InputError
from convformer.evaluation.external_masks import find_ground_truth_cases, score_mask_directory
from convformer.evaluation.metrics import RASTER_GRID_SHAPE
from convformer.runs.cardiac import CardiacMeasurements, compute_cardiac_measurements
from convformer.runs.dataset import load_run_dataset
from convformer.runs.directory import Run
from convformer.runs.record import DataRecord
from convformer.runs.scores import compute_defined_mean, format_class_table, write_scores
from convformer.runtime.files import compute_digest, compute_file_digest, write_csv
from convformer.runtime.outputs import stage_outputs

CARDIAC_FILE_NAME = "cardiac.csv"

_Measurements = Mapping[str, tuple[CardiacMeasurements, CardiacMeasurements]]


@dataclass(frozen=True)
class _TestSet:
    """The cases to score, and the `RunRecord` fields that identify them in reports."""

    cases: list[Case]
    classes: Classes
    preprocessing: Preprocessing
    settings: dict[str, Any]
    data: DataRecord
    split: dict[str, list[str]]
    fold_role: str = "test"


def run_command(arguments: argparse.Namespace) -> None:
    """Write `scores.csv`, `run.json` and, for ACDC, `cardiac.csv`; print their summaries."""
    output = Run(arguments.out)
    _check_output_directory(output)
    if arguments.like:
        test_set = _load_run_test_set(Run(arguments.like))
    else:
        test_set = _load_ground_truth_test_set(arguments.truth)
    cases = test_set.cases
    phases = {case.name: case.phase for case in cases if case.phase}
    groups = {case.patient: case.group for case in cases if case.group}
    data = test_set.data.model_copy(
        update={"phases": test_set.data.phases | phases, "groups": test_set.data.groups | groups}
    )
    planned_names = [output.scores_path.name, output.record_path.name]
    with stage_outputs(output.directory, planned_names) as staging_directory:
        scores = score_mask_directory(
            arguments.pred,
            cases,
            test_set.classes,
            test_set.preprocessing,
            arguments.only_predicted,
        )
        scored_names = list(dict.fromkeys(score.case for score in scores))
        staged = Run(staging_directory)
        write_scores(staged.scores_path, scores)
        staged.update_record(
            status="finished",
            external=arguments.name or output.directory.resolve().name,
            settings=test_set.settings,
            data=data,
            # A subset is a different test set, which is reported in its own table.
            split={"scored": scored_names} if len(scored_names) < len(cases) else test_set.split,
            fold_role=test_set.fold_role,
        )
        if measurements := compute_cardiac_measurements(scores, phases):
            _write_cardiac_measurements(measurements, staging_directory / CARDIAC_FILE_NAME)
    print(f"Scores of {len(scored_names)} of {len(cases)} cases, in {output.scores_path}")
    print(format_class_table(scores))
    if measurements:
        _print_cardiac_errors(measurements, output.directory / CARDIAC_FILE_NAME)


def _check_output_directory(output: Run) -> None:
    """Raise `InputError` if the directory has the results of a run or of an ensemble."""
    record = output.read_record()
    is_external = record is not None and record.external is not None and not record.members
    if (output.record_path.exists() or output.scores_path.exists()) and not is_external:
        raise InputError(
            f"{output.directory} holds results that `convformer score` did not write, and they "
            "would be overwritten. Choose another --out."
        )


def _load_run_test_set(run: Run) -> _TestSet:
    dataset, record = load_run_dataset(run), run.require_record()
    return _TestSet(
        dataset.get_split_cases("test"),
        dataset.cache.classes,
        dataset.cache.preprocessing,
        record.settings,
        record.data,
        record.split,
        record.fold_role,
    )


def _load_ground_truth_test_set(directory: Path) -> _TestSet:
    cases, classes = find_ground_truth_cases(directory)
    data = DataRecord(
        fingerprint=compute_digest([compute_file_digest(case.masks[0]) for case in cases])[:16],
        classes=classes,
    )
    settings = {"dataset": {"name": directory.resolve().name}}
    return _TestSet(cases, classes, Preprocessing(RASTER_GRID_SHAPE[0]), settings, data, split={})


def _write_cardiac_measurements(measurements: _Measurements, path: Path) -> None:
    field_names = CardiacMeasurements._fields
    header = ["patient", *field_names, *(f"true_{name}" for name in field_names)]
    rows = [[patient, *predicted, *true] for patient, (predicted, true) in measurements.items()]
    write_csv(path, [header, *rows])


def _print_cardiac_errors(measurements: _Measurements, path: Path) -> None:
    print(f"\nErrors against the ground truth, over {len(measurements)} patients, in {path}")
    for index, name in enumerate(CardiacMeasurements._fields):
        errors = [predicted[index] - true[index] for predicted, true in measurements.values()]
        bias, absolute_error = compute_defined_mean(errors), compute_defined_mean(map(abs, errors))
        print(f"{name:18} bias {bias:+6.2f}  mean absolute error {absolute_error:5.2f}")
