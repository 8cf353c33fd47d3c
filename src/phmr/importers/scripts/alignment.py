"""Word-level alignment of subtitles to a script.

An *anchor* is a trigram that occurs exactly once in each text. The longest order-preserving chain of anchors defines a
narrow band, inside which dynamic programming matches the words. Further passes align scenes that were reordered.
"""

import bisect
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from phmr.corpus.words import UNSPACED

_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+(?: ?['’][^\W_{UNSPACED}]+)*")
_SENTENCE_END = re.compile(r"[.!?…。！？]")
_SOUND_DESCRIPTION = re.compile(r"\[[^\[\]]*\]|\([^()]*\)")
_REPEAT_OR_APOSTROPHE = re.compile(r"(.)\1+|[ '’]")
_SPELLING_VARIANTS = {"okay": "ok", "ya": "you", "yea": "yeah", "em": "them", "til": "until", "cause": "because"}
_STEM_LENGTH = 4
# The number of script words searched on each side of the anchors, and in total for one subtitle word.
_BAND_MARGIN = 25
_MAX_BAND_WIDTH = 1500
# An exact match scores 1. The bonus is for starting, or ending, a sentence in both texts.
_STEM_MATCH_SCORE = 0.6
_BOUNDARY_BONUS = 0.2
# The penalties, within one subtitle, for skipping a script word and for crossing into the next speech.
_SKIP_PENALTY = 0.15
_SPEECH_CHANGE_PENALTY = 0.7
# A subtitle is confidently aligned if this many of its words match, and they are at least half of it.
_MIN_CONFIDENT_MATCHES = 4
# Any other subtitle must be within this many script words of an accepted one.
_MAX_NEIGHBOR_DISTANCE = 25
_MAX_PASSES = 4
# Each pass after the first needs this many anchors.
_MIN_ANCHORS = 3


@dataclass(frozen=True)
class WordSequence:
    """The concatenated words of several texts, as integer arrays of shape (words,).

    Attributes:
        word_hashes: The hash of each normalized word.
        stem_hashes: The hash of its first `_STEM_LENGTH` letters.
        text_indices: The index of the text that contains it.
        offsets: Its character offset in that text.
        boundaries: Bit 0 is set if it starts a sentence, and bit 1 if it ends one.
    """

    word_hashes: np.ndarray
    stem_hashes: np.ndarray
    text_indices: np.ndarray
    offsets: np.ndarray
    boundaries: np.ndarray

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> WordSequence:
        """Tokenize `texts`, ignoring sound descriptions in brackets."""
        rows = []
        for text_index, text in enumerate(texts):
            spoken_text = _SOUND_DESCRIPTION.sub(lambda match: " " * len(match[0]), text)
            words = list(_WORD.finditer(spoken_text))
            if not words and _SENTENCE_END.search(text) and not _SOUND_DESCRIPTION.search(text):
                rows.append((0, 0, text_index, 0, 0))  # A placeholder for speech of which only punctuation remains.
            breaks = [bool(_SENTENCE_END.search(text, left.end(), right.start())) for left, right in pairwise(words)]
            for word, starts_sentence, ends_sentence in zip(words, [True, *breaks], [*breaks, True]):
                lowercase = word[0].casefold()
                normalized = _REPEAT_OR_APOSTROPHE.sub(r"\1", _SPELLING_VARIANTS.get(lowercase, lowercase))
                boundary = starts_sentence + 2 * ends_sentence
                rows.append((hash(normalized), hash(normalized[:_STEM_LENGTH]), text_index, word.start(), boundary))
        return cls(*np.array(rows, np.int64).reshape(-1, 5).T)

    def __len__(self) -> int:
        return len(self.text_indices)

    def select(self, indices: np.ndarray) -> WordSequence:
        """Return the subsequence at `indices`."""
        return WordSequence(*(column[indices] for column in vars(self).values()))

    def index_trigrams(self) -> dict[tuple[int, ...], int]:
        """Map each trigram that occurs exactly once to the index of its first word."""
        hashes = self.word_hashes.tolist()
        trigrams = list(zip(hashes, hashes[1:], hashes[2:]))
        counts = Counter(trigrams)
        return {trigram: index for index, trigram in enumerate(trigrams) if counts[trigram] == 1}


def align_words(script: WordSequence, subtitles: WordSequence) -> np.ndarray:
    """Return the index of the matching word in `script` for each word in `subtitles`, or -1."""
    matches = np.full(len(subtitles), -1)
    for pass_index in range(_MAX_PASSES):
        is_matched = matches >= 0
        # Each pass aligns only the subtitles and speeches that have no match yet.
        subtitle_indices = np.flatnonzero(~np.isin(subtitles.text_indices, subtitles.text_indices[is_matched]))
        script_indices = np.flatnonzero(~np.isin(script.text_indices, script.text_indices[matches[is_matched]]))
        if not (len(subtitle_indices) and len(script_indices)):
            break
        remaining_subtitles = subtitles.select(subtitle_indices)
        remaining_script = script.select(script_indices)
        anchors = _find_anchors(remaining_script, remaining_subtitles)
        if pass_index and len(anchors) < _MIN_ANCHORS:
            break
        new_matches = _align_within_bands(remaining_script, remaining_subtitles, anchors)
        matches[subtitle_indices] = np.where(new_matches >= 0, script_indices[new_matches], -1)
        _drop_spurious_matches(matches, script, subtitles)
    return matches


def _find_anchors(script: WordSequence, subtitles: WordSequence) -> list[tuple[int, int]]:
    """Return the longest increasing subsequence of shared unique trigrams, as (subtitle index, script index)."""
    script_trigrams = script.index_trigrams()
    pairs = [
        (index, script_trigrams[trigram])
        for trigram, index in subtitles.index_trigrams().items()
        if trigram in script_trigrams
    ]
    chain_tails: list[int] = []
    predecessor_counts: list[int] = []
    for _, script_index in pairs:
        count = bisect.bisect_left(chain_tails, script_index)
        predecessor_counts.append(count)
        chain_tails[count : count + 1] = [script_index]
    chain: list[tuple[int, int]] = []
    for pair, count in zip(reversed(pairs), reversed(predecessor_counts)):
        if count == len(chain_tails) - 1 - len(chain):
            chain.append(pair)
    return chain[::-1]


def _compute_bands(anchors: list[tuple[int, int]], subtitle_length: int, script_length: int) -> list[tuple[int, int]]:
    """Return the half-open range of script words to search for each subtitle word."""
    anchor_rows, anchor_columns = np.array([(-1, 0), *anchors, (subtitle_length, script_length)]).T
    rows = np.arange(subtitle_length)
    next_anchor = np.searchsorted(anchor_rows, rows, side="right")
    low = anchor_columns[next_anchor - 1] - _BAND_MARGIN
    high = anchor_columns[next_anchor] + _BAND_MARGIN
    # Between distant anchors, search only next to the nearer one.
    is_nearer_previous = rows - anchor_rows[next_anchor - 1] <= anchor_rows[next_anchor] - rows
    low = np.where(is_nearer_previous, low, np.maximum(low, high - _MAX_BAND_WIDTH))
    high = np.minimum(high, low + _MAX_BAND_WIDTH)
    return list(zip(low.clip(0).tolist(), high.clip(max=script_length).tolist()))


def _align_within_bands(script: WordSequence, subtitles: WordSequence, anchors: list[tuple[int, int]]) -> np.ndarray:
    """Find the highest-scoring monotonic alignment by banded dynamic programming.

    There is one row per subtitle word. Its score in column `j` is the best with `j` script words consumed.
    """
    starts_speech = np.diff(script.text_indices, prepend=0, append=script.text_indices[-1]) > 0
    # The cumulative penalty for consuming `j` script words, with and without entering the next word's speech.
    entry_penalties = np.cumsum(_SKIP_PENALTY + _SPEECH_CHANGE_PENALTY * starts_speech)
    skip_penalties = entry_penalties - _SPEECH_CHANGE_PENALTY * starts_speech
    shared_boundary_counts = np.array([[(row & column).bit_count() for column in range(4)] for row in range(4)])
    boundary_bonuses = _BOUNDARY_BONUS * shared_boundary_counts[:, script.boundaries]
    subtitle_words = zip(
        subtitles.word_hashes.tolist(),
        subtitles.stem_hashes.tolist(),
        subtitles.boundaries.tolist(),
        (np.diff(subtitles.text_indices, prepend=-1) > 0).tolist(),
        _compute_bands(anchors, len(subtitles), len(script)),
    )
    backpointers: list[tuple[int, np.ndarray, np.ndarray]] = []
    scores = np.zeros(1)
    band_start = 0
    for word_hash, stem_hash, boundary, starts_subtitle, (low, high) in subtitle_words:
        previous_scores = np.full(high - low + 1, -np.inf)
        overlap = scores[min(low - band_start, len(scores) - 1) :][: len(previous_scores)]
        previous_scores[: len(overlap)] = overlap
        # Skipping script words between two subtitles is free.
        skip_penalty = 0 if starts_subtitle else skip_penalties[low : high + 1]
        entry_penalty = 0 if starts_subtitle else entry_penalties[low:high]
        running_best = np.maximum.accumulate(previous_scores + skip_penalty)
        word_scores = np.where(script.word_hashes[low:high] == word_hash, 1, _STEM_MATCH_SCORE)
        gains = word_scores + boundary_bonuses[boundary, low:high]
        has_same_stem = script.stem_hashes[low:high] == stem_hash
        match_scores = np.where(has_same_stem, running_best[:-1] - entry_penalty + gains, -np.inf)
        scores = running_best - skip_penalty
        band_start = low
        is_match = match_scores > scores[1:]
        scores[1:][is_match] = match_scores[is_match]
        backpointers.append((low, np.flatnonzero(running_best == previous_scores + skip_penalty), is_match))

    matches = np.full(len(subtitles), -1)
    column = band_start + int(scores.argmax())
    for row, (low, origins, is_match) in reversed(list(enumerate(backpointers))):
        column = min(column, low + len(is_match))
        if column > low and is_match[column - low - 1]:
            column -= 1
            matches[row] = column
        column = low + int(origins[np.searchsorted(origins, column - low, side="right") - 1])
    return matches


def _drop_spurious_matches(matches: np.ndarray, script: WordSequence, subtitles: WordSequence) -> None:
    """Reset `matches` to -1 for each subtitle that is neither confidently aligned nor next to an accepted one.

    Frequent words match anywhere, so an isolated weak match is probably chance.
    """
    matched_words = np.flatnonzero(matches >= 0)
    subtitle_indices, first_words, counts = np.unique(
        subtitles.text_indices[matched_words], return_index=True, return_counts=True
    )
    fractions = counts / np.bincount(subtitles.text_indices)[subtitle_indices]
    starts = matches[matched_words[first_words]]
    ends = matches[matched_words[first_words + counts - 1]]
    is_compact = ends - starts < 3 * counts + _MAX_NEIGHBOR_DISTANCE
    is_accepted = (counts >= _MIN_CONFIDENT_MATCHES) & (fractions >= 0.5) & is_compact
    if not is_accepted.any() and len(script) < _MAX_NEIGHBOR_DISTANCE**2:
        is_accepted = fractions == 1
    forward = range(len(subtitle_indices))
    for order in (forward, reversed(forward)):
        neighbor = None
        for index in order:
            if neighbor is not None and fractions[index] >= 1 / 3:
                distance = min(abs(starts[index] - ends[neighbor]), abs(starts[neighbor] - ends[index]))
                is_accepted[index] |= distance <= _MAX_NEIGHBOR_DISTANCE
            if is_accepted[index]:
                neighbor = index
    matches[np.isin(subtitles.text_indices, subtitle_indices[~is_accepted])] = -1
