"""Validates the intervals, the tests and the promotion rule on simulations with known ground truth."""

import numpy as np
import pytest
from statsmodels.stats.multitest import multipletests

from phmr.evaluation.statistics import apply_holm_correction, compute_accuracy_interval, exceeds_margin, run_paired_test

# The Monte Carlo error is about 0.5 percentage points, which is small against the bounds below.
SIMULATION_COUNT = 1500


def simulate_accuracies(generator, group_count=28, seed_count=1, effect=0.0, seed_std=0.0, group_size=16):
    """Return the accuracies (seeds, questions) of a model and its control, and each question's group.

    The control's true accuracy is 0.6, and the model's is 0.6 + `effect`. Groups have unequal sizes, and a random
    effect for each model.
    """
    groups = np.repeat(np.arange(group_count), generator.integers(group_size // 5, 2 * group_size, group_count))
    difficulty = generator.random(len(groups))

    def sample_accuracies(mean):
        rates = mean + generator.normal(0, 0.06, group_count)[groups] + generator.normal(0, seed_std, (seed_count, 1))
        draws = np.where(generator.random(len(groups)) < 0.4, difficulty, generator.random(rates.shape))
        return (draws < rates).astype(float)

    return sample_accuracies(0.6 + effect), sample_accuracies(0.6), groups


def simulate_test(generator, **options):
    model, control, groups = simulate_accuracies(generator, **options)
    return run_paired_test(model - control, groups)


@pytest.mark.parametrize(
    ("group_count", "seed_count"),
    [(2, 1), (2, 8), (3, 2), (5, 4), (9, 1), (10, 1), (10, 2), (10, 8), (30, 4), (200, 1), (200, 2)],
)
def test_intervals_have_95_percent_coverage_and_agree_with_the_p_value(group_count, seed_count):
    generator = np.random.default_rng(group_count * seed_count)
    seed_std = 0.015 if seed_count > 1 else 0.0
    outcomes = []
    for _ in range(SIMULATION_COUNT):
        model, control, groups = simulate_accuracies(generator, group_count, seed_count, seed_std=seed_std)
        accuracy = compute_accuracy_interval(model, groups)
        test = run_paired_test(model - control, groups)
        covers_zero = test.interval.low <= 0 <= test.interval.high
        assert covers_zero == (test.p >= 0.05)
        outcomes.append([accuracy.low <= 0.6 <= accuracy.high, covers_zero])
    max_coverage = 0.995 if seed_count == 2 else 0.98
    for coverage in np.mean(outcomes, 0):
        assert 0.93 <= coverage <= (1 if group_count < 10 else max_coverage)


@pytest.mark.parametrize("seed_count", [2, 4])
def test_seeds_that_agree_by_chance_dont_narrow_an_interval(seed_count):
    generator = np.random.default_rng(0)
    groups = np.arange(440) // 16
    accuracies = np.array([generator.permutation(440) < 150 for _ in range(seed_count)], float)
    actual = compute_accuracy_interval(accuracies, groups)
    expected = compute_accuracy_interval(accuracies.mean(0, keepdims=True), groups)
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high))


def test_the_false_positive_rate_is_near_alpha_when_seed_variance_dominates():
    generator = np.random.default_rng(0)
    options = {"group_count": 150, "seed_count": 2, "seed_std": 0.03, "group_size": 40}
    tests = [simulate_test(generator, **options) for _ in range(SIMULATION_COUNT)]
    assert 0.03 <= np.mean([test.p < 0.05 for test in tests]) <= 0.07


def test_the_minimum_detectable_effect_has_80_percent_power():
    generator = np.random.default_rng(1)
    effect = np.mean([apply_holm_correction([simulate_test(generator)])[0].detectable for _ in range(30)])
    assert 0.72 < np.mean([simulate_test(generator, effect=effect).verdict == "helps" for _ in range(400)]) < 0.88


def test_holm_correction_matches_statsmodels():
    tests = [simulate_test(np.random.default_rng(seed), effect=0.08) for seed in range(8)]
    expected = multipletests([test.p for test in tests], method="holm")[1]
    assert [test.p for test in apply_holm_correction(tests)] == pytest.approx(expected)


@pytest.mark.parametrize("correct_count", [0, 2, 7])
def test_two_groups_that_agree_give_a_wide_interval(correct_count):
    accuracies = np.array([([1.0] * correct_count + [0.0] * (7 - correct_count)) * 2])
    groups = ["a"] * 7 + ["b"] * 7
    interval = compute_accuracy_interval(accuracies, groups)
    (test,) = apply_holm_correction([run_paired_test(np.zeros_like(accuracies), groups)])
    assert interval.high - interval.low > 0.5
    assert test.detectable > 0.5


def test_a_single_group_is_never_significant():
    assert run_paired_test(np.ones((1, 500)), ["a"] * 500).verdict == "can't tell"


def simulate_retraining(generator, group_count, mean_gain):
    """Return the champion's true accuracy after 100 rounds. Each challenger starts from it and early-stops on dev."""
    champion = 0.6
    for _ in range(100):
        challenger = champion + generator.normal(mean_gain, 0.03)
        old, new, groups = simulate_accuracies(generator, group_count, effect=champion - challenger - 0.01)
        if exceeds_margin(run_paired_test(new - old, groups).interval, margin=0):
            champion = challenger
    return champion


@pytest.mark.parametrize("group_count", [2, 10, 200])
def test_repeated_retraining_does_not_degrade_the_champion_and_promotes_true_gains(group_count):
    generator = np.random.default_rng(group_count)
    assert np.mean([simulate_retraining(generator, group_count, mean_gain=-0.02) for _ in range(10)]) >= 0.595
    if group_count == 200:
        assert simulate_retraining(generator, group_count, mean_gain=0) > 0.7
