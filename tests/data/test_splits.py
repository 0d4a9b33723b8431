from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import compose_config, create_overrides, prepare_test_dataset

from convformer import InputError
from convformer.data.assignment import split_cases
from convformer.data.case import Case
from convformer.data.datasets.acdc import Acdc


def test_folds_test_each_patient_once(phantom, tmp_path):
    overrides = create_overrides("acdc", phantom, tmp_path, "dataset.folds=3")
    splits = [prepare_test_dataset(*overrides, f"dataset.fold={fold}").split for fold in range(3)]
    patients = [f"patient00{number}" for number in range(1, 7)]
    assert sorted(patient for split in splits for patient in split.test) == patients
    assert all(sorted(split.train + split.validation + split.test) == patients for split in splits)
    with pytest.raises(InputError, match=r"dataset\.fold=3 .*dataset\.folds=3"):
        prepare_test_dataset(*overrides, "dataset.fold=3")
    with pytest.raises(InputError, match=r"folds count from 0, .* from 2 to 6"):
        prepare_test_dataset(*overrides, "dataset.fold=0", "dataset.folds=7")


@pytest.mark.parametrize(("duplicate", "expected_counts"), [(76, [70, 10, 20]), (79, [71, 10, 19])])
def test_published_acdc_split_changes_only_for_a_test_duplicate(duplicate, expected_counts):
    names = [f"patient{number:03d}" for number in range(1, 101)]
    entries = {name: SimpleNamespace(voxel_counts=[1], image_digest=name) for name in names}
    entries[names[duplicate - 1]] = entries["patient074"]
    cases = [Case(name, name, (Path(name),), ()) for name in names]
    dataset = Acdc(official_test=False, root=Path(), split_seed=0)
    split = split_cases(compose_config("dataset=acdc").dataset, dataset, cases, entries)[1]
    assert list(map(len, split)) == expected_counts
