"""`convformer check`: every problem in a data set, or its summary and a grid of overlays."""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from tabulate import tabulate

from convformer.cli.composition import compose_command
from convformer.config.derived import apply_plan
from convformer.config.schema import RunConfig
from convformer.data.overlay import draw_overlay, make_image_grid, save_png
from convformer.data.prepare import PreparedDataset, complete_config, prepare_dataset
from convformer.data.scan import format_shape
from convformer.data.splits import Split
from convformer.errors import DataErrors

OVERLAY_COUNT = 24
OVERLAY_COLUMN_COUNT = 6


def run_command(arguments: argparse.Namespace) -> None:
    """Check each distinct data set of the command line."""
    with compose_command(arguments) as composition:
        configs = [composed.request.config for composed in composition.runs]
    for config in {repr(config.dataset): config for config in configs}.values():
        try:
            config = complete_config(config)
            data = prepare_dataset(config)
        except DataErrors as error:
            raise DataErrors(error.problems, max_shown=None) from None
        name = f"{config.dataset.name}_{data.fingerprint[:8]}.png"
        path = Path(config.output_root, "checks", name)
        overlays = [draw_overlay(*pair) for pair in data.load_examples("train", OVERLAY_COUNT)]
        save_png(make_image_grid(overlays, OVERLAY_COLUMN_COUNT), path)
        print(f"{config.dataset.root}: no problems")
        rows = [*_summarize_dataset(data), ("overlays", str(path))]
        if config.derived:
            rows += [(key, json.dumps(value)) for key, value in config.get_plan().items()]
            rows.append(("training time", _estimate_training_time(config, data)))
        print(tabulate(rows, tablefmt="plain", disable_numparse=True))


def _estimate_training_time(config: RunConfig, data: PreparedDataset) -> str:
    from convformer.training.bench import run_benchmark

    slice_count, cache = len(data.list_slice_indices("train")), data.cache
    shapes = {
        "bench.channels": cache.preprocessing.channels,
        "bench.classes": len(cache.classes) + 1,
        "bench.slices": slice_count,
    }
    result = run_benchmark(apply_plan(config, shapes))
    step_count = config.trainer.epochs * config.trainer.count_epoch_steps(slice_count)
    minutes = math.ceil(step_count * result["train_step_s"] / 60)
    return f"{step_count:,} steps, about {minutes} min on {result['device']}, plus validation"


def _summarize_dataset(data: PreparedDataset) -> list[tuple[str, str]]:
    entries, preprocessing = data.cache.entries, data.cache.preprocessing
    rows = []
    for split_name, patients in zip(Split._fields, data.split, strict=True):
        cases = data.get_split_cases(split_name)
        slice_count = sum(entries[case.name].shape[0] for case in cases)
        rows.append(
            (split_name, f"{len(patients)} patients, {len(cases)} cases, {slice_count} slices")
        )
    for title, values in (
        ("shape", [entry.shape for entry in entries.values()]),
        ("spacing, mm", [entry.spacing_mm for entry in entries.values() if entry.spacing_mm]),
    ):
        if values:
            limits = (format_shape(reduce(values, 0).tolist()[::-1]) for reduce in (np.min, np.max))
            rows.append((title, " to ".join(limits)))
    channels = "RGB" if preprocessing.colour else f"{preprocessing.channels} channel(s)"
    rows.append(("model input", f"{preprocessing.describe_resampling()}, {channels}"))
    rows.append(("normalisation", preprocessing.describe_normalization()))
    voxel_counts = np.array([entry.voxel_counts for entry in entries.values()])
    for (label, name), counts in zip(data.cache.classes.items(), voxel_counts.T, strict=True):
        case_count = np.count_nonzero(counts)
        rows.append((f"label {label}", f"{name}: {counts.sum():,} voxels, in {case_count} cases"))
    return rows
