"""`phmr personality`: each speaker's predicted type, pooled over all clips, and their most influential utterances."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phmr.core.errors import InputError
from phmr.core.settings import FrozenModel
from phmr.corpus.casts import CastIndex
from phmr.corpus.fingerprint import HashedDataset
from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.corpus.hiding import Scene
from phmr.corpus.records import Dataset, Line, Personality
from phmr.corpus.speaker_documents import split_speeches
from phmr.corpus.speakers import SpeakerExample
from phmr.corpus.words import split_words
from phmr.evaluation.pooling import compute_log_lift
from phmr.experiments.champions import find_model
from phmr.experiments.provenance import find_predictor_clips
from phmr.experiments.saved_model import SavedModel, Scorer
from phmr.stages.workspace import Workspace

_LABEL_CAUTION = (
    "Types are a weak instrument, and the labels that this model learned from are opinions about fictional people."
)
_SMALL_CAST_CAUTION = (
    "With a small cast, predicting a type is largely recognising the speaker, and for a new character it may be no "
    "better than chance (`phmr study` measures that). The probabilities aren't calibrated for new characters."
)
_DOMAIN_SHIFT_CAUTION = (
    "It was tested on characters that it never saw, from the dataset that it learned from, and may do worse on "
    "another kind of show."
)
_INTENDED_USE_CAUTION = "It is not for judging real people."

# Both limits are per speaker.
_MAX_ABLATED_CLIPS = 3
_MAX_UTTERANCES = 3
# A shorter utterance tells a reader little, and a longer one ranks first by its length alone.
_QUOTABLE_WORD_COUNTS = range(7, 36)
# Excludes utterances that mostly repeat one word, such as shouts and songs.
_MIN_DISTINCT_WORD_FRACTION = 0.75
# No utterance is cited for a dimension whose probability is closer to 0.5 than this.
_MIN_PROBABILITY_MARGIN = 0.1


class InfluentialUtterance(FrozenModel):
    """An utterance that supports a predicted type, or one `letter` of it. `weight` is a log probability ratio."""

    clip: str
    start: float
    text: str
    weight: float
    trained_on: bool
    letter: str | None = None


class PersonalityPrediction(FrozenModel):
    """A speaker's predicted type, with `probabilities` by letter, and `scores` if the model was trained on scores.

    `given` is the gold label from the character list, which the prediction does not use. `clips` counts the speaker's
    clips, and `trained_clips` those of them that the model was trained on.
    """

    name: str
    show: str | None = None
    type: str
    probabilities: dict[str, float]
    scores: dict[str, float]
    given: Personality | None
    clips: int
    trained_clips: int
    words: int
    lines: list[InfluentialUtterance]


class Agreement(FrozenModel):
    """The number of `letters` in the gold types, and how many of them the `model` and the `majority` type match."""

    letters: int
    model: int
    majority: int


class PersonalityReport(FrozenModel):
    """The predictions for all speakers.

    `majority_type` has the training split's majority letter in each dimension, and `test_majority_loss` is its Hamming
    loss. `agreement` counts only speakers who have a gold type and no clip that the model was trained on.
    """

    model: str
    speakers: list[PersonalityPrediction]
    test_hamming_loss: float
    majority_type: str
    test_majority_loss: float | None
    agreement: Agreement
    caution: str


@dataclass(frozen=True)
class PooledTraits:
    """A speaker's expected `traits`, pooled over `examples`. `type_probabilities` has shape (examples, types)."""

    traits: list[float]
    examples: list[SpeakerExample]
    type_probabilities: np.ndarray


def portray(
    workspace: Workspace, directory: Path, ref: str | None = None, only: Sequence[str] = ()
) -> PersonalityReport:
    """Predict the personality of each speaker of the dataset in `directory`, or of those named in `only`.

    `ref` is the name or directory of a model, and defaults to the dataset's champion or latest model.
    """
    dataset = read_valid_dataset(directory).dataset
    hashed_dataset = HashedDataset(dataset)
    provenance = find_model(workspace.registry, ref, hashed_dataset)
    model = SavedModel(workspace, provenance.directory)
    predictor = model.predictor
    scheme = model.vocabulary.scheme
    scorer = model.create_scorer(directory, replace(dataset, questions=[]), dataset.clips)
    pooled_by_speaker = pool_speaker_traits(scorer, _build_speaker_filter(dataset, only))
    if not pooled_by_speaker:
        raise InputError(f"no utterance has {' or '.join(only) or 'anyone'} as its speaker", directory)

    trained_clips = find_predictor_clips(provenance, hashed_dataset)
    rank_utterances = _UTTERANCE_RANKERS[model.trait_estimator.attribution]
    utterances = rank_utterances(scorer, pooled_by_speaker, trained_clips)

    casts = CastIndex.from_dataset(dataset)
    clip_counts = Counter[str]()
    trained_clip_counts = Counter[str]()
    for clip in dataset.clips.values():
        for key in casts.get_speaker_keys(clip):
            clip_counts[key] += 1
            trained_clip_counts[key] += clip.name in trained_clips
    gold_labels = replace(dataset, scheme=scheme.name).types()
    shows = {character.key: character.show for character in dataset.characters}
    predictions = [
        PersonalityPrediction(
            name=pooled.examples[0].name,
            show=shows.get(key, casts.get_show(pooled.examples[0].scene.clip)),
            type=scheme.to_type(pooled.traits),
            scores=scheme.to_scores(pooled.traits),
            probabilities={axis[p < 0.5]: max(p, 1 - p) for axis, p in zip(scheme.axes, pooled.traits)},
            given=gold_labels.get(key),
            clips=clip_counts[key],
            trained_clips=trained_clip_counts[key],
            words=sum(example.words for example in pooled.examples),
            lines=utterances.get(key, []),
        )
        for key, pooled in pooled_by_speaker.items()
    ]

    prior_traits = scheme.to_expected_traits(np.array(predictor.prior or predictor.usual))
    majority_type = scheme.to_type(prior_traits.tolist())
    generalization_caution = _DOMAIN_SHIFT_CAUTION if predictor.met_strangers else _SMALL_CAST_CAUTION
    return PersonalityReport(
        model=model.name,
        speakers=sorted(predictions, key=lambda speaker: (speaker.show or "", -speaker.clips, speaker.name)),
        test_hamming_loss=predictor.metrics.hamming_loss,
        majority_type=majority_type,
        agreement=_compute_agreement(predictions, majority_type),
        test_majority_loss=predictor.metrics.majority_loss,
        caution=" ".join([_LABEL_CAUTION, generalization_caution, _INTENDED_USE_CAUTION]),
    )


def _build_speaker_filter(dataset: Dataset, names: Sequence[str]) -> Callable[[SpeakerExample], bool]:
    """Build a case-insensitive filter by name, key or alias. If `names` is empty, it accepts every speaker."""
    folded_names = {name.casefold() for name in names}
    requested_names = set(folded_names)
    for character in dataset.characters:
        if any(alias.casefold() in folded_names for alias in character.aliases):
            requested_names.add(character.key.casefold())

    def is_requested(example: SpeakerExample) -> bool:
        return not requested_names or not requested_names.isdisjoint({example.name.casefold(), example.key.casefold()})

    return is_requested


def _compute_agreement(predictions: Sequence[PersonalityPrediction], majority_type: str) -> Agreement:
    """Count the gold letters that `predictions` and `majority_type` match, over speakers not seen in training."""
    letter_count = 0
    model_matches = 0
    majority_matches = 0
    for prediction in predictions:
        if isinstance(prediction.given, str) and not prediction.trained_clips:
            for gold, predicted, majority in zip(prediction.given, prediction.type, majority_type):
                letter_count += 1
                model_matches += gold == predicted
                majority_matches += gold == majority
    return Agreement(letters=letter_count, model=model_matches, majority=majority_matches)


def pool_speaker_traits(scorer: Scorer, is_requested: Callable[[SpeakerExample], bool]) -> dict[str, PooledTraits]:
    """Predict the types of the examples that satisfy `is_requested`, and pool them by speaker key."""
    scheme = scorer.model.vocabulary.scheme
    predictor = scorer.model.predictor
    estimator = scorer.model.trait_estimator
    prior = predictor.prior or predictor.usual
    examples = list(filter(is_requested, estimator.build_examples(scorer.dataset, scorer.encoder.features)))
    if not examples:
        return {}

    indices_by_speaker = defaultdict[str, list[int]](list)
    for index, example in enumerate(examples):
        indices_by_speaker[example.key].append(index)
    all_probabilities = scorer.predict_types(examples)
    pooled_by_speaker = {}
    for key, indices in indices_by_speaker.items():
        speaker_examples = [examples[index] for index in indices]
        probabilities = all_probabilities[indices]
        word_counts = [example.words for example in speaker_examples]
        pooled = estimator.pool_probabilities(probabilities, word_counts, predictor.usual, prior)
        traits = scheme.to_expected_traits(pooled).tolist()
        pooled_by_speaker[key] = PooledTraits(traits, speaker_examples, probabilities)
    return pooled_by_speaker


def _rank_by_isolated_score(
    scorer: Scorer, pooled_by_speaker: Mapping[str, PooledTraits], trained_clips: Collection[str]
) -> dict[str, list[InfluentialUtterance]]:
    """Find, for each speaker's most confident dimensions, the utterance with the highest log-odds when scored alone."""
    scheme = scorer.model.vocabulary.scheme
    candidates = _collect_quotable_examples(scorer.dataset, pooled_by_speaker)
    all_examples = [example for examples in candidates.values() for example in examples]
    probabilities = scheme.to_expected_traits(scorer.predict_types(all_examples))
    log_odds = np.log(probabilities / (1 - probabilities))
    log_odds -= np.median(log_odds, 0)
    boundaries = np.cumsum([len(examples) for examples in candidates.values()])

    utterances = defaultdict[str, list[InfluentialUtterance]](list)
    for (key, examples), speaker_log_odds in zip(candidates.items(), np.split(log_odds, boundaries)):
        margins = np.array(pooled_by_speaker[key].traits) - 0.5
        weights = speaker_log_odds * np.sign(margins)
        for axis in np.argsort(-np.abs(margins))[:_MAX_UTTERANCES]:
            best_index = weights[:, axis].argmax()
            weight = weights[best_index, axis]
            if weight > 0 and abs(margins[axis]) >= _MIN_PROBABILITY_MARGIN:
                scene = examples[best_index].scene
                utterance = _create_utterance(scene.clip, scene.dialogue[0], weight, trained_clips)
                utterances[key].append(utterance.replace(letter=scheme.axes[axis][int(margins[axis] < 0)]))
                weights[best_index] = 0  # An utterance is cited for at most one dimension.
    return utterances


def _collect_quotable_examples(dataset: Dataset, speaker_keys: Collection[str]) -> dict[str, list[SpeakerExample]]:
    """Build one example for each quotable utterance, by speaker key. A speaker with none keeps all utterances."""
    casts = CastIndex.from_dataset(dataset)
    examples_by_speaker = defaultdict[str, list[SpeakerExample]](list)
    for clip in dataset.clips.values():
        for line in split_speeches(clip, clip.dialogue):
            if not line.speaker:
                continue
            key = casts.get_person_key(clip.name, line.speaker) or ""
            if key in speaker_keys:
                scene = Scene(clip.name, line.start, line.end, [line])
                examples_by_speaker[key].append(SpeakerExample(scene, line.speaker, key))
    return {key: list(filter(_is_quotable, examples)) or examples for key, examples in examples_by_speaker.items()}


def _is_quotable(example: SpeakerExample) -> bool:
    words = split_words(example.scene.dialogue[0].text)
    return len(words) in _QUOTABLE_WORD_COUNTS and len(set(words)) >= _MIN_DISTINCT_WORD_FRACTION * len(words)


class _Ablation(NamedTuple):
    """A `line` to remove from `example`, whose `log_lift` is for the predicted type at `type_index`."""

    example: SpeakerExample
    line: Line
    type_index: int
    log_lift: float
    has_other_lines: bool


def _rank_by_ablation(
    scorer: Scorer, pooled_by_speaker: Mapping[str, PooledTraits], trained_clips: Collection[str]
) -> dict[str, list[InfluentialUtterance]]:
    """Rank utterances by leave-one-out ablation, within the clips that most support each speaker's predicted type."""
    scheme = scorer.model.vocabulary.scheme
    mean_probabilities = scorer.model.predictor.usual
    ablations: list[_Ablation] = []
    for pooled in pooled_by_speaker.values():
        type_index = scheme.types.index(scheme.to_type(pooled.traits))
        log_lifts = compute_log_lift(pooled.type_probabilities, mean_probabilities)[:, type_index]
        for index in np.argsort(-log_lifts, kind="stable")[:_MAX_ABLATED_CLIPS]:
            example = pooled.examples[index]
            lines = [line for line in example.scene.dialogue if line.speaker == example.name]
            log_lift = float(log_lifts[index])
            ablations += [_Ablation(example, line, type_index, log_lift, len(lines) > 1) for line in lines]

    ablated_examples = [_remove_line(item.example, item.line) for item in ablations if item.has_other_lines]
    ablated_log_lifts = iter(
        compute_log_lift(scorer.predict_types(ablated_examples), mean_probabilities) if ablated_examples else ()
    )
    utterances = defaultdict[str, list[InfluentialUtterance]](list)
    for example, line, type_index, weight, has_other_lines in ablations:
        if has_other_lines:
            weight -= next(ablated_log_lifts)[type_index]
        utterances[example.key].append(_create_utterance(example.scene.clip, line, weight, trained_clips))
    return {
        key: sorted(candidates, key=lambda utterance: -utterance.weight)[:_MAX_UTTERANCES]
        for key, candidates in utterances.items()
    }


_UTTERANCE_RANKERS = {"ablation": _rank_by_ablation, "isolated_score": _rank_by_isolated_score}


def _remove_line(example: SpeakerExample, removed_line: Line) -> SpeakerExample:
    dialogue = [line for line in example.scene.dialogue if line is not removed_line]
    return replace(example, scene=replace(example.scene, dialogue=dialogue))


def _create_utterance(clip: str, line: Line, weight: float, trained_clips: Collection[str]) -> InfluentialUtterance:
    return InfluentialUtterance(
        clip=clip, start=line.start, text=line.text, weight=float(weight), trained_on=clip in trained_clips
    )
