import math

import numpy as np
import pytest
from scipy import stats

from convformer.reporting.statistics import (
    MetricSample,
    apply_holm_correction,
    compare_samples,
    compute_confidence_interval,
    compute_thresholded_jaccard,
)
from convformer.runs.scores import Score


def create_score(patient, dice, label=1):
    return Score("case", patient, label, f"class {label}", dice, 0, 0, 0, "mm", 0, "")


def simulate_sample(generator, expected_dice):
    """Simulate two frames and three classes for each patient, with a shared patient offset."""
    patient_count = len(expected_dice)
    patient_dice = expected_dice + generator.normal(0, 0.01, patient_count)
    dice = patient_dice[:, None, None] + generator.normal(0, 0.01, (patient_count, 2, 3))
    sums = dice.sum(1, keepdims=True)
    patients = [f"{index:02d}" for index in range(patient_count)]
    return MetricSample(patients, sums, np.full(sums.shape, 2.0))


def test_rejection_rate_and_coverage_are_nominal_under_null_hypothesis():
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(400):
        expected_dice = generator.beta(45, 5, 20)  # skewed, with a mean of 0.9
        sample = simulate_sample(generator, expected_dice)
        comparison = compare_samples(sample, simulate_sample(generator, expected_dice))
        lower, upper = compute_confidence_interval(sample)
        covers_zero = np.prod(comparison.confidence_interval) < 0
        outcomes.append((comparison.patient_p_value < 0.05, lower < 0.9 < upper, covers_zero))
    assert np.mean(outcomes, 0) == pytest.approx([0.05, 0.95, 0.95], abs=0.025)


def simulate_replicates(generator, patient_dice, replicate_count, seed_deviation):
    seed_offsets = generator.normal(0, seed_deviation, replicate_count)
    noise = generator.normal(0, 0.01, (len(patient_dice), replicate_count))
    sums = (patient_dice[:, None] + seed_offsets + noise)[..., None]
    return MetricSample(list(map(str, range(len(sums)))), sums, np.ones_like(sums))


@pytest.mark.parametrize(
    ("replicate_counts", "seed_deviation"), [((2, 2), 0.06), ((3, 1), 0.03), ((5, 5), 0.01)]
)
def test_intervals_cover_the_mean_over_patients_and_seeds(replicate_counts, seed_deviation):
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(200):
        patient_dice = generator.normal(0.6, 0.05, 20)
        sample, baseline = (
            simulate_replicates(generator, patient_dice, count, seed_deviation)
            for count in replicate_counts
        )
        lower, upper = compute_confidence_interval(sample)
        covers_zero = np.prod(compare_samples(sample, baseline).confidence_interval) < 0
        outcomes.append((lower < 0.6 < upper, covers_zero))
    assert np.mean(outcomes, 0) == pytest.approx([0.96, 0.96], abs=0.039)


def create_constant_sample(means, is_fixed=False):
    replicates = [[create_score(patient, mean) for patient in "abc"] for mean in means]
    return MetricSample.from_scores(replicates, is_fixed=is_fixed)


def test_two_distant_seeds_give_a_wide_interval():
    assert compute_confidence_interval(create_constant_sample([0.503, 0.377])) == (0, 1)


def test_without_patient_variation_intervals_and_p_values_are_those_of_t_tests():
    means, other_means = [0.80, 0.83, 0.81, 0.86], [0.74, 0.79, 0.70]
    sample = create_constant_sample(means)
    expected_interval = stats.ttest_1samp(means, 0).confidence_interval()
    assert compute_confidence_interval(sample) == pytest.approx(tuple(expected_interval))
    expected = stats.ttest_ind(means, other_means, equal_var=False)
    comparison = compare_samples(sample, create_constant_sample(other_means))
    assert comparison.confidence_interval == pytest.approx(tuple(expected.confidence_interval()))
    assert comparison.seed_p_value == pytest.approx(expected.pvalue)
    comparison = compare_samples(sample, create_constant_sample([0.75], is_fixed=True))
    assert comparison.seed_p_value == pytest.approx(stats.ttest_1samp(means, 0.75).pvalue)
    comparison = compare_samples(sample, create_constant_sample([0.75]))
    expected_interval = stats.ttest_ind(means, [0.75]).confidence_interval()
    assert comparison.confidence_interval == pytest.approx(tuple(expected_interval))


def test_paired_comparison_detects_small_consistent_gain():
    generator = np.random.default_rng(0)
    expected_dice = generator.beta(9, 2, 20)
    sample = simulate_sample(generator, expected_dice + 0.02)
    comparison = compare_samples(sample, simulate_sample(generator, expected_dice))
    assert comparison.patient_p_value < 0.001
    assert 0 < comparison.confidence_interval[0] < 0.02 < comparison.confidence_interval[1]


def test_repeated_frames_do_not_narrow_confidence_interval():
    scores = [
        create_score(str(index), dice) for index, dice in enumerate(np.linspace(0.6, 0.9, 12))
    ]
    expected = compute_confidence_interval(MetricSample.from_scores([scores]))
    repeated_sample = MetricSample.from_scores([scores * 10])
    assert compute_confidence_interval(repeated_sample) == pytest.approx(expected)


def test_mean_averages_cases_then_classes_then_seeds_and_excludes_nan():
    first_seed = [("a", 0.2), ("b", 0.4), ("a", 0.9, 2), ("b", math.nan, 2)]
    second_seed = [("a", 0.8), ("a", 0.8, 2)]
    sample = MetricSample.from_scores(
        [[create_score(*row) for row in rows] for rows in (first_seed, second_seed)]
    )
    assert (sample.mean, sample.standard_deviation) == pytest.approx((0.7, 0.02**0.5))


def test_holm_correction_ignores_nan():
    adjusted = apply_holm_correction([0.01, 0.04, math.nan, 0.03, 0.005])
    assert adjusted == pytest.approx([0.03, 0.06, math.nan, 0.06, 0.02], nan_ok=True)


def test_jaccard_below_threshold_is_zero():
    values = [compute_thresholded_jaccard(create_score("a", dice)) for dice in (0.8, 0.75)]
    assert values == pytest.approx([2 / 3, 0])


@pytest.mark.parametrize("union", [20, 100, 1_000_000, 30_000_000])
def test_jaccard_threshold_is_inclusive(union):
    overlap = 13 * union // 20
    scores = (create_score("a", 2 * count / (count + union)) for count in (overlap, overlap - 1))
    assert list(map(compute_thresholded_jaccard, scores)) == pytest.approx([0.65, 0])
