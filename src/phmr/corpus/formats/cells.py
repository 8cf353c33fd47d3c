"""Parse a table row's cells into typed values. Each function raises `ValueError` for an invalid cell."""

import json
import re
import string
import unicodedata
from typing import Any

from phmr.core import limits
from phmr.core.text import normalize_text
from phmr.corpus.formats.tables import Row
from phmr.corpus.formats.workbooks import SheetNumber
from phmr.corpus.records import SPLITS, Character, Personality, Split
from phmr.corpus.traits import SCHEMES, TraitScheme

_TIMESTAMP = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)")
_SECONDS = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
_SECONDS_WITH_THOUSANDS_SEPARATOR = re.compile(r"(\d{1,2})([,. '])(\d{3})(?!\2)[.,](\d+)")
_SCORE = re.compile(r"[-+]?(?:\d{1,9}(?:[.,]\d*)?|[.,]\d+)(?:[eE]-\d+)? ?%?")
_OPTION_COLUMN = re.compile(r"option_?([a-z])")
_MISSING_VALUES = {"", "-", "–", "?", "n/a", "#n/a", "na", "nan", "none", "null", "unknown"}


def parse_text(value: Any, column: str) -> str:
    """Convert `value` to normalized text. `column` names the cell in an error message."""
    if isinstance(value, list | dict):
        raise ValueError(f"{column} must be text, not a {type(value).__name__}")
    text = "" if value is None else str(value)
    if len(text) > limits.TEXT_CHARACTERS:
        raise ValueError(f"{column} is longer than the limit of {limits.TEXT_CHARACTERS:,} characters")
    return normalize_text(text.encode(errors="replace").decode())


def get_optional_text(row: Row, column: str) -> str | None:
    """Return the text in `column` of `row`, or None if it is blank."""
    value = row.cells.get(column)
    if value is None:
        return None
    if type(value) is float and value.is_integer():  # pandas writes the id 7 as 7.0.
        value = int(value)
    return parse_text(value, column) or None


def get_required_text(row: Row, column: str) -> str:
    """Return the text in `column` of `row`, which must not be blank."""
    text = get_optional_text(row, column)
    if not text:
        raise ValueError(f"{column} is missing")
    return text


def parse_clip_name(row: Row, column: str = "clip") -> str:
    """Return the clip name in `column` of `row`, which must be valid as a file name."""
    name = get_required_text(row, column)
    if name in (".", "..") or "/" in name or "\\" in name:
        raise ValueError(f"the clip name {name!r} must be a plain file name, with no slash")
    return name


def parse_seconds(value: Any, column: str, decimal_comma: bool = False) -> float:
    """Convert `value`, a number or a `[h:]mm:ss.f` timestamp, to seconds.

    Without `decimal_comma`, text such as `1,234` is rejected as ambiguous.
    """
    if isinstance(value, SheetNumber):
        value = value.value
    if type(value) in (int, float) and 0 <= value <= limits.SECONDS:
        return float(value)
    text = unicodedata.normalize("NFKC", parse_text(value, column))
    if not text:
        raise ValueError(f"{column} is missing")
    timestamp = _TIMESTAMP.fullmatch(text)
    if timestamp:
        whole_seconds = int(timestamp[1] or 0) * 3600 + int(timestamp[2]) * 60
        seconds = round(whole_seconds + float(timestamp[3].replace(",", ".")), 6)
    elif match := _SECONDS_WITH_THOUSANDS_SEPARATOR.fullmatch(text):
        seconds = float(f"{match[1]}{match[3]}.{match[4]}")
    elif not decimal_comma and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{column} {text!r} could be a decimal or thousands; use a decimal point or remove the comma")
    elif _SECONDS.fullmatch(text):
        seconds = float(text.replace(",", "."))
    else:
        raise ValueError(f"{column} {text!r} is not a time; write seconds or [h:]mm:ss.f")
    if seconds < 0:
        raise ValueError(f"{column} {text} is negative")
    if seconds > limits.SECONDS:
        unit = "minutes and seconds, with :00 added by a spreadsheet" if timestamp else "milliseconds"
        raise ValueError(f"{column} {text} exceeds the limit of {limits.SECONDS // 3600} hours; is it in {unit}?")
    return seconds


def parse_span(row: Row, start_column: str = "start", end_column: str = "end") -> tuple[float, float]:
    """Return the seconds in `start_column` and `end_column` of `row`, which must be in order."""
    start = parse_seconds(row.cells.get(start_column), start_column, row.decimal_comma)
    end = parse_seconds(row.cells.get(end_column), end_column, row.decimal_comma)
    if end < start:
        raise ValueError(f"{end_column} ({end:g}) is before {start_column} ({start:g})")
    return start, end


def parse_options(row: Row) -> tuple[str, ...]:
    """Return a question's options, from the list `options` or else from the columns `option_a`, `option_b`, ..."""
    values = row.cells.get("options")
    if isinstance(values, str) and values.startswith("["):
        values = json.loads(values)
    if not values:
        values = _collect_option_columns(row)
    if not isinstance(values, list) or not 2 <= len(values) <= limits.OPTIONS:
        raise ValueError(
            f"a question needs 2 to {limits.OPTIONS} options: a list `options`, or option_a, option_b, ..."
        )
    options = tuple(parse_text(value, "an option") for value in values)
    if "" in options:
        raise ValueError(f"option {string.ascii_uppercase[options.index('')]} is empty")
    return options


def _collect_option_columns(row: Row) -> list[Any]:
    """Return the cells from `option_a` to the last non-blank option column, with None for a missing column."""
    cells_by_letter = {}
    for column, cell in row.cells.items():
        if match := _OPTION_COLUMN.fullmatch(column):
            cells_by_letter[match[1]] = cell
    filled_letters = [letter for letter, cell in cells_by_letter.items() if parse_text(cell, "an option")]
    last_letter = max(filled_letters, default="a")
    return [cells_by_letter.get(letter) for letter in string.ascii_lowercase if letter <= last_letter]


def parse_answer(row: Row, option_count: int, column: str = "answer") -> int | None:
    """Return the gold answer in `column` as an index below `option_count`, or None if it is missing."""
    text = (get_optional_text(row, column) or "").lower()
    if text in _MISSING_VALUES:
        return None
    if match := re.fullmatch(r"\(?([a-z])[).]?", text):
        index = string.ascii_lowercase.index(match[1])
    elif match := re.fullmatch(r"(\d+)(?:[.,]0+)?", text):
        index = int(match[1])
    else:
        raise ValueError(f"{column} {text!r} is neither a 0-based index nor a letter")
    if index >= option_count:
        raise ValueError(f"{column} {text!r} is out of range for {option_count} options; indexes count from 0")
    return index


def parse_split(row: Row) -> Split | None:
    """Return the split in the `split` column of `row`, or None if it is blank."""
    text = (get_optional_text(row, "split") or "").lower()
    if not text:
        return None
    if text in ("val", "valid", "validation"):
        return "dev"
    if text in SPLITS:
        return text
    raise ValueError(f"split {text!r} is not train, dev or test")


def parse_character(row: Row) -> Character:
    """Parse `row` of the character list."""
    personalities: dict[str, Any] = {name: _parse_personality(row, scheme) for name, scheme in SCHEMES.items()}
    return Character(
        get_required_text(row, "name"),
        aliases=parse_list(row, "aliases"),
        show=get_optional_text(row, "show"),
        **personalities,
    )


def _parse_personality(row: Row, scheme: TraitScheme) -> Personality | None:
    """Return the scores that `row` has for `scheme`, or else its type, or else None."""
    type_text = get_optional_text(row, scheme.name) or ""
    scores = [get_optional_text(row, column) or "" for column in scheme.columns]
    if all(score.lower() in _MISSING_VALUES for score in scores):
        return None if type_text.lower() in _MISSING_VALUES else scheme.parse(type_text)
    for column, score in zip(scheme.columns, scores):
        if score.lower() in _MISSING_VALUES:
            raise ValueError(f"{column} is missing; give all {len(scores)} scores or none")
        if not _SCORE.fullmatch(score):
            raise ValueError(f"{column} {score!r} is not a number")
    return tuple(float(score.removesuffix("%").replace(",", ".")) for score in scores)


def parse_list(row: Row, column: str) -> tuple[str, ...]:
    """Return the non-blank items in `column` of `row`, which is a JSON list or text separated by `;`."""
    value = row.cells.get(column)
    if value is None:
        return ()
    items = value if isinstance(value, list) else parse_text(value, column).split(";")
    texts = [parse_text(item, f"an item of {column}") for item in items]
    return tuple(text for text in texts if text)
