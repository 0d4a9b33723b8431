"""`convformer train`: one run, or a sweep."""

import argparse
import logging

from convformer.cli.composition import compose_command
from convformer.errors import InputError
from convformer.runs.scores import format_class_table, read_scores
from convformer.runtime.environment import get_rank, get_world_size
from convformer.training.job import Job, plan_jobs

log = logging.getLogger(__name__)


def run_command(arguments: argparse.Namespace) -> int:
    """Train what is not complete, print the scores, and return the exit status."""
    with compose_command(arguments) as composition:
        if composition.is_sweep and get_world_size() > 1:
            raise InputError("torchrun trains one run. Without it, a sweep gives each GPU a run.")
        jobs = plan_jobs([composed.request for composed in composition.runs])
        if composition.is_sweep:
            from convformer.cli.sweep import run_sweep

            return run_sweep(composition, jobs)
    (job,) = jobs
    if get_world_size() == 1 and job.is_complete():
        log.info("Already %s, so skipped.", job.run.require_record().status)
        job.run.last_path.unlink(missing_ok=True)
    else:
        from convformer.training.runner import run_job

        run_job(job)
    if get_rank() == 0:
        job.update_tag()
        print(_format_result(job))
    return 0


def _format_result(job: Job) -> str:
    run, record = job.run, job.run.require_record()
    is_selected = record.split["validation"] and not job.config.dataset.patches
    selection = "the best on validation" if is_selected else "the last"
    subject = f"epoch {record.best_epoch}, {selection}, in {run.directory}"
    if job.config.score_test:
        return f"Test scores of {subject}\n{format_class_table(read_scores(run.scores_path))}"
    if run.validation_scores_path.exists():
        table = format_class_table(read_scores(run.validation_scores_path))
        return f"Validation scores of {subject}\n{table}"
    if record.split["validation"]:
        return f"`convformer evaluate --split validation` scores {subject}"
    return f"Kept {subject}"
