"""`scores.csv`: one row for each test case and foreground class, the source of every table."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, TypeAdapter, ValidationError
from tabulate import tabulate

from convformer.errors import InputError, summarize_exception
from convformer.runtime.files import read_csv, write_csv

METRIC_NAMES = ("dice", "hd", "hd95", "assd", "hd_row")
SURFACE_DICE_TOLERANCE = 2.0  # in the row's `unit`

_MetricValue = Annotated[float, BeforeValidator(lambda cell: math.nan if cell == "" else cell)]


class Score(NamedTuple):
    """The metrics of one class in one case. An undefined metric is NaN, stored as an empty cell.

    Attributes:
        case: The case's name.
        patient: The patient's name.
        label: The class's value in mask files.
        class_name: The class's name, stored in the column `class`.
        dice: The Dice coefficient, in 0–1.
        hd: The Hausdorff distance.
        hd95: The 95th percentile of the surface distances.
        assd: The average symmetric surface distance.
        unit: The unit of the three distances: "mm", or "px" of a 256×256 grid.
        hd_row: The "HD" of the authors' release, in pixels of the model's input grid.
        empty: Which mask is empty: "prediction", "truth", "both", or "" for neither.
        surface_dice: The fraction of both surfaces within `SURFACE_DICE_TOLERANCE` of the other.
        sensitivity: The fraction of the true region that was predicted.
        precision: The fraction of the predicted region that is true.
        volume: The predicted volume: in ml if `unit` is "mm", else in pixels of the scan's grid.
        true_volume: The true volume, in the same unit.
    """

    case: str
    patient: str
    label: int
    class_name: str
    dice: _MetricValue
    hd: _MetricValue
    hd95: _MetricValue
    assd: _MetricValue
    unit: str
    hd_row: _MetricValue
    empty: str
    # Files of version 0.1.0 lack these columns.
    surface_dice: _MetricValue = math.nan
    sensitivity: _MetricValue = math.nan
    precision: _MetricValue = math.nan
    volume: _MetricValue = math.nan
    true_volume: _MetricValue = math.nan


SCORE_COLUMNS = ["class" if field == "class_name" else field for field in Score._fields]
_SCORE_ADAPTER = TypeAdapter(Score)


def write_scores(path: Path, scores: Iterable[Score]) -> None:
    """Write score rows as CSV, atomically."""
    write_csv(path, [SCORE_COLUMNS, *scores])


def read_scores(path: Path) -> list[Score]:
    """Read a file written by `write_scores`. Additional columns are ignored.

    Raises:
        InputError: If the file is unreadable, lacks a column or has an invalid value.
    """
    try:
        rows = (Score._field_defaults | row for row in read_csv(path))
        return [
            _SCORE_ADAPTER.validate_python([row[column] for column in SCORE_COLUMNS])
            for row in rows
        ]
    except KeyError as error:
        cause = f"no column {error}"
    except ValidationError as error:
        first_error = error.errors()[0]
        column = SCORE_COLUMNS[int(first_error["loc"][0])]
        cause = f"{column}={first_error['input']!r}: {first_error['msg']}"
    except (OSError, ValueError) as error:
        cause = summarize_exception(error)
    raise InputError(f"{path} cannot be read ({cause}). Score the run again.")


def compute_defined_mean(values: Iterable[float]) -> float:
    """Compute the mean of the values that are not NaN, or NaN if there are none."""
    defined_values = [value for value in values if not math.isnan(value)]
    return fmean(defined_values) if defined_values else math.nan


def format_class_table(scores: Sequence[Score]) -> str:
    """Format each class's mean over cases, and the mean over classes, as a plain-text table."""
    scores_by_class: dict[str, list[Score]] = {}
    for score in scores:
        scores_by_class.setdefault(score.class_name, []).append(score)
    means_by_class = {
        class_name: [
            compute_defined_mean(getattr(score, metric) for score in class_scores)
            for metric in METRIC_NAMES
        ]
        for class_name, class_scores in scores_by_class.items()
    }
    overall_means = list(map(compute_defined_mean, zip(*means_by_class.values(), strict=True)))

    unit = "/".join(sorted({score.unit for score in scores}))
    distance_headers = [f"{name} {unit}" for name in ("HD", "HD95", "ASSD")]
    header = ["class", "Dice %", *distance_headers, "hd_row", "one empty", "both empty"]
    rows = [
        header,  # as an ordinary row, because tabulate would add padding to `headers`
        *(
            _format_row(name, means, scores_by_class[name])
            for name, means in means_by_class.items()
        ),
        _format_row("mean", overall_means, scores),
    ]
    alignments = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(rows, tablefmt="plain", colalign=alignments, disable_numparse=True)


def _format_row(name: str, metric_means: Sequence[float], scores: Sequence[Score]) -> list[str]:
    dice, *distances = metric_means
    cells = ("-" if math.isnan(value) else f"{value:.2f}" for value in (100 * dice, *distances))
    both_empty_count = sum(score.empty == "both" for score in scores)
    one_empty_count = sum(bool(score.empty) for score in scores) - both_empty_count
    return [name, *cells, str(one_empty_count), str(both_empty_count)]
