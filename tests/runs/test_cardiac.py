import math

import pytest

from convformer.errors import InputError
from convformer.runs.cardiac import compute_cardiac_measurements
from convformer.runs.scores import Score

PHASES = {"first": "ED", "second": "ES"}


def create_scores(ed_volumes, es_volumes):
    """Rows whose predicted volumes are 10 ml above the true (RV, MYO, LV) volumes."""
    return [
        Score(case, "p1", 1, name, 1, 0, 0, 0, "mm", 0, "", volume=volume + 10, true_volume=volume)
        for case, volumes in zip(PHASES, (ed_volumes, es_volumes), strict=True)
        for name, volume in zip(("RV", "MYO", "LV"), volumes, strict=True)
    ]


def test_measurements_match_known_values():
    scores = create_scores((90, 100, 190), (45, 120, 19))
    predicted, true = compute_cardiac_measurements(scores, PHASES)["p1"]
    assert true == pytest.approx((90, 50, 105))
    assert predicted == pytest.approx((85.5, 45, 115.5))


def test_patients_without_volumes_in_both_phases_are_omitted():
    assert not compute_cardiac_measurements(create_scores([math.nan] * 3, [math.nan] * 3), PHASES)
    assert not compute_cardiac_measurements(create_scores([2] * 3, [1] * 3), {"first": "ED"})


@pytest.mark.parametrize(
    ("es_volumes", "ventricle"), [((5, 9, 11), "LV"), ((11, 9, 5), "RV"), ((5, 9, 0), "LV")]
)
def test_impossible_true_ejection_fraction_names_patient(es_volumes, ventricle):
    with pytest.raises(InputError, match=f"p1 has an impossible {ventricle} ejection"):
        compute_cardiac_measurements(create_scores((10, 10, 10), es_volumes), PHASES)
