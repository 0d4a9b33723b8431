"""A table of runs for tuning. It shows no test score."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from tabulate import tabulate

from convformer.errors import InputError
from convformer.runs.differences import find_differing_settings
from convformer.runs.directory import Run
from convformer.runs.record import RunRecord
from convformer.runs.scores import compute_defined_mean, read_scores

_HEADER = ("run", "tag", "status", "validation Dice", "time", "date", "settings")
_MODEL_GRID_MARK = "*"


def format_run_list(runs: Sequence[Run], parent_directory: Path) -> str:
    """Format one row for each run, followed by a line for each file that is damaged.

    Args:
        runs: The runs, with any status.
        parent_directory: Runs are named by their path relative to it.
    """
    records: dict[Run, RunRecord] = {}
    cells: dict[Run, list[str]] = {}
    notes = []
    for run in runs:
        try:
            if record := run.read_record():
                cells[run], records[run] = _format_cells(run, record), record
            else:
                cells[run] = ["", "failed"]
        except (InputError, OSError) as error:
            cells[run] = ["", "unreadable"]
            notes.append(str(error))
    trained = {run: record for run, record in records.items() if record.external is None}
    for run, settings in zip(trained, _select_settings(list(trained.values())), strict=True):
        cells[run].append(" ".join(f"{k}={_format_value(v)}" for k, v in settings.items()))
    if any(cells[run][2].endswith(_MODEL_GRID_MARK) for run in records):
        notes.append(f"{_MODEL_GRID_MARK} The best epoch's, on the model's grid.")
    rows = [[os.path.relpath(run.directory, parent_directory), *cells[run]] for run in runs]
    padded_rows = [row + [""] * (len(_HEADER) - len(row)) for row in rows]
    table = tabulate([_HEADER, *padded_rows], tablefmt="plain", disable_numparse=True)
    return "\n".join([table, *notes])


def _format_cells(run: Run, record: RunRecord) -> list[str]:
    """The cells from the tag to the date."""
    dice = ""
    if run.validation_scores_path.exists():
        scores = sorted(read_scores(run.validation_scores_path), key=lambda score: score.label)
        by_class = groupby(scores, key=lambda score: score.label)
        class_means = [compute_defined_mean(score.dice for score in rows) for _, rows in by_class]
        dice = f"{100 * compute_defined_mean(class_means):.2f}"
    elif record.history and record.split.get("validation"):
        dice = f"{100 * max(epoch.dice for epoch in record.history):.2f}{_MODEL_GRID_MARK}"
    seconds = round(record.train_seconds or sum(epoch.seconds for epoch in record.history))
    duration = f"{seconds // 3600}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"
    modified = datetime.fromtimestamp(run.record_path.stat().st_mtime, UTC)
    date = record.finished_at or modified.isoformat()
    label = " ".join((record.tag or record.external or "").split())
    return [label, record.status, dice, duration if record.history else "", date[:10]]


def _select_settings(records: Sequence[RunRecord]) -> list[dict[str, Any]]:
    """The differing settings, except the defaults that a backbone's or a fix's name implies."""
    settings = [record.settings for record in records]
    selected = find_differing_settings(settings)
    for kind in ("backbone", "fix"):
        indices_by_component: dict[str, list[int]] = {}
        for index, values in enumerate(settings):
            component = [values.get(group, {}).get("name") for group in (kind, "scale")]
            indices_by_component.setdefault(repr(component), []).append(index)
        for indices in indices_by_component.values():
            peers = find_differing_settings([settings[index] for index in indices])
            for index, peer_differences in zip(indices, peers, strict=True):
                kept_keys = {f"{kind}.name", *peer_differences, *records[index].changes}
                selected[index] = {
                    key: value
                    for key, value in selected[index].items()
                    if key in kept_keys or not key.startswith(f"{kind}.")
                }
    renamed = ({k.removesuffix(".name"): v for k, v in values.items()} for values in selected)
    return [dict(sorted(values.items())) for values in renamed]


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
