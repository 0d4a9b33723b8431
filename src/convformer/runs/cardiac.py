"""Ejection fractions and myocardial mass, from the volumes in score rows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from convformer.errors import DataErrors
from convformer.runs.scores import Score

MYOCARDIUM_DENSITY_G_PER_ML = 1.05

_Volumes = dict[tuple[str, str], float]  # in ml, by phase and class name
_REQUIRED_KEYS = (("ED", "LV"), ("ES", "LV"), ("ED", "RV"), ("ES", "RV"), ("ED", "MYO"))


class CardiacMeasurements(NamedTuple):
    """One patient's measurements. The field names are columns of `cardiac.csv`.

    The mass is measured at end-diastole. The ejection fraction of a ventricle that is empty at
    end-diastole is NaN.
    """

    lv_ef_percent: float
    rv_ef_percent: float
    myocardial_mass_g: float


def compute_cardiac_measurements(
    scores: Iterable[Score], phases: Mapping[str, str]
) -> dict[str, tuple[CardiacMeasurements, CardiacMeasurements]]:
    """Compute the (predicted, true) measurements of each patient.

    Args:
        scores: One run's rows. A patient is omitted unless they give its volumes in ml for the
            classes "LV", "RV" and "MYO" in both phases.
        phases: "ED" or "ES" by case name.

    Raises:
        InputError: If a true ejection fraction is negative, or is 100% for the left ventricle.
    """
    predicted_volumes: dict[str, _Volumes] = defaultdict(dict)
    true_volumes: dict[str, _Volumes] = defaultdict(dict)
    for score in scores:
        if score.case in phases and score.unit == "mm" and not math.isnan(score.true_volume):
            key = phases[score.case], score.class_name
            predicted_volumes[score.patient][key] = score.volume
            true_volumes[score.patient][key] = score.true_volume
    patients = [
        patient
        for patient, volumes in true_volumes.items()
        if all(key in volumes for key in _REQUIRED_KEYS)
    ]
    problems = (_describe_impossible_volumes(name, true_volumes[name]) for name in patients)
    if error_messages := list(filter(None, problems)):
        raise DataErrors(error_messages, max_shown=None)
    return {
        patient: (_measure_heart(predicted_volumes[patient]), _measure_heart(true_volumes[patient]))
        for patient in patients
    }


def _measure_heart(volumes: _Volumes) -> CardiacMeasurements:
    lv_ef_percent, rv_ef_percent = (
        100 * (1 - volumes["ES", name] / volumes["ED", name]) if volumes["ED", name] else math.nan
        for name in ("LV", "RV")
    )
    mass_g = volumes["ED", "MYO"] * MYOCARDIUM_DENSITY_G_PER_ML
    return CardiacMeasurements(lv_ef_percent, rv_ef_percent, mass_g)


def _describe_impossible_volumes(patient: str, volumes: _Volumes) -> str | None:
    for name in ("LV", "RV"):
        ed_volume_ml, es_volume_ml = volumes["ED", name], volumes["ES", name]
        if es_volume_ml > ed_volume_ml or (name == "LV" and es_volume_ml == 0 < ed_volume_ml):
            return (
                f"The ground truth of {patient} has an impossible {name} ejection fraction: "
                f"{ed_volume_ml:.4g} ml at ED and {es_volume_ml:.4g} ml at ES. Check its masks, "
                "and that ED and ES are not swapped in its Info.cfg or its file names."
            )
    return None
