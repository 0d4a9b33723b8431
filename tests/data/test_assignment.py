import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from convformer.config.components import DatasetConfig
from convformer.data.assignment import assign_cases, split_cases
from convformer.data.case import Case, Dataset, DiscoveryResult
from convformer.data.splits import create_seeded_split
from convformer.errors import DataErrors, InputError

PEOPLE = ["anna", "ben", "cleo", "dan", "eve"]
CASES = [f"c{index}" for index in range(10)]


def split_paths(paths, digests=None, test_names=(), **settings):
    """Return the cases and the split of files under images/, which need not exist."""
    defaults = dict.fromkeys(["split_file", "fold", "spacing_mm", "window", "patient_pattern"])
    defaults |= {"name": "folder", "root": "data", "split_seed": 0, "folds": 5}
    config = DatasetConfig(**defaults | settings)
    files = {path.replace("/", "_"): (Path(f"data/images/{path}.png"),) for path in paths}
    cases = [Case(n, n, file, (), "test" if n in test_names else None) for n, file in files.items()]
    cases, problems = assign_cases(config, DiscoveryResult(cases, []))
    if problems:
        raise DataErrors(problems)
    entries = {
        name: SimpleNamespace(voxel_counts=[1], image_digest=(digests or {}).get(name, name))
        for name in files
    }
    return split_cases(config, Dataset(Path("data"), None, config.split_seed), cases, entries)


def write_file(directory, name, text):
    (directory / name).write_text(text)
    return str(directory / name)


@pytest.mark.parametrize(
    "template", ["{}/scan_{}", "{}/visit{}/t1", "png/{}/{}", "site{1}/{0}/scan", "T{1}/{0}/scan"]
)
def test_subdirectory_is_one_patient(template):
    cases, split = split_paths([template.format(name, n) for name in PEOPLE for n in (1, 2)])
    assert [case.patient for case in cases] == [name for name in PEOPLE for _ in (1, 2)]
    assert sorted(split.get_split_names()) == PEOPLE


@pytest.mark.parametrize(
    "paths",
    [
        CASES,
        [f"{name}/scan" for name in PEOPLE],
        [f"png/{name}" for name in CASES],
        [f"{group}/{name}" for group in ("benign", "malignant", "normal") for name in CASES],
        [f"site{letter}/{name}" for letter in "ABCDEF" for name in CASES],
    ],
)
def test_separate_patients_keep_the_seeded_split(paths):
    names = sorted(path.replace("/", "_") for path in paths)
    assert split_paths(paths)[1] == create_seeded_split(names, [], 0, 0.1, 0.2)


def test_split_directories_assign_splits():
    split = split_paths(["train/1", "train/2", "Val/1", "test_set/1", "test_set/2"])[1]
    assert split == (["train_1", "train_2"], ["Val_1"], ["test_set_1", "test_set_2"])
    with pytest.raises(InputError, match="anna is in both"):
        split_paths([*(f"train/{name}/1" for name in PEOPLE), "test/anna/2"])


@pytest.mark.parametrize(
    "paths",
    [
        [f"{name}_{n}" for name in PEOPLE for n in (1, 2)],
        [f"{name}_{n}/scan" for name in PEOPLE for n in (1, 2)],
        [f"visit{n}/{name}" for name in PEOPLE for n in range(5)],
        [f"{year}/patient{n}" for year in range(2015, 2020) for n in range(3)],
        [f"{city}/{name}" for city in ("bern", "oslo", "rome") for name in CASES],
        [f"{city}/{name}" for city in ("bern", "oslo") for name in "abc"],
    ],
)
def test_ambiguous_patients_are_refused_unless_the_pattern_is_set(paths):
    with pytest.raises(InputError, match=r"suggest one patient.*dataset\.patient_pattern"):
        split_paths(paths)
    assert len(split_paths(paths, patient_pattern=".+")[1].get_split_names()) == len(paths)


def test_split_file_resolves_ambiguous_patients_only_if_it_keeps_them_together(tmp_path):
    names = [f"{name}_{n}" for name in PEOPLE[:3] for n in (1, 2)]

    def split_with_column(title, values):
        rows = "".join(f"{n},{value}\n" for n, value in zip(names, values.split(), strict=True))
        path = write_file(tmp_path, "split.csv", f"case,{title}\n{rows}")
        return split_paths(names, split_file=path)[1]

    assert split_with_column("split", "train train val val test test").test == names[4:]
    assert len(split_with_column("patient", "1 2 3 4 5 6").train) == 4
    for values in ("train test val val test test", "train train train train test test"):
        with pytest.raises(InputError, match="anna_1 and anna_2"):
            split_with_column("split", values)


@pytest.mark.parametrize("seed", range(10))
def test_identical_images_share_a_split_in_every_fold(seed):
    generator, names = random.Random(seed), [f"c{index}" for index in range(30)]
    digests = {name: str(generator.randrange(25)) for name in names}
    splits = [split_paths(names, digests, split_seed=seed, fold=k)[1] for k in (None, *range(5))]
    for split in splits:
        pairs = {(digests[name], part) for name, part in split.get_split_names().items()}
        assert len(pairs) == len(set(digests.values()))
    assert sorted(name for split in splits[1:] for name in split.test) == sorted(names)


def test_blank_images_and_duplicates_within_a_split_change_nothing():
    expected = split_paths(CASES)[1]
    assert split_paths(CASES, dict.fromkeys(CASES, ""))[1] == expected
    assert split_paths(CASES, dict.fromkeys(expected.train, "same"))[1] == expected


def test_identical_image_in_a_fixed_test_set_is_refused():
    with pytest.raises(InputError, match=r"c1.png \(train\) and .*c9.png \(test\) are identical"):
        split_paths(CASES, {"c9": "c1"}, test_names=["c9"])


def test_folds_partition_the_patients_outside_a_fixed_test_set():
    splits = [split_paths(CASES, test_names=CASES[8:], fold=k, folds=4)[1] for k in range(4)]
    assert sorted(name for split in splits for name in split.validation) == CASES[:8]
    for split in splits:
        assert (sorted(split.train + split.validation), split.test) == (CASES[:8], CASES[8:])
    assert split_paths(CASES, test_names=CASES[8:], fold="all")[1] == (CASES[:8], [], CASES[8:])
    with pytest.raises(InputError, match=r"dataset\.fold=all .* fixed test set"):
        split_paths(CASES, fold="all")


@pytest.fixture
def fold_settings(tmp_path):
    folds = [{"train": CASES[4:8], "val": CASES[:4]}, {"train": CASES[:4], "val": CASES[4:8]}]
    return {"split_file": write_file(tmp_path, "splits_final.json", json.dumps(folds)), "folds": 2}


def test_nnunet_fold_is_validated_if_the_test_set_is_fixed(fold_settings):
    settings = fold_settings | {"test_names": CASES[8:]}
    assert split_paths(CASES, fold=1, **settings)[1] == (CASES[:4], CASES[4:8], CASES[8:])
    assert split_paths(CASES, fold="all", **settings)[1] == (CASES[:8], [], CASES[8:])


def test_nnunet_fold_is_tested_without_a_test_set(fold_settings):
    split = split_paths(CASES[:8], fold=1, **fold_settings)[1]
    assert (sorted(split.train + split.validation), split.test) == (CASES[:4], CASES[4:8])
    assert len(split.validation) == 1


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({}, "Select one with dataset.fold"),
        ({"fold": 0, "folds": 5}, "Set dataset.folds=2"),
        ({"fold": 0, "test_names": ["c7"]}, "c7, which is in the test set"),
    ],
)
def test_nnunet_folds_refuse_contradictions(fold_settings, settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        split_paths(CASES, **fold_settings | settings)
