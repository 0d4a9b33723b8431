"""`convformer runs`: list the runs under a directory."""

import argparse

from convformer.errors import InputError
from convformer.reporting.results.discovery import find_runs
from convformer.runs.listing import format_run_list


def run_command(arguments: argparse.Namespace) -> None:
    """Print each run's tag, status, validation Dice, time, date and differing settings."""
    runs = find_runs(arguments.directory)
    if not runs:
        raise InputError(f"There are no runs under {arguments.directory}. Give their output_root.")
    print(format_run_list(runs, arguments.directory))
