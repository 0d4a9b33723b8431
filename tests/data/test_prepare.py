import json

import numpy as np
import pytest
from helpers import (
    compose_requests,
    create_overrides,
    prepare_test_dataset,
    read_cached_case,
    run_cli,
    save_nifti,
    save_raster,
)

from convformer import InputError
from convformer.training.job import plan_jobs


def write_ct_dataset(root, test_liver_hu=100):
    """A liver of 0 to 199 HU in air, with a second channel. The test case's liver is constant."""
    random = np.random.default_rng(0)
    for index, suffix in enumerate(["Tr"] * 4 + ["Ts"]):
        ct, mask = np.full((64, 64, 2), -1000 - index, np.int16), np.zeros((64, 64, 2), np.uint8)
        mask[10:30, 10:30] = 1
        ct[mask > 0] = test_liver_hu if suffix == "Ts" else np.arange(800) // 4
        for channel, voxels in enumerate([ct, random.uniform(0, 5000, ct.shape)]):
            save_nifti(root / f"images{suffix}/case{index}_000{channel}.nii", voxels, (1, 1, 5))
        save_nifti(root / f"labels{suffix}/case{index}.nii", mask, (1, 1, 5))
    description = {"channel_names": {"0": "CT", "1": "PET"}, "labels": {"background": 0, "a": 1}}
    (root / "dataset.json").write_text(json.dumps(description))
    return root


def test_ct_channel_is_scaled_by_the_labelled_voxels_of_the_training_split(tmp_path, capsys):
    overrides = create_overrides("folder", write_ct_dataset(tmp_path / "ct", 3000), tmp_path)
    cache = prepare_test_dataset(*overrides).cache
    assert cache.preprocessing.normalization == [
        {"method": "ct", "limits": pytest.approx([1, 198], abs=1)},
        {"method": "percentile"},
    ]
    images, masks = read_cached_case(cache, "case0")
    assert images[..., 0][masks > 0].mean() == pytest.approx(0.5, abs=0.01)
    assert not images[..., 0][masks == 0].any()
    assert images[..., 1].mean() == pytest.approx(0.5, abs=0.02)
    assert run_cli("check", *overrides) == 0
    assert "HU; each scan's percentiles" in capsys.readouterr().out


def test_explicit_window_takes_precedence_over_ct_ranges(tmp_path):
    root = write_ct_dataset(tmp_path / "ct")
    for path in root.glob("images*/*_0001.nii"):
        path.unlink()
    (root / "dataset.json").write_text('{"modality": {"0": "CT"}, "labels": {"1": "liver"}}')
    overrides = create_overrides("folder", root, tmp_path, "dataset.window=[40,400]")
    preprocessing = prepare_test_dataset(*overrides).cache.preprocessing
    assert (preprocessing.window, preprocessing.normalization) == ([40, 400], None)


def test_class_that_resampling_erases_is_an_error(tmp_path):
    for index in range(5):
        mask = np.zeros((256, 256), np.uint8)
        mask[20:90, 20:90], mask[:, 120 + index :: 30] = 1, 2
        save_raster(tmp_path / f"thin/images/case{index}.png", mask * 80)
        save_raster(tmp_path / f"thin/masks/case{index}.png", mask)
    classes = "dataset.classes={1: organ, 2: vessel}"
    overrides = create_overrides("folder", tmp_path / "thin", tmp_path, classes)
    with pytest.raises(InputError, match=r"erases the class vessel: only 0%.*scale\.image_size"):
        prepare_test_dataset(*overrides)
    data = prepare_test_dataset(*overrides, "scale.image_size=256")
    assert (read_cached_case(data.cache, "case0")[1] == 2).sum() == 5 * 256


def test_ct_normalization_names_a_new_run_however_it_is_selected(tmp_path):
    overrides = create_overrides("folder", write_ct_dataset(tmp_path / "ct"), tmp_path)

    def plan_settings(value):
        (job,) = plan_jobs(compose_requests(*overrides, f"dataset.normalization={value}"))
        return job.record.settings["dataset"].get("normalization")

    assert plan_settings("null") == plan_settings("[ct,percentile]") == ["ct", "percentile"]
    assert plan_settings("percentile") is None
    assert plan_settings("[40,400]") == [[40, 400], [40, 400]]
    with pytest.raises(InputError, match="one entry for each channel"):
        plan_settings("[ct]")
