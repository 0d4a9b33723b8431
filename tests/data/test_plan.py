import numpy as np
import pytest
from helpers import compose_config, create_disk_mask, save_nifti, save_raster

from convformer.data.prepare import complete_config


def derive_settings(root, *overrides):
    arguments = ("experiment=auto", "dataset=folder", f"dataset.root={root}", f"output_root={root}")
    return complete_config(compose_config(*arguments, *overrides)).get_plan()


def write_volumes(root, shape, spacing, radius_px, background=0, suffixes=("Tr",) * 4):
    """Cylinders, whose 2 · area / perimeter is their radius."""
    for index, suffix in enumerate(suffixes, len(list(root.glob("images*/*")))):
        disk = create_disk_mask(shape[:2], np.divide(shape[:2], 2), radius_px)
        mask = np.dstack([disk] * shape[2]).astype(np.uint8)
        image = (background + 1100 * mask.astype(np.int16) + index).astype(np.int16)
        save_nifti(root / f"images{suffix}/case{index}.nii", image, spacing)
        save_nifti(root / f"labels{suffix}/case{index}.nii", mask, spacing)
    return root


def write_photographs(root, draw_mask):
    for index in range(4):
        mask = draw_mask(400 + 100 * index)
        save_raster(root / f"images/case{index}.png", np.uint8(mask[..., None] * [200, 90, 9] + 5))
        save_raster(root / f"masks/case{index}.png", mask.astype(np.uint8))
    return root


@pytest.mark.parametrize(("radius_px", "expected_mm"), [(3, 0.56), (12, 1.4), (90, 2.49)])
def test_ct_gets_the_coarsest_spacing_that_resolves_its_class(radius_px, expected_mm, tmp_path):
    plan = derive_settings(write_volumes(tmp_path, (512, 512, 2), (0.7, 0.7, 1), radius_px, -1000))
    assert plan["dataset.spacing_mm"] == pytest.approx(expected_mm, rel=0.04)
    assert (plan["dataset.patches"], plan["scale.image_size"]) == (True, 144)
    assert plan["dataset.normalization"] == ["ct"]
    assert plan["augmentation.gamma"] == [0.9, 1.1]


def test_tiny_volumes_get_a_small_patch_and_a_shallow_network(tmp_path):
    plan = derive_settings(write_volumes(tmp_path, (36, 50, 30), (1, 1, 1), 5))
    assert (plan["dataset.spacing_mm"], plan["scale.image_size"]) == (0.8, 64)
    assert plan["backbone.widths"] == [32, 64]
    assert plan["dataset.normalization"] == ["percentile"]


def test_photographs_are_resized_whole_only_if_that_keeps_their_class(tmp_path):
    lesions = write_photographs(
        tmp_path / "lesions", lambda side: create_disk_mask((side, side), (200, 200), side / 4)
    )
    vessels = write_photographs(
        tmp_path / "vessels", lambda side: np.indices((side, side))[1] % 50 < 2
    )
    assert derive_settings(lesions)["dataset.patches"] is False
    plan = derive_settings(vessels)
    assert (plan["dataset.patches"], plan["dataset.downsampling"]) == (True, 1)


def test_test_split_does_not_affect_the_plan(tmp_path):
    plans = []
    for name, test_spacing in (("a", (1, 1, 3)), ("b", (9, 9, 30))):
        root = write_volumes(tmp_path / name, (64, 64, 2), (1, 1, 3), 9)
        write_volumes(root, (90, 90, 2), test_spacing, 2, -1000, suffixes=("Ts",) * 5)
        plans.append(derive_settings(root))
    assert plans[0] == plans[1]


def test_overrides_are_kept_and_the_other_rules_follow_them(tmp_path):
    root = write_volumes(tmp_path, (128, 128, 2), (1, 1, 3), 9)
    plan = derive_settings(root, "dataset.spacing_mm=4", "augmentation.flip=both")
    assert plan.keys().isdisjoint(["dataset.spacing_mm", "augmentation.flip"])
    assert (plan["scale.image_size"], plan["backbone.widths"]) == (32, [32])
    assert "backbone.widths" not in derive_settings(root, "backbone=setr")


def test_only_photographs_get_a_pretrained_encoder(tmp_path):
    root = write_photographs(
        tmp_path / "rgb", lambda side: create_disk_mask((side, side), radius=99)
    )
    plan = derive_settings(root)
    assert plan["backbone.timm_encoder"] == plan["backbone.pretrained"] == "convnext_atto.d2_in1k"
    assert plan["scale.image_size"] % 32 == 0
    plan = derive_settings(root, "backbone.timm_encoder=null")
    assert plan["scale.image_size"] == 144
    assert derive_settings(root, "scale=tiny")["backbone.pretrained"] is None
    assert "backbone.timm_encoder" not in derive_settings(root, "backbone=setr")
    plan = derive_settings(write_volumes(tmp_path / "mri", (64, 64, 2), (1, 1, 3), 9))
    assert plan["backbone.timm_encoder"] is plan["backbone.pretrained"] is None
