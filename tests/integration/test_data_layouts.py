"""Training and scoring on the ISIC, ICH and nnU-Net directory layouts."""

import json

import numpy as np
import pytest
from helpers import (
    create_disk_mask,
    create_overrides,
    load_nifti,
    prepare_test_dataset,
    read_cached_case,
    save_nifti,
    save_raster,
    train_run,
    write_raster_dataset,
)
from PIL import Image

from convformer.data.datasets import isic
from convformer.runs.scores import read_scores


def test_isic_trains_and_scores_on_the_source_grid(tmp_path):
    names = [f"ISIC_{number:07d}" for number in range(10)]
    images, masks = tmp_path / isic.IMAGE_DIRECTORY, tmp_path / isic.MASK_DIRECTORY
    write_raster_dataset(images, masks, names, "_segmentation", ".jpg")
    (images / "ATTRIBUTION.txt").write_text("text")
    run = train_run(*create_overrides("isic", tmp_path, tmp_path / "out"))
    scores = read_scores(run.scores_path)
    assert [(score.class_name, score.unit) for score in scores] == [("lesion", "px")] * 2
    assert Image.open(run.predictions_directory / f"{scores[0].case}.png").size == (64, 48)
    assert run.require_record().data.preprocessing["channels"] == 3


def create_head_ct(number):
    """Return Hounsfield units and a haemorrhage mask, (x, y, z). It is empty for odd `number`."""
    head = np.where(create_disk_mask((48, 48), (24, 24), 20 + number / 3), 30, -1000)
    head = head[..., None].repeat(11, 2)
    mask = np.zeros(head.shape, bool)
    mask[..., 9] = create_disk_mask((48, 48), (20, 20 + number), 6) & (number % 2 == 0)
    return (head + 40 * mask).astype(np.int16), mask


def write_ich_dataset(root, layout):
    for number in range(10):
        volume, mask = create_head_ct(number)
        if layout == "Patients_CT":
            directory = root / layout / f"{number:03d}" / "brain"
            for index in range(11):
                windowed = ((volume[..., index].T + 20) / 120).clip(0, 1) * 255
                save_raster(directory / f"{index + 1}.jpg", windowed.astype(np.uint8), quality=95)
            if mask.any():
                save_raster(directory / "10_HGE_Seg.jpg", mask[..., 9].T * np.uint8(255))
        else:
            label = np.uint8(255 if layout == "ct_scans" else 1)
            save_nifti(root / layout / f"{number:03d}.nii", volume, (0.5, 0.5, 5))
            save_nifti(root / "masks" / f"{number:03d}.nii", mask * label, (0.5, 0.5, 5))


@pytest.mark.parametrize("layout", ["images", "ct_scans", "Patients_CT"])
def test_ich_is_stratified_windowed_and_scored(tmp_path, layout):
    write_ich_dataset(tmp_path, layout)
    overrides = create_overrides("ich", tmp_path, tmp_path / "out")
    dataset = prepare_test_dataset(*overrides)
    assert [len(patients) for patients in dataset.split] == [7, 1, 2]
    positive_counts = [sum(int(name) % 2 == 0 for name in patients) for patients in dataset.split]
    assert positive_counts == [3, 1, 1]
    images, masks = read_cached_case(dataset.cache, "002")
    assert np.flatnonzero(masks.any((1, 2))).tolist() == [9]  # 10.jpg sorts after 9.jpg
    assert np.median(images[masks > 0]) == pytest.approx((70 + 20) / 120, abs=0.02)

    run = train_run(*overrides)
    assert {score.empty for score in read_scores(run.scores_path)} & {"truth", "both"}
    assert load_nifti(next(run.predictions_directory.iterdir())).shape == (48, 48, 11)


@pytest.mark.parametrize("is_4d", [False, True])
def test_nnunet_layout_trains_with_two_channels_and_a_test_set(tmp_path, is_4d):
    label_slice = np.select([create_disk_mask(radius=5), create_disk_mask()], [9, 4])
    labels = label_slice.astype(np.uint8)[..., None].repeat(3, 2)
    for number, (name, suffix) in enumerate(zip("abcde", ["Tr"] * 4 + ["Ts"], strict=True)):
        save_nifti(tmp_path / f"labels{suffix}" / f"{name}.nii.gz", labels, (1, 1, 4))
        channels = [(labels == label) * (500.0 + number) for label in (4, 9)]
        files = {f"{name}_{index:04d}": channel for index, channel in enumerate(channels)}
        for stem, volume in ({name: np.stack(channels, -1)} if is_4d else files).items():
            save_nifti(tmp_path / f"images{suffix}" / f"{stem}.nii.gz", volume, (1, 1, 4))
    metadata = {"labels": {"background": 0, "liver": 4, "tumour": 9}}
    metadata |= {"modality": {"0": "T2", "1": "ADC"}} if is_4d else {}
    (tmp_path / "dataset.json").write_text(json.dumps(metadata))
    overrides = create_overrides("folder", tmp_path, tmp_path / "out")
    images, masks = prepare_test_dataset(*overrides).cache.read_slices(range(1))
    assert images[masks == 2].mean(0) == pytest.approx([0, 1], abs=0.15)

    run = train_run(*overrides)
    rows = [(score.case, score.label, score.class_name) for score in read_scores(run.scores_path)]
    assert rows == [("e", 4, "liver"), ("e", 9, "tumour")]
    prediction = load_nifti(run.predictions_directory / "e.nii.gz")
    assert prediction.shape == labels.shape and set(np.unique(prediction)) <= {0, 4, 9}
