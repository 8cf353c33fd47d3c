"""Parse an SRT, WebVTT or ASS file into cues: time spans with rows of unstyled text."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import pysubs2

from phmr.core import limits
from phmr.core.errors import InputError
from phmr.core.text import INVISIBLE, normalize_text, read_text

FORMATS = {".srt": "srt", ".vtt": "vtt", ".ass": "ass", ".ssa": "ssa"}

_TIMESTAMP = r"(?:(\d{1,9}):)?(\d{1,4}):(\d{1,2})(?:[.,:](\d{1,9}))?"
_TIMING_LINE = re.compile(rf"\s*{_TIMESTAMP}\s*-+>\s*{_TIMESTAMP}(?:\s.*)?")
_VTT_METADATA = re.compile(r"WEBVTT.*|NOTE(?:\s.*)?|STYLE\s*|REGION\s*")
_VOICE_TAG = re.compile(r"<v(?:\.[^\s>]*)?\s+([^<>]+)>")
_WORD_TIMESTAMP = re.compile(r"<[\d:.]+>")
_STYLE_TAG = re.compile(
    r"</?\s*(?:[biusvc]|font|span|em|strong|ruby|rt|lang|sub|sup)(?:[.\s][^<>]*)?>|<[\d:.]+>|\{(?:\\|[a-zA-Z]:)[^{}]*\}",
    re.IGNORECASE,
)
_ROW_BREAK = re.compile(r"\n|\\[Nn]|<br\s*/?>|(?=<v[.\s])")
_ASS_DRAWING = re.compile(r"\{[^{}]*\\p[1-9][^{}]*\}.*?(?=\{[^{}]*\\p0|$)")
# MPEG-TS timestamps count at 90 kHz, and wrap around at 33 bits.
_TICKS_PER_MILLISECOND = 90
_TICK_MODULUS = 1 << 33


class CueRow(NamedTuple):
    """One row of a cue's text. `voice` is the speaker from a WebVTT voice tag or the ASS name field."""

    voice: str | None
    text: str


@dataclass(slots=True)
class Cue:
    """A subtitle cue, with times in milliseconds. `style_changes` are the text offsets where its style changes."""

    start: int
    end: int
    rows: list[CueRow]
    style_changes: tuple[int, ...] = ()
    has_word_times: bool = False


@dataclass(slots=True)
class _RawCue:
    """A cue whose `lines` still have their style tags."""

    start: int
    end: int
    lines: list[str] = field(default_factory=list)
    line_number: int | None = None
    voice: str | None = None


def read_cues(path: Path) -> list[Cue]:
    """Read the cues of the subtitle file `path`, sorted by start time and without comments."""
    text = INVISIBLE.sub("", read_text(path, limits.SUBTITLE_BYTES))
    file_format = FORMATS[path.suffix.lower()]
    if file_format in ("srt", "vtt"):
        raw_cues = _parse_srt_or_vtt(path, text)
    else:
        raw_cues = list(_parse_ass(path, text, file_format))
    if not raw_cues and text.strip() and not text.lstrip().startswith(("WEBVTT", "[Script Info]")):
        raise InputError(f"contains no {file_format.upper()} cue", path, 1)
    cues = [_build_cue(path, raw_cue) for raw_cue in raw_cues]
    return sorted(cues, key=lambda cue: cue.start)


def _build_cue(path: Path, raw_cue: _RawCue) -> Cue:
    """Check `raw_cue` against the limits, and split its text into rows without style tags."""
    markup = "\n".join(raw_cue.lines)
    description = f"the cue at {raw_cue.start / 1000:g} s"
    if len(markup) > 10 * limits.TEXT_CHARACTERS or len(_STYLE_TAG.sub("", markup)) > limits.TEXT_CHARACTERS:
        message = f"{description} is longer than the limit of {limits.TEXT_CHARACTERS:,} characters"
        raise InputError(message, path, raw_cue.line_number)
    if raw_cue.start < 0 or raw_cue.end > limits.SECONDS * 1000:
        message = f"{description} is outside the range of 0 to {limits.SECONDS // 3600} hours"
        raise InputError(message, path, raw_cue.line_number)

    rows = []
    voice = raw_cue.voice
    for row_markup in _ROW_BREAK.split(markup):
        if voice_tag := _VOICE_TAG.match(row_markup):
            voice = normalize_text(html.unescape(voice_tag[1]))
        unstyled_text = _STYLE_TAG.sub("", row_markup).replace(r"\h", " ")
        text = normalize_text(html.unescape(unstyled_text))
        if text:
            rows.append(CueRow(voice, text))
    run_lengths = [len(run) for run in _STYLE_TAG.split(markup) if run.strip()]
    style_changes = tuple(accumulate(run_lengths))[:-1]
    return Cue(raw_cue.start, raw_cue.end, rows, style_changes, bool(_WORD_TIMESTAMP.search(markup)))


def _to_milliseconds(hours: str, minutes: str, seconds: str, fraction: str) -> int:
    return ((int(hours) * 60 + int(minutes)) * 60 + int(seconds)) * 1000 + int(fraction.ljust(3, "0")[:3])


def _parse_srt_or_vtt(path: Path, text: str) -> list[_RawCue]:
    """Parse `text` as SRT or WebVTT.

    pysubs2 is not used here: it reads any line with two timestamps as a timing line, and WebVTT notes as speech.
    """
    lines = text.split("\n")
    if not text.lstrip().startswith("WEBVTT"):
        return _parse_segment(path, lines, 1, is_vtt=False)

    # A stream's subtitles are concatenated segments, each with a header that gives its offset on the stream's timeline.
    header_indices = [index for index, line in enumerate(lines) if line.lstrip().startswith("WEBVTT")]
    cues: list[_RawCue] = []
    origin_ticks = None
    for header_index, end_index in pairwise([*header_indices, len(lines)]):
        segment_lines = lines[header_index:end_index]
        segment_cues = _parse_segment(path, segment_lines, header_index + 1, is_vtt=True)
        ticks = _parse_timestamp_map(segment_lines)
        if origin_ticks is None:
            origin_ticks = ticks
        offset_ticks = (ticks - origin_ticks + _TICK_MODULUS // 2) % _TICK_MODULUS - _TICK_MODULUS // 2
        offset_milliseconds = round(offset_ticks / _TICKS_PER_MILLISECOND)
        for cue in segment_cues:
            cue.start += offset_milliseconds
            cue.end += offset_milliseconds
        if segment_cues and cues:
            last_cue = segment_cues[-1]
            if last_cue.start <= cues[-1].start and last_cue.lines != cues[-1].lines:
                message = "this WebVTT segment restarts its timestamps, and no X-TIMESTAMP-MAP gives its offset"
                raise InputError(message, path, header_index + 1)
        cues += segment_cues
    return cues


def _parse_timestamp_map(lines: list[str]) -> int:
    """Return the offset in MPEG-TS ticks from the X-TIMESTAMP-MAP header in `lines`, or 0 if there is none."""
    header = next((line for line in lines if line.startswith("X-TIMESTAMP-MAP")), "")
    stream_time = re.search(r"MPEGTS:(\d{1,20})", header)
    local_time = re.search(rf"LOCAL:{_TIMESTAMP}", header)
    if not stream_time or not local_time:
        return 0
    return int(stream_time[1]) - _to_milliseconds(*local_time.groups("0")) * _TICKS_PER_MILLISECOND


def _parse_segment(path: Path, lines: list[str], first_line_number: int, is_vtt: bool) -> list[_RawCue]:
    """Parse the `lines` of an SRT file or of one WebVTT segment.

    Text belongs to the last timing line, even across a blank line, unless it is metadata or the next cue's identifier.
    """
    cues: list[_RawCue] = []
    text_lines: list[str] = []
    are_cues_numbered = False
    is_in_metadata = False
    # The lines since the last blank one. A timing line sets it to 2, so that 1 means a lone line: a cue identifier.
    paragraph_length = 0
    for line_number, line in enumerate(lines, first_line_number):
        timing = _TIMING_LINE.fullmatch(line) if "->" in line else None
        if timing:
            fields = timing.groups("0")
            start = _to_milliseconds(*fields[:4])
            end = _to_milliseconds(*fields[4:])
            if end < start:
                message = f"the cue ends before it starts (start {start / 1000:g} s, end {end / 1000:g} s)"
                raise InputError(message, path, line_number)
            follows_number = bool(text_lines) and text_lines[-1].strip().isdigit()
            if not cues:
                are_cues_numbered = follows_number
            follows_identifier = is_vtt and paragraph_length == 1 and not is_in_metadata
            if follows_identifier or (follows_number and (are_cues_numbered or paragraph_length == 1)):
                text_lines.pop()
            text_lines = []
            cues.append(_RawCue(start, end, text_lines, line_number))
            paragraph_length = 2
            is_in_metadata = False
        elif "-->" in line and re.match(r"\s*-?\d+:", line):
            raise InputError(f"cannot parse the timestamps in {line.strip()[:60]!r}", path, line_number)
        elif not line.strip():
            # YouTube starts a cue with a row of one space, which does not end the cue.
            is_leading_space = line and cues and not text_lines
            if not is_leading_space:
                paragraph_length = 0
                is_in_metadata = False
        else:
            if is_vtt and paragraph_length == 0 and _VTT_METADATA.fullmatch(line.strip()):
                is_in_metadata = True
            paragraph_length += 1
            if not is_in_metadata:
                text_lines.append(line)
    return cues


def _parse_ass(path: Path, text: str, file_format: str) -> Iterator[_RawCue]:
    """Parse `text` as ASS or SSA, as `file_format` says."""
    try:
        events = pysubs2.SSAFile.from_string(text, file_format).events
    except (pysubs2.exceptions.Pysubs2Error, ValueError, KeyError, IndexError) as error:
        raise InputError(f"not readable as {file_format.upper()} subtitles: {error}", path) from None
    # Aegisub turns a sung line into a comment with the effect `karaoke`, and renders its syllables as `fx` events.
    has_karaoke = any(event.is_comment and event.effect == "karaoke" for event in events)
    for event in events:
        is_syllable = has_karaoke and event.effect == "fx"
        if event.effect == "karaoke" or not (event.is_comment or is_syllable):
            markup = re.sub(r"\{[^{}]*\}", "<c>", _ASS_DRAWING.sub("", event.text))
            yield _RawCue(event.start, max(event.start, event.end), [markup], voice=normalize_text(event.name) or None)
