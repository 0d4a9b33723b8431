import pytest

from convformer.data.split_table import read_split_rows
from convformer.errors import InputError


def read_columns(tmp_path, header, *rows):
    path = tmp_path / "split.csv"
    path.write_text("\n".join([header, *rows]))
    return list(read_split_rows(path).values())


@pytest.mark.parametrize(
    "header",
    [
        "case,patient,partition",
        "File name,Patient Name,split",
        "scan_id,subject no.,fold",
        "image,participant_id,usage",
        "case,patient",
    ],
)
def test_columns_are_recognized_by_header_or_values(tmp_path, header):
    assert read_columns(tmp_path, header, "a1,anna,train", "b1,ben,test") == [
        {"case": "a1", "patient": "anna", "split": "train"},
        {"case": "b1", "patient": "ben", "split": "test"},
    ]


@pytest.mark.parametrize(
    ("header", "cells", "expected_message"),
    [
        ("case,split,MRN", ("7", "7"), "'MRN' may hold the patient"),
        ("case,split", ("7", "7"), "3, which has no header, may hold the patient"),
        ("case,patient,is_holdout", ("1", "1"), "'is_holdout' may hold the split"),
        ("case,split,final", ("test", "train"), "'final' is a second split column"),
        ("patient,split,fold", ("0", "1"), "'fold' is a second split column"),
        ("patient,split,subject", ("7", "7"), "'subject' is a second patient column"),
    ],
)
def test_column_that_may_assign_is_refused(tmp_path, header, cells, expected_message):
    values = ("train", "test") if "split" in header else ("anna", "ben")
    rows = map(",".join, zip("ab", values, cells, strict=True))
    with pytest.raises(InputError, match=expected_message):
        read_columns(tmp_path, header, *rows)


def test_row_numbers_and_descriptions_are_ignored(tmp_path):
    assert read_columns(tmp_path, ",case,split,Sex,", "0,a,train,F,", "1,b,test,F,") == [
        {"case": "a", "split": "train"},
        {"case": "b", "split": "test"},
    ]
