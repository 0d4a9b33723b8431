import pytest
from helpers import compose_config

from convformer.data.assignment import assign_cases
from convformer.data.inputs import find_inputs
from convformer.data.prepare import find_cases

BRATS_2018 = ("_t1", "_t1ce", "_t2", "_flair", "_seg")
BRATS_2023 = ("-t1n", "-t1c", "-t2w", "-t2f", "-seg")


def create_files(root, directories, suffixes, has_prefix=True):
    for directory in (root / name for name in directories):
        directory.mkdir(parents=True, exist_ok=True)
        for suffix in suffixes:
            (directory / f"{directory.name * has_prefix}{suffix}.nii.gz").touch()


def discover_cases(root):
    config = compose_config("dataset=folder", f"dataset.root={root}").dataset
    dataset, discovered = find_cases(config)
    return *assign_cases(config, discovered), dataset.channel_names


@pytest.mark.parametrize(
    ("directories", "suffixes", "patient_count"),
    [
        ([f"BraTS-GLI-0000{n}" for n in ("2-000", "2-001", "3-000")], BRATS_2023, 2),
        (["HGG/Brats18_2013_2_1", "HGG/Brats18_2013_3_1", "LGG/Brats18_2013_0_1"], BRATS_2018, 3),
        (["HGG/c01", "HGG/c02", "LGG/c03"], BRATS_2018, 3),
        (["anna/a", "anna/b", "ben/c", "cleo/d"], BRATS_2018, 3),
    ],
)
def test_training_and_prediction_read_the_same_channels(
    tmp_path, directories, suffixes, patient_count
):
    create_files(tmp_path, directories, suffixes)
    cases, problems, channel_names = discover_cases(tmp_path)
    expected = {
        path.name: tuple(path / f"{path.name}{suffix}.nii.gz" for suffix in suffixes[:4])
        for path in (tmp_path / name for name in directories)
    }
    assert (problems, channel_names) == ([], ["T1", "T1ce", "T2", "FLAIR"])
    assert {case.name: case.images for case in cases} == expected
    assert len({case.patient for case in cases}) == patient_count
    inputs, messages = find_inputs([tmp_path], channels=4, channel_names=channel_names)
    assert ({item.name: item.files for item in inputs}, messages) == (expected, [])
    assert "order of the files" in find_inputs([tmp_path], channels=4)[1][0]


def test_kits_cases_are_named_after_their_directories(tmp_path):
    names = ["case_00000", "case_00001"]
    create_files(tmp_path, names, ["imaging", "segmentation"], has_prefix=False)
    assert [item.name for item in find_inputs([tmp_path], channels=1)[0]] == names
    create_files(tmp_path, ["case_00300"], ["imaging"], has_prefix=False)
    create_files(tmp_path, ["case_00000/raters"], ["kidney_seg"], has_prefix=False)
    cases, problems, channel_names = discover_cases(tmp_path)
    assert ([case.patient for case in cases], problems, channel_names) == (names, [], [])


@pytest.mark.parametrize(
    ("suffixes", "expected_message"),
    [
        (BRATS_2018[1:], "c3 has no T1 image"),
        ((*BRATS_2018, "_adc"), "c3_adc.nii.gz, a modality that most cases do not have"),
        ((*BRATS_2018, "_prediction"), "do not each end in a different modality"),
        ((*BRATS_2018, "_mask"), "c3 has several masks"),
        (["_seg"], "c3_seg.nii.gz has no image"),
    ],
)
def test_irregular_case_is_named(tmp_path, suffixes, expected_message):
    create_files(tmp_path, ["c1", "c2"], BRATS_2018)
    create_files(tmp_path, ["c3"], suffixes)
    (problem,) = discover_cases(tmp_path)[1]
    assert expected_message in problem


def test_prediction_follows_the_channel_names_of_the_model(tmp_path):
    create_files(tmp_path, ["a"], BRATS_2018)
    create_files(tmp_path, ["b"], BRATS_2018[1:])
    (item,), (message,) = find_inputs([tmp_path], 2, channel_names=["FLAIR", "T1w"])
    assert [path.name for path in item.files] == ["a_flair.nii.gz", "a_t1.nii.gz"]
    assert "b_flair.nii.gz" in message
