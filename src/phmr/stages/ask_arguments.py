"""Validates and normalizes the arguments of `Model.ask`. Each parser raises `ValueError` for an invalid argument."""

import math
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from phmr.core import limits
from phmr.corpus.formats import cells
from phmr.corpus.formats.tables import Row
from phmr.corpus.names import NameMatcher
from phmr.corpus.records import Character, Line, Personality
from phmr.corpus.traits import TraitScheme

_DIALOGUE_PATTERN = re.compile(r"((?:[^\s:：]+ ){0,3}[^\s:：]+) ?(?:: |：)(.+)")
_SPEAKER_PATTERN = re.compile(r"(?:[^\s:：]+ ){0,3}[^\s:：]*[^\s:：.!?。]")
# In a row with no `speaker`, any other key might hold the speaker. "Index" is added by `DataFrame.itertuples`.
_ROW_KEYS = {*(field.name for field in fields(Line)), "clip", "Index"}


@dataclass(frozen=True)
class ContextLine:
    """An utterance, or a behavior if `speaker` is None."""

    text: str
    speaker: str | None = None


def _is_missing(value: object) -> bool:
    """Test for None, NaN, `pd.NA` and `pd.NaT`, without importing pandas."""
    is_nan = isinstance(value, Real) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def _to_list(value: Any, parameter: str, expected: str) -> list[Any]:
    """Convert an ordered iterable, such as an array, a Series or a generator, to a list."""
    is_ordered = isinstance(value, Iterable) and not isinstance(value, Mapping | Set)
    is_scalar = isinstance(value, str | bytes | bytearray | memoryview) or getattr(value, "ndim", 1) == 0
    if not is_ordered or is_scalar or hasattr(value, "columns"):
        raise ValueError(f"`{parameter}` must be {expected}, not {type(value).__name__}")
    return list(value)


def _to_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Convert a mapping, a named tuple or a Series to a mapping. Return None for anything else."""
    if hasattr(value, "_asdict"):
        return value._asdict()
    return dict(value) if hasattr(value, "keys") else None


def parse_text(value: object, parameter: str) -> str | None:
    """Normalize an optional string. Return None if `value` is missing or blank."""
    if _is_missing(value):
        return None
    if not isinstance(value, str):
        raise ValueError(f"{parameter} must be a string, not {type(value).__name__}")
    return cells.parse_text(value, parameter) or None


def parse_person(person: object, show: object) -> tuple[str | None, str | None]:
    """Return the person's name and show. A `Character` supplies the default for `show`."""
    show_name = parse_text(show, "`show`")
    if isinstance(person, Character):
        return person.name, show_name or person.show
    return parse_text(person, "`person`"), show_name


def parse_options(options: object) -> tuple[str, ...]:
    """Return the options' texts. A missing option is an error, since skipping it would shift the answer's index."""
    expected = f"a list of 2 to {limits.OPTIONS} options"
    items = _to_list(options, "options", expected)
    if not 2 <= len(items) <= limits.OPTIONS:
        raise ValueError(f"`options` must be {expected}, not {len(items)}")
    texts = []
    for index, item in enumerate(items):
        if isinstance(item, Line):
            item = item.text
        elif isinstance(item, Real) and not _is_missing(item):
            item = str(item)
        texts.append(parse_text(item, f"`options[{index}]`"))
    return cells.parse_options(Row(0, {"options": texts}))


def parse_context(context: Any, parameter: str, names: NameMatcher) -> list[ContextLine]:
    """Parse `before` or `after`: one line or an ordered iterable of lines. Missing and blank lines are skipped."""
    if _is_missing(context):
        return []
    if hasattr(context, "columns") and hasattr(context, "itertuples"):
        context = context.itertuples()
    if isinstance(context, str | Line) or "text" in (_to_mapping(context) or ()) or _is_pair(context, parameter, names):
        return _parse_line(context, parameter, names)
    lines = []
    for index, item in enumerate(_to_list(context, parameter, "a string or a list of lines")):
        lines += _parse_line(item, f"{parameter}[{index}]", names)
    return lines


def _is_pair(context: object, parameter: str, names: NameMatcher) -> bool:
    """Distinguish one (speaker, text) pair from a tuple of two lines."""
    if not isinstance(context, tuple) or len(context) != 2 or not isinstance(context[0], str):
        return False
    first = context[0]
    if not _SPEAKER_PATTERN.fullmatch(first):
        return False
    if names.match_exact(first):
        return True
    if first.istitle() or (first.isascii() and " " not in first):
        raise ValueError(f"in `{parameter}`, {first!r} could be a speaker or a line; pass a list of pairs or of lines")
    return False


def _parse_line(item: Any, parameter: str, names: NameMatcher) -> list[ContextLine]:
    if _is_missing(item):
        return []
    if isinstance(item, str):
        texts = [cells.parse_text(text, f"a line of `{parameter}`") for text in item.splitlines()]
        return [_split_speaker(text) for text in texts if text]
    raw_speaker, raw_text = _unpack_record(item, parameter, names)
    speaker = parse_text(raw_speaker, f"the speaker of `{parameter}`")
    text = parse_text(raw_text, f"the text of `{parameter}`")
    if not text:
        return []
    return [ContextLine(text, speaker) if speaker or isinstance(item, Line) else _split_speaker(text)]


def _split_speaker(text: str) -> ContextLine:
    match = _DIALOGUE_PATTERN.fullmatch(text)
    return ContextLine(match[2], match[1]) if match else ContextLine(text)


def _unpack_record(item: Any, parameter: str, names: NameMatcher) -> tuple[object, object]:
    """Return the speaker and text of a `Line`, a row or a pair."""
    if isinstance(item, Line):
        return item.speaker, item.text
    row = _to_mapping(item)
    if row is not None:
        if "text" not in row or ("speaker" not in row and row.keys() - _ROW_KEYS):
            raise ValueError(f"`{parameter}` must have the keys 'speaker' and 'text', not {list(row)}")
        return row.get("speaker"), row["text"]
    expected = "a string, a (speaker, text) pair, a row or a Line"
    values = _to_list(item, parameter, expected)
    if len(values) != 2:
        raise ValueError(f"`{parameter}` must be {expected}, not a sequence of length {len(values)}")
    speaker = parse_text(values[0], f"the speaker of `{parameter}`")
    if speaker and not (names.match_exact(speaker) or _SPEAKER_PATTERN.fullmatch(speaker)):
        raise ValueError(f"`{parameter}` must be a (speaker, text) pair, but {speaker!r} is not a name")
    return speaker, values[1]


def parse_traits(traits: Any, scheme: TraitScheme) -> Personality | None:
    """Parse a type, or scores by trait name or in the order of `scheme.columns`. Return None if `traits` is missing."""
    if _is_missing(traits):
        return None
    if isinstance(traits, str):
        return scheme.parse(traits.strip())
    scores_hint = f", or scores for {', '.join(scheme.columns)}" if scheme.columns else ""
    message = f"this model takes {scheme.label} `traits`: a type such as {scheme.types[-1]}{scores_hint}"
    labeled = _to_mapping(traits)
    if labeled is not None and set(labeled) == set(scheme.columns):
        traits = [labeled[column] for column in scheme.columns]
    elif labeled is not None and list(labeled) != list(range(len(labeled))):
        raise ValueError(message)
    try:
        values = _to_list(traits, "traits", "a list")
        scores = tuple(math.nan if _is_missing(value) else float(value) for value in values)
    except TypeError, ValueError:
        raise ValueError(message) from None
    if not scheme.columns or len(scores) != len(scheme.columns):
        raise ValueError(message)
    for column, score in zip(scheme.columns, scores):
        if not math.isfinite(score):
            raise ValueError(f"the {column} score in `traits` must be a finite number, not {score}")
    return scores
