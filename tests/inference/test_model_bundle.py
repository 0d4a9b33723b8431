import pytest

from convformer import InputError
from convformer.inference.model_bundle import parse_preprocessing
from convformer.runs.directory import Run

ACDC_CLASSES = {1: "RV", 2: "MYO", 3: "LV"}
FORMAT_1_FIELDS = {"size": 128, "channels": 1, "colour": False, "spacing_mm": 2, "window": None}


@pytest.mark.parametrize(
    ("classes", "dataset_name", "expected"),
    [
        (ACDC_CLASSES, "acdc", "display"),
        (ACDC_CLASSES, None, "display"),
        (ACDC_CLASSES, "folder", "standard"),
        ({1: "liver"}, None, "standard"),
    ],
)
def test_only_acdc_checkpoints_of_format_1_get_the_display_orientation(
    classes, dataset_name, expected, tmp_path
):
    if dataset_name:
        data = {"fingerprint": "0", "classes": classes}
        settings = {"dataset": {"name": dataset_name}}
        Run(tmp_path).update_record(status="finished", settings=settings, data=data, split={})
    preprocessing = parse_preprocessing(FORMAT_1_FIELDS, classes, tmp_path / "best.pt")
    assert preprocessing.orientation == expected


def test_unknown_preprocessing_field_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"preprocessing\.gamma"):
        parse_preprocessing(FORMAT_1_FIELDS | {"gamma": 2}, {1: "liver"}, tmp_path / "best.pt")
