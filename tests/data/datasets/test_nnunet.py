import json

import numpy as np
import pytest
from helpers import save_nifti

from convformer import InputError
from convformer.data.datasets.nnunet import find_nnunet_cases, read_channel_names, read_classes


def write_description(root, **entries):
    (root / "dataset.json").write_text(json.dumps(entries))


def touch_files(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).touch()


@pytest.mark.parametrize(
    "labels",
    [
        {"background": 0, "tumour": 2, "liver": 1},
        {"0": "background", "01": "liver", "2": "tumour "},
        {"liver": "1", "tumour": 2.0},
        {"background": 0, "liver": [1], "tumour": [2]},
        ["background", "liver", "tumour"],
    ],
)
def test_label_notations_give_the_same_classes(tmp_path, labels):
    write_description(tmp_path, labels=labels)
    assert list(read_classes(tmp_path).items()) == [(1, "liver"), (2, "tumour")]


@pytest.mark.parametrize(
    "entries",
    [
        {"channel_names": {"1": "PET", "0": "CT"}},
        {"modality": {"0": "CT", "1": "PET"}},
        {"Channel names": {"0001": " PET", "0000": "CT"}},
        {"modality": ["CT", "PET"]},
    ],
)
def test_channel_names_are_ordered_by_index(tmp_path, entries):
    (tmp_path / "Dataset.JSON").write_text(json.dumps(entries), "utf-8-sig")
    assert read_channel_names(tmp_path) == ["CT", "PET"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"labels": {"liver": 1},\n}', "line [12]"),
        ("[]", "one JSON object"),
        ("{}", '"labels": {"background"'),
        ('{"labels": {"1": "liver", "1": "tumour"}}', 'key "1" has two'),
        ('{"labels": {"liver": 1, "tumour": 1}}', "liver and tumour both"),
        ('{"labels": {"liver": 0, "background": 1}}', "background has the label 1"),
        ('{"labels": {"liver": 1.5}}', "label 1.5"),
        ('{"labels": {"liver": []}}', "expected a non-negative integer"),
        ('{"labels": {"liver": [0, 2]}}', "liver includes the background"),
        ('{"labels": {"liver": [1, 2], "liver ": 1}}', "same name"),
        ('{"labels": {"liver": [1, 2], "ignore": 2}}', "liver and ignore both"),
        ('{"labels": {"liver": 1, "ignore": 0}}', "one ignore label above 0"),
        ('{"labels": {"liver": 1, "ignore": [2, 3]}}', "one ignore label above 0"),
        ('{"labels": {"liver": 1}, "modality": {"0": "CT", "2": "PET"}}', "consecutive indices"),
    ],
)
def test_invalid_description_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(InputError, match=rf"dataset\.json.*{expected_message}"):
        read_classes(tmp_path)
        read_channel_names(tmp_path)


def test_unlabelled_test_images_and_copies_in_other_formats_are_skipped(tmp_path):
    touch_files(tmp_path, "imagesTr/a_0000.nrrd", "imagesTr/a_0000.nii.gz", "imagesTs/c_0000.nrrd")
    touch_files(tmp_path, "labelsTr/a.nrrd", "labelsTr/a.png", "labelsTs/.keep")
    touch_files(tmp_path, "imagesTr/b_0000.mha", "labelsTr/b.mha")
    write_description(tmp_path, file_ending=".nrrd")
    cases, problems = find_nnunet_cases(tmp_path)
    file_names = [path.name for case in cases for path in case.images + case.masks]
    assert (file_names, problems) == (["a_0000.nrrd", "a.nrrd", "b_0000.mha", "b.mha"], [])


@pytest.mark.parametrize("channel_names", [["T2", "ADC"], []])
@pytest.mark.parametrize("extra_name", ["c_0002.nii", "c_0000.nrrd"])
def test_unexpected_channel_files_are_reported(tmp_path, channel_names, extra_name):
    for name in "abc":
        touch_files(tmp_path, f"imagesTr/{name}_0000.nii", f"labelsTr/{name}.nii")
    touch_files(tmp_path, "imagesTr/a_0001.nii", "imagesTr/b_0001.nii", f"imagesTr/{extra_name}")
    write_description(tmp_path, channel_names=channel_names)
    (problem,) = find_nnunet_cases(tmp_path).problems
    assert extra_name in problem and "_0000, _0001" in problem


@pytest.mark.parametrize("volume_count", [1, 3])
def test_single_file_with_another_channel_count_is_rejected(tmp_path, volume_count):
    save_nifti(tmp_path / "imagesTr/a.nii", np.zeros((4, 4, 4, volume_count)))
    touch_files(tmp_path, "labelsTr/a.nii")
    write_description(tmp_path, modality=["T2", "ADC"])
    with pytest.raises(InputError, match=rf"has {volume_count} channel.*lists 2"):
        find_nnunet_cases(tmp_path).cases[0].open()
