import numpy as np
import pytest

from phmr.corpus.records import Question
from phmr.corpus.traits import MBTI
from phmr.evaluation.metrics import (
    compute_calibration_error,
    compute_personality_metrics,
    is_above_chance,
    score_prediction,
)


def test_tied_options_split_the_accuracy():
    assert [score_prediction([1, 3, 3], answer) for answer in range(3)] == [0, 0.5, 0.5]


def test_a_type_of_all_first_letters_can_be_ranked_wrongly():
    metrics = compute_personality_metrics(
        MBTI, np.ones((2, 4), int), np.full((2, 4), 0.1), np.array([0.9, 0.9, 0.9, 0.1])
    )
    assert (metrics.hamming_loss, metrics.ranking_loss, metrics.majority_loss) == (1, 1, 0.25)


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    assert compute_calibration_error(np.full(10, 0.9), np.arange(10) < 6) == pytest.approx(0.3)


def simulate_dev_scores(generator, question_count, signal):
    """Return random probabilities in which the gold answer's logit is higher by `signal`, and their questions."""
    answers = generator.integers(0, 4, question_count)
    questions = [Question(str(index), "clip", 0, 1, tuple("abcd"), answer) for index, answer in enumerate(answers)]
    weights = np.exp(generator.normal(0, 0.5, (question_count, 4)) + signal * np.eye(4)[answers])
    probabilities = weights / weights.sum(1, keepdims=True)
    return {question.id: row for question, row in zip(questions, probabilities.tolist())}, questions


@pytest.mark.parametrize("question_count", [4, 24, 200])
def test_the_best_of_twenty_epochs_at_chance_rarely_counts_as_above_chance(question_count):
    generator = np.random.default_rng(question_count)
    outcomes = [
        any(is_above_chance(*simulate_dev_scores(generator, question_count, signal=0)) for _ in range(20))
        for _ in range(100)
    ]
    assert np.mean(outcomes) <= 0.07


def test_a_model_with_signal_is_above_chance():
    generator = np.random.default_rng(0)
    assert all(is_above_chance(*simulate_dev_scores(generator, 200, signal=0.5)) for _ in range(20))
