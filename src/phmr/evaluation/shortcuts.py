"""Detects answer-only shortcuts: rules and models that beat chance without reading a question's context."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from phmr.core.errors import Problem
from phmr.corpus.problems import create_finding
from phmr.corpus.records import SPLITS, Dataset, Question
from phmr.corpus.splits import assign_folds, has_cross_group_options
from phmr.corpus.words import split_words
from phmr.evaluation.metrics import score_prediction, score_rule

# A shortcut is reported if its accuracy exceeds chance by this margin, and by this many standard errors.
_MIN_ACCURACY_MARGIN = 0.03
_MIN_STANDARD_ERRORS = 3.5
_MAX_QUESTIONS = 10_000
_FOLD_COUNT = 5
# The most frequent words include pronouns and suffixes, and each person has enough examples of them.
_COMMON_WORD_COUNT = 60
_L2_COEFFICIENT = 9
# A significant shortcut is fitted in far fewer solver iterations.
_MAX_ITERATIONS = 30
# Length is one feature among thousands, and unscaled it would be suppressed by the L2 regularization.
_LENGTH_SCALE = 4

# The sparse features of each of a question's options, by feature name.
OptionFeatures = list[dict[str, float]]


def find_shortcuts(dataset: Dataset, questions: list[Question]) -> Iterator[Problem]:
    """Yield a finding for each rule or answer-only model that beats chance on the labelled `questions`."""
    chance = float(np.mean([score_rule("random", question) for question in questions]))

    def describe_accuracy(accuracies: Sequence[float]) -> str:
        return f"gets {np.mean(accuracies):.0%} where chance is {chance:.0%}"

    for rule in ("longest", "shortest"):
        accuracies = [score_rule(rule, question) for question in questions]
        if _is_significant(accuracies, chance):
            message = f"the {rule}-option rule {describe_accuracy(accuracies)}"
            yield create_finding(f"{rule}-option", "questions", message)
    for model_input, accuracies in score_answer_only_models(dataset, questions).items():
        if _is_significant(accuracies, chance):
            message = f"a linear model that sees only {model_input} {describe_accuracy(accuracies)}"
            yield create_finding("options-only", "questions", message)
    for index in range(max(len(question.options) for question in questions)):
        accuracies = [float(question.answer == index) for question in questions]
        if _is_significant(accuracies, chance):
            message = f"answer positions are skewed: {np.mean(accuracies):.0%} of the gold answers have index {index}"
            yield create_finding("answer-position", "questions", message)


def _is_significant(accuracies: Sequence[float], chance: float) -> bool:
    """Return whether the mean of the per-question `accuracies` is far enough above `chance` to report."""
    standard_error = math.sqrt(chance * (1 - chance) / len(accuracies))
    margin = sum(accuracies) / len(accuracies) - chance
    return margin > max(_MIN_ACCURACY_MARGIN, _MIN_STANDARD_ERRORS * standard_error)


def score_answer_only_models(dataset: Dataset, questions: list[Question]) -> dict[str, list[float]]:
    """Return each answer-only model's cross-validated per-question accuracies, keyed by a description of its input."""
    questions = questions[:: math.ceil(len(questions) / _MAX_QUESTIONS)]
    folds = _assign_question_folds(dataset, questions)
    if len(set(folds)) < 2:
        return {}
    words_by_option = {option: split_words(option) for question in questions for option in question.options}
    frequencies = Counter(word for words in words_by_option.values() for word in set(words))
    common_words = set(sorted(frequencies, key=lambda word: (-frequencies[word], word))[:_COMMON_WORD_COUNT])

    def extract_lexical_features(question: Question) -> OptionFeatures:
        """Extract each option's unigrams, bigrams, first and last character, and log length."""
        features = []
        for option in question.options:
            words = words_by_option[option]
            names = [*words, *map(" ".join, pairwise(words)), option[0], option[-1]]
            features.append(dict.fromkeys(names, 1.0) | {"": _LENGTH_SCALE * math.log(len(option))})
        return features

    def extract_person_features(question: Question) -> OptionFeatures:
        """Extract each option's common words, crossed with the question's person."""
        # Generated options that don't name their person are utterances, and are meant to test speaking style.
        if question.generated and question.person and question.person not in question.options[0]:
            return [{} for _ in question.options]
        option_words = [words_by_option[option] for option in question.options]
        # Without a `person`, the rarest word that all options share is probably the name.
        shared_words = set(option_words[0]).intersection(*option_words)
        person = question.person or min(shared_words, key=lambda word: (frequencies[word], word), default="")
        features = []
        for words in option_words:
            features.append({f"{person} {word}": 1.0 for word in words if word in common_words})
        return features

    return {
        "the options": _run_cross_validation(questions, extract_lexical_features, folds),
        "how the options' words fit their person": _run_cross_validation(questions, extract_person_features, folds),
    }


def _assign_question_folds(dataset: Dataset, questions: Sequence[Question]) -> list[int]:
    """Return each question's fold index: by group, or by split if options are reused across groups.

    A text that is a distractor in one fold and a gold answer in another would push any model far below chance, which
    would hide a shortcut.
    """
    options = [option for question in questions for option in question.options]
    clips = [dataset.clips[question.clip] for question in questions]
    has_reused_options = not dataset.settings.options_within and 2 * len(set(options)) < len(options)
    if has_reused_options or has_cross_group_options(dataset):
        return [SPLITS.index(clip.split or "train") for clip in clips]
    fold_by_group = assign_folds((clip.group for clip in clips), _FOLD_COUNT)
    return [fold_by_group[clip.group] for clip in clips]


def _build_feature_matrix(option_features: OptionFeatures, option_counts: Sequence[int]) -> Any:
    """Build a sparse (options, features) matrix, centered within each question. `option_counts` is per question."""
    from scipy import sparse

    column_by_name: dict[str, int] = {}
    coordinates = []
    values = []
    for row, features in enumerate(option_features):
        # The all-zero column keeps the matrix valid if no option has any feature.
        for name, value in (features | {" ": 0}).items():
            coordinates.append((row, column_by_name.setdefault(name, len(column_by_name))))
            values.append(float(value))
    matrix: Any = sparse.csr_array((values, np.array(coordinates).T))
    row_count = len(option_features)
    question_indices = np.repeat(np.arange(len(option_counts)), option_counts)
    membership = sparse.csr_array((np.ones(row_count), (np.arange(row_count), question_indices)))
    question_means = sparse.diags_array(np.reciprocal(option_counts, dtype=float)) @ membership.T @ matrix
    return (matrix - membership @ question_means).tocsr()


def _run_cross_validation(
    questions: Sequence[Question], extract_features: Callable[[Question], OptionFeatures], folds: Sequence[int]
) -> list[float]:
    """Return each question's out-of-fold accuracy under ridge regression on its centered option features.

    It calls `lsqr`, the solver of scikit-learn's `Ridge`, since importing scikit-learn takes longer than the check.
    """
    from scipy.sparse.linalg import lsqr

    option_counts = [len(question.options) for question in questions]
    option_features = []
    centered_labels = []
    for question, option_count in zip(questions, option_counts):
        option_features += extract_features(question)
        centered_labels += [(index == question.answer) - 1 / option_count for index in range(option_count)]
    matrix = _build_feature_matrix(option_features, option_counts)
    targets = np.array(centered_labels)
    option_folds = np.repeat(folds, option_counts)
    scores = np.zeros(len(targets))
    for fold in set(folds):
        is_test = option_folds == fold
        weights, *_ = lsqr(
            matrix[~is_test], targets[~is_test], _L2_COEFFICIENT**0.5, atol=1e-4, btol=1e-4, iter_lim=_MAX_ITERATIONS
        )
        scores[is_test] = matrix[is_test] @ weights
    # Rounding lets options with equal features tie exactly.
    question_scores = np.split(scores.round(9), np.cumsum(option_counts)[:-1])
    return [score_prediction(row.tolist(), question.answer) for question, row in zip(questions, question_scores)]
