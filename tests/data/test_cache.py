import json
import os
from dataclasses import asdict

import numpy as np
import pytest
from helpers import create_overrides, load_nifti, prepare_test_dataset, read_cached_case, save_nifti

from convformer.data.cache import open_cache
from convformer.data.case import Case
from convformer.data.preprocess import Preprocessing


def test_cache_is_reused_until_a_file_changes(writable_phantom_root, tmp_path):
    overrides = create_overrides("acdc", writable_phantom_root, tmp_path)
    original = prepare_test_dataset(*overrides)
    images_path = original.cache.directory / "images.bin"
    modification_time = images_path.stat().st_mtime_ns
    assert prepare_test_dataset(*overrides).fingerprint == original.fingerprint
    assert images_path.stat().st_mtime_ns == modification_time

    mask_path = writable_phantom_root / "training/patient002/patient002_frame01_gt.nii.gz"
    save_nifti(mask_path, np.zeros_like(load_nifti(mask_path)))
    rebuilt = prepare_test_dataset(*overrides)
    assert rebuilt.fingerprint != original.fingerprint
    assert not read_cached_case(rebuilt.cache, "patient002_frame01")[1].any()
    assert read_cached_case(original.cache, "patient002_frame01")[1].any()  # as a running job does


@pytest.mark.parametrize("file_name", ["index.json", "images.bin", "masks.bin"])
@pytest.mark.parametrize("damage", ["deleted", "truncated", "zeroed"])
def test_damaged_cache_is_rebuilt(file_name, damage, tmp_path, voxels):
    image_path = save_nifti(tmp_path / "a.nii", voxels)
    mask_path = save_nifti(tmp_path / "a_gt.nii", (voxels < 99).astype(np.uint8))
    arguments = (tmp_path, [Case("a", "a", (image_path,), (mask_path,))], Preprocessing(8), None)
    cache = open_cache(*arguments)
    expected, path = read_cached_case(cache, "a"), cache.directory / file_name
    contents = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(contents[:-9] if damage == "truncated" else bytes(len(contents)))
        os.utime(path, (0, 0))  # the file system's clock may not have advanced yet
    assert all(map(np.array_equal, read_cached_case(open_cache(*arguments), "a"), expected))


def test_index_stores_entries_by_position_and_preserves_integers(tmp_path, voxels):
    image_path = save_nifti(tmp_path / "a.nii", voxels, (1, 2, 3))
    mask_path = save_nifti(tmp_path / "a_gt.nii", (voxels < 9) * np.uint8(4), (1, 2, 3))
    cases = [Case("a", "a", (image_path,), (mask_path,))]
    preprocessing = Preprocessing(16, spacing_mm=1, window=[40, 120])
    cache = open_cache(tmp_path / "cache", cases, preprocessing, {4: "liver"})
    index = json.loads((cache.directory / "index.json").read_text())
    assert index["entries"]["a"][:4] == [0, [7, 6, 5], [3, 2, 1], [9]]
    assert cache.classes == {4: "liver"}
    assert json.dumps(asdict(cache.preprocessing)) == json.dumps(asdict(preprocessing))
