from helpers import create_overrides, prepare_test_dataset

from convformer.data.datasets.acdc import read_info_file
from convformer.data.datasets.phantom import write_phantom


def test_phantom_depends_on_split_seed_but_not_on_seed(tmp_path):
    overrides = ("dataset=phantom", "dataset.patients=3", "scale=tiny", f"output_root={tmp_path}")
    fingerprints = [
        prepare_test_dataset(*overrides, seed_override).fingerprint
        for seed_override in ("seed=0", "seed=1", "dataset.split_seed=1")
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    write_phantom(tmp_path / "copy", 3, seed=0)
    dataset = prepare_test_dataset(*create_overrides("phantom", tmp_path / "copy", tmp_path))
    assert dataset.fingerprint == fingerprints[0]


def test_phantom_patients_have_several_groups(phantom):
    groups = {read_info_file(path).group for path in phantom.rglob("Info.cfg")}
    assert len(groups) > 1 and groups <= {"NOR", "DCM", "HCM", "RV"}
