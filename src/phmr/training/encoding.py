"""Encodes scenes as tensors. A scene is already masked, so no masked content can reach a network from here."""

import bisect
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from phmr.corpus.hiding import Scene
from phmr.corpus.modalities import Modalities, Modality, is_dense
from phmr.corpus.records import Line, Question
from phmr.corpus.speakers import SpeakerExample
from phmr.corpus.traits import Traits
from phmr.corpus.vocabulary import Lexicon
from phmr.models.inputs import POSITIONS, TIME_BANDS, Sizes
from phmr.models.settings import ModelSettings
from phmr.models.truncation import truncate_options
from phmr.store.feature_sets import FeatureSets
from phmr.training.batches import STEP_COLUMN_COUNT, Examples, Ragged

# An array takes a tenth of a list's memory.
TokenIds = array[int]
# The token ids by text, for each (show, whether names are anonymized instead of replaced with tags).
Tokenized = dict[tuple[str | None, bool], dict[str, TokenIds]]
# A line's values (token ids, or one dense row index), its time bucket and its mark. See `Steps`.
EncodedLine = tuple[Sequence[int], int, int]
# The traits of each character in a scene, or None where they are unknown.
SceneCast = Mapping[str, Traits | None]
# Takes a clip name and the spans of some windows. Returns the time and JPEG bytes of a frame in each, in time order.
FrameReader = Callable[[str, Sequence[tuple[float, float]]], list[tuple[float, bytes]]]
# Takes a clip name and some of its lines, and returns the token ids of each line.
_LineTokenizer = Callable[[str, Sequence[Line]], list[TokenIds]]


def get_time_bucket(offset_seconds: float) -> int:
    """Return the bucket of a signed offset from the masked span: even for the past, and odd for the future."""
    return 2 * bisect.bisect(TIME_BANDS, abs(offset_seconds)) + (offset_seconds >= 0)


def select_nearest(offsets: Sequence[float], lengths: Sequence[int], budget: int) -> list[int]:
    """Return the sorted indices of the items nearest the masked span whose `lengths` sum to at most `budget`."""
    if sum(lengths) <= budget:
        return list(range(len(lengths)))
    nearest_first = np.argsort(np.abs(offsets), kind="stable")
    is_within_budget = np.cumsum(np.asarray(lengths)[nearest_first]) <= budget
    return sorted(nearest_first[is_within_budget].tolist())


def build_ragged(
    sequences: Iterable[Iterable[EncodedLine]], device: torch.device, shape: tuple[int, ...] = (-1,)
) -> Ragged:
    """Concatenate `sequences` of lines into a `Ragged` whose `lengths` have the given `shape`."""
    values = array("i")
    line_records = array("i")
    sequence_ends = [0]
    for sequence in sequences:
        for line_index, (line_values, time_bucket, mark) in enumerate(sequence):
            line_records.extend((len(line_values), len(values), time_bucket, mark, line_index))
            values.extend(line_values)
        sequence_ends.append(len(values))
    line_rows = np.asarray(line_records).reshape(-1, STEP_COLUMN_COUNT)
    # Each step starts as a copy of its line's row. The line's length and start then become its value and position.
    steps = line_rows.repeat(line_rows[:, 0], axis=0)
    steps[:, 0] = values
    steps[:, 1] = np.arange(len(steps), dtype=np.int32) - steps[:, 1]
    return Ragged.from_sequences(steps, np.diff(sequence_ends).reshape(shape), device)


@dataclass
class Encoder:
    """An encoder of scenes as `Examples`. `tables` holds the rows of `features`.

    Each distinct text is tokenized once and cached in `tokenized`, which encoders with the same lexicon may share.
    Without `read_frames`, no `Example` has frames.
    """

    lexicon: Lexicon
    settings: ModelSettings
    device: torch.device
    features: FeatureSets = field(default_factory=dict)
    tables: Mapping[Modality, Tensor] = field(default_factory=dict)
    tokenized: Tokenized = field(default_factory=dict)
    read_frames: FrameReader | None = None

    def __post_init__(self) -> None:
        self._clip_offsets = {modality: features.compute_offsets() for modality, features in self.features.items()}

    def get_sizes(self, modalities: Modalities, examples: Examples) -> Sizes:
        """Return the input dimensions of a network for `examples`."""
        lexicon = self.lexicon
        dense_widths = {name: self.features[name].recipe.width for name in modalities if name in self.features}
        feature_widths = tuple(block.shape[-1] for block in examples.evidence)
        character_tag_ids = tuple(lexicon.ids[tag] for tag in lexicon.vocabulary.own_tags)
        return Sizes(
            len(lexicon.ids),
            modalities,
            dense_widths,
            feature_widths,
            len(lexicon.scheme.axes),
            lexicon.scheme.has_tokens,
            character_tag_ids,
        )

    def encode_questions(
        self,
        questions: Sequence[Question],
        scenes: Sequence[Scene],
        casts: Sequence[SceneCast] | None,
        modalities: Sequence[Modality],
    ) -> Examples:
        """Encode a reasoner's examples. `casts` has each question's characters, or is None to omit personality."""
        clip_texts: list[tuple[str, Sequence[str]]] = [(question.clip, question.options) for question in questions]
        if self.settings.word_match or not all(map(is_dense, modalities)):
            for scene in scenes:
                clip_texts.append((scene.clip, [line.speaker for line in scene.dialogue if line.speaker]))
                clip_texts.append((scene.clip, [line.text for line in (*scene.dialogue, *scene.behaviors)]))
        self._tokenize_texts(clip_texts, is_anonymized=False)
        streams = self._encode_streams(scenes, modalities, self._get_tagged_tokens, has_time=True)
        options = self._encode_options(questions)
        if self.settings.word_match:
            self._mark_word_matches(options, scenes)
        people, traits = (None, None) if casts is None else self._encode_casts(questions, casts)
        answers = torch.tensor([question.answer or 0 for question in questions])
        return Examples(streams, self.device, answers, options, people, traits, self.tables)

    def encode_speakers(
        self, speakers: Sequence[SpeakerExample], modalities: Sequence[Modality], targets: Tensor
    ) -> Examples:
        """Encode a predictor's examples from each speaker's anonymized lines. Others' lines lowered dev accuracy."""
        scenes = []
        for speaker in speakers:
            lines = [line for line in speaker.scene.dialogue if line.speaker == speaker.name]
            scenes.append(replace(speaker.scene, dialogue=lines))
        clip_texts = ((scene.clip, [line.text for line in scene.dialogue]) for scene in scenes)
        self._tokenize_texts(clip_texts, is_anonymized=True)
        streams = self._encode_streams(scenes, modalities, self._get_anonymized_tokens, has_time=False)
        return Examples(streams, self.device, targets, tables=self.tables)

    def select_line_indices(self, scene: Scene, modality: Modality) -> list[int]:
        """Return the indices of the visible lines or rows that fit in the stream. Call `encode_questions` first."""
        return self._select_items(scene, modality, self._get_tagged_tokens)[0]

    def _get_token_cache(self, clip: str, *, is_anonymized: bool = False) -> dict[str, TokenIds]:
        return self.tokenized.setdefault((self.lexicon.casts.get_show(clip), is_anonymized), {})

    def _tokenize_texts(self, clip_texts: Iterable[tuple[str, Iterable[str]]], *, is_anonymized: bool) -> None:
        """Tokenize and cache the new texts among the (clip name, texts) pairs."""
        replace_names = self.lexicon.anonymize if is_anonymized else self.lexicon.replace_names_with_tags
        clips_by_new_text: dict[tuple[str | None, str], str] = {}
        for clip, texts in clip_texts:
            show = self.lexicon.casts.get_show(clip)
            for text in set(texts).difference(self._get_token_cache(clip, is_anonymized=is_anonymized)):
                clips_by_new_text[show, text] = clip
        token_lists = self.lexicon.encode(replace_names(text, clip) for (_, text), clip in clips_by_new_text.items())
        for ((_, text), clip), tokens in zip(clips_by_new_text.items(), token_lists):
            # A text still needs one token if the tokenizer drops all of its characters.
            self._get_token_cache(clip, is_anonymized=is_anonymized)[text] = array("i", tokens or [1])

    def _get_tagged_tokens(self, clip: str, lines: Sequence[Line]) -> list[TokenIds]:
        """Return each line's token ids, preceded by its speaker's, with character names replaced by tags."""
        tokens = self._get_token_cache(clip)
        return [tokens[line.speaker] + tokens[line.text] if line.speaker else tokens[line.text] for line in lines]

    def _get_anonymized_tokens(self, clip: str, lines: Sequence[Line]) -> list[TokenIds]:
        tokens = self._get_token_cache(clip, is_anonymized=True)
        return [tokens[line.text] for line in lines]

    def _get_option_tokens(self, question: Question) -> Sequence[Sequence[int]]:
        tokens_by_text = self._get_token_cache(question.clip)
        options = [tokens_by_text[option] if option else [] for option in question.options]
        if self.settings.encoding_version == 1 or max(map(len, options)) <= POSITIONS:
            return [tokens[:POSITIONS] for tokens in options]
        return truncate_options(options, POSITIONS, POSITIONS)

    def _encode_options(self, questions: Sequence[Question]) -> Ragged:
        """Encode the options as (questions, maximum option count) sequences. A missing option is empty."""
        max_option_count = max(len(question.options) for question in questions)

        def iter_options() -> Iterable[list[EncodedLine]]:
            for question in questions:
                for tokens in self._get_option_tokens(question):
                    yield [(tokens, 0, 0)]
                yield from [[]] * (max_option_count - len(question.options))

        return build_ragged(iter_options(), self.device, (len(questions), max_option_count))

    def _select_items(
        self, scene: Scene, modality: Modality, get_tokens: _LineTokenizer
    ) -> tuple[list[int], Sequence[Sequence[int]], list[float]]:
        """Return the indices of the lines or rows that fit in `max_tokens`, and the values and time offsets of all."""
        if is_dense(modality):
            rows = scene.rows.get(modality)
            if not rows:
                return [], [], []
            clip_offset = self._clip_offsets[modality][scene.clip]
            values = [[clip_offset + row] for row in rows]
            time_offsets = scene.compute_row_offsets(modality, self.features[modality].get_times(scene.clip))
        else:
            lines = scene.get_lines(modality)
            values = get_tokens(scene.clip, lines)
            time_offsets = [scene.compute_offset(line.start, line.end) for line in lines]
        lengths = [min(len(item_values), POSITIONS) for item_values in values]
        return select_nearest(time_offsets, lengths, self.settings.max_tokens), values, time_offsets

    def _encode_streams(
        self, scenes: Sequence[Scene], modalities: Sequence[Modality], get_tokens: _LineTokenizer, *, has_time: bool
    ) -> dict[Modality, Ragged]:
        """Encode one stream for each modality. Unless `has_time`, every time bucket is 0."""

        def encode_scene(scene: Scene, modality: Modality) -> list[EncodedLine]:
            indices, values, time_offsets = self._select_items(scene, modality, get_tokens)
            return [
                (values[index][:POSITIONS], get_time_bucket(time_offsets[index]) if has_time else 0, 0)
                for index in indices
            ]

        streams: dict[Modality, Ragged] = {}
        for modality in modalities:
            streams[modality] = build_ragged((encode_scene(scene, modality) for scene in scenes), self.device)
        return streams

    def _mark_word_matches(self, options: Ragged, scenes: Sequence[Scene]) -> None:
        """Mark each option token: 1 if it is in the visible dialogue, 2 if in the visible behaviors, 3 for both."""
        tokens_by_question = options.steps[1:, 0].cpu().split(options.lengths.sum(1).tolist())
        marks = []
        for scene, option_tokens in zip(scenes, tokens_by_question):
            tokens_by_text = self._get_token_cache(scene.clip)
            dialogue_tokens = {token for line in scene.dialogue for token in tokens_by_text[line.text]}
            behavior_tokens = {token for line in scene.behaviors for token in tokens_by_text[line.text]}
            marks += [(token in dialogue_tokens) + 2 * (token in behavior_tokens) for token in option_tokens.tolist()]
        options.steps[1:, 3] = torch.tensor(marks, dtype=torch.int32)

    def _encode_casts(self, questions: Sequence[Question], casts: Sequence[SceneCast]) -> tuple[Ragged, Tensor]:
        """Return each character's (name tag, type token) sequence, and their traits scaled to [-1, 1].

        The traits are (questions, largest cast size, trait axes), and zero where they are unknown.
        """
        lexicon = self.lexicon
        cast_size = max(1, *map(len, casts))
        sequences: list[list[EncodedLine]] = []
        signed_traits = np.zeros((len(casts), cast_size, len(lexicon.scheme.axes)), np.float32)
        for question, cast, trait_rows in zip(questions, casts, signed_traits):
            target_name = lexicon.casts.find_character(question.clip, question.person)
            for (name, traits), trait_row in zip(cast.items(), trait_rows):
                tokens = [lexicon.ids[lexicon.tags[name]], lexicon.get_type_token(traits)]
                sequences.append([(tokens, 0, int(name == target_name))])
                if traits:
                    trait_row[:] = [2 * value - 1 for value in traits]
            sequences += [[]] * (cast_size - len(cast))
        return build_ragged(sequences, self.device, (len(questions), cast_size)), torch.from_numpy(signed_traits)
