import re

import pytest
from helpers import compose_config

from convformer.data.assignment import assign_cases
from convformer.data.datasets.manifest import find_manifest_cases
from convformer.data.prepare import find_cases
from convformer.errors import InputError

NAMES = ("anna_1", "anna_2", "ben_1")


@pytest.fixture
def root(tmp_path):
    for directory in ("images", "masks", "extra"):
        (tmp_path / directory).mkdir()
        for name in NAMES:
            (tmp_path / directory / f"{name}.png").touch()
    return tmp_path


def write_manifest(path, header, row_template):
    rows = [row_template.format(name=name, patient=name[:-2]) for name in NAMES]
    path.write_text("\n".join([header, *rows]))
    return path


def discover_cases(root):
    config = compose_config("dataset=folder", f"dataset.root={root}").dataset
    return assign_cases(config, find_cases(config)[1])


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("image,mask,patient", "images/{name}.png,masks/{name}.png,{patient}"),
        (
            "\ufeffStudy\n\nPatient ID;Image path;Label file;Site",
            "{patient};images\\{name}.png;ROOT/masks/{name}.png;A",
        ),
        ("image_id,file,seg,subject", "{name},images/{name}.png,masks/{name}.png,{patient}"),
    ],
)
def test_stated_patients_are_used(root, header, row_template):
    path = write_manifest(root / "manifest.csv", header, row_template.replace("ROOT", str(root)))
    for dataset_root in (root, path):
        cases, problems = discover_cases(dataset_root)
        assert not problems
        assert [(case.name, case.patient, case.images, case.masks) for case in cases] == [
            (name, name[:-2], (root / f"images/{name}.png",), (root / f"masks/{name}.png",))
            for name in NAMES
        ]


def test_related_names_are_refused_without_a_patient_column(root):
    path = write_manifest(root / "cases.csv", "image,mask", "images/{name}.png,masks/{name}.png")
    (problem,) = discover_cases(path).problems
    assert "anna_1 and anna_2 suggest one patient" in problem


def test_manifest_of_another_kind_is_ignored(root):
    write_manifest(root / "manifest.csv", "file,label", "images/{name}.png,benign")
    assert [case.name for case in discover_cases(root).cases] == list(NAMES)


def test_channels_are_in_the_order_of_prediction(tmp_path):
    for name in ("a_flair.nii", "a_t1.nii", "a_seg.nii"):
        (tmp_path / name).touch()
    path = tmp_path / "cases.csv"
    path.write_text("FLAIR,T1 path,mask,usage,case\na_flair.nii,a_t1.nii,a_seg.nii,Val,../x")
    ((case,), _), channel_names = find_manifest_cases(path)
    assert [image.name for image in case.images] == ["a_t1.nii", "a_flair.nii"]
    assert (channel_names, case.split_name, case.name) == (["T1", "FLAIR"], "validation", "_._x")


@pytest.mark.parametrize(
    ("title", "cell", "expected_message"),
    [
        ("MRN", "{patient}", "'MRN' may hold the patient"),
        ("prediction", "extra/{name}.png", "'prediction', lists files"),
        ("brain_mask", "extra/{name}.png", "mask columns 'mask' and 'brain_mask'"),
    ],
)
def test_ambiguous_column_is_refused(root, title, cell, expected_message):
    row_template = "images/{name}.png,masks/{name}.png," + cell
    with pytest.raises(InputError, match=expected_message):
        find_manifest_cases(write_manifest(root / "a.csv", f"image,mask,{title}", row_template))


def test_every_invalid_row_is_reported(root):
    path = root / "cases.csv"
    path.write_text(
        "image,mask,patient\nimages/absent.png,masks/anna_1.png,a\nimages/anna_1.png\n"
        "masks/anna_2.png,masks/anna_2.png,a\nimages/ben_1.png,masks/ben_1.png,\n"
    )
    expected = ["2: .*absent.png does not", "3: the column 'mask' is", "4: two", "5: the patient"]
    assert re.search(".*".join(expected), " ".join(find_manifest_cases(path)[0].problems))
