"""`convformer bench`: one JSON line for each config."""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from convformer.cli.composition import compose_command
from convformer.data.prepare import complete_config


def run_command(arguments: argparse.Namespace) -> None:
    """Print the measurements of each config."""
    with compose_command(arguments) as composition:
        configs = [complete_config(composed.request.config) for composed in composition.runs]
    from convformer.training.bench import run_benchmark

    if len(configs) == 1:
        print(json.dumps(run_benchmark(configs[0])))
        return
    # One process for each config, because a process's peak memory never decreases.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for result in pool.map(run_benchmark, configs):
            print(json.dumps(result), flush=True)
