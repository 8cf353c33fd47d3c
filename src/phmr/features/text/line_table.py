"""The sentence embedding and n-gram counts of every anonymized line, behavior and option of a dataset."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from phmr.core.hashing import hash_values
from phmr.corpus.anonymization import Anonymizer
from phmr.corpus.records import Dataset
from phmr.corpus.words import UNSPACED, extract_stems
from phmr.features.runtime import Runtime
from phmr.features.text.cache import LONG_OPTIONS, TextModel, get_or_compute_rows, get_sentence_encoder

# Saved models hold the bucket indices of n-grams, so this, `_TOKEN_PATTERN` and `_extract_ngrams` must not change.
_HASH_BUCKET_COUNT = 1 << 22
_TOKEN_PATTERN = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+(?:'[^\W{UNSPACED}]+)?|\.\.\.|--|[?!,.]")
# A group's embeddings are cached in blocks of at most this many texts.
_TEXTS_PER_BLOCK = 2000
# About this many texts are encoded together. Fewer would leave most batches, which are grouped by length, part empty.
_TEXTS_PER_CHUNK = 8000

# For each group: its lines and behaviors by clip name, and its options by clip name.
_TextsByGroup = dict[str, tuple[dict[str, list[str]], dict[str, list[str]]]]

# Holds the most recent table only.
_table_cache: dict[str, LineTable] = {}


def get_line_table(
    runtime: Runtime, dataset: Dataset, device: torch.device, encoder: str, encoding_version: int = 2
) -> LineTable:
    """Return the table of `dataset`. The most recent one is cached, since a study's folds and conditions share it."""
    texts = _group_texts(dataset)
    speakers = [[clip.show, *(line.speaker for line in clip.dialogue)] for clip in dataset.clips.values()]
    model = TextModel.from_name(encoder, "model.line_encoder", encoding_version)
    key = hash_values(
        model.key, encoding_version, str(device), runtime.skip_text_cache, texts, speakers, dataset.characters
    )
    if key not in _table_cache:
        _table_cache.clear()
        _table_cache[key] = LineTable(runtime, dataset, texts, device, model)
    return _table_cache[key]


def _group_texts(dataset: Dataset) -> _TextsByGroup:
    texts: _TextsByGroup = defaultdict(lambda: ({}, {}))
    for clip in dataset.clips.values():
        lines_by_clip, _ = texts[clip.group]
        lines_by_clip[clip.name] = [line.text for line in (*clip.dialogue, *clip.behaviors)]
    for question in dataset.questions:
        _, options_by_clip = texts[dataset.clips[question.clip].group]
        options_by_clip.setdefault(question.clip, []).extend(question.options)
    return texts


class LineTable:
    """A table with one row for each anonymized text.

    `vectors` is (rows, 2 * hidden size): the mean hidden states of the encoder's middle and last layers.
    `word_counts` is (rows,). A row depends only on its text, so a masked line in the table affects no other row.
    """

    def __init__(
        self, runtime: Runtime, dataset: Dataset, texts_by_group: _TextsByGroup, device: torch.device, model: TextModel
    ) -> None:
        self._runtime = runtime
        self._device = device
        self._model = model
        self._anonymize = Anonymizer(dataset)
        # The row index of each original text, by show.
        self._row_indices: defaultdict[str | None, dict[str, int]] = defaultdict(dict)
        self.casts = self._anonymize.casts
        self.texts: list[str] = []
        blocks: list[list[str]] = []
        for lines_and_options in texts_by_group.values():
            group_rows: dict[str, int] = {}
            # Options get separate blocks, so that adding questions does not invalidate the cached lines.
            for texts_by_clip in lines_and_options:
                clip_texts = ((clip, text) for clip, texts in texts_by_clip.items() for text in texts)
                blocks += self._assign_rows(clip_texts, group_rows)
        self.vectors = self._encode_blocks(blocks)
        self.word_counts = _count_words(self.texts)
        self._long_option_rows = self._add_long_options(dataset)

    def _add_long_options(self, dataset: Dataset) -> dict[int, int]:
        """Append a row for each option past the token limit. Return them by truncated row, which a line may share."""
        model = self._model
        option_rows: set[int] = set()
        for question in dataset.questions:
            option_rows.update(self.get_row_indices(question.clip, question.options))
        long_rows = [row for row in sorted(option_rows) if model.is_long_option(self.texts[row])]
        if not long_rows:
            return {}
        texts = [self.texts[row] for row in long_rows]

        def encode_options(indices: list[int]) -> Iterator[np.ndarray]:
            encoder = get_sentence_encoder(model, self._device)
            return (encoder.encode_in_chunks(texts[index]).means[None] for index in indices)

        encoding_key = model.get_encoding_key()
        vectors = get_or_compute_rows(
            self._runtime, LONG_OPTIONS, model.label, model.key, texts, encode_options, encoding_key=encoding_key
        )
        new_rows = {row: new_row for new_row, row in enumerate(long_rows, len(self.texts))}
        self.texts += texts
        self.vectors = np.concatenate([self.vectors, *vectors])
        self.word_counts = np.concatenate([self.word_counts, self.word_counts[long_rows]])
        return new_rows

    def add_texts(self, clip_texts: Iterable[tuple[str, str]]) -> None:
        """Add the (clip name, text) pairs that are not in the table yet, such as merged lines."""
        missing = [(clip, text) for clip, text in clip_texts if text not in self._get_show_rows(clip)]
        if not missing:
            return
        first_new_row = len(self.texts)
        blocks = self._assign_rows(missing, {})
        self.vectors = np.concatenate([self.vectors, self._encode_blocks(blocks)])
        self.word_counts = np.concatenate([self.word_counts, _count_words(self.texts[first_new_row:])])
        # Invalidate the cached properties.
        vars(self).pop("stems", None)
        vars(self).pop("ngram_counts", None)

    def _assign_rows(self, clip_texts: Iterable[tuple[str, str]], shared_rows: dict[str, int]) -> list[list[str]]:
        """Assign a row to each (clip name, text) pair, and return the new anonymized texts in blocks.

        `shared_rows` maps anonymized texts to rows that can be reused. The new rows are added to it.
        """
        clips = {(self.casts.get_show(clip), text): clip for clip, text in clip_texts}
        anonymized_texts = {(show, text): self._anonymize(text, clip) for (show, text), clip in clips.items()}
        new_texts = sorted(set(anonymized_texts.values()) - shared_rows.keys())
        shared_rows |= {text: row for row, text in enumerate(new_texts, len(self.texts))}
        self.texts += new_texts
        for (show, text), anonymized_text in anonymized_texts.items():
            self._row_indices[show][text] = shared_rows[anonymized_text]
        return [new_texts[start : start + _TEXTS_PER_BLOCK] for start in range(0, len(new_texts), _TEXTS_PER_BLOCK)]

    def _encode_blocks(self, blocks: list[list[str]]) -> np.ndarray:
        model = self._model

        def encode_chunk(indices: list[int]) -> Iterator[np.ndarray]:
            texts = [text for index in indices for text in blocks[index]]
            states = get_sentence_encoder(model, self._device).encode(texts, self._runtime.skip_text_cache)
            for index in indices:
                yield np.array([states[text].means for text in blocks[index]])

        encoding_key = model.get_encoding_key()
        block_vectors = get_or_compute_rows(
            self._runtime,
            "blocks of lines",
            model.label,
            model.key,
            blocks,
            encode_chunk,
            chunk_size=_TEXTS_PER_CHUNK * len(blocks) // max(1, sum(map(len, blocks))),
            encoding_key=encoding_key,
        )
        return np.concatenate(block_vectors)

    def _get_show_rows(self, clip: str) -> dict[str, int]:
        return self._row_indices[self.casts.get_show(clip)]

    def get_row_indices(self, clip: str, texts: Iterable[str]) -> list[int]:
        """Return the row indices of `texts`, which occur in the same show as `clip`."""
        show_rows = self._get_show_rows(clip)
        return [show_rows[text] for text in texts]

    def get_option_rows(self, clip: str, options: Iterable[str]) -> list[int]:
        """Return the rows of a question's `options`. Unlike a line's, they cover the text past the token limit."""
        return [self._long_option_rows.get(row, row) for row in self.get_row_indices(clip, options)]

    @cached_property
    def stems(self) -> list[frozenset[str]]:
        """The word stems of each row."""
        return [extract_stems(text) for text in self.texts]

    @cached_property
    def ngram_counts(self) -> Any:
        """A sparse (rows, hash buckets) matrix of unigram and bigram counts. Punctuation marks count as tokens."""
        from sklearn.feature_extraction import FeatureHasher

        hasher = FeatureHasher(_HASH_BUCKET_COUNT, input_type="string", alternate_sign=False)
        return hasher.transform(map(_extract_ngrams, self.texts)).astype(np.float32)


def _count_words(texts: Sequence[str]) -> np.ndarray:
    return np.array([len(_TOKEN_PATTERN.findall(text)) for text in texts]).clip(1)


def _extract_ngrams(text: str) -> Sequence[str]:
    tokens = _TOKEN_PATTERN.findall(text.casefold().replace("’", "'").replace("…", "..."))
    bigrams = [" ".join(pair) for pair in pairwise(["<", *tokens, ">"])]
    return tokens + bigrams
