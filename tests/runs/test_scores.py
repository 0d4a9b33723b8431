import math

import pytest

from convformer.errors import InputError
from convformer.runs.scores import Score, format_class_table, read_scores, write_scores

SCORES = [
    Score(
        "007", "=p1", 1, "001", 0.9, 4.0, 0.1 + 0.2, 1.0, "mm", 12.0, "", 0.7, 0.8, 0.6, 5.0, 4.0
    ),
    Score("008", "p2", 1, "001", 0.0, 100.0, 100.0, 100.0, "mm", 40.0, "prediction"),
    Score("008", "p2", 5, "tumour", *[math.nan] * 4, "mm", math.nan, "both"),
]


def test_scores_round_trip_through_csv(tmp_path):
    path = tmp_path / "scores.csv"
    write_scores(path, SCORES)
    assert path.read_text().splitlines()[-1] == "008,p2,5,tumour,,,,,mm,,both,,,,,"
    assert repr(read_scores(path)) == repr(SCORES)  # NaN != NaN, so compare exact representations


@pytest.mark.parametrize(
    ("original", "replacement", "cause"),
    [
        ("hd95", "other", "no column 'hd95'"),
        ("0.9,", "high,", "dice='high'"),
        (",5,", ",,", "label=''"),
        (",both", "", "cannot be read"),
    ],
)
def test_read_scores_reports_invalid_contents(tmp_path, original, replacement, cause):
    path = tmp_path / "scores.csv"
    write_scores(path, SCORES)
    path.write_text(path.read_text().replace(original, replacement))
    with pytest.raises(InputError, match=cause):
        read_scores(path)


def test_missing_columns_of_earlier_version_are_nan(tmp_path):
    path = tmp_path / "scores.csv"
    header = "case,patient,label,class,dice,hd,hd95,assd,unit,hd_row,empty"
    path.write_text(f"{header}\na,a,1,LV,0.5,3,2,1,mm,4,\n")
    (score,) = read_scores(path)
    assert score[:11] == ("a", "a", 1, "LV", 0.5, 3, 2, 1, "mm", 4, "")
    assert [math.isnan(value) for value in score[11:]] == [True] * 5


def test_class_table_shows_means_and_empty_counts():
    assert format_class_table(SCORES).splitlines() == [
        "class   Dice %  HD mm  HD95 mm  ASSD mm  hd_row  one empty  both empty",
        "001      45.00  52.00    50.15    50.50   26.00          1           0",
        "tumour       -      -        -        -       -          0           1",
        "mean     45.00  52.00    50.15    50.50   26.00          1           1",
    ]
