"""Read the cells of an .xlsx workbook as the text that a spreadsheet displays."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from phmr.core import limits
from phmr.core.errors import InputError, get_first_line
from phmr.core.text import require_file

# The row number and the cell texts of each non-empty row.
Grid = list[tuple[int, list[str]]]

_SECONDS_PER_DAY = 24 * 3600
_FORMAT_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|[0#?][0#?,]*(?:\.[0#?]*)?|general|y+|m+|d+|.', re.IGNORECASE)
_STRFTIME_CODES = {
    "yy": "%y",
    "yyyy": "%Y",
    "mm": "%m",
    "mmm": "%b",
    "mmmm": "%B",
    "dd": "%d",
    "ddd": "%a",
    "dddd": "%A",
}


class SheetNumber(str):
    """A number's displayed text, which distinguishes episode 1.10 from 1.1. Times are read from the exact `value`."""

    value: float

    def __new__(cls, text: str, value: float) -> Self:
        number = super().__new__(cls, text)
        number.value = value
        return number


def read_sheets(path: Path) -> dict[str, Grid]:
    """Read each sheet of the workbook `path` by title. Hidden sheets are read only if no sheet is visible."""
    import openpyxl

    require_file(path, limits.TABLE_BYTES)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.TABLE_BYTES:
                raise InputError(f"decompresses to more than the limit of {limits.TABLE_BYTES >> 20} MiB", path)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible_sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: _read_grid(sheet, workbook.epoch) for sheet in visible_sheets or workbook.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl propagates whatever its zip, XML and number parsers raise.
        reason = get_first_line(error)
        raise InputError(f"not a readable .xlsx workbook ({reason}); save it again", path) from None


def _read_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield the number and the non-empty cells of each row that has any.

    This calls the parser behind `iter_rows`, which itself pads each row up to its last formatted cell or the declared
    dimension: up to 16,384 cells a row.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    workbook = sheet.parent
    formats = {"date_formats": workbook._date_formats, "timedelta_formats": workbook._timedelta_formats}
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings, data_only=True, epoch=workbook.epoch, **formats)
        for row_number, records in parser.parse():
            if row_number > limits.SHEET_ROWS:
                return
            cells = [
                ReadOnlyCell(sheet, **record)
                for record in records
                if record["value"] is not None and record["column"] <= limits.SHEET_COLUMNS
            ]
            if cells:
                yield row_number, cells


def _read_grid(sheet: Any, epoch: datetime.datetime) -> Grid:
    """Return the displayed text of the non-empty rows of `sheet`. `epoch` is the workbook's date origin."""
    rows = list(_read_rows(sheet))
    durations = []
    for _, cells in rows:
        for cell in cells:
            seconds = _parse_duration(cell, epoch)
            if seconds is not None:
                durations.append((cell, seconds))
    minute_formats = _find_minute_formats(durations)
    seconds_by_cell_id = {
        id(cell): seconds / 60 if cell.number_format in minute_formats else seconds for cell, seconds in durations
    }

    grid = []
    for row_number, cells in rows:
        texts = [""] * max(cell.column for cell in cells)
        for cell in cells:
            seconds = seconds_by_cell_id.get(id(cell))
            texts[cell.column - 1] = _format_cell(cell) if seconds is None else _format_duration(seconds)
        grid.append((row_number, texts))
    return grid


def _parse_duration(cell: Any, epoch: datetime.datetime) -> float | None:
    """Return the seconds in `cell` if it holds a time or a duration, and otherwise None."""
    value = cell.value
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(epoch, value) - epoch
    elif isinstance(value, datetime.datetime) and not any(token[0] in "dy" for token in _tokenize_format(cell)):
        from openpyxl.utils.datetime import to_excel

        value = datetime.timedelta(days=to_excel(value, epoch))
    return round(value.total_seconds(), 3) if isinstance(value, datetime.timedelta) else None


def _find_minute_formats(durations: list[tuple[Any, float]]) -> set[str]:
    """Return the number formats whose `durations` were typed as mm:ss, which a spreadsheet parses as hh:mm.

    It displays a typed 1:23 without seconds. A typed 25:30 becomes 25:30:00, which is longer than any video.
    """
    formats_without_seconds = set[str]()
    formats_over_a_day = set[str]()
    formats_with_nonzero_seconds = set[str]()
    for cell, seconds in durations:
        if "s" not in _tokenize_format(cell) and "[s" not in cell.number_format:
            formats_without_seconds.add(cell.number_format)
        if seconds >= _SECONDS_PER_DAY:
            formats_over_a_day.add(cell.number_format)
        if seconds % 60:
            formats_with_nonzero_seconds.add(cell.number_format)
    return formats_without_seconds | (formats_over_a_day - formats_with_nonzero_seconds)


def _format_duration(seconds: float) -> SheetNumber:
    return SheetNumber(f"{seconds // 60:.0f}:{seconds % 60:06.3f}".removesuffix(".000"), round(seconds, 3))


def _tokenize_format(cell: Any) -> list[str]:
    """Split the format of `cell` for positive numbers into tokens, in lower case unless quoted or escaped."""
    tokens = _FORMAT_TOKEN.findall(cell.number_format.partition(";")[0])
    return [token if token[0] in '"\\' else token.lower() for token in tokens]


def _format_cell(cell: Any) -> str:
    """Return the text that a spreadsheet displays for `cell`."""
    value = cell.value
    if isinstance(value, datetime.date):
        tokens = [token for token in _tokenize_format(cell) if token not in "hs:"]
        return "".join(_format_date_token(token, value) for token in tokens).strip()
    if type(value) in (int, float):
        return SheetNumber(_format_number(value, _tokenize_format(cell)), value)
    return "" if value is None else str(value)


def _format_number(value: float, tokens: list[str]) -> str:
    """Render `value` with the format `tokens`, or in the general format if they are not supported."""
    general_text = f"{value:.15g}"
    fragments = [general_text if token in ("general", "@") else _format_literal(token) for token in tokens]
    digit_indices = [index for index, token in enumerate(tokens) if token[0] in "0#?"]
    if len(digit_indices) == 1 and "%" not in tokens:
        integer_pattern, _, fraction_pattern = tokens[digit_indices[0]].partition(".")
        digits, _, fraction = f"{value:.{len(fraction_pattern)}f}".partition(".")
        fraction = fraction.rstrip("0").ljust(fraction_pattern.count("0"), "0")
        fragments[digit_indices[0]] = digits.zfill(integer_pattern.count("0")) + (f".{fraction}" if fraction else "")
    elif digit_indices and type(value) is int and all(set(tokens[index]) == {"0"} for index in digit_indices):
        # Several digit groups, as in "S"00"E"00, are filled from the right.
        digits = str(value)
        for index in reversed(digit_indices):
            width = len(tokens[index]) if index > digit_indices[0] else len(digits)
            fragments[index] = digits[-width:].zfill(len(tokens[index]))
            digits = digits[:-width]
    elif digit_indices:
        return general_text
    return "".join(fragments).strip()


def _format_date_token(token: str, date: datetime.date) -> str:
    if token in _STRFTIME_CODES:
        return date.strftime(_STRFTIME_CODES[token])
    unpadded_fields = {"d": str(date.day), "m": str(date.month)}
    return unpadded_fields.get(token, _format_literal(token))


def _format_literal(token: str) -> str:
    """Return the text of the literal `token`. Bracketed codes and padding tokens have none."""
    return "" if token[0] in "[_*" else token.strip('"').removeprefix("\\")
