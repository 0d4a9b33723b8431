import shutil
from collections import Counter

import pytest
from helpers import create_overrides, prepare_test_dataset

from convformer import InputError
from convformer.data.datasets.acdc import Acdc, get_frame_phases, has_official_test


def test_root_may_be_any_level_of_the_download_and_is_not_modified(phantom, tmp_path):
    download = tmp_path / "ACDC (copy), é=1"
    shutil.copytree(phantom, download / "database")
    for name in ("patient001_4d.nii.gz", "._patient001_frame01.nii.gz", "MANDATORY_CITATION.md"):
        (download / "database/training/patient001" / name).write_text("not a scan")
    expected_paths = sorted(download.rglob("*"))
    roots = (phantom, download, download / "database", download / "database/training")
    datasets = [
        prepare_test_dataset(*create_overrides("acdc", root, tmp_path / "out")) for root in roots
    ]
    assert len({dataset.fingerprint for dataset in datasets}) == 1
    assert sorted(download.rglob("*")) == expected_paths
    assert [case.phase for case in datasets[1].cases] == ["ED", "ES"] * 6


def test_official_test_uses_the_testing_directory(writable_phantom_root, tmp_path):
    root = writable_phantom_root
    overrides = create_overrides("acdc", root, tmp_path, "dataset.official_test=true")
    with pytest.raises(InputError, match="testing directory"):
        prepare_test_dataset(*overrides)
    (root / "testing").mkdir()
    for name in ("patient005", "patient006"):
        (root / "training" / name).rename(root / "testing" / name)
    assert prepare_test_dataset(*overrides).split.test == ["patient005", "patient006"]


def test_real_acdc_has_the_published_split_and_geometry(real_data, tmp_path):
    dataset = prepare_test_dataset(*create_overrides("acdc", real_data / "acdc", tmp_path))
    assert [len(patients) for patients in dataset.split] == [70, 10, 20]
    assert dataset.split.test[:3] == ["patient002", "patient003", "patient008"]
    assert sum(entry.shape[0] for entry in dataset.cache.entries.values()) == 1902
    assert dataset.cache.entries["patient001_frame01"].spacing_mm == [10, 1.5625, 1.5625]


def find_acdc_cases(root, official_test=False):
    return Acdc(official_test, root=root, split_seed=0).find()


def test_official_test_is_found_from_any_level_of_the_download(writable_phantom_root, tmp_path):
    assert not has_official_test(writable_phantom_root)
    database = writable_phantom_root.rename(tmp_path / "database")
    (database / "testing").mkdir()
    (database / "training/patient006").rename(database / "testing/patient006")

    def count_splits(root):
        assert has_official_test(root)
        cases, problems = find_acdc_cases(root, official_test=True)
        assert not problems
        return Counter(case.split_name for case in cases)

    for root in (tmp_path, database, database / "training", database / "testing"):
        assert count_splits(root) == {None: 10, "test": 2}
    shutil.rmtree(database / "training")
    for root in (tmp_path, database, database / "testing"):
        assert count_splits(root) == {"test": 2}


@pytest.fixture
def patient_directory(tmp_path):
    """A patient whose ES frame precedes its ED frame, so that their order is misleading."""
    directory = tmp_path / "patient001"
    directory.mkdir()
    for name in ("frame04", "frame04_gt", "frame12", "frame12_gt"):
        (directory / f"patient001_{name}.nii.gz").touch()
    return directory


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("Info.cfg", "ED: 12\nES: 4\nGroup: DCM\nHeight: 184.0\n"),
        ("info.CFG", "\ufeffed = 12\r\nes = 04\r\ngroup = dcm.\r\n"),
        ("Info.cfg", "# ED: 1\n  ES :\t4.0  # corrected\n\nED=012;\nGroup: 'DCM'"),
        ("Info.cfg", "Note: the ED frame is noisy\nED: 12, ES: 4\nGroup\tDCM\nED: 12"),
    ],
)
def test_info_file_is_read_as_typed(patient_directory, file_name, text):
    (patient_directory / file_name).write_bytes(text.encode())
    cases, problems = find_acdc_cases(patient_directory.parent)
    assert [(case.phase, case.group) for case in cases] == [("ES", "DCM"), ("ED", "DCM")]
    assert not problems


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no ED or ES frame"),
        ("ED: 12\n", "no ES frame"),
        ("ED: 4\nES: 04\n", "frame 4 as both ED and ES"),
        ("ED: 12\nES:\nGroup: DCM", 'ES: ""'),
        ("ED: 12\nES: 4.5", 'ES: "4.5"'),
        ("ED: 12\nES: 4\nED: 1", "both ED: 12 and ED: 1"),
        ("ED: 12\nES: 5", "no patient001_frame05"),
    ],
)
def test_invalid_info_file_is_reported(patient_directory, text, expected_message):
    (patient_directory / "Info.cfg").write_text(text)
    (problem,) = find_acdc_cases(patient_directory.parent).problems
    assert "Info.cfg" in problem and expected_message in problem


def test_without_info_file_only_two_frames_have_phases(patient_directory):
    assert get_frame_phases(patient_directory, [4, 12]) == {4: "ED", 12: "ES"}
    assert get_frame_phases(patient_directory, [1, 2, 3]) == {}
