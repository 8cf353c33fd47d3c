"""Accuracy, the rule baselines, calibration and the personality metrics."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from phmr.core.settings import FrozenModel
from phmr.corpus.records import Question
from phmr.corpus.traits import TraitScheme

RULES = ("random", "longest", "shortest")
# A dev loss within this fraction of the loss of a uniform prediction is at chance.
_MIN_RELATIVE_GAIN = 0.02
# The significance level for beating chance on dev. It is low because early stopping selects the best epoch.
_CHANCE_ALPHA = 0.002


def score_prediction(scores: Sequence[float], answer: int | None) -> float:
    """Return one question's accuracy: 1 / n if `answer` is among the n options with the highest score, else 0.

    Splitting ties makes the result independent of the order of the options. Scores that are all 0 mean that the model
    gave no answer, which is wrong.
    """
    return _score_with_ties(scores, answer) if any(scores) else 0.0


def select_answer(probabilities: Sequence[float]) -> int | None:
    """Return the index of the first most probable option, or None if all are 0, which means no answer."""
    return int(np.argmax(probabilities)) if any(probabilities) else None


def _score_with_ties(scores: Sequence[float], answer: int | None) -> float:
    max_score = max(scores)
    best_indices = [index for index, score in enumerate(scores) if score == max_score]
    return (answer in best_indices) / len(best_indices)


def compute_accuracy(scores: Mapping[str, Sequence[float]], questions: Sequence[Question]) -> float:
    """Return the mean accuracy on `questions`. `scores` maps each question id to its option scores."""
    return float(np.mean([score_prediction(scores[question.id], question.answer) for question in questions]))


def score_rule(rule: str, question: Question) -> float:
    """Return the accuracy on `question` of one of `RULES`. Length is in characters; `random` gives its expectation."""
    sign = {"random": 0, "longest": 1, "shortest": -1}[rule]
    return _score_with_ties([sign * len(option) for option in question.options], question.answer)


def is_loss_below_chance(dev_losses: Sequence[float], class_counts: Sequence[int]) -> bool:
    """Return whether any of `dev_losses` beats a uniform prediction. `class_counts` has one entry per example."""
    uniform_loss = np.log(class_counts).mean()
    return bool(min(dev_losses) < (1 - _MIN_RELATIVE_GAIN) * uniform_loss)


def is_above_chance(scores: Mapping[str, Sequence[float]], questions: Sequence[Question]) -> bool:
    """Return whether the probabilities in `scores` are significantly better than chance on `questions`.

    Either of two tests suffices: the likelihood ratio against a uniform prediction, which by Markov's inequality
    exceeds 1 / p with probability at most p, or a binomial test of accuracy, which an overconfident model can pass.
    """
    from scipy import special

    option_counts = np.array([len(question.options) for question in questions])
    gold_probabilities = np.array([scores[question.id][question.answer or 0] for question in questions])
    chance = np.mean(1 / option_counts)
    accuracy = compute_accuracy(scores, questions)
    log_likelihood_ratio = np.log(np.maximum(gold_probabilities * option_counts, 1e-300)).sum()
    binomial_p = special.bdtrc(round(accuracy * len(questions)) - 1, len(questions), chance)
    return bool(accuracy > chance and (log_likelihood_ratio > -np.log(_CHANCE_ALPHA) or binomial_p < _CHANCE_ALPHA))


def compute_calibration_error(confidence: np.ndarray, correct: np.ndarray, bins: int = 10) -> float:
    """Return the expected calibration error of `confidence` against `correct`, over `bins` equal-width bins."""
    bin_indices = np.minimum((confidence * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(bin_indices, confidence - correct)).sum() / len(confidence))


class ScoreMetrics(FrozenModel):
    """Regression metrics of continuous trait scores.

    Attributes:
        error: The mean absolute error, in percentiles.
        guess_error: The same for a baseline that predicts the training mean.
        correlation: Pearson's r for each trait, or 0 if the labels or the predictions are constant.
    """

    error: float
    guess_error: float
    correlation: dict[str, float]


class PersonalityMetrics(FrozenModel):
    """Metrics of a personality predictor. Continuous traits are binarized at the mean, and also have `scores`.

    `majority_loss` is the Hamming loss of predicting each axis's majority class in training. Bundle format 1 lacks it,
    and formats 1 and 2 lack the per-axis `calibration_error`.
    """

    hamming_loss: float
    majority_loss: float | None = None
    ranking_loss: float
    average_precision: float
    axis_accuracy: dict[str, float]
    examples: int
    scores: ScoreMetrics | None = None
    calibration_error: dict[str, float] = Field(default_factory=dict)


def compute_personality_metrics(
    scheme: TraitScheme, gold: np.ndarray, predicted: np.ndarray, prior: np.ndarray
) -> PersonalityMetrics:
    """Compare `predicted` with `gold` traits, both (examples, axes) from 0 to 1. `prior` is the training mean.

    The ranking metrics use both letters of each axis. With only the first, any prediction for ESTJ would be perfect.
    """
    from sklearn import metrics

    def add_complements(values: np.ndarray) -> np.ndarray:
        return np.hstack([values, 1 - values])

    gold_labels = (gold >= 0.5).astype(int)
    predicted_labels = (predicted >= 0.5).astype(int)
    is_correct = predicted_labels == gold_labels
    gold_letters = add_complements(gold_labels)
    letter_scores = add_complements(predicted)
    calibration_errors = {}
    if not scheme.scale:
        for axis, probabilities, axis_correct in zip(scheme.axes, predicted.T, is_correct.T):
            confidence = np.maximum(probabilities, 1 - probabilities)
            calibration_errors[axis] = compute_calibration_error(confidence, axis_correct)
    return PersonalityMetrics(
        hamming_loss=float(metrics.hamming_loss(gold_letters, add_complements(predicted_labels))),
        majority_loss=float(((prior >= 0.5) != gold_labels).mean()),
        ranking_loss=float(metrics.label_ranking_loss(gold_letters, letter_scores)),
        average_precision=float(metrics.label_ranking_average_precision_score(gold_letters, letter_scores)),
        axis_accuracy=dict(zip(scheme.axes, is_correct.mean(0).tolist())),
        examples=len(gold),
        scores=_compute_score_metrics(scheme, gold, predicted, prior) if scheme.scale else None,
        calibration_error=calibration_errors,
    )


def _compute_score_metrics(
    scheme: TraitScheme, gold: np.ndarray, predicted: np.ndarray, prior: np.ndarray
) -> ScoreMetrics:
    correlations = {}
    for trait, gold_scores, predicted_scores in zip(scheme.columns, gold.T, predicted.T):
        is_defined = np.ptp(gold_scores) and np.ptp(predicted_scores)
        correlations[trait] = float(np.corrcoef(gold_scores, predicted_scores)[0, 1]) if is_defined else 0.0
    return ScoreMetrics(
        error=float(scheme.compute_error(predicted, gold).mean()),
        guess_error=float(scheme.compute_error(prior, gold).mean()),
        correlation=correlations,
    )
