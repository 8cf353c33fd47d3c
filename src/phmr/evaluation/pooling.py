"""Pools the type predictions for many chunks of one speaker's dialogue into one prediction."""

from collections.abc import Sequence

import numpy as np

# The errors on one speaker's chunks are correlated, so together they count as at most this many independent chunks.
_MAX_EFFECTIVE_CHUNKS = 8
# The word count that reaches half of that maximum. Both constants were tuned on the dev episodes of two shows.
_HALF_WEIGHT_WORDS = 2000
# The weight of a uniform distribution in the prior, so that a type that is absent from training stays possible.
_PRIOR_SMOOTHING = 0.02
_MIN_PROBABILITY = 1e-6

Vector = np.ndarray | Sequence[float]


def compute_log_lift(probabilities: np.ndarray, training_mean: Vector) -> np.ndarray:
    """Return the log ratio of `probabilities` (..., types) to `training_mean`, the mean prediction on training data."""
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY) / np.maximum(training_mean, _MIN_PROBABILITY))


def pool_type_probabilities(
    probabilities: np.ndarray, word_counts: Vector, training_mean: Vector, prior: Vector
) -> np.ndarray:
    """Pool per-chunk `probabilities` (chunks, types) into one distribution (types,).

    The result starts at `prior`, the type frequencies in training, and the weight of the chunks grows with the sum of
    `word_counts`. The mean is arithmetic: a geometric mean would favor types that a model is never confident about.
    """
    word_count = np.sum(word_counts)
    mean_probabilities = np.average(probabilities, axis=0, weights=np.sqrt(np.maximum(word_counts, 1)))
    smoothed_prior = (1 - _PRIOR_SMOOTHING) * np.asarray(prior) + _PRIOR_SMOOTHING / len(prior)
    log_lift = compute_log_lift(mean_probabilities, training_mean)
    log_likelihood = log_lift * _MAX_EFFECTIVE_CHUNKS * word_count / (word_count + _HALF_WEIGHT_WORDS)
    posterior = smoothed_prior * np.exp(log_likelihood)
    return posterior / posterior.sum()
