import hashlib
import uuid

import pytest

from convformer.data.patient_names import group_related_names

PEOPLE = ("anna", "ben", "cleo")


@pytest.mark.parametrize(
    "templates",
    [
        ("{name}_1", "{name}_2"),
        ("{name}1", "{name}2"),
        ("{name} (1)", "{name} (2)"),
        ("{name}", "{name}-followup"),
        ("{name}_left", "{name}_right"),
        ("{name}_knee", "{name}_hip"),
        ("{name}_2019-03-01", "{name}_2020-01-15"),
        ("pre_{name}", "post_{name}"),
        ("train_{name}_1", "test_{name}_2"),
        ("patient00{n}_frame01", "patient00{n}_frame12"),
        ("patient0{n}frame01", "patient0{n}frame12"),
        ("sub-0{n}_ses-1_T1w", "sub-0{n}_ses-2_T1w"),
        ("liver_{n}_slice010", "liver_{n}_slice011"),
        ("vol{n}_z10", "vol{n}_z11"),
        ("case_00{n}_0", "case_00{n}_1"),
        ("p00{n}_v1", "p00{n}_v2"),
        ("Image_0{n}L", "Image_0{n}R"),
        ("{n}_1", "{n}_2"),
        ("ct_00{n}", "mr_00{n}"),
        ("10{n}_patient{n}", "20{n}_patient{n}"),
    ],
)
def test_scans_of_one_patient_are_grouped(templates):
    expected = [[t.format(name=name, n=n) for t in templates] for n, name in enumerate(PEOPLE, 1)]
    assert group_related_names([name for group in expected for name in group]) == expected


@pytest.mark.parametrize("template", ["slice_{:03d}", "head_ct_slice{}", "frame{}"])
def test_slices_of_a_single_volume_are_grouped(template):
    names = [template.format(index) for index in range(10)]
    assert group_related_names(names) == [names]


@pytest.mark.parametrize(
    "templates",
    [
        ["case_{:03d}"],
        ["ISIC_{:07d}"],
        ["c{}"],
        ["{}"],
        ["BraTS20_Training_{:03d}"],
        ["patient{:03d}_frame01"],
        ["sub-{:02d}_T1w"],
        ["CHNCXR_{:04d}_0"],
        ["1.2.840.113619.2.{}"],
        ["benign ({})", "malignant ({})"],
        ["siteA_{:03d}", "siteB_{:03d}"],
        ["center_1_patient{}", "center_2_patient{}"],
        ["train_{}", "test_{}"],
        ["A{:03d}", "B{:03d}"],
    ],
)
def test_numbered_patients_are_not_grouped(templates):
    assert group_related_names([t.format(n) for t in templates for n in range(1, 30)]) == []


def test_full_names_and_random_identifiers_are_not_grouped():
    assert group_related_names(["Anna Smith", "Anna Jones", "Ben Miller"]) == []
    digests = [hashlib.md5(bytes(index)).hexdigest() for index in range(2000)]
    assert group_related_names([digest[:10] for digest in digests]) == []
    assert group_related_names([str(uuid.UUID(digest)) for digest in digests]) == []
