"""A sweep: it runs the unfinished jobs, continues after failures, and prints the tables."""

import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from convformer.cli.composition import Composition
from convformer.cli.launchers import launch_locally, launch_with_hydra
from convformer.reporting.report import write_tables
from convformer.reporting.tables.rendering import format_markdown
from convformer.runs.directory import Run
from convformer.runs.listing import format_run_list
from convformer.training.job import Job

log = logging.getLogger(__name__)


def run_sweep(composition: Composition, jobs: Sequence[Job]) -> int:
    """Run the jobs of `composition.runs`, and return the exit status."""
    # If `score_test` is swept, the job that scores the test split covers the other.
    pairs = sorted(zip(jobs, composition.runs, strict=True), key=lambda p: p[0].config.score_test)
    jobs_by_run = {job.run: (job, composed.overrides) for job, composed in pairs}
    pending = [(job, overrides) for job, overrides in jobs_by_run.values() if not job.is_complete()]
    _check_initial_weights([job for job, _ in pending])
    run_count = len(jobs_by_run)
    log.info("%d runs: %d finished, %d to do", run_count, run_count - len(pending), len(pending))
    errors = {}
    if pending and composition.hydra_config.hydra.launcher._target_.endswith("BasicLauncher"):
        errors = launch_locally([job for job, _ in pending])
    elif pending:
        launch_with_hydra(composition.hydra_config, [overrides for _, overrides in pending])

    failed_runs = []
    for job, _ in jobs_by_run.values():
        if job.is_complete():
            job.update_tag()
        else:
            failed_runs.append(job.run)
    output_root = Path(jobs[0].config.output_root)
    if all(job.config.score_test for job, _ in jobs_by_run.values()):
        _print_tables(composition, list(jobs_by_run), output_root)
    else:
        print(format_run_list(list(jobs_by_run), output_root))
    for run in failed_runs:
        record = run.read_record()
        reason = errors.get(run) or (record and record.error) or "it did not finish"
        print(f"failed: {run.directory}: {reason}", file=sys.stderr)
    if failed_runs:
        print(
            f"error: {len(failed_runs)} of {run_count} runs failed. The same command retries them.",
            file=sys.stderr,
        )
    return int(bool(failed_runs))


def _check_initial_weights(jobs: Sequence[Job]) -> None:
    """Raise `InputError` before any job starts if one would test on what `init_from` has seen."""
    for job in jobs:
        if job.config.init_from:
            from convformer.runs.provenance import collect_seen_images  # imports torch

            collect_seen_images(job.data, job.config.init_from, Path(job.config.output_root))


def _print_tables(composition: Composition, runs: list[Run], output_root: Path) -> None:
    overrides = (override for composed in composition.runs for override in composed.overrides)
    matches = (re.fullmatch(r"experiment=([\w-]+)", override) for override in overrides)
    experiments = list(dict.fromkeys(match[1] for match in matches if match))
    output_directory = output_root / "tables" / ("_".join(experiments) or "sweep")
    tables = write_tables([run for run in runs if run.read_record()], output_directory)
    kinds = [kind for kind in experiments if kind in tables] or [
        kind for kind in ("table1", "table2", "controls") if kind in tables
    ]
    print(format_markdown([table for kind in kinds for table in tables[kind]]))
    print(f"Tables: {output_directory}")
