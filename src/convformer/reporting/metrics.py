"""The metrics that tables can show: their labels, units and definitions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from convformer.errors import InputError, suggest_nearest
from convformer.reporting.statistics import compute_thresholded_jaccard
from convformer.runs.scores import SURFACE_DICE_TOLERANCE, Score


@dataclass(frozen=True)
class Metric:
    """A function of a score row.

    Attributes:
        label: The column name, without the unit.
        get_value: Returns the metric of one score row.
        definition: The note below each table that shows the metric.
        is_fraction: Whether values are in 0–1 and shown in percent. Otherwise lower is better.
        has_distance_unit: Whether values are in `Score.unit`.
        needs_extended_scores: Whether the score files of version 0.1.0 lack the metric.
    """

    label: str
    get_value: Callable[[Score], float]
    definition: str
    is_fraction: bool = False
    has_distance_unit: bool = False
    needs_extended_scores: bool = False

    def format_column(self, distance_unit: str) -> str:
        """Return the label, followed by `distance_unit` if that is the metric's unit."""
        return f"{self.label} {distance_unit}".strip() if self.has_distance_unit else self.label


def _define_distance(field_name: str, definition: str) -> Metric:
    return Metric(field_name.upper(), attrgetter(field_name), definition, has_distance_unit=True)


def _define_extended_fraction(field_name: str, label: str, definition: str) -> Metric:
    get_value = attrgetter(field_name)
    return Metric(label, get_value, definition, is_fraction=True, needs_extended_scores=True)


DICE = Metric("Dice", attrgetter("dice"), "Dice is in percent.", is_fraction=True)
METRICS = {
    "dice": DICE,
    "thresholded_jaccard": Metric(
        "Thresholded Jaccard",
        compute_thresholded_jaccard,
        "The thresholded Jaccard index is in percent, and is 0 for a case below 65.",
        is_fraction=True,
    ),
    "hd": _define_distance("hd", "HD is the true Hausdorff distance between the surfaces."),
    "hd95": _define_distance(
        "hd95",
        "HD95 is the 95th percentile of the surface distances of both directions pooled, as in "
        "MedPy.",
    ),
    "assd": _define_distance("assd", "ASSD is the average symmetric surface distance."),
    "hd_row": Metric(
        "hd_row",
        attrgetter("hd_row"),
        "hd_row is the paper's HD: unequal pixels between image rows, on the model's grid.",
    ),
    "surface_dice": _define_extended_fraction(
        "surface_dice",
        "Surface Dice",
        f"Surface Dice is the percentage of both surfaces within {SURFACE_DICE_TOLERANCE:g} mm of "
        "the other, or as many px without a voxel size.",
    ),
    "sensitivity": _define_extended_fraction(
        "sensitivity", "Sensitivity", "Sensitivity is TP / (TP + FN) over voxels, in percent."
    ),
    "precision": _define_extended_fraction(
        "precision", "Precision", "Precision is TP / (TP + FP) over voxels, in percent."
    ),
}


def select_metrics(names: Sequence[str]) -> list[Metric]:
    """Return the metrics with these keys of `METRICS`, in order and without repetitions.

    Raises:
        InputError: If a name is unknown.
    """
    for name in names:
        if name.lower() not in METRICS:
            raise InputError(
                f"--metrics: there is no metric {name!r}.{suggest_nearest(name, METRICS)} "
                f"Choose from {', '.join(METRICS)}."
            )
    return list(dict.fromkeys(METRICS[name.lower()] for name in names))
