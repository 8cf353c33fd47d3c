"""Deduplicate rolling captions, which repeat a line over several cues and would leak a masked line into the context."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from phmr.corpus.formats.cues import Cue, CueRow

# A cue this short holds no speech, and two cues this close are contiguous.
_INSTANT_MILLISECONDS = 100
# Captions stay on screen through a pause of at most this length.
_MAX_PAUSE_MILLISECONDS = 5000
# Speakers also repeat each other, so a run of cues counts as rolling only if its overlaps' weights sum to this.
_ROLLING_THRESHOLD = 2
# A row with this many words is rarely repeated verbatim as the start of the next, longer cue.
_LONG_ROW_WORD_COUNT = 3
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]*\w[^\s\u3040-\u9fff]*")


@dataclass(frozen=True, slots=True)
class _Overlap:
    """The first `row_count` rows of a cue, which repeat the previous cue.

    `weight` is the strength of this evidence for rolling. With `is_extended`, the last of the rows gained words.
    """

    row_count: int
    weight: float
    is_extended: bool = False


def deduplicate_cues(cues: list[Cue]) -> list[Cue]:
    """Return `cues` with each repeated row only once, at the time of the cue that introduced it."""
    # ASS layers and stream segments can contain the same cue twice.
    unique_cues = {(cue.start, cue.end, *cue.rows): cue for cue in cues if cue.rows}
    cues = _merge_highlighted_cues(list(unique_cues.values()))
    overlaps = [None, *(_find_overlap(previous, cue) for previous, cue in pairwise(cues))]
    strong_overlap_count = sum(1 for overlap in overlaps if overlap and overlap.weight >= 1)
    is_rolling_file = 2 * strong_overlap_count >= max(len(cues), 4)

    # A run is a cue without an overlap, followed by the cues that each overlap their predecessor.
    run_starts = [index for index, overlap in enumerate(overlaps) if overlap is None]
    deduplicated: list[Cue] = []
    for start, end in pairwise([*run_starts, len(cues)]):
        continuations = [(cue, overlap) for cue, overlap in zip(cues[start:end], overlaps[start:end]) if overlap]
        # Identical overlaps count once: a word repeated many times is no more evidence than a word repeated once.
        weights = {(*cue.rows[: overlap.row_count], overlap.weight): overlap.weight for cue, overlap in continuations}
        if continuations and (is_rolling_file or sum(weights.values()) >= _ROLLING_THRESHOLD):
            deduplicated += _drop_repeated_rows(cues[start], continuations)
        else:
            deduplicated += cues[start:end]
    return deduplicated


def _merge_highlighted_cues(cues: list[Cue]) -> list[Cue]:
    """Merge each run of `cues` that redraws one line with a highlight moving from word to word."""
    runs: list[list[Cue]] = []
    highlight_offsets: tuple[int, ...] = ()
    for cue in cues:
        previous = runs[-1][-1] if runs else None
        is_same_line = previous and cue.rows == previous.rows and cue.start - previous.end <= _MAX_PAUSE_MILLISECONDS
        next_offsets = cue.style_changes or highlight_offsets
        if is_same_line and not runs[-1][0].has_word_times and next_offsets >= highlight_offsets:
            runs[-1].append(cue)
            highlight_offsets = next_offsets
        else:
            runs.append([cue])
            highlight_offsets = cue.style_changes

    merged: list[Cue] = []
    for run in runs:
        distinct_offsets = {cue.style_changes for cue in run if cue.style_changes}
        if len(distinct_offsets) > 1:
            merged.append(replace(run[0], end=max(cue.end for cue in run)))
        else:
            merged += run
    return merged


def _find_overlap(previous: Cue, cue: Cue) -> _Overlap | None:
    """Return the leading rows of `cue` that repeat `previous`, or None."""
    gap = cue.start - previous.end
    if gap > _MAX_PAUSE_MILLISECONDS:
        return None
    is_contiguous = gap <= _INSTANT_MILLISECONDS
    has_no_new_rows = is_contiguous and previous.rows[-len(cue.rows) :] == cue.rows
    is_unspoken = cue.end - cue.start <= _INSTANT_MILLISECONDS or (previous.has_word_times and not cue.has_word_times)
    if has_no_new_rows and is_unspoken:
        return _Overlap(len(cue.rows), _ROLLING_THRESHOLD)

    for row_count in range(len(cue.rows) - 1, 0, -1):
        repeated_rows = cue.rows[:row_count]
        if previous.rows[-row_count:] == repeated_rows:
            return _Overlap(row_count, _weigh_repeated_rows(repeated_rows, is_contiguous))

    if has_no_new_rows and len(previous.rows) > 1:
        return _Overlap(len(cue.rows), 0)
    if is_contiguous and _is_extension(previous.rows, cue.rows[: len(previous.rows)]):
        weight = 1 if previous.rows[-1].text[-1].isalnum() else 0.5
        return _Overlap(len(previous.rows), weight, is_extended=True)
    return None


def _weigh_repeated_rows(rows: list[CueRow], is_contiguous: bool) -> float:
    """Return the weight of the repeated `rows` as evidence for rolling."""
    text = " ".join(row.text for row in rows)
    weight = _ROLLING_THRESHOLD if len(_WORD.findall(text)) >= _LONG_ROW_WORD_COUNT else 1
    # A dash suggests another speaker's turn, and a pause suggests a new line.
    if text[0] in "-–—":
        weight /= 2
    if not is_contiguous:
        weight /= 2
    return weight


def _is_extension(previous_rows: list[CueRow], rows: list[CueRow]) -> bool:
    """Return whether `rows` are `previous_rows` with words appended to the last, as when live captions are typed."""
    if len(rows) != len(previous_rows) or previous_rows[:-1] != rows[:-1] or previous_rows[-1].voice != rows[-1].voice:
        return False
    previous_text = previous_rows[-1].text
    text = rows[-1].text
    return text.startswith(previous_text) and bool(re.match(r"[.,!?]?[ \u3000-\u9fff]", text[len(previous_text) :]))


def _drop_repeated_rows(first_cue: Cue, continuations: list[tuple[Cue, _Overlap]]) -> list[Cue]:
    """Return `first_cue`, and each cue of `continuations` with only its new rows."""
    cues = [replace(first_cue, rows=list(first_cue.rows))]
    for cue, overlap in continuations:
        if overlap.is_extended:
            cues[-1].rows[-1] = cue.rows[overlap.row_count - 1]
            cues[-1].end = cue.end
        new_rows = cue.rows[overlap.row_count :]
        if new_rows:
            cues.append(replace(cue, rows=new_rows))
        elif cue.end - cue.start > _INSTANT_MILLISECONDS:
            # The line may have been spoken again, so it must also be masked whenever this cue would be.
            cues[-1].end = cue.end
    return cues
