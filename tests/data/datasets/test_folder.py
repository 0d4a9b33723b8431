import pytest
from helpers import create_overrides, prepare_test_dataset, write_raster_dataset

from convformer import InputError


def test_irregular_file_names_are_paired(tmp_path):
    names = ["a b", "v1.2.3", "患者", "Müller", "=sum", "sub/x"]
    image_directory = tmp_path / "Images"
    write_raster_dataset(image_directory, tmp_path / "masks", names, "_Mask", ".PNG", colour=False)
    for name in (".DS_Store", "._a b.png", "Thumbs.db"):
        (image_directory / name).write_text("not an image")
    dataset = prepare_test_dataset(*create_overrides("folder", tmp_path, tmp_path / "out"))
    assert {case.name for case in dataset.cases} == {*names[:-1], "sub_x"}
    assert (dataset.cache.classes, dataset.cache.preprocessing.channels) == ({1: "foreground"}, 1)


def test_duplicate_case_names_are_rejected(tmp_path):
    write_raster_dataset(tmp_path / "images", tmp_path / "masks", "abcd")
    write_raster_dataset(tmp_path / "images", tmp_path / "masks", "a", image_suffix=".jpg")
    with pytest.raises(InputError, match="both the case a"):
        prepare_test_dataset(*create_overrides("folder", tmp_path, tmp_path / "out"))


def test_patient_pattern_keeps_visits_in_one_split(multi_visit_overrides):
    for seed in range(5):
        dataset = prepare_test_dataset(*multi_visit_overrides, f"dataset.split_seed={seed}")
        counts = [len(dataset.get_split_cases(name)) for name in ("train", "validation", "test")]
        assert counts == [6, 2, 2]
