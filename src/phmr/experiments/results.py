"""The results of training. A job's result has one seed and one fold; a condition's pools several in the same type."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from pydantic import Field

from phmr.core.settings import FrozenModel
from phmr.corpus.records import Question
from phmr.corpus.traits import TraitScheme
from phmr.evaluation.metrics import (
    PersonalityMetrics,
    compute_calibration_error,
    compute_personality_metrics,
    score_prediction,
)

# The weights, in the output directory of a job that trains a model.
WEIGHTS_FILE = "weights.safetensors"
# A reasoner's cross-modal projections, in its job's output directory and in its bundle.
PROJECTIONS_FILE = "matchers.safetensors"

# The probability of each option, by question id.
Scores = dict[str, list[float]]


class TrainingHistory(FrozenModel):
    """One network's losses by epoch. `learned` is whether it was significantly above chance on dev.

    `notes` are a reasoner's warnings about its dev and test predictions.

    For a predictor, `prior` is each type's relative frequency in the training examples, and `usual` its mean predicted
    probability on them.
    """

    train_loss: list[float]
    dev_loss: list[float]
    seconds: float
    learned: bool = True
    notes: list[str] = Field(default_factory=list)
    prior: list[float] = Field(default_factory=list)
    usual: list[float] = Field(default_factory=list)


class ReasonerResult(FrozenModel):
    """A reasoner's option probabilities for the `dev` and `test` questions, with one entry per seed."""

    trainings: list[TrainingHistory]
    dev: list[Scores]
    test: list[Scores]

    @classmethod
    def from_folds(cls, results_by_seed: Sequence[Sequence[ReasonerResult]]) -> ReasonerResult:
        """Pool job results, indexed by seed and then by fold, into a condition's result."""
        trainings = []
        dev_scores = []
        test_scores = []
        for fold_results in results_by_seed:
            for result in fold_results:
                trainings += result.trainings
            dev_scores.append(_merge_scores(result.dev[0] for result in fold_results))
            test_scores.append(_merge_scores(result.test[0] for result in fold_results))
        return cls(trainings=trainings, dev=dev_scores, test=test_scores)

    @property
    def learned(self) -> bool:
        """Whether any of `trainings` was above chance on dev."""
        return any(training.learned for training in self.trainings)

    def score_examples(self, questions: Sequence[Question]) -> np.ndarray:
        """Return the per-example accuracy on the test `questions`, with shape (seeds, questions)."""
        return np.array([[score_prediction(scores[q.id], q.answer) for q in questions] for scores in self.test])

    def compute_calibration_error(self, questions: Sequence[Question]) -> float:
        """Compute the calibration error on the test `questions`, averaged over seeds."""
        confidences = np.array([[max(scores[q.id]) for q in questions] for scores in self.test])
        seed_errors = list(map(compute_calibration_error, confidences, self.score_examples(questions)))
        return float(np.mean(seed_errors))


def _merge_scores(fold_scores: Iterable[Scores]) -> Scores:
    merged: Scores = {}
    for scores in fold_scores:
        merged |= scores
    return merged


class SpeakerPrediction(FrozenModel):
    """A speaker example's gold `traits` and its predicted probabilities of `types`.

    `training` is the index, in `PredictorResult.trainings`, of the network that made the prediction.
    """

    name: str
    group: str
    words: int
    traits: list[float]
    types: list[float]
    training: int = 0


class PredictorResult(FrozenModel):
    """A personality predictor's predictions for the `test` speakers, with one list of the same speakers per seed.

    Only a single job's result has `dev` speakers.
    """

    scheme: TraitScheme
    trainings: list[TrainingHistory]
    test: list[list[SpeakerPrediction]]
    dev: list[SpeakerPrediction] = Field(default_factory=list)

    @classmethod
    def from_folds(cls, results_by_seed: Sequence[Sequence[PredictorResult]]) -> PredictorResult:
        """Pool job results, indexed by seed and then by fold, into a condition's result."""
        trainings = []
        predictions_by_seed = []
        for fold_results in results_by_seed:
            predictions = []
            for result in fold_results:
                predictions += [speaker.replace(training=len(trainings)) for speaker in result.test[0]]
                trainings.append(result.trainings[0])
            predictions_by_seed.append(predictions)
        return results_by_seed[0][0].replace(trainings=trainings, test=predictions_by_seed, dev=[])

    def exclude_groups(self, groups: Collection[str]) -> PredictorResult:
        """Return the result without the test speakers of `groups`, unless that leaves none."""
        test = [[speaker for speaker in speakers if speaker.group not in groups] for speakers in self.test]
        return self.replace(test=test) if test[0] else self

    @property
    def truth(self) -> np.ndarray:
        """The gold traits, with shape (examples, axes)."""
        return np.array([speaker.traits for speaker in self.test[0]])

    def get_predicted_traits(self) -> np.ndarray:
        """Return the predicted traits, with shape (seeds, examples, axes)."""
        type_probabilities = np.array([[speaker.types for speaker in speakers] for speakers in self.test])
        return self.scheme.to_expected_traits(type_probabilities)

    def get_baseline_traits(self) -> np.ndarray:
        """Return the expected traits under each network's training prior, with shape (seeds, examples, axes)."""
        prior_traits = self.scheme.to_expected_traits(np.array([training.prior for training in self.trainings]))
        training_indices = np.array([[speaker.training for speaker in speakers] for speakers in self.test])
        return prior_traits[training_indices]

    def compute_errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the errors of the model and of the baseline, in the metric of `scheme`. Each is (seeds, examples)."""
        model_errors = self.scheme.compute_error(self.get_predicted_traits(), self.truth)
        baseline_errors = self.scheme.compute_error(self.get_baseline_traits(), self.truth)
        return model_errors, baseline_errors

    def compute_metrics(self) -> list[PersonalityMetrics]:
        """Compute the test metrics of each seed."""
        return [
            compute_personality_metrics(self.scheme, self.truth, predicted_traits, baseline_traits)
            for predicted_traits, baseline_traits in zip(self.get_predicted_traits(), self.get_baseline_traits())
        ]
