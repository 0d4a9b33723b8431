import math
import tracemalloc

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from medpy.metric import binary
from monai.metrics import compute_surface_dice
from scipy import ndimage
from scipy.spatial.distance import cdist

from convformer.evaluation.metrics import (
    compute_class_metrics,
    compute_distances,
    compute_overlap,
    compute_row_hausdorff,
)


def create_box_mask(rows=(50, 80), columns=(60, 100)):
    mask = np.zeros((1, 256, 256), bool)
    mask[0, slice(*rows), slice(*columns)] = True
    return mask


def create_point_mask(*points, shape=(5, 6, 7)):
    mask = np.zeros(shape, bool)
    mask[tuple(zip(*points, strict=True))] = True
    return mask


@pytest.mark.parametrize(
    ("prediction", "expected_hd_row", "expected_hd", "expected_dice"),
    [
        (create_box_mask(rows=(150, 180)), 0, 100, 0),
        (create_box_mask(columns=(65, 105)), 10, 5, 35 / 40),
        (create_box_mask(columns=(160, 200)), 40, 100, 0),
        (create_box_mask(columns=(60, 110)), 10, 10, 80 / 90),
        (create_box_mask(rows=(0, 0)), 40, math.hypot(256, 256), 0),
    ],
)
def test_box_metrics_match_known_values(prediction, expected_hd_row, expected_hd, expected_dice):
    ground_truth = create_box_mask()
    for masks in ((prediction, ground_truth), (ground_truth, prediction)):
        assert compute_row_hausdorff(*masks) == expected_hd_row
        assert compute_distances(*masks, (9, 1, 1)).hd == pytest.approx(expected_hd)
        assert compute_overlap(*masks).dice == pytest.approx(expected_dice)


@pytest.mark.parametrize(
    ("point", "expected_mm"), [((3, 2, 2), 10), ((2, 5, 2), 6), ((2, 2, 5), 1.5)]
)
def test_distances_use_spacing_of_each_axis(point, expected_mm):
    masks = create_point_mask((2, 2, 2)), create_point_mask(point)
    assert compute_distances(*masks, (10, 2, 0.5))[:3] == pytest.approx((expected_mm,) * 3)


def test_metrics_are_nan_for_two_empty_masks():
    empty = np.zeros((2, 4, 4), bool)
    values = [
        compute_overlap(empty, empty).dice,
        *compute_distances(empty, empty, (1, 1, 1)),
        compute_row_hausdorff(empty, empty),
    ]
    assert np.isnan(values).all()


def test_single_slice_distances_use_2d_contour():
    inner, outer = create_box_mask((52, 78), (62, 98)), create_box_mask()
    assert compute_distances(inner, outer, (1, 1, 1)).assd == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_distances_match_brute_force_on_isolated_points(seed):
    generator, spacing = np.random.default_rng(seed), (5, 1.5, 0.7)
    point_sets = [np.unique(2 * generator.integers(0, 6, (9, 3)), axis=0) for _ in range(2)]
    pairwise_distances = cdist(*(points * spacing for points in point_sets))
    nearest = np.concatenate([pairwise_distances.min(0), pairwise_distances.min(1)])
    masks = [create_point_mask(*points, shape=(12,) * 3) for points in point_sets]
    expected = (nearest.max(), np.percentile(nearest, 95), nearest.mean())
    assert compute_distances(*masks, spacing)[:3] == pytest.approx(expected)


def create_random_masks(seed, shape):
    """Two smooth random regions that overlap in part. Each may touch the border."""
    generator = np.random.default_rng(seed)
    shared, *separate = ndimage.gaussian_filter(generator.normal(size=(3, *shape)), (0, 1, 3, 3))
    fields = [shared + field for field in separate]
    return [field > np.quantile(field, generator.uniform(0.3, 0.98)) for field in fields]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("shape", "spacing"),
    [
        ((9, 40, 33), (5.0, 0.7, 0.7)),
        ((30, 14, 21), (0.4, 1.3, 0.9)),
        ((1, 50, 60), (1, 1, 1)),
        ((2, 3, 1100), (1.0, 0.5, 0.5)),
    ],
)
def test_metrics_match_medpy_monai_and_simpleitk(seed, shape, spacing):
    masks = create_random_masks(seed, shape)
    metrics = compute_class_metrics(*masks, spacing)
    if shape[0] == 1:
        masks, spacing = [mask[0] for mask in masks], spacing[1:]
    distances = [metric(*masks, spacing) for metric in (binary.hd, binary.hd95, binary.assd)]
    assert (metrics.hd, metrics.hd95, metrics.assd) == pytest.approx(distances, rel=1e-7)
    ratios = [metric(*masks) for metric in (binary.dc, binary.sensitivity, binary.precision)]
    assert (metrics.dice, metrics.sensitivity, metrics.precision) == pytest.approx(ratios)
    tensors = [torch.from_numpy(mask)[None, None] for mask in masks]
    expected = compute_surface_dice(*tensors, [2], True, spacing=spacing).item()
    assert metrics.surface_dice == pytest.approx(expected, abs=1e-6)
    for mask, volume_ml in zip(masks, (metrics.volume, metrics.true_volume), strict=True):
        image = sitk.GetImageFromArray(mask.astype(np.uint8))
        image.SetSpacing(spacing[::-1])
        statistics = sitk.LabelShapeStatisticsImageFilter()
        statistics.Execute(image)
        assert volume_ml == pytest.approx(statistics.GetPhysicalSize(1) / 1000)


def test_surface_dice_tolerance_is_inclusive():
    masks = create_point_mask((2, 2, 0)), create_point_mask((2, 2, 5))
    assert compute_distances(*masks, (1, 1, float(np.float32(0.4)))).surface_dice == 1
    assert compute_distances(*masks, (1, 1, 0.401)).surface_dice == 0


def test_ratios_of_one_empty_mask():
    point = create_point_mask((1, 1, 1))
    miss = compute_class_metrics(point & False, point, (1, 1, 1))
    assert (miss.surface_dice, miss.sensitivity, miss.precision, miss.volume) == (0, 0, 0, 0)
    false_positive = compute_class_metrics(point, point & False, (1, 1, 1))
    assert (false_positive.surface_dice, false_positive.precision) == (0, 0)
    assert math.isnan(false_positive.sensitivity)


@pytest.mark.parametrize("density", [1e-5, 0.6])
def test_distances_allocate_under_12_bytes_per_voxel(density):
    masks = np.random.default_rng(0).random((2, 100, 96, 96)) < density
    tracemalloc.start()
    try:
        compute_distances(*masks, (1.5, 0.7, 0.7))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 12 * masks[0].size


def test_distances_follow_a_sheared_grid():
    prediction, ground_truth = np.zeros((2, 3, 8, 8), bool)
    prediction[0, 4, 2], ground_truth[1, 1, 2] = True, True
    steps = np.array([[4.0, 0, 0], [3, 1, 0], [0, 0, 1]])  # each slice is 3 mm further down
    assert compute_distances(prediction, ground_truth, (5, 1, 1), steps).hd == pytest.approx(4)
