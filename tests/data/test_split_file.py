import pytest
from helpers import prepare_test_dataset

from convformer import InputError

VALID_CSV = "patient,split\np001,test\np002,validation\np003,train\np004,train\np005,train\n"


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace(",", ";").replace("\n", "\r\n"),
        "Our split\n\n" + VALID_CSV.upper().replace(",", "\t").replace("\n", " \n\t\n"),
        VALID_CSV.replace("p00", "").replace("validation", "val").replace("patient", "Patient ID"),
    ],
)
def test_split_file_accepts_spreadsheet_dialects(multi_visit_overrides, tmp_path, text):
    path = tmp_path / "split.csv"
    path.write_text(text, encoding="utf-8", newline="")
    split = prepare_test_dataset(*multi_visit_overrides, f"dataset.split_file={path}").split
    assert split == (["p003", "p004", "p005"], ["p002"], ["p001"])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (VALID_CSV + "p001,train\n", "line 7.*must not overlap"),
        ("case,split\np001_v1.png,train\np001_v2,test\n", "p001 is in both train"),
        (VALID_CSV + "p009,train\n", "no patient 'p009'"),
        (VALID_CSV.replace("test", "holdout"), "line 2.*'holdout'"),
        ("p001,test\n", "no header"),
    ],
)
def test_invalid_split_file_is_rejected(multi_visit_overrides, tmp_path, text, expected_message):
    path = tmp_path / "split.csv"
    path.write_text(text)
    with pytest.raises(InputError, match=expected_message):
        prepare_test_dataset(*multi_visit_overrides, f"dataset.split_file={path}")
