"""Convert subtitle cues to utterances: one for each speaker turn in a cue."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from phmr.corpus.formats.cues import Cue
from phmr.corpus.formats.rolling_captions import deduplicate_cues
from phmr.corpus.formats.speaker_labels import Label, LabelForm, SpeakerLabelClassifier, parse_label
from phmr.corpus.names import NameMatcher
from phmr.corpus.records import Line

_TURN_MARKER = re.compile(r"(?:[-‐–—](?![-–—\d])|>>+)\s*")
_SENTENCE_END = '.!?…♪"”)]。！？）؟'
_SENTENCE_BOUNDARY = re.compile(rf"(?<=[{re.escape(_SENTENCE_END)}])(?: |(?<=[^.!?\"])|(?=-))(?=\S)|(?<= )(?=>>)")


@dataclass(frozen=True, slots=True)
class _TurnCandidate:
    """An index `start` in a row where a turn may begin.

    `has_marker` means that a dash or `>>` begins a turn there, and `marker_end` is the index after that marker.
    """

    start: int
    marker_end: int
    has_marker: bool
    label: Label | None


def extract_utterances(cues_by_clip: Mapping[str, list[Cue]], names: NameMatcher) -> dict[str, list[Line]]:
    """Return each clip's utterances. `names` matches the listed characters.

    All of `cues_by_clip` is processed together, because a label that recurs across clips is a speaker.
    """
    scanned_clips: dict[str, list[tuple[Cue, list[list[_TurnCandidate]]]]] = {}
    file_statistics: list[tuple[list[Label], int]] = []
    for clip_name, cues in cues_by_clip.items():
        scanned_cues = [(cue, _find_cue_candidates(cue)) for cue in deduplicate_cues(cues)]
        scanned_clips[clip_name] = scanned_cues
        rows = [row for _, candidates_by_row in scanned_cues for row in candidates_by_row]
        labels = [candidate.label for row in rows for candidate in row if candidate.label]
        file_statistics.append((labels, len(rows)))
    speaker_labels = SpeakerLabelClassifier(names, file_statistics)

    utterances_by_clip = {}
    for clip_name, scanned_cues in scanned_clips.items():
        utterances = []
        for cue, candidates_by_row in scanned_cues:
            for speaker, text in _split_turns(cue, candidates_by_row, speaker_labels):
                utterances.append(Line(cue.start / 1000, cue.end / 1000, text, speaker))
        utterances_by_clip[clip_name] = utterances
    return utterances_by_clip


def _find_cue_candidates(cue: Cue) -> list[list[_TurnCandidate]]:
    """Return the turn candidates of each row of `cue`."""
    padded_rows = ["", *(row.text for row in cue.rows), ""]
    windows = zip(padded_rows, padded_rows[1:], padded_rows[2:])
    return [list(_find_row_candidates(previous_row, text, next_row)) for previous_row, text, next_row in windows]


def _find_row_candidates(previous_row: str, text: str, next_row: str) -> Iterator[_TurnCandidate]:
    """Yield each sentence start in the row `text` that has a turn marker or a possible speaker label."""
    starts_with_marker = bool(_TURN_MARKER.match(text))
    continuation = "" if _TURN_MARKER.match(next_row) else next_row
    min_start = 0
    for start in (0, *(match.end() for match in _SENTENCE_BOUNDARY.finditer(text))):
        if start < min_start:
            continue
        marker = _TURN_MARKER.match(text, start)
        marker_end = marker.end() if marker else start
        label = parse_label(text, marker_end, continuation)
        # A sentence may continue into a name and a colon, as in "I have one word for you, / Penny: run."
        if label and label.has_colon and not (marker or label.name.isupper() or label.form is LabelForm.CERTAIN):
            preceding_text = text[:start].rstrip() or previous_row
            if not _can_precede_label(preceding_text, is_row_start=start == 0):
                label = None
        has_marker = marker is not None and (starts_with_marker or marker[0].startswith(">>"))
        if label or has_marker:
            yield _TurnCandidate(start, marker_end, has_marker, label)
        min_start = marker_end + 1


def _can_precede_label(text: str, is_row_start: bool) -> bool:
    """Return whether `text` is empty, has a colon, or ends in a closing bracket (at a row start: any sentence end)."""
    terminators = _SENTENCE_END if is_row_start else ")]）"
    return not text or text[-1] in terminators or bool(re.search("[:：]", text))


def _split_turns(
    cue: Cue, candidates_by_row: list[list[_TurnCandidate]], speaker_labels: SpeakerLabelClassifier
) -> list[tuple[str | None, str]]:
    """Split `cue` into non-empty (speaker, text) turns, at voice changes, turn markers and `speaker_labels`."""
    fragments: list[str] = []
    turns: list[tuple[str | None, list[str]]] = [(None, fragments)]
    voice = None
    for row, candidates in zip(cue.rows, candidates_by_row):
        if row.voice != voice:
            voice = row.voice
            fragments = []
            turns.append((voice, fragments))
        index = 0
        for candidate in candidates:
            label = candidate.label if candidate.label and candidate.label in speaker_labels else None
            if candidate.start < index or not (label or candidate.has_marker):
                continue
            fragments.append(row.text[index : candidate.start])
            if label:
                fragments = [label.annotation]
                turns.append((label.name, fragments))
            elif any(fragments):
                fragments = []
                turns.append((None, fragments))
            index = label.end if label else candidate.marker_end
        fragments.append(row.text[index:])

    joined_turns = []
    for speaker, turn_fragments in turns:
        words = " ".join(turn_fragments).split()
        if words:
            joined_turns.append((speaker, " ".join(words)))
    return joined_turns
