"""`convformer evaluate`: score a run or an ensemble on a split of its own or another data set."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from convformer.data.prepare import PreparedDataset
from convformer.errors import InputError
from convformer.evaluation.scoring import evaluate_cases
from convformer.inference.predictor import load
from convformer.runs.dataset import load_other_dataset, load_run_dataset
from convformer.runs.directory import Run
from convformer.runs.provenance import apply_seen_splits
from convformer.runs.record import DataRecord, format_current_time
from convformer.runs.scores import format_class_table, write_scores
from convformer.runtime.devices import reuse_freed_memory
from convformer.runtime.outputs import stage_outputs

log = logging.getLogger(__name__)


def run_command(arguments: argparse.Namespace) -> None:
    """Write masks and `scores.csv` into the output directory, and print the class means.

    The test scores of an ensemble, or under `--name`, also get a `run.json`, which reports read.
    """
    runs = [Run(path.parent if path.is_file() else path) for path in arguments.runs]
    _check_arguments(arguments, runs)
    split_name, root = arguments.split, arguments.root
    dataset = load_other_dataset(runs[0], root) if root else load_run_dataset(runs[0])
    if root or len(runs) > 1:
        dataset = apply_seen_splits(dataset, runs)
    cases = dataset.cases if split_name == "all" else dataset.get_split_cases(split_name)
    if not cases:
        raise InputError(_describe_empty_split(split_name, len(runs), bool(root)))
    if root and split_name == "test" and (seen_count := len(dataset.cases) - len(cases)):
        log.info("Excluding %d cases of training and validation patients.", seen_count)

    default_name = f"{split_name}_{dataset.fingerprint[:8]}"
    output = Run(arguments.out or runs[0].directory / "evaluations" / default_name)
    has_record = split_name == "test" and bool(len(runs) > 1 or arguments.name)
    planned_names = [output.scores_path.name, *[output.record_path.name] * has_record]
    reuse_freed_memory()
    predictor = load(*(run.best_path for run in runs), device=arguments.device)
    with stage_outputs(output.directory, planned_names) as staging_directory:
        staged = Run(staging_directory)
        scores = evaluate_cases(
            predictor.segment_scan,
            cases,
            predictor.classes,
            predictor.members[0].preprocessing,
            staged.predictions_directory,
        )
        write_scores(staged.scores_path, scores)
        if has_record:
            name = arguments.name or output.directory.resolve().name
            _write_record(staged, name, runs, dataset, root)
    print(f"Scores of {len(cases)} cases ({split_name}), in {output.scores_path}")
    print(format_class_table(scores))


def _check_arguments(arguments: argparse.Namespace, runs: Sequence[Run]) -> None:
    for path, run in zip(arguments.runs, runs, strict=True):
        if path.is_file() and path != run.best_path:
            raise InputError(f"{path} is not a run. Give a run's directory or its best.pt.")
        if run.require_record().external is not None:
            raise InputError(f"{run.directory} holds only scores. Give the trained runs.")
    if len({run.directory.resolve() for run in runs}) < len(runs):
        raise InputError("A run is given twice. Give each member of the ensemble once.")
    if len(runs) > 1 and not arguments.out:
        raise InputError("An ensemble needs a directory of its own. Add --out DIRECTORY.")
    if arguments.name and arguments.split != "test":
        raise InputError("--name labels test scores in reports. Drop it, or --split.")
    if arguments.out and (output := Run(arguments.out)).record_path.exists():
        record = output.read_record()
        if not (record and record.members):
            raise InputError(
                f"{output.directory} is a run directory, whose scores would be overwritten. "
                "Choose another --out."
            )


def _describe_empty_split(split_name: str, run_count: int, has_root: bool) -> str:
    if split_name != "test" or (run_count == 1 and not has_root):
        return f"The data set has no patients in the {split_name} split. Try --split all."
    if run_count == 1:
        return "The run was trained or selected on every patient under --root. Try --split all."
    return (
        "Each patient was used to train or select a member of the ensemble, so none can be tested. "
        "Train the members with a fixed test set, or give other patients with --root."
    )


def _write_record(
    output: Run, name: str, runs: Sequence[Run], dataset: PreparedDataset, root: Path | None
) -> None:
    """Describe the test set as the first member does if it is the same, so they share a table."""
    records = [run.require_record() for run in runs]
    first = records[0]
    is_same_test_set = (dataset.fingerprint, dataset.split.test) == (
        first.data.fingerprint,
        sorted(first.split["test"]),
    )
    scored_names = [case.name for case in dataset.get_split_cases("test")]
    output.update_record(
        status="finished",
        external=name,
        members=[record.settings for record in records],
        settings=first.settings,
        fold_role=first.fold_role,
        data=DataRecord.from_dataset(dataset, root or Path(str(first.data.root))),
        split=first.split if is_same_test_set else {"scored": scored_names},
        parameters=sum(record.parameters or 0 for record in records),
        flops=sum(record.flops or 0 for record in records),
        finished_at=format_current_time(),
    )
