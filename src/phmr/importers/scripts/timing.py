"""Assign times to a script's speeches and behaviors, from subtitles or else from their order."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

import numpy as np

from phmr.corpus.formats.alignments import AlignedPair
from phmr.corpus.records import NOMINAL_SECONDS, Clip, Line
from phmr.importers.scripts.alignment import WordSequence, align_words
from phmr.importers.scripts.elements import Direction, Heading, Script, Speech

# The behaviors of each direction, by its index in `Script.elements`.
Behaviors = Mapping[int, Sequence[str]]

# A direction gets no time if the subtitles around it are more than this many seconds from each other.
_MAX_BEHAVIOR_SECONDS = 60
# Or if the script has this many more unmatched words around it than the subtitles have: its scene was cut.
_MAX_CUT_WORDS = 30
_MAX_MERGED_CHARACTERS = 2000
_TRAILING_PUNCTUATION = re.compile(r"[.!?…,;:\-–—。！？，][\s\"'”’)]*$")
_WORD_START = re.compile(r"(?<= )\S|(?<=[。！？，])")


@dataclass
class AlignedScript:
    """A script aligned to an episode's subtitles. `untimed_count` behaviors got no time, and were dropped."""

    dialogue: list[Line] = field(default_factory=list)
    behaviors: list[Line] = field(default_factory=list)
    untimed_count: int = 0
    pairs: list[AlignedPair] = field(default_factory=list)


@dataclass(frozen=True)
class _MatchedWords:
    """The matched words in script order: each one's index in both word sequences, and the index of its subtitle."""

    script_word_indices: np.ndarray
    subtitle_word_indices: np.ndarray
    subtitle_indices: np.ndarray


def build_nominal_clips(episode: Clip, script: Script, behaviors: Behaviors) -> list[Clip]:
    """Build a clip for each nonempty scene of `script`, in which each speech and behavior lasts `NOMINAL_SECONDS`."""
    scenes: list[list[Speech | str]] = [[]]
    for element_index, element in enumerate(script.elements):
        scene = scenes[-1]
        previous = scene[-1] if scene else None
        if isinstance(element, Heading):
            scenes.append([])
        elif isinstance(element, Direction):
            scene += behaviors.get(element_index, ())
        elif isinstance(previous, Speech) and _can_merge_speeches(previous, element):
            scene[-1] = replace(previous, text=f"{previous.text} {element.text}")
        else:
            scene.append(element)
    clips = []
    for scene_number, scene in enumerate(filter(None, scenes), 1):
        name = f"{episode.name}_{scene_number:04}"
        clip = replace(episode, name=name, dialogue=[], behaviors=[])
        clip.has_nominal_times = True
        for index, event in enumerate(scene):
            span = (NOMINAL_SECONDS * index, NOMINAL_SECONDS * (index + 1))
            if isinstance(event, Speech):
                clip.dialogue.append(Line(*span, event.text, event.speaker))
            else:
                clip.behaviors.append(Line(*span, event))
        clips.append(clip)
    return clips


def align_script(script: Script, behaviors: Behaviors, subtitles: Sequence[Line]) -> AlignedScript:
    """Assign a speaker to each of `subtitles`, and to each of `behaviors` the span between its neighboring lines."""
    speeches = script.speeches
    script_words = WordSequence.from_texts([speech.text for speech in speeches])
    subtitle_words = WordSequence.from_texts([line.text for line in subtitles])
    matches = align_words(script_words, subtitle_words)
    _fill_unmatched_subtitles(matches, script_words, subtitle_words)
    matched_indices = np.flatnonzero(matches >= 0)
    words_by_subtitle = {
        int(subtitle_index): list(word_indices)
        for subtitle_index, word_indices in groupby(matched_indices.tolist(), subtitle_words.text_indices.__getitem__)
    }
    matched_speech_indices = set(script_words.text_indices[matches[matched_indices]].tolist())

    aligned = AlignedScript()
    furthest_speech_index = 0
    for subtitle_index, line in enumerate(subtitles):
        word_indices = words_by_subtitle.get(subtitle_index, [])
        offsets = subtitle_words.offsets[word_indices].tolist()
        turns = _split_turns(line.text, offsets, matches[word_indices].tolist(), script_words, speeches)
        for text, first_word, last_word in turns:
            speech_index = int(script_words.text_indices[first_word])
            for index in range(furthest_speech_index, speech_index):
                if index not in matched_speech_indices:
                    aligned.pairs.append(AlignedPair(None, speeches[index].speaker, speeches[index].text, ""))
            furthest_speech_index = max(furthest_speech_index, speech_index)
            speech = speeches[speech_index]
            next_word = last_word + 1
            speech_continues = next_word < len(script_words) and script_words.text_indices[next_word] == speech_index
            excerpt_end = script_words.offsets[next_word] if speech_continues else None
            excerpt = speech.text[script_words.offsets[first_word] : excerpt_end]
            aligned.pairs.append(AlignedPair(line.start, speech.speaker, excerpt.strip(), text))
            aligned.dialogue.append(replace(line, text=text, speaker=speech.speaker))
        if not turns:
            aligned.pairs.append(AlignedPair(line.start, None, "", line.text))
            aligned.dialogue.append(line)
    for speech in speeches[furthest_speech_index + 1 :]:
        aligned.pairs.append(AlignedPair(None, speech.speaker, speech.text, ""))

    script_order = matched_indices[np.argsort(matches[matched_indices], kind="stable")]
    matched_words = _MatchedWords(matches[script_order], script_order, subtitle_words.text_indices[script_order])
    preceding_speech_counts = np.cumsum([isinstance(element, Speech) for element in script.elements])
    for element_index, texts in behaviors.items():
        next_script_word = np.searchsorted(script_words.text_indices, preceding_speech_counts[element_index])
        next_match = int(np.searchsorted(matched_words.script_word_indices, next_script_word))
        span = _find_direction_span(script, element_index, next_match, matched_words, subtitles)
        if span:
            aligned.behaviors += [Line(*span, text) for text in texts]
        else:
            aligned.untimed_count += len(texts)
    return aligned


def _can_merge_speeches(first: Speech, second: Speech) -> bool:
    return first.speaker == second.speaker and len(first.text) + len(second.text) < _MAX_MERGED_CHARACTERS


def _fill_unmatched_subtitles(matches: np.ndarray, script_words: WordSequence, subtitle_words: WordSequence) -> None:
    """Match a single unmatched subtitle to the script words between its neighbors, if they are few and one speech."""
    subtitle_indices = subtitle_words.text_indices
    speech_indices = script_words.text_indices
    for before, after in pairwise(np.flatnonzero(matches >= 0).tolist()):
        if subtitle_indices[after] - subtitle_indices[before] != 2:
            continue
        gap_words = before + np.flatnonzero(subtitle_indices[before:after] == subtitle_indices[before] + 1)
        if not len(gap_words):
            continue
        # Each unmatched word of a neighbor accounts for one script word.
        first = matches[before] + gap_words[0] - before
        last = matches[after] - (after - gap_words[-1])
        next_speech = speech_indices[matches[before]] + 1
        if speech_indices[matches[after]] == next_speech + 1:  # Exactly one speech lies between the neighbors.
            first = np.searchsorted(speech_indices, next_speech)
            last = np.searchsorted(speech_indices, next_speech + 1) - 1
        if 0 <= last - first <= 2 * len(gap_words) and speech_indices[first] == speech_indices[last]:
            matches[gap_words[0]] = first
            matches[gap_words[-1]] = last


def _split_turns(
    text: str, offsets: list[int], matches: list[int], script_words: WordSequence, speeches: Sequence[Speech]
) -> list[tuple[str, int, int]]:
    """Split the subtitle `text` at speaker changes, into (text, first script word index, last script word index).

    `offsets` and `matches` give each matched word's character offset in `text` and its index in `script_words`.
    """
    if not matches:
        return []
    speakers = [speeches[script_words.text_indices[match]].speaker for match in matches]
    turn_starts = [0]
    matches_by_turn = [[matches[0]]]
    for index in range(1, len(matches)):
        if speakers[index] != speakers[index - 1]:
            boundary = _find_turn_boundary(text, offsets[index - 1] + 1, offsets[index])
            if boundary is not None:
                turn_starts.append(boundary)
                matches_by_turn.append([])
        matches_by_turn[-1].append(matches[index])
    turns = []
    for start, end, turn_matches in zip(turn_starts, [*turn_starts[1:], None], matches_by_turn):
        majority_speech = Counter(script_words.text_indices[turn_matches].tolist()).most_common(1)[0][0]
        word_indices = [match for match in turn_matches if script_words.text_indices[match] == majority_speech]
        turns.append((text[start:end].strip(), word_indices[0], word_indices[-1]))
    return turns


def _find_turn_boundary(text: str, min_offset: int, max_offset: int) -> int | None:
    """Find a word start after punctuation in [`min_offset`, `max_offset`], preferring the start of a sentence."""
    word_starts = [match.start() for match in _WORD_START.finditer(text, min_offset)]
    boundaries = [start for start in word_starts if start <= max_offset and _TRAILING_PUNCTUATION.search(text[:start])]
    return max(boundaries, key=lambda start: text[:start].rstrip()[-1] in ".!?", default=None)


def _find_direction_span(
    script: Script, element_index: int, next_match: int, matched: _MatchedWords, subtitles: Sequence[Line]
) -> tuple[float, float] | None:
    """Return the time span that must contain the direction at `element_index`, or None if it is unknown.

    `next_match` is the index in `matched` of the first word after the direction.
    """
    if next_match == len(matched.script_word_indices):
        return None
    following = subtitles[matched.subtitle_indices[next_match]]
    previous = Line(0, 0, "")
    script_gap = matched.script_word_indices[next_match]
    subtitle_gap = matched.subtitle_word_indices[next_match]
    if next_match:
        previous = subtitles[matched.subtitle_indices[next_match - 1]]
        script_gap -= matched.script_word_indices[next_match - 1]
        subtitle_gap -= matched.subtitle_word_indices[next_match - 1]
    start = previous.end
    end = following.start
    if start > end:  # The direction falls inside a subtitle.
        start = previous.start
        end = following.end
    # An aside lasts while its speaker says the words after it.
    match script.elements[element_index : element_index + 2]:
        case [Direction() as aside, Speech() as speech] if aside.speaker == speech.speaker:
            end = following.end
    is_contiguous = subtitle_gap >= 0 and script_gap - subtitle_gap <= _MAX_CUT_WORDS
    return (start, end) if is_contiguous and 0 <= end - start <= _MAX_BEHAVIOR_SECONDS else None
