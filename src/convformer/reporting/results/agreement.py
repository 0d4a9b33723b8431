"""Clinical measurements from predicted and from true masks, and their agreement."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.runs.cardiac import compute_cardiac_measurements
from convformer.runs.scores import Score

LIMIT_FACTOR = 1.96  # Bland and Altman's limits contain 95% of normally distributed differences
_CARDIAC_LABELS = {
    "lv_ef_percent": "LV ejection fraction (%)",
    "rv_ef_percent": "RV ejection fraction (%)",
    "myocardial_mass_g": "Myocardial mass (g)",
}


class Agreement(NamedTuple):
    """The agreement of predicted with true values. An undefined statistic is NaN.

    Attributes:
        pair_count: The number of pairs in which both values are defined.
        correlation: Pearson's r.
        bias: The mean of predicted minus true.
        lower_limit: `bias` minus `LIMIT_FACTOR` standard deviations of the differences.
        upper_limit: `bias` plus the same margin.
        absolute_error: The mean absolute difference.
    """

    pair_count: int
    correlation: float
    bias: float
    lower_limit: float
    upper_limit: float
    absolute_error: float


def compute_agreement(pairs: np.ndarray) -> Agreement:
    """Compute the agreement of (predicted, true) pairs of shape (count, 2), ignoring NaN."""
    predicted, true = pairs[np.isfinite(pairs).all(1)].T
    differences = predicted - true
    if not differences.size:
        return Agreement(0, *[math.nan] * 5)
    has_variation = np.ptp(predicted) and np.ptp(true)
    correlation = float(np.corrcoef(predicted, true)[0, 1]) if has_variation else math.nan
    margin = LIMIT_FACTOR * float(differences.std(ddof=1)) if differences.size > 1 else math.nan
    bias, absolute_error = float(differences.mean()), float(np.abs(differences).mean())
    return Agreement(
        differences.size, correlation, bias, bias - margin, bias + margin, absolute_error
    )


def collect_measurements(study: Study, group: RunGroup) -> dict[str, list[np.ndarray]]:
    """Return each replicate's (predicted, true) pairs, of shape (count, 2), by measurement label.

    Data with cardiac phases gives each patient's ejection fractions and mass. Other data with a
    voxel size, and ICH in any format, gives each case's class volumes.
    """
    measurements: dict[str, list[np.ndarray]] = {}
    for scores in group.replicates if group.has_extended_scores else ():
        if group.phases:
            pairs = _collect_cardiac_pairs(scores, group.phases)
        else:
            pairs = _collect_volume_pairs(scores, includes_pixels=study.dataset_name == "ich")
        for label, values in pairs.items():
            measurements.setdefault(label, []).append(np.array(values))
    return measurements


def _collect_cardiac_pairs(
    scores: Sequence[Score], phases: dict[str, str]
) -> dict[str, list[tuple[float, float]]]:
    patient_pairs = compute_cardiac_measurements(scores, phases).values()
    return {
        label: [
            (getattr(predicted, name), getattr(true, name)) for predicted, true in patient_pairs
        ]
        for name, label in _CARDIAC_LABELS.items()
        if patient_pairs
    }


def _collect_volume_pairs(
    scores: Sequence[Score], includes_pixels: bool
) -> dict[str, list[tuple[float, float]]]:
    pairs: dict[str, list[tuple[float, float]]] = {}
    for score in scores:
        if score.unit == "mm" or includes_pixels:
            label = f"Volume of {score.class_name} ({'ml' if score.unit == 'mm' else 'voxels'})"
            pairs.setdefault(label, []).append((score.volume, score.true_volume))
    return pairs
