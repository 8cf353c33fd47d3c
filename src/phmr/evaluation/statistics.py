"""Confidence intervals and paired tests for means over seeds and questions.

There are two sources of variance: the sample of test groups, and the training seed. Each has separate degrees of
freedom, and the Cochran-Cox approximation combines them. With one seed the second source can't be estimated, so a
result applies only to the trained models. `tests/evaluation/test_statistics.py` validates this module by simulation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

ALPHA = 0.05
_POWER = 0.8
# The assumed standard deviation of accuracy between seeds, when there is only one seed. It is conservative.
ASSUMED_SEED_DEVIATION = 0.05
_MIN_P_VALUE = 1e-100
# Fewer groups often agree by chance, so their between-group variance is used only if it widens the interval.
_MIN_RELIABLE_GROUP_COUNT = 10
# At least this fraction of the between-group variance remains after subtracting its overlap with the seed variance.
_MIN_GROUP_VARIANCE_FRACTION = 0.1


@dataclass(frozen=True)
class Interval:
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Uncertainty:
    """The variance components of a mean.

    Attributes:
        variances: The between-group component, then any between-seed component.
        degrees: The degrees of freedom of each component.
        min_variance: The between-group variance with the trained models held fixed. It is a lower bound, so that
            seeds that agree by chance can't narrow an interval.
    """

    variances: tuple[float, ...]
    degrees: tuple[float, ...]
    min_variance: float

    def compute_half_width(self, tail_probability: float) -> float:
        """Return the margin by which the estimate exceeds the true mean with `tail_probability`."""
        from scipy import special

        quantiles = -special.stdtrit(self.degrees, tail_probability)
        half_width = np.average(quantiles, weights=self.variances) * np.sqrt(sum(self.variances))
        return float(max(half_width, quantiles[0] * np.sqrt(self.min_variance)))

    def compute_p_value(self, mean: float) -> float:
        """Return the two-sided p-value: the level at which the confidence interval around `mean` ends at zero."""
        from scipy import optimize

        def compute_excess_width(log_p: float) -> float:
            return self.compute_half_width(np.exp(log_p) / 2) - abs(mean)

        min_log_p = np.log(_MIN_P_VALUE)
        if compute_excess_width(0) >= 0:
            return 1.0
        if compute_excess_width(min_log_p) <= 0:
            return _MIN_P_VALUE
        return float(np.exp(optimize.root_scalar(compute_excess_width, bracket=(min_log_p, 0)).root))


@dataclass(frozen=True)
class Difference:
    """The result of a paired test. `detectable` is the minimum detectable effect at 80% power.

    With a single group, `uncertainty` is None and the test is never significant.
    """

    interval: Interval
    p: float
    uncertainty: Uncertainty | None
    detectable: float = 1.0

    @property
    def verdict(self) -> Literal["helps", "hurts", "can't tell"]:
        """The sign of the difference if it is significant at `ALPHA`, and otherwise "can't tell"."""
        if self.p >= ALPHA:
            return "can't tell"
        return "helps" if self.interval.mean > 0 else "hurts"


def _estimate_uncertainty(values: np.ndarray, groups: Sequence[str]) -> Uncertainty | None:
    """Estimate the variance of the mean of `values` (seeds, questions), or return None if there is only one group.

    `groups` has each question's group. The between-group component is Bell and McCaffrey's cluster-robust estimate,
    which allows for unequal group sizes.
    """
    _, group_indices, group_sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    if len(group_sizes) < 2:
        return None
    seed_count, question_count = values.shape
    group_fractions = group_sizes / question_count
    residual_sums = np.array([np.bincount(group_indices, row - row.mean()) for row in values])
    residuals = residual_sums / (question_count * np.sqrt(1 - group_fractions))
    leverages = group_fractions**2 / (1 - group_fractions)
    degrees = 1 / ((group_fractions**2).sum() + leverages.sum() ** 2 - (leverages**2).sum())
    has_few_groups = len(group_sizes) < _MIN_RELIABLE_GROUP_COUNT
    iid_variance = values.mean(0).var() / question_count
    group_variance = max(
        (residuals.mean(0) ** 2).sum(),
        iid_variance * (1 if has_few_groups else 0.5),
        # Even if all values are equal, one more question could have differed.
        1 / question_count**2,
    )
    if seed_count == 1:
        return Uncertainty((group_variance,), (degrees,), group_variance)
    # The seed-by-group interaction is in both components, so it is subtracted from the between-group one.
    interaction_variance = 0 if has_few_groups else residuals.var(0, ddof=1).sum() / seed_count
    group_component = max(group_variance - interaction_variance, _MIN_GROUP_VARIANCE_FRACTION * group_variance)
    seed_component = values.mean(1).var(ddof=1) / seed_count
    return Uncertainty((group_component, seed_component), (degrees, seed_count - 1), group_variance)


def compute_accuracy_interval(accuracies: np.ndarray, groups: Sequence[str]) -> Interval:
    """Return the mean of `accuracies` (seeds, questions), with Wilson's interval at the effective sample size.

    `accuracies` range from 0 to 1, and `groups` has each question's group.
    """
    from scipy import special
    from statsmodels.stats.proportion import proportion_confint

    mean = float(accuracies.mean())
    uncertainty = _estimate_uncertainty(accuracies, groups)
    if uncertainty is None:
        return Interval(mean, 0.0, 1.0)
    question_count = accuracies.shape[1]
    smoothed_mean = (mean * question_count + 1) / (question_count + 2)
    precision = (special.ndtri(ALPHA / 2) / uncertainty.compute_half_width(ALPHA / 2)) ** 2
    effective_count = smoothed_mean * (1 - smoothed_mean) * precision
    bounds = proportion_confint(mean * effective_count, effective_count, ALPHA, "wilson")
    low, high = np.array(bounds).clip(0, 1).tolist()
    return Interval(mean, min(low, mean), max(high, mean))


def run_paired_test(differences: np.ndarray, groups: Sequence[str]) -> Difference:
    """Test whether the mean of the accuracy `differences` (seeds, questions) is zero.

    `groups` has each question's group. The interval excludes zero if and only if p is below `ALPHA`.
    """
    mean = float(differences.mean())
    uncertainty = _estimate_uncertainty(differences, groups)
    if uncertainty is None:
        return Difference(Interval(mean, -1.0, 1.0), 1.0, None)
    half_width = uncertainty.compute_half_width(ALPHA / 2)
    interval = Interval(mean, max(mean - half_width, -1.0), min(mean + half_width, 1.0))
    return Difference(interval, uncertainty.compute_p_value(mean), uncertainty)


def add_seed_variance(test: Difference, trained_model_count: int) -> Difference:
    """Recompute the p-value of a single-seed `test` with an assumed seed variance for each trained model in it."""
    if test.uncertainty is None:
        return test
    variances = (*test.uncertainty.variances, trained_model_count * ASSUMED_SEED_DEVIATION**2)
    uncertainty = Uncertainty(variances, (*test.uncertainty.degrees, np.inf), test.uncertainty.min_variance)
    return replace(test, p=uncertainty.compute_p_value(test.interval.mean), uncertainty=uncertainty)


def apply_holm_correction(tests: Sequence[Difference]) -> list[Difference]:
    """Return `tests` with `p` and `detectable` corrected for multiple comparisons by Holm's method."""

    def compute_detectable_effect(uncertainty: Uncertainty | None) -> float:
        if uncertainty is None:
            return 1.0
        critical_value = uncertainty.compute_half_width(ALPHA / 2 / len(tests))
        return min(1.0, critical_value + uncertainty.compute_half_width(1 - _POWER))

    # statsmodels' implementation runs a full garbage collection on each call.
    p_values = np.array([test.p for test in tests])
    order = p_values.argsort()
    sorted_adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(tests), 0, -1)).clip(max=1)
    return [
        replace(test, p=float(p_value), detectable=compute_detectable_effect(test.uncertainty))
        for test, p_value in zip(tests, sorted_adjusted[order.argsort()])
    ]


def exceeds_margin(difference: Interval, margin: float) -> bool:
    """Return whether the lower bound of `difference` reaches `margin`, so that noise and ties promote no model."""
    return difference.low >= margin
