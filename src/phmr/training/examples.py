"""Converts questions and speakers to a network's examples, and its logits to predictions.

The modules that compute frozen features take seconds to import, so the functions that need them import them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from phmr.corpus.hiding import Scene
from phmr.corpus.modalities import Modalities, is_dense
from phmr.corpus.records import Dataset, Question
from phmr.corpus.speakers import SpeakerExample
from phmr.corpus.traits import Traits
from phmr.corpus.vocabulary import Lexicon
from phmr.features.runtime import Runtime
from phmr.models.layers import Predictor, Reasoner
from phmr.training.batches import Examples
from phmr.training.encoding import Encoder, SceneCast
from phmr.training.scenes import build_question_scenes, list_scene_cast, shuffle_types
from phmr.training.settings import View
from phmr.training.text_examples import add_text_examples
from phmr.training.trainer import compute_logits

if TYPE_CHECKING:
    from phmr.features.text.option_features import TextFeatureExtractor
    from phmr.training.projections import PairedRowsAndTexts, Projections

# The traits of each character in a question's scene, by question id.
CastTraits = Mapping[str, Mapping[str, Traits]]


def encode_questions(
    runtime: Runtime,
    encoder: Encoder,
    dataset: Dataset,
    questions: Sequence[Question],
    view: View,
    predicted_traits: CastTraits,
    seed: int = 0,
    projections: Projections | None = None,
) -> tuple[Examples, list[Scene]]:
    """Return a reasoner's examples for `questions`, and the masked scenes that they encode.

    `seed` is used if `view.personality` is "shuffled". `projections` is the result of `fit_projections`.
    """
    scenes = build_question_scenes(dataset, questions, encoder.features, view)
    casts = _build_casts(questions, scenes, encoder.lexicon, view, predicted_traits, seed)
    input_type = encoder.settings.get_spec("reasoner").reads
    if input_type == "tokens":
        return encoder.encode_questions(questions, scenes, casts, view.modalities), scenes
    # An `Example` holds its own dense rows.
    dense_modalities = list(filter(is_dense, view.modalities)) if input_type == "evidence" else []
    examples = encoder.encode_questions(questions, scenes, casts, dense_modalities)
    if encoder.settings.uses_frozen_features("reasoner"):
        option_features = _compute_option_features(runtime, encoder, dataset, questions, scenes, projections)
        examples = replace(examples, evidence=option_features)
    if input_type == "examples":
        examples = add_text_examples(
            runtime, examples, encoder, dataset, questions, scenes, casts, anonymize=view.anonymize
        )
    return examples, scenes


def _compute_option_features(
    runtime: Runtime,
    encoder: Encoder,
    dataset: Dataset,
    questions: Sequence[Question],
    scenes: Sequence[Scene],
    projections: Projections | None,
) -> tuple[torch.Tensor, ...]:
    """Compute the blocks of `Batch.evidence` for all `questions`."""

    def compute_projection_features(sorted_questions: Sequence[Question]) -> list[np.ndarray]:
        from phmr.training.projections import Projections

        if not encoder.features:
            return [np.zeros((len(question.options), 0)) for question in sorted_questions]
        pairs = _pair_rows_and_texts(runtime, encoder, dataset)
        return pairs.compute_option_features(projections or Projections(), sorted_questions, scenes)

    extractor = _build_feature_extractor(runtime, encoder, projections)
    return extractor.encode_questions(dataset, questions, scenes, compute_projection_features)


def _build_casts(
    questions: Sequence[Question],
    scenes: Sequence[Scene],
    lexicon: Lexicon,
    view: View,
    predicted_traits: CastTraits,
    seed: int,
) -> list[SceneCast] | None:
    """Return each question's characters with the traits that `view.personality` selects, or None for "none"."""
    match view.personality:
        case "none":
            return None
        case "given":
            default_traits = lexicon.traits
        case "shuffled":
            default_traits = shuffle_types(lexicon.traits, seed)
        case _:
            default_traits = {}
    casts: list[SceneCast] = []
    for question, scene in zip(questions, scenes):
        traits = predicted_traits.get(question.id, default_traits)
        casts.append({name: traits.get(name) for name in list_scene_cast(question, scene, lexicon)})
    return casts


def fit_projections(runtime: Runtime, encoder: Encoder, dataset: Dataset, view: View) -> Projections | None:
    """Fit the projections of the `rows` option feature. Return None if it is not selected, or no rows are visible."""
    is_selected = encoder.settings.uses_frozen_features("reasoner") and "rows" in encoder.settings.evidence
    if not is_selected or not encoder.features or view.context == "none":
        return None
    return _pair_rows_and_texts(runtime, encoder, dataset).fit()


def _pair_rows_and_texts(runtime: Runtime, encoder: Encoder, dataset: Dataset) -> PairedRowsAndTexts:
    from phmr.features.text.line_table import get_line_table
    from phmr.training.projections import PairedRowsAndTexts

    settings = encoder.settings
    line_table = get_line_table(runtime, dataset, encoder.device, settings.line_encoder, settings.encoding_version)
    return PairedRowsAndTexts(dataset, encoder.features, encoder.tables, line_table)


def encode_speakers(
    runtime: Runtime, encoder: Encoder, dataset: Dataset, speakers: Sequence[SpeakerExample], modalities: Modalities
) -> Examples:
    """Return a predictor's examples for `speakers`. An unlabeled speaker gets a placeholder target."""
    lexicon = encoder.lexicon
    placeholder_traits = [0.5] * len(lexicon.scheme.axes)
    traits = [lexicon.traits.get(speaker.key) or placeholder_traits for speaker in speakers]
    targets = torch.from_numpy(lexicon.scheme.to_type_probabilities(np.array(traits))).float()
    if not encoder.settings.uses_frozen_features("predictor"):
        return encoder.encode_speakers(speakers, modalities, targets)
    speaker_features = _build_feature_extractor(runtime, encoder).encode_speakers(dataset, speakers)
    return Examples({}, encoder.device, targets, evidence=speaker_features)


def _build_feature_extractor(
    runtime: Runtime, encoder: Encoder, projections: Projections | None = None
) -> TextFeatureExtractor:
    from phmr.features.text.option_features import TextFeatureExtractor
    from phmr.features.text.video_similarity import VideoTextSimilarity

    video_similarity = None
    if "video" in encoder.features:
        video_similarity = VideoTextSimilarity(
            runtime=runtime,
            device=encoder.device,
            features=encoder.features["video"],
            table=encoder.tables["video"],
            training_mean=projections.get_mean_row("video") if projections else None,
            encoding_version=encoder.settings.encoding_version,
        )
    return TextFeatureExtractor(runtime, encoder.settings, encoder.lexicon, encoder.device, video_similarity)


def predict_option_probabilities(
    network: Reasoner, examples: Examples, questions: Sequence[Question]
) -> dict[str, list[float]]:
    """Return the probability of each option, by question id."""
    return to_option_probabilities(network, compute_logits(network, examples), questions)


def to_option_probabilities(
    network: Reasoner, logits: torch.Tensor, questions: Sequence[Question]
) -> dict[str, list[float]]:
    """Convert the `logits` of `questions` to calibrated option probabilities, by question id."""
    rows = network.compute_probabilities(logits.double()).tolist()
    return {question.id: row[: len(question.options)] for question, row in zip(questions, rows)}


def predict_type_probabilities(network: Predictor, examples: Examples) -> np.ndarray:
    """Return the probability of each personality type, with the shape (speakers, types)."""
    return network.compute_probabilities(compute_logits(network, examples)).numpy()


def list_question_speakers(
    dataset: Dataset, questions: Sequence[Question], encoder: Encoder
) -> list[tuple[str, SpeakerExample]]:
    """List a (question id, speaker) pair for each listed character who speaks in a question's visible dialogue."""
    view = View(modalities=("dialogue", *encoder.features))
    scenes = build_question_scenes(dataset, questions, encoder.features, view)
    question_speakers = []
    for question, scene in zip(questions, scenes):
        for name in sorted({line.speaker for line in scene.dialogue if line.speaker}):
            character_key = encoder.lexicon.casts.find_character(scene.clip, name)
            if character_key:
                question_speakers.append((question.id, SpeakerExample(scene, name, character_key)))
    return question_speakers


def predict_cast_traits(
    dataset: Dataset,
    questions: Sequence[Question],
    encoder: Encoder,
    predict_types: Callable[[list[SpeakerExample]], np.ndarray],
) -> dict[str, dict[str, Traits]]:
    """Predict the traits of each question's speakers from its visible context. A silent character gets no entry.

    `predict_types` returns type probabilities of shape (speakers, types).
    """
    cast_traits: dict[str, dict[str, Traits]] = {question.id: {} for question in questions}
    question_speakers = list_question_speakers(dataset, questions, encoder)
    if not question_speakers:
        return cast_traits
    scheme = encoder.lexicon.scheme
    type_probabilities = predict_types([speaker for _, speaker in question_speakers])
    estimates = scheme.to_point_estimate(scheme.to_expected_traits(type_probabilities))
    for (question_id, speaker), traits in zip(question_speakers, estimates.tolist()):
        cast_traits[question_id][speaker.key] = traits
    return cast_traits
