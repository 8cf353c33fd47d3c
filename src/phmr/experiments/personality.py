"""Personality prediction: the `TraitEstimator` protocol, and its neural and ridge regression implementations.

`phmr.training.profiles` and the line table take seconds to import, so the functions that need them import them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
import safetensors.numpy
import safetensors.torch

from phmr.corpus.casts import CastIndex
from phmr.corpus.hiding import NO_WINDOWS, scene_of
from phmr.corpus.modalities import Modalities
from phmr.corpus.records import Clip, Dataset, Question, Split
from phmr.corpus.speaker_documents import (
    build_speaker_documents,
    list_scene_speakers,
    remove_masked_lines,
    split_speeches,
)
from phmr.corpus.speakers import SpeakerExample, split_speakers
from phmr.corpus.splits import assign_folds
from phmr.corpus.traits import Traits, fit_trait_scheme
from phmr.evaluation.metrics import is_loss_below_chance
from phmr.evaluation.pooling import Vector, pool_type_probabilities
from phmr.experiments.fitting import create_encoder, get_device, load_for_inference, save_training_result, train_network
from phmr.experiments.folds import FoldData
from phmr.experiments.results import WEIGHTS_FILE, PredictorResult, SpeakerPrediction, TrainingHistory
from phmr.features.runtime import Runtime
from phmr.models.layers import Predictor
from phmr.models.settings import ModelSettings
from phmr.store.feature_sets import FeatureSets
from phmr.store.results import RESULT
from phmr.training.batches import Examples
from phmr.training.encoding import Encoder
from phmr.training.examples import encode_speakers, predict_cast_traits, predict_type_probabilities
from phmr.training.scenes import build_clip_speaker_examples
from phmr.training.settings import TrainSettings

if TYPE_CHECKING:
    from phmr.features.text.line_table import LineTable

# Predicted traits, by question id and then by character key.
TraitsByQuestion = dict[str, dict[str, Traits]]
# How an utterance's influence on a prediction is measured: by removing it from its example, or by scoring it alone.
Attribution = Literal["ablation", "isolated_score"]

# The number of networks that are trained to predict the traits for training questions out of sample.
_CROSS_FIT_FOLDS = 3


@dataclass(frozen=True)
class PredictorInputs:
    """The data and settings that a predictor is trained with. `unseen` is as in `split_speakers`."""

    fold: FoldData
    model: ModelSettings
    train: TrainSettings
    modalities: Modalities
    unseen: int | None


@dataclass(frozen=True)
class SavedPredictor:
    """A bundle's predictor, and the `dataset` to apply it to. `load_network` builds its network for given examples."""

    runtime: Runtime
    dataset: Dataset
    encoder: Encoder
    modalities: Modalities
    weights_path: Path
    load_network: Callable[[Examples], Predictor]

    @cached_property
    def line_table(self) -> LineTable:
        """The embeddings and n-gram counts of the lines of `dataset`."""
        return _load_line_table(self.runtime, self.dataset, self.encoder.settings)


class TraitEstimator(Protocol):
    """A method of predicting speakers' traits. It holds no state: `get_trait_estimator` selects it by the settings.

    Attributes:
        example_description: What one example is, in the report's words.
        training_splits: The splits that the weights are fitted on.
        attribution: How to find a speaker's most influential utterances.
    """

    example_description: str
    training_splits: tuple[Split, ...]
    attribution: Attribution

    def train(
        self, runtime: Runtime, inputs: PredictorInputs, checkpoint_directory: Path, output_directory: Path
    ) -> None:
        """Train and test a predictor, and write its weights and `PredictorResult` to `output_directory`."""
        ...

    def predict_out_of_sample(
        self, runtime: Runtime, inputs: PredictorInputs, weights_path: Path, checkpoint_directory: Path
    ) -> TraitsByQuestion:
        """Predict the cast's traits for each labelled question, with a model that was not trained on its clip.

        `weights_path` is the file that `train` wrote for the same `inputs`.
        """
        ...

    def predict_types(self, saved: SavedPredictor, speakers: Sequence[SpeakerExample]) -> np.ndarray:
        """Return the type probabilities of `speakers`, with shape (speakers, types)."""
        ...

    def predict_question_traits(self, saved: SavedPredictor, questions: Sequence[Question]) -> TraitsByQuestion:
        """Predict the cast's traits for each of `questions`, from nothing that the question masks."""
        ...

    def build_examples(self, dataset: Dataset, features: FeatureSets) -> list[SpeakerExample]:
        """Build examples that cover every speaker in every clip of `dataset`."""
        ...

    def pool_probabilities(
        self, probabilities: np.ndarray, word_counts: Vector, training_mean: Vector, prior: Vector
    ) -> np.ndarray:
        """Pool the `probabilities` (examples, types) of one speaker into one distribution (types,).

        `training_mean` is the mean prediction on the training examples, and `prior` their type frequencies.
        """
        ...


def get_trait_estimator(model: ModelSettings) -> TraitEstimator:
    """Return the estimator for `model.predictor`. If that is a plugin, this imports it."""
    return _ProfileEstimator() if model.get_spec("predictor").reads == "parts" else _NeuralEstimator()


def _build_predictions(
    dataset: Dataset, speakers: Sequence[SpeakerExample], gold_traits: Mapping[str, Traits], probabilities: np.ndarray
) -> list[SpeakerPrediction]:
    """Pair each of `speakers` with its gold traits and its row of type `probabilities`."""
    return [
        SpeakerPrediction(
            name=speaker.key,
            group=dataset.clips[speaker.scene.clip].group,
            words=speaker.words,
            traits=list(gold_traits[speaker.key]),
            types=row,
        )
        for speaker, row in zip(speakers, probabilities.tolist())
    ]


class _NeuralEstimator(TraitEstimator):
    """A network that classifies one (clip, speaker) pair at a time, trained with early stopping on dev."""

    example_description = "a (clip, speaker) pair"
    training_splits = ("train",)
    attribution = "ablation"

    def train(
        self, runtime: Runtime, inputs: PredictorInputs, checkpoint_directory: Path, output_directory: Path
    ) -> None:
        trainer = _NeuralTrainer(runtime, inputs)
        lexicon = trainer.encoder.lexicon
        split = trainer.speaker_split
        network, history, train_examples = trainer.fit_network(split.train, checkpoint_directory)
        history = history.replace(
            learned=is_loss_below_chance(history.dev_loss, [len(lexicon.scheme.types)]),
            prior=train_examples.targets.double().mean(0).tolist(),
            usual=predict_type_probabilities(network, train_examples).mean(0).tolist(),
        )

        def predict_speakers(clips: Sequence[Clip], speaker_keys: Collection[str]) -> list[SpeakerPrediction]:
            speakers = trainer.select_speakers(clips, speaker_keys)
            probabilities = predict_type_probabilities(network, trainer.encode_speakers(speakers))
            return _build_predictions(trainer.dataset, speakers, lexicon.traits, probabilities)

        result = PredictorResult(
            scheme=lexicon.scheme,
            trainings=[history],
            dev=predict_speakers(split.dev, split.learned),
            test=[predict_speakers(split.test, split.tested)],
        )
        save_training_result(network, result, output_directory)

    def predict_out_of_sample(
        self, runtime: Runtime, inputs: PredictorInputs, weights_path: Path, checkpoint_directory: Path
    ) -> TraitsByQuestion:
        trainer = _NeuralTrainer(runtime, inputs)
        dataset = trainer.dataset
        split = trainer.speaker_split
        cross_fit_groups = [clip.group for clip in split.train] if split.cross_fit else []
        fold_by_group = assign_folds(cross_fit_groups, _CROSS_FIT_FOLDS)

        def predict_fold_types(held_out_fold: int | None, speakers: list[SpeakerExample]) -> np.ndarray:
            """Predict with a network trained without `held_out_fold`, or with the one in `weights_path` for None."""
            examples = trainer.encode_speakers(speakers)
            if held_out_fold is None:
                weights = safetensors.torch.load_file(weights_path)
                network = load_for_inference(trainer.build_network(examples), weights, trainer.encoder.device)
            else:
                clips = [clip for clip in split.train if fold_by_group[clip.group] != held_out_fold]
                network, _, _ = trainer.fit_network(clips, checkpoint_directory / str(held_out_fold))
            return predict_type_probabilities(network, examples)

        questions_by_fold = defaultdict[int | None, list[Question]](list)
        for question in dataset.questions:
            if question.answer is not None:
                questions_by_fold[fold_by_group.get(dataset.clips[question.clip].group)].append(question)
        cast_traits: TraitsByQuestion = {}
        for fold in (None, *sorted(set(fold_by_group.values()))):
            predict_types = partial(predict_fold_types, fold)
            cast_traits |= predict_cast_traits(dataset, questions_by_fold[fold], trainer.encoder, predict_types)
        return cast_traits

    def predict_types(self, saved: SavedPredictor, speakers: Sequence[SpeakerExample]) -> np.ndarray:
        examples = encode_speakers(saved.runtime, saved.encoder, saved.dataset, speakers, saved.modalities)
        return predict_type_probabilities(saved.load_network(examples), examples)

    def predict_question_traits(self, saved: SavedPredictor, questions: Sequence[Question]) -> TraitsByQuestion:
        return predict_cast_traits(saved.dataset, questions, saved.encoder, partial(self.predict_types, saved))

    def build_examples(self, dataset: Dataset, features: FeatureSets) -> list[SpeakerExample]:
        return build_clip_speaker_examples(dataset, list(dataset.clips.values()), features)

    def pool_probabilities(
        self, probabilities: np.ndarray, word_counts: Vector, training_mean: Vector, prior: Vector
    ) -> np.ndarray:
        return pool_type_probabilities(probabilities, word_counts, training_mean, prior)


class _NeuralTrainer:
    """Encodes the speakers of one fold, and trains predictor networks on subsets of its clips."""

    def __init__(self, runtime: Runtime, inputs: PredictorInputs) -> None:
        self.runtime = runtime
        self.inputs = inputs
        self.dataset = inputs.fold.load_dataset(runtime)
        self.encoder = create_encoder(runtime, inputs.fold, inputs.model, inputs.modalities)
        self.speaker_split = split_speakers(self.dataset, inputs.unseen)

    def select_speakers(self, clips: Sequence[Clip], speaker_keys: Collection[str]) -> list[SpeakerExample]:
        speakers = build_clip_speaker_examples(self.dataset, clips, self.encoder.features)
        return [speaker for speaker in speakers if speaker.key in speaker_keys]

    def encode_speakers(self, speakers: Sequence[SpeakerExample]) -> Examples:
        return encode_speakers(self.runtime, self.encoder, self.dataset, speakers, self.inputs.modalities)

    def build_network(self, examples: Examples) -> Predictor:
        model = self.inputs.model
        return model.get_spec("predictor").build(model, self.encoder.get_sizes(self.inputs.modalities, examples))

    def fit_network(
        self, clips: Sequence[Clip], checkpoint_directory: Path
    ) -> tuple[Predictor, TrainingHistory, Examples]:
        """Train a network on `clips`. Return it with its history and its training examples."""
        split = self.speaker_split
        train = self.encode_speakers(self.select_speakers(clips, split.learned))
        dev = self.encode_speakers(self.select_speakers(split.dev, split.learned))
        title = "Training the personality predictor"
        build_network = partial(self.build_network, train)
        network, history, _ = train_network(build_network, train, dev, self.inputs.train, checkpoint_directory, title)
        return network, history, train


class _ProfileEstimator(TraitEstimator):
    """The `profile` predictor: ridge regression on speaker documents, each with all of a person's lines in a group.

    It needs no early stopping, so it is fitted on train and dev. Each of their groups is scored by a fit without it.
    """

    example_description = "all of a character's dialogue in one group"
    training_splits = ("train", "dev")
    attribution = "isolated_score"

    def train(
        self, runtime: Runtime, inputs: PredictorInputs, checkpoint_directory: Path, output_directory: Path
    ) -> None:
        fit = _ProfileFit(runtime, inputs, self.training_splits)
        training_traits = np.array([fit.gold_traits[document.key] for document in fit.training_documents])
        prior = fit.scheme.to_type_probabilities(training_traits).mean(0).tolist()

        def predict_speakers(split: Split, speaker_keys: Collection[str]) -> list[SpeakerPrediction]:
            documents = fit.select_documents([split], speaker_keys)
            probabilities = fit.scheme.to_type_probabilities(fit.predict_traits(documents))
            return _build_predictions(fit.dataset, documents, fit.gold_traits, probabilities)

        result = PredictorResult(
            scheme=fit.scheme,
            trainings=[TrainingHistory(train_loss=[], dev_loss=[], seconds=0, prior=prior, usual=prior)],
            dev=predict_speakers("dev", fit.speaker_split.learned),
            test=[predict_speakers("test", fit.speaker_split.tested)],
        )
        (output_directory / RESULT).write_text(result.model_dump_json(), encoding="utf-8")
        (output_directory / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(fit.profiles.predictor.to_arrays()))

    def predict_out_of_sample(
        self, runtime: Runtime, inputs: PredictorInputs, weights_path: Path, checkpoint_directory: Path
    ) -> TraitsByQuestion:
        # `weights_path` holds only the fit on all groups, so the held-out fits are computed again.
        fit = _ProfileFit(runtime, inputs, self.training_splits)
        questions = [question for question in fit.dataset.questions if question.answer is not None]
        return _predict_from_documents(fit.dataset, questions, fit.line_table.casts, fit.predict_traits)

    def predict_types(self, saved: SavedPredictor, speakers: Sequence[SpeakerExample]) -> np.ndarray:
        return saved.encoder.lexicon.scheme.to_type_probabilities(self._predict_traits(saved, speakers))

    def predict_question_traits(self, saved: SavedPredictor, questions: Sequence[Question]) -> TraitsByQuestion:
        predict_traits = partial(self._predict_traits, saved)
        return _predict_from_documents(saved.dataset, questions, saved.line_table.casts, predict_traits)

    def build_examples(self, dataset: Dataset, features: FeatureSets) -> list[SpeakerExample]:
        return build_speaker_documents(dataset.clips.values(), CastIndex.from_dataset(dataset), across_groups=True)

    def pool_probabilities(
        self, probabilities: np.ndarray, word_counts: Vector, training_mean: Vector, prior: Vector
    ) -> np.ndarray:
        return np.average(probabilities, axis=0, weights=np.maximum(word_counts, 1))

    def _predict_traits(self, saved: SavedPredictor, speakers: Sequence[SpeakerExample]) -> np.ndarray:
        """Return the expected traits of `speakers`, with shape (speakers, axes)."""
        from phmr.training.profiles import ProfilePredictor, predict_profile_traits

        predictor = ProfilePredictor.from_arrays(safetensors.numpy.load_file(saved.weights_path))
        return predict_profile_traits(predictor, speakers, saved.line_table)


class _ProfileFit:
    """The `profile` predictor fitted on `training_splits` of one fold, with the data that it was fitted on."""

    def __init__(self, runtime: Runtime, inputs: PredictorInputs, training_splits: Sequence[Split]) -> None:
        from phmr.training.profiles import fit_profiles

        self.dataset = inputs.fold.load_dataset(runtime)
        self.scheme = fit_trait_scheme(self.dataset)
        self.speaker_split = split_speakers(self.dataset, inputs.unseen)
        self.gold_traits = {key: self.scheme.encode(label) for key, label in self.dataset.types().items()}
        self.group_by_clip = {name: clip.group for name, clip in self.dataset.clips.items()}
        self.line_table = _load_line_table(runtime, self.dataset, inputs.model)
        self.training_documents = self.select_documents(training_splits, self.speaker_split.learned)
        training_traits = {key: self.gold_traits[key] for key in self.speaker_split.learned}
        self.profiles = fit_profiles(
            self.training_documents, training_traits, self.group_by_clip, self.line_table, inputs.train.seed
        )

    def select_documents(self, splits: Sequence[Split], speaker_keys: Collection[str]) -> list[SpeakerExample]:
        clips = [clip for clip in self.dataset.clips.values() if clip.split in splits]
        documents = build_speaker_documents(clips, self.line_table.casts)
        return [document for document in documents if document.key in speaker_keys]

    def predict_traits(self, speakers: Sequence[SpeakerExample]) -> np.ndarray:
        """Return the expected traits (speakers, axes), each from a fit that excludes the speaker's group."""
        return self.profiles.predict_traits(speakers, self.group_by_clip, self.line_table)


def _load_line_table(runtime: Runtime, dataset: Dataset, model: ModelSettings) -> LineTable:
    from phmr.features.text.line_table import get_line_table

    return get_line_table(runtime, dataset, get_device(runtime), model.line_encoder, model.encoding_version)


def _predict_from_documents(
    dataset: Dataset,
    questions: Sequence[Question],
    casts: CastIndex,
    predict_traits: Callable[[Sequence[SpeakerExample]], np.ndarray],
) -> TraitsByQuestion:
    """Predict the traits of the listed characters in each question's scope, with `predict_traits`.

    The scope is the question's group, without the lines that any question masks or has as an option. A forecasting
    question must not use later lines, so its scope is its own visible context.
    """
    scope_by_question: dict[str, Hashable] = {}
    scoped_documents: list[tuple[Hashable, SpeakerExample]] = []
    if dataset.settings.forecast:
        for question in questions:
            clip = dataset.clips[question.clip]
            scene = scene_of(question, clip, NO_WINDOWS, dataset.settings)
            scene = replace(scene, dialogue=split_speeches(clip, scene.dialogue))
            scope_by_question[question.id] = question.id
            scoped_documents += [(question.id, document) for document in list_scene_speakers(scene, casts)]
    else:
        scope_by_clip = {name: (clip.show, clip.group) for name, clip in dataset.clips.items()}
        scope_by_question = {question.id: scope_by_clip[question.clip] for question in questions}
        for document in build_speaker_documents(remove_masked_lines(dataset), casts):
            scoped_documents.append((scope_by_clip[document.scene.clip], document))

    listed_documents = [
        (scope, document)
        for scope, document in scoped_documents
        if casts.find_character(document.scene.clip, document.name)
    ]
    traits_by_scope = defaultdict[Hashable, dict[str, Traits]](dict)
    if listed_documents:
        predicted_traits = predict_traits([document for _, document in listed_documents]).round(4).tolist()
        for (scope, document), traits in zip(listed_documents, predicted_traits):
            traits_by_scope[scope][document.key] = traits
    return {question.id: traits_by_scope[scope_by_question[question.id]] for question in questions}
