"""Group runs by study and by model variant."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from convformer.errors import InputError
from convformer.reporting.options import ReportOptions, SplitName
from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.reporting.results.discovery import RunResult, RunStatus, read_result
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.identification import identify_variants
from convformer.reporting.results.labels import assign_dataset_labels
from convformer.reporting.results.selection import compare_with_baselines, select_rows
from convformer.reporting.results.study import Study
from convformer.reporting.results.variant import ModelVariant, get_display_index
from convformer.runs.directory import Run
from convformer.runs.record import RunRecord
from convformer.runtime.files import compute_digest

log = logging.getLogger(__name__)

# The keys of `dataset` that, with the data, decide which patients are in which fold.
_PARTITION_KEYS = ("folds", "split_seed", "split_file", "official_test", "patient_pattern")


def collect_studies(
    runs: Sequence[Run],
    options: ReportOptions | None = None,
    pseudonymizer: Pseudonymizer | None = None,
) -> tuple[list[Study], list[RunStatus]]:
    """Read the runs, group them into labelled studies, and compare each row with its baseline.

    Returns:
        The studies in table order, and every run's status, sorted by directory. A run that is
        left out, has an invalid record or duplicates another has a status but is in no row.

    Raises:
        InputError: If `options` names a row or a data set that does not exist.
    """
    options, pseudonymizer = options or ReportOptions(), pseudonymizer or Pseudonymizer()
    statuses = _read_statuses(runs, options.split)
    results = [status for status in statuses if isinstance(status, RunResult)]
    pseudonymizer.add_private_names({name for r in results for name in _list_names(r)})
    studies = _create_studies([r for r in results if r.status != "left out"], options.split)
    studies.sort(key=lambda study: get_display_index("dataset", study.dataset_name))
    duplicates = {
        status.run: status for study in studies for status in _create_groups(study, pseudonymizer)
    }
    assign_dataset_labels(studies, options.dataset_names, pseudonymizer)
    compare_with_baselines(studies, options.baseline)
    select_rows(studies, options.rows)
    statuses = [duplicates.get(status.run, status) for status in statuses]
    statuses.sort(key=lambda status: status.run.directory)
    return [study for study in studies if study.groups], statuses


def _read_statuses(runs: Sequence[Run], split: SplitName) -> list[RunStatus]:
    """Pause the garbage collector, which would traverse the earlier runs' rows again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return [_read_status(run, split) for run in runs]
    finally:
        if was_enabled:
            gc.enable()


def _read_status(run: Run, split: SplitName) -> RunStatus:
    try:
        result = read_result(run, split)
    except InputError as error:
        log.warning("Skipping %s: %s", run.directory, error)
        return RunStatus(run, "unreadable", str(error))
    if result.status == "unreadable" or (result.status == "left out" and split == "validation"):
        log.warning("Leaving out %s: %s", run.directory, result.error_message)
    return result


def _list_names(result: RunResult) -> Iterator[str]:
    """Yield the case and patient names of a run. With `score --truth`, only its scores have any."""
    yield from result.record.data.patients
    for names in result.record.split.values():
        yield from names
    if not result.record.split:
        yield from (name for score in result.scores for name in (score.case, score.patient))


def _create_studies(results: Sequence[RunResult], split: SplitName) -> list[Study]:
    """Put two runs into one study if they score the same cases, or are folds of one partition."""
    studies: dict[str, list[tuple[Study, dict[int | None, frozenset[str]]]]] = {}
    for result in results:
        record, cases = result.record, _find_scored_cases(result.record, split)
        dataset = record.settings["dataset"]
        shares_test_set = split == "test" and record.fold_role == "validation"
        pools_folds = not (result.fold is None or shares_test_set or "scored" in record.split)
        partition = [record.fold_role, *(dataset.get(key) or None for key in _PARTITION_KEYS)]
        design = partition if pools_folds else sorted(cases)
        key = compute_digest(
            [dataset["name"], record.data.fingerprint, record.data.classes, design]
        )
        fold = result.fold if pools_folds else None
        candidates = studies.setdefault(key, [])
        for study, cases_by_fold in candidates:
            if cases_by_fold.setdefault(fold, cases) == cases:
                study.results.append(result)
                break
        else:
            study = Study([result], split, pools_folds, shows_all_rows=split == "validation")
            candidates.append((study, {fold: cases}))
    return [study for candidates in studies.values() for study, _ in candidates]


def _find_scored_cases(record: RunRecord, split: SplitName) -> frozenset[str]:
    """Return the names of the split's patients and of their cases."""
    patients = frozenset(record.split.get("scored", record.split.get(split, [])))
    return patients | {case for case, name in record.data.patients.items() if name in patients}


def _create_groups(study: Study, pseudonymizer: Pseudonymizer) -> list[RunStatus]:
    """Set `study.groups`, and return the statuses of the runs that repeat another run."""
    results_by_variant: dict[ModelVariant, dict[tuple[int, int | None], RunResult]] = {}
    duplicates = []
    pairs = zip(study.results, identify_variants(study, pseudonymizer), strict=True)
    for result, variant in sorted(pairs, key=lambda pair: not pair[0].scores):
        fold = None if variant.is_external and not study.pools_folds else result.fold
        first = results_by_variant.setdefault(variant, {}).setdefault((result.seed, fold), result)
        if first is not result and first.scores:
            message = f"repeats {first.run.directory.name}"
            duplicates.append(RunStatus(result.run, "duplicate", message, result.record))
    for variant in sorted(results_by_variant, key=lambda variant: variant.sort_key):
        results = list(results_by_variant[variant].values())
        tags = sorted({result.record.tag for result in results if result.record.tag})
        tagged_variant = replace(variant, tags=tuple(map(pseudonymizer.filter_label, tags)))
        study.groups[tagged_variant] = RunGroup(tagged_variant, results, study.pools_folds)
    return duplicates
