"""Computes the option features that `phmr.models.option_feature_specs` defines, and a predictor's speaker features.

The output of a frozen model is computed once for each input, and cached in the store.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, assert_never

import numpy as np
import torch
from torch import Tensor

from phmr.corpus.hiding import Scene
from phmr.corpus.modalities import Modality
from phmr.corpus.records import Dataset, Question
from phmr.corpus.speakers import SpeakerExample
from phmr.corpus.vocabulary import Lexicon
from phmr.features.runtime import Runtime
from phmr.features.text.cache import LONG_OPTIONS, TextModel, get_or_compute_rows, get_sentence_encoder
from phmr.features.text.context_similarity import compute_context_similarity
from phmr.features.text.line_table import LineTable, get_line_table
from phmr.features.text.prompts import build_prompt, compute_likelihood_features, get_hidden_states, pack_continuations
from phmr.features.text.surface_features import compute_length_features, compute_mention_features, summarize_speaker
from phmr.features.text.video_similarity import SIMILARITY_WIDTH, VideoTextSimilarity
from phmr.features.text.word_matches import MatchFeatures, list_texts_to_encode, match_dialogue, match_options
from phmr.models.option_feature_specs import Evidence, TextModelSetting
from phmr.models.settings import ModelSettings
from phmr.models.text_encoders import LanguageModel, TokenStates, map_in_threads

# The token states of this many texts take about a gigabyte.
_MAX_CACHED_TEXTS = 30_000
# Enough to fill the encoder's batches of each length.
_QUESTIONS_PER_CHUNK = 320

# Returns the `rows` feature of each question.
ProjectionFeatureFunction = Callable[[Sequence[Question]], Iterable[np.ndarray]]
# Takes a question's options, its scene, the token states by text and the chance cosine. Returns (options, width).
_TokenFeatureFunction = Callable[[Sequence[str], Scene, Mapping[str, TokenStates], float], np.ndarray]


@functools.lru_cache(maxsize=1)
def _get_language_model(model: TextModel, device: torch.device) -> LanguageModel:
    return LanguageModel(model.name, device, model.encoding_version)


@functools.lru_cache(maxsize=2)
def _get_token_state_cache(model: TextModel, skip_text_cache: bool) -> dict[str, TokenStates]:
    """Return the in-memory token states by text. Adjacent questions, and a study's conditions, share many texts."""
    return {}


@dataclass(frozen=True)
class TextFeatureExtractor:
    """An extractor of features from the frozen models that `settings` names."""

    runtime: Runtime
    settings: ModelSettings
    lexicon: Lexicon
    device: torch.device
    video_similarity: VideoTextSimilarity | None = None

    def encode_questions(
        self,
        dataset: Dataset,
        questions: Sequence[Question],
        scenes: Sequence[Scene],
        compute_projection_features: ProjectionFeatureFunction,
    ) -> tuple[Tensor, ...]:
        """Return a (questions, options, width) block for each feature in `settings.evidence`, in that order.

        `compute_projection_features` supplies `rows`, the only feature that is fitted on a split.
        """
        # The options are sorted, so that their order cannot affect even the floating-point rounding.
        sorted_questions = [replace(question, options=tuple(sorted(question.options))) for question in questions]
        builder = _OptionFeatureBuilder(self, dataset, sorted_questions, scenes, compute_projection_features)
        max_option_count = max(len(question.options) for question in questions)
        blocks = []
        for name in self.settings.evidence:
            block = np.zeros((0, 0, 0))
            for index, features in enumerate(builder.compute_feature(name)):
                if index == 0:  # The first result gives the width.
                    block = np.zeros((len(questions), max_option_count, features.shape[1]), np.float32)
                original_order = [sorted_questions[index].options.index(option) for option in questions[index].options]
                block[index, : len(features)] = features[original_order]
            blocks.append(torch.from_numpy(block))
        return tuple(blocks)

    def encode_speakers(self, dataset: Dataset, speakers: Sequence[SpeakerExample]) -> tuple[Tensor, ...]:
        """Return blocks of (speakers, 1, width). Each line of a clip is encoded once and separately from the others."""
        model = self.resolve_model("text_encoder")
        dialogues = {speaker.scene.clip: dataset.clips[speaker.scene.clip].dialogue for speaker in speakers}
        texts_by_clip = {}
        line_indices_by_clip = {}
        for clip, lines in dialogues.items():
            texts_by_clip[clip] = [self.lexicon.anonymize(line.text, clip, "someone") for line in lines]
            line_indices_by_clip[clip] = {line: index for index, line in enumerate(lines)}
        clip_texts = list(texts_by_clip.values())

        def encode_clips(indices: list[int]) -> Iterator[np.ndarray]:
            encoder = get_sentence_encoder(model, self.device)
            states = encoder.encode([text for index in indices for text in clip_texts[index]])
            for index in indices:
                yield np.array([states[text].means for text in clip_texts[index]])

        encoding_key = model.get_encoding_key()
        clip_embeddings = get_or_compute_rows(
            self.runtime, "clips", model.label, model.key, clip_texts, encode_clips, encoding_key=encoding_key
        )
        embeddings_by_clip = dict(zip(dialogues, clip_embeddings))
        summaries = []
        for speaker in speakers:
            clip = speaker.scene.clip
            visible_indices = [line_indices_by_clip[clip][line] for line in speaker.scene.dialogue]
            texts = [texts_by_clip[clip][index] for index in visible_indices]
            embeddings = embeddings_by_clip[clip][visible_indices]
            summaries.append(summarize_speaker(speaker.scene.dialogue, texts, embeddings, speaker.name))
        return tuple(torch.from_numpy(np.array(block, np.float32))[:, None] for block in zip(*summaries))

    def resolve_model(self, setting: TextModelSetting) -> TextModel:
        """Resolve the text model that `model.<setting>` names."""
        return TextModel.from_name(getattr(self.settings, setting), f"model.{setting}", self.settings.encoding_version)


@dataclass
class _OptionFeatureBuilder:
    """The option features of one list of questions. Results that several features share are computed on first use."""

    extractor: TextFeatureExtractor
    dataset: Dataset
    questions: Sequence[Question]
    scenes: Sequence[Scene]
    compute_projection_features: ProjectionFeatureFunction

    def compute_feature(self, name: Evidence) -> Iterable[np.ndarray]:
        """Return an (options, width) matrix of the feature `name` for each question."""
        match name:
            case "wording":
                return (
                    np.hstack([compute_length_features(options), matches.option_similarity])
                    for options, matches in zip(self._option_lists, self._match_features)
                )
            case "meaning":
                return (matches.distinctive_embeddings for matches in self._match_features)
            case "style":
                return self._compute_token_features("sets of options", None, _get_style_embeddings)
            case "voice":
                table = self._line_table
                return (
                    table.vectors[table.get_option_rows(question.clip, question.options)] for question in self.questions
                )
            case "matches":
                return (matches.behavior_matches for matches in self._match_features)
            case "echoes":
                return self._compute_token_features("scenes", "dialogue", match_dialogue)
            case "names":
                return (
                    compute_mention_features(question, scene, self.extractor.lexicon)
                    for question, scene in zip(self.questions, self.scenes)
                )
            case "fit":
                return map(self._compute_fit_feature, self.questions, self.scenes)
            case "likelihood":
                return (compute_likelihood_features(*pair) for pair in self._continuations)
            case "state":
                return (get_hidden_states(with_context) for with_context, _ in self._continuations)
            case "pictures":
                return self._compute_video_similarity(is_centered=True)
            case "windows":
                return self._compute_video_similarity(is_centered=False)
            case "rows":
                return self.compute_projection_features(self.questions)
            case _:
                assert_never(name)

    @functools.cached_property
    def _option_lists(self) -> list[list[str]]:
        return [list(question.options) for question in self.questions]

    @functools.cached_property
    def _line_table(self) -> LineTable:
        extractor = self.extractor
        settings = extractor.settings
        return get_line_table(
            extractor.runtime, self.dataset, extractor.device, settings.line_encoder, settings.encoding_version
        )

    @functools.cached_property
    def _match_features(self) -> list[MatchFeatures]:
        matrices = self._compute_token_features("questions", "behavior", match_options)
        return [MatchFeatures.from_matrix(matrix) for matrix in matrices]

    @functools.cached_property
    def _continuations(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each question's output of `pack_continuations`, with and without its scene in the prompt."""
        model = self.extractor.resolve_model("language_model")
        requests = [(build_prompt(scene), options) for scene, options in zip(self.scenes, self._option_lists)]
        requests += [(build_prompt(None), options) for options in self._option_lists]

        def score_requests(indices: list[int]) -> Iterator[np.ndarray]:
            language_model = _get_language_model(model, self.extractor.device)
            return map_in_threads(
                lambda index: pack_continuations(language_model.score_continuations(*requests[index])), indices
            )

        inputs = _mark_long_inputs(requests, _find_long_options(model, self._option_lists) * 2)
        rows = get_or_compute_rows(self.extractor.runtime, "prompts", model.label, model.key, inputs, score_requests)
        return list(zip(rows, rows[len(self.scenes) :]))

    def _compute_fit_feature(self, question: Question, scene: Scene) -> np.ndarray:
        similarity = compute_context_similarity(question, scene, self._line_table)
        return np.hstack([compute_length_features(question.options), similarity])

    def _compute_video_similarity(self, *, is_centered: bool) -> list[np.ndarray]:
        video_similarity = self.extractor.video_similarity
        if video_similarity is None:
            return [np.zeros((len(options), SIMILARITY_WIDTH)) for options in self._option_lists]
        return video_similarity.compute_similarity(self._option_lists, self.scenes, is_centered=is_centered)

    def _compute_token_features(
        self, input_kind: str, modality: Modality | None, compute_features: _TokenFeatureFunction
    ) -> list[np.ndarray]:
        """Apply `compute_features` to the token states of each question's options and visible lines of `modality`.

        `input_kind` is part of the cache key of the results.
        """
        runtime = self.extractor.runtime
        model = self.extractor.resolve_model("text_encoder")
        option_lists = self._option_lists
        line_lists = [scene.get_lines(modality) if modality else () for scene in self.scenes]
        long_options = _find_long_options(model, option_lists)

        def compute_chunk(indices: list[int]) -> Iterator[np.ndarray]:
            texts = [text for index in indices for text in list_texts_to_encode(option_lists[index], line_lists[index])]
            cached_states = _get_token_state_cache(model, runtime.skip_text_cache)
            if len(cached_states) > _MAX_CACHED_TEXTS:
                cached_states.clear()
            new_texts = [text for text in texts if text not in cached_states]
            encoder = get_sentence_encoder(model, self.extractor.device)
            cached_states |= encoder.encode(new_texts, runtime.skip_text_cache)
            for index in indices:
                long_states = {option: encoder.encode_in_chunks(option) for option in long_options[index]}
                states = ChainMap(long_states, cached_states)
                yield compute_features(option_lists[index], self.scenes[index], states, encoder.chance_cosine)

        inputs = []
        for options, lines, scene in zip(option_lists, line_lists, self.scenes):
            timed_texts = [(line.text, scene.compute_offset(line.start, line.end)) for line in lines]
            inputs.append((options, timed_texts))
        return get_or_compute_rows(
            runtime,
            input_kind,
            model.label,
            model.key,
            _mark_long_inputs(inputs, long_options),
            compute_chunk,
            chunk_size=_QUESTIONS_PER_CHUNK,
            encoding_key=model.get_encoding_key(uses_chance_cosine=modality is not None),
        )


def _find_long_options(model: TextModel, option_lists: Sequence[Sequence[str]]) -> list[list[str]]:
    return [list(filter(model.is_long_option, options)) for options in option_lists]


def _mark_long_inputs(inputs: Sequence[tuple[Any, ...]], long_options: Sequence[Sequence[str]]) -> list[Any]:
    """Append `LONG_OPTIONS` to each of `inputs` that has a long option, which changes its cache key."""
    return [(*fields, LONG_OPTIONS) if texts else fields for fields, texts in zip(inputs, long_options, strict=True)]


def _get_style_embeddings(
    options: Sequence[str], scene: Scene, states: Mapping[str, TokenStates], chance_cosine: float
) -> np.ndarray:
    return np.array([states[option].style for option in options])
