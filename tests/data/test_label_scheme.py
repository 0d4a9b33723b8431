"""The ignore label and regions, from `dataset.json` to the cache and to score rows."""

import json
from collections import Counter

import numpy as np
import pytest
from helpers import read_cached_case, run_cli, save_nifti, save_raster

from convformer.data.cache import open_cache
from convformer.data.datasets.nnunet import find_nnunet_cases, read_classes
from convformer.data.labels import IGNORE_INDEX
from convformer.data.overlay import draw_overlay, find_max_foreground_slice
from convformer.data.patches import PatchSampler
from convformer.data.preprocess import Preprocessing
from convformer.evaluation.scoring import evaluate_cases
from convformer.inference.postprocessing import find_connected_classes
from convformer.runs.scores import read_scores

BRATS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}


def write_description(root, labels, **entries):
    (root / "dataset.json").write_text(json.dumps({"labels": labels, **entries}))


def write_case(root, mask, labels, **entries):
    """One case, (x, y, z), whose image is 10 times its mask."""
    save_nifti(root / "imagesTr" / "a_0000.nii", 10 * mask.astype(np.int32), (1, 1, 5))
    save_nifti(root / "labelsTr" / "a.nii", mask, (1, 1, 5))
    write_description(root, labels, **entries)


def cache_dataset(root, size=16, classes=None, **options):
    cases, preprocessing = find_nnunet_cases(root).cases, Preprocessing(size, **options)
    return open_cache(root / "cache", cases, preprocessing, classes or read_classes(root))


def create_sparse_mask(ignore_label=2):
    """Label 1 in 16 voxels and background in 48, in a corner of slice 1. The rest is ignored."""
    mask = np.full((64, 64, 3), ignore_label, np.uint16)
    mask[:8, :8, 1] = 0
    mask[2:6, 2:6, 1] = 1
    return mask


@pytest.mark.parametrize(
    ("labels", "order", "expected"),
    [
        (BRATS, [1, 2, 3], {1: "whole without core", 2: "core without enhancing", 3: "enhancing"}),
        (
            {"kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2, "ignore": 4},
            [1, 3, 2],
            {1: "kidney without masses", 2: "tumor", 3: "masses without tumor"},
        ),
        ({"a": [1, 2], "b": [2, 5]}, None, {1: "a without b", 2: "a and b", 5: "b without a"}),
        ({"a": [1, 2, 3], "b": 2, "c": [3]}, None, {1: "a without b or c", 2: "b", 3: "c"}),
        ({"lungs": [1, 2], "heart": 3}, [2, 3], {2: "lungs", 3: "heart"}),
        ({"0": "background", "1": "liver", "2": "ignore"}, None, {1: "liver", 2: "ignore"}),
    ],
)
def test_classes_are_the_labels_that_regions_distinguish(tmp_path, labels, order, expected):
    write_description(tmp_path, labels, regions_class_order=order)
    assert read_classes(tmp_path) == expected


@pytest.mark.parametrize("ignore_label", [2, 255, 1000])
@pytest.mark.parametrize("options", [{}, {"patches": True}, {"spacing_mm": 1}])
def test_ignored_voxels_are_cached_but_are_in_no_statistic(tmp_path, ignore_label, options):
    write_case(tmp_path, create_sparse_mask(ignore_label), {"liver": 1, "ignore": ignore_label})
    cache = cache_dataset(tmp_path, 32, **options)
    entry, mask = cache.entries["a"], read_cached_case(cache, "a")[1]
    assert cache.classes == {1: "liver"}
    assert (entry.voxel_counts, entry.retained_counts, entry.class_slices) == ([16], [16], [[1]])
    assert set(entry.foreground_quantiles[0]) == {10}
    assert np.unique(mask).tolist() == [0, 1, IGNORE_INDEX]
    assert (mask[[0, 2]] == IGNORE_INDEX).all()
    assert find_max_foreground_slice(mask) == 1
    assert find_connected_classes([mask]) == [1]
    overlay = draw_overlay(np.zeros((8, 8, 1), np.float32), mask[0])
    assert overlay.min() == overlay.max() > 0


def test_raster_mask_with_white_ignore_label_is_not_read_as_binary(tmp_path):
    for directory in ("imagesTr", "labelsTr"):
        save_raster(tmp_path / directory / "a.png", 255 * np.eye(16, dtype=np.uint8))
    write_description(tmp_path, {"cell": 1, "ignore": 255})
    assert np.array_equal(
        read_cached_case(cache_dataset(tmp_path), "a")[1][0], IGNORE_INDEX * np.eye(16)
    )


def test_editing_the_ignore_label_rebuilds_the_cache(tmp_path):
    write_case(tmp_path, create_sparse_mask(), {"liver": 1, "ignore": 2})
    cache_dataset(tmp_path)
    write_description(tmp_path, {"liver": 1, "ignore": 3})
    with pytest.raises(ValueError, match="has label 2"):
        cache_dataset(tmp_path)


def test_configured_classes_replace_regions_and_may_include_the_ignore_label(tmp_path):
    write_case(tmp_path, np.arange(4, dtype=np.uint8).repeat(64).reshape(16, 16, 1), {})
    write_description(tmp_path, {"lungs": [1, 2], "ignore": 3})
    for classes, expected_counts in [
        (None, [128]),
        ({1: "left", 2: "right"}, [64, 64]),
        ({1: "left", 2: "right", 3: "other"}, [64, 64, 64]),
    ]:
        assert cache_dataset(tmp_path, classes=classes).entries["a"].voxel_counts == expected_counts


@pytest.mark.parametrize("foreground_fraction", [0, 1])
def test_every_patch_has_annotated_pixels(tmp_path, foreground_fraction):
    write_case(tmp_path, create_sparse_mask(), {"liver": 1, "ignore": 2})
    sampler = PatchSampler(cache_dataset(tmp_path, patches=True), ["a"], foreground_fraction)
    assert all(sampler.draw_patch([seed])[1].min() < IGNORE_INDEX for seed in range(50))


def test_wholly_ignored_case_gives_ignored_patches(tmp_path):
    write_case(tmp_path, np.full((20, 20, 2), 2, np.uint8), {"liver": 1, "ignore": 2})
    sampler = PatchSampler(cache_dataset(tmp_path, patches=True), ["a"], 0.5)
    assert (sampler.draw_patch([0])[1] == IGNORE_INDEX).all()


def test_region_rows_match_voxel_counts_outside_ignored_voxels(tmp_path):
    ground_truth, prediction = np.random.default_rng(0).integers(6, size=(2, 9, 8, 3), dtype="u1")
    regions = {"kidney": [1, 2, 3, 4], "masses": [2, 3], "tumor": [2]}
    write_case(tmp_path, ground_truth, {**regions, "ignore": 5}, regions_class_order=[1, 3, 2])
    save_nifti(tmp_path / "predictions" / "a.nii", prediction, (1, 1, 5))
    paths = {"--truth": "labelsTr", "--pred": "predictions", "--out": "scores"}
    assert run_cli("score", *(f"{flag}={tmp_path / name}" for flag, name in paths.items())) == 0
    scores = read_scores(tmp_path / "scores" / "scores.csv")
    assert [(score.label, score.class_name) for score in scores] == list(enumerate(regions, 1))
    for score, labels in zip(scores, regions.values(), strict=True):
        pairs = zip(prediction.flat, ground_truth.flat, strict=True)
        counts = Counter((p in labels, t in labels) for p, t in pairs if t != 5)
        overlap, error_count = counts[True, True], counts[True, False] + counts[False, True]
        assert score.dice == pytest.approx(2 * overlap / (2 * overlap + error_count))
        assert score.volume == pytest.approx(0.005 * (overlap + counts[True, False]))


def test_prediction_in_ignored_voxels_is_saved_but_not_scored(tmp_path):
    write_case(tmp_path, create_sparse_mask(), {"liver": 1, "ignore": 2})
    (case,), classes = find_nnunet_cases(tmp_path).cases, {1: "liver"}

    def segment_scan(scan):
        return (scan.pixels[..., 0] > 0).astype(np.uint8)

    (score,) = evaluate_cases(segment_scan, [case], classes, Preprocessing(64), tmp_path / "out")
    assert (score.dice, score.hd, score.hd_row, score.volume) == pytest.approx((1, 0, 0, 0.08))
    (path,), scan = (tmp_path / "out").iterdir(), case.open().scan
    assert np.array_equal(case.load_mask_file(path, scan, classes), segment_scan(scan))
