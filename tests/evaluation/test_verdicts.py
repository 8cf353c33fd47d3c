"""Seeded simulations of the verdicts' false positive rate under seed variance and failed training runs."""

import numpy as np
import pytest

from phmr.experiments.verdicts import Comparison, decide_verdicts

GROUPS = np.arange(4000) // 20


def simulate_verdict(generator, accuracies, control_accuracies, **fields):
    """Return the verdict on a model and its control, which have these true accuracies for each seed."""
    model, control = (
        generator.random((len(rates), len(GROUPS))) < np.array(rates)[:, None]
        for rates in (accuracies, control_accuracies)
    )
    learned = {"learned": [rate > 0.25 for rate in accuracies]}
    learned["control_learned"] = [rate > 0.25 for rate in control_accuracies]
    comparison = Comparison("claim", None, model.astype(float) - control, GROUPS, **learned | fields)
    return decide_verdicts([comparison])[0].verdict


@pytest.mark.parametrize("seed_count", [1, 4])
@pytest.mark.parametrize("seed_deviation", [0.01, 0.03, 0.05])
def test_seed_variance_rarely_gives_a_significant_verdict(seed_count, seed_deviation):
    generator = np.random.default_rng(seed_count)
    verdicts = [
        simulate_verdict(generator, *generator.normal(0.6, seed_deviation, (2, seed_count))) for _ in range(300)
    ]
    assert np.isin(verdicts, ["helps", "hurts"]).mean() <= 0.07


@pytest.mark.parametrize("control_accuracies", [[0.25], [0.25] * 4, [0.25] * 7 + [0.6]])
def test_a_control_that_failed_to_train_gives_no_significant_verdict(control_accuracies):
    generator = np.random.default_rng(0)
    accuracies = [0.6] * len(control_accuracies)
    assert simulate_verdict(generator, accuracies, control_accuracies) == "control didn't learn"
    assert simulate_verdict(generator, control_accuracies, accuracies) == "didn't learn"


def test_with_one_seed_only_a_gain_beyond_the_assumed_seed_variance_is_significant():
    generator = np.random.default_rng(0)
    assert simulate_verdict(generator, [0.66], [0.6]) == "one seed"
    assert simulate_verdict(generator, [0.85], [0.6]) == simulate_verdict(generator, [0.66] * 4, [0.6] * 4) == "helps"
