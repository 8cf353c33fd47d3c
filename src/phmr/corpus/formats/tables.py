"""Read the rows of a table in JSON Lines, CSV, TSV or .xlsx format."""

import csv
import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from phmr.core.errors import InputError, Problem
from phmr.core.text import normalize_text, read_text
from phmr.corpus.formats.misspellings import find_misspellings
from phmr.corpus.formats.workbooks import Grid, read_sheets
from phmr.corpus.problems import create_finding

SUFFIXES = (".jsonl", ".csv", ".tsv", ".xlsx")
# The number of leading rows in which a header is sought, to choose a delimiter or a sheet.
_HEADER_SEARCH_ROWS = 30
_DELIMITER_SAMPLE_CHARACTERS = 20_000

# A line number, and the text of each cell.
_GridRow = tuple[int, list[str]]


@dataclass(slots=True)
class Row:
    """A table's row at line number `line`. `error` is set if the row is malformed.

    `decimal_comma` is False where `1,234` could mean thousands: in a comma-separated file or a sheet's text cell.
    """

    line: int
    cells: dict[str, Any]
    decimal_comma: bool = False
    error: str | None = None


@functools.cache
def normalize_column_name(heading: str) -> str:
    """Convert `heading` to lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s\-]+", "_", normalize_text(heading).lower())


def parse_table[Record](
    path: Path,
    required: Sequence[str],
    parse_row: Callable[[Row], Record],
    problems: list[Problem],
    optional: Sequence[str] = (),
) -> list[Record]:
    """Call `parse_row` on every row of the table at `path`, and return the results for the valid rows.

    Each row's `ValueError` is appended to `problems`, so that one pass lists them all. So is a finding for each column
    that looks like a misspelling of a `required` or `optional` one.
    """
    records = []
    columns: set[str] = set()
    try:
        for row in _read_rows(path, required):
            columns.update(row.cells)
            try:
                if row.error:
                    raise ValueError(row.error)
                records.append(parse_row(row))
            except ValueError as error:
                problems.append(Problem(str(path), row.line, str(error)))
    except InputError as error:
        problems += error.problems
    for column, suggestion in _find_misspelled_columns(sorted(columns), [*required, *optional]):
        message = f"the column {column!r} is not read; if it is the {suggestion}, rename it to {suggestion!r}"
        problems.append(create_finding("misnamed", path, message))
    return records


def has_columns(path: Path, columns: Sequence[str]) -> bool:
    """Return whether the table at `path` has all of `columns`."""
    try:
        return any(set(columns) <= set(row.cells) for row in islice(_read_rows(path, columns), _HEADER_SEARCH_ROWS))
    except InputError:
        return False


def _find_misspelled_columns(columns: Sequence[str], expected: Sequence[str]) -> Iterator[tuple[str, str]]:
    unrecognized = [column for column in columns if column not in expected]
    missing = [column for column in expected if column not in columns]
    return find_misspellings(unrecognized, missing)


def _read_rows(path: Path, required: Sequence[str]) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return _parse_grid(path, _select_sheet(path, required), required, delimiter=None)
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"the format {suffix} is not supported; save the table as .xlsx or .csv", path)
    text = _strip_code_fence(read_text(path))
    if suffix in (".jsonl", ".json"):
        return _parse_json(text)
    delimiter = _detect_delimiter(path, text, required)
    return _parse_grid(path, _split_delimited(path, text, delimiter), required, delimiter)


def _strip_code_fence(text: str) -> str:
    """Remove the Markdown code fence around `text`, as copied from a chat. Line numbers are preserved."""
    if not text.startswith("```"):
        return text
    return re.sub(r"\A```\w*", "", text).rstrip().removesuffix("```")


def _parse_json(text: str) -> Iterator[Row]:
    """Parse `text` as one object a line, or as one array of objects, whose 1-based indices serve as line numbers."""
    is_array = text.lstrip().startswith("[")
    documents = [text] if is_array else text.split("\n")
    for line_number, document in enumerate(documents, 1):
        if not document.strip():
            continue
        try:
            parsed = json.loads(document)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply, or a number too long")
            yield Row(line_number + getattr(error, "lineno", 1) - 1, {}, error=f"not valid JSON: {reason}")
            continue
        numbered_items = enumerate(parsed, 1) if is_array else [(line_number, parsed)]
        for row_number, item in numbered_items:
            if isinstance(item, dict):
                yield Row(row_number, {normalize_column_name(key): value for key, value in item.items()})
            else:
                yield Row(row_number, {}, error="expected a JSON object")


def _detect_delimiter(path: Path, text: str, required: Sequence[str]) -> str:
    """Return the delimiter under which `text` has the best header for the `required` columns."""
    sample = text[:_DELIMITER_SAMPLE_CHARACTERS]

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        return _score_grid(_split_delimited(path, sample, delimiter, check_quotes=False), required)

    return max(",;\t|", key=score_delimiter)


def _split_delimited(path: Path, text: str, delimiter: str, check_quotes: bool = True) -> Iterator[_GridRow]:
    """Split `text` into rows and cells. With `check_quotes`, raise `InputError` for an unclosed quotation mark."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for cells in reader:
            if check_quotes and _has_embedded_row(cells, delimiter):
                raise csv.Error("a quotation mark is not closed, so the next rows are read as part of this one")
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"not valid CSV: {error}", path, line_number) from None


def _has_embedded_row(cells: list[str], delimiter: str) -> bool:
    """Return whether a multi-line cell seems to contain a data row, which an unclosed quote would silently drop."""
    min_delimiter_count = max(len(cells) - 1, 2)
    for cell in cells:
        for line in cell.split("\n")[1:]:
            if line.count(delimiter) >= min_delimiter_count and any(character.isdigit() for character in line):
                return True
    return False


def _select_sheet(path: Path, required: Sequence[str]) -> Grid:
    """Return the sheet with the most `required` columns. Raise `InputError` if several sheets have them all."""
    sheets = read_sheets(path)
    titles = [title for title, grid in sheets.items() if _score_grid(grid, required)[0] == len(set(required))]
    if len(titles) > 1:
        message = f"the sheets {', '.join(titles)} all have the required columns; put the rows on one sheet"
        raise InputError(message, path)
    return max(sheets.values(), key=lambda grid: _score_grid(grid, required), default=[])


def _score_header(cells: list[str], required: Sequence[str]) -> tuple[int, int]:
    """Return the number of `required` columns in `cells`, and the number of cells as a tie-breaker."""
    columns = {normalize_column_name(cell) for cell in set(cells)}
    return len(columns.intersection(required)), len(cells)


def _score_grid(grid: Iterable[_GridRow], required: Sequence[str]) -> tuple[int, int]:
    """Return the best `_score_header` among the leading rows of `grid`."""
    return max((_score_header(cells, required) for _, cells in islice(grid, _HEADER_SEARCH_ROWS)), default=(0, 0))


def _is_totals_row(cells: list[str]) -> bool:
    """Return whether `cells` are the column sums that a spreadsheet appends to a table."""
    has_total_label = cells[0].strip().lower() in ("total", "totals", "grand total")
    return has_total_label and all(re.fullmatch(r"[-\d.,:\s]*", cell) for cell in cells[1:])


def _is_header(cells: list[str], required: Sequence[str], previous_header: list[str] | None) -> bool:
    """Return whether `cells` are a header. A repeated one needs two earlier columns, as a clip may be named `clip`."""
    if _score_header(cells, required)[0] < len(set(required)):
        return False
    previous_columns = set(previous_header or ()) - {""}
    return len(previous_columns.intersection(map(normalize_column_name, cells))) >= min(2, len(previous_columns))


def _parse_grid(path: Path, grid: Iterable[_GridRow], required: Sequence[str], delimiter: str | None) -> Iterator[Row]:
    """Yield the data rows of `grid`, keyed by the nearest header above them.

    `delimiter` is None for a sheet, where cells beyond the header are comments and not a wrongly split field.
    """
    header: list[str] | None = None
    rows_before_header: list[_GridRow] = []
    decimal_comma = delimiter not in (",", None)
    for line_number, cells in grid:
        if _is_header(cells, required, header):
            header = [normalize_column_name(cell) for cell in cells]
            duplicates = [column for column in header if column and header.count(column) > 1]
            if duplicates:
                raise InputError(f"the column {min(duplicates)!r} appears twice", path, line_number)
            continue
        if header is None:
            if len(rows_before_header) < _HEADER_SEARCH_ROWS:
                rows_before_header.append((line_number, cells))
            continue
        if delimiter is None:
            cells = (cells + [""] * len(header))[: len(header)]
        if not any(cell.strip() for cell in cells) or _is_totals_row(cells):
            continue
        error = None
        if any(cell.strip() for cell in cells[len(header) :]):
            error = f"{len(cells)} fields under {len(header)} columns; quote text that contains the delimiter"
        yield Row(line_number, dict(zip(header, cells)), decimal_comma, error)
    if header is None:
        raise _create_missing_header_error(path, rows_before_header, required)


def _create_missing_header_error(path: Path, rows: list[_GridRow], required: Sequence[str]) -> InputError:
    """Create the error for a table without a header, with spelling suggestions for the most similar of `rows`."""
    line_number, cells = max(rows, key=lambda row: _score_header(row[1], required), default=(1, []))
    headings = {normalize_column_name(cell): cell.strip() for cell in cells}
    suggestions = [
        f"is {headings[column][:40]!r} the {suggestion}"
        for column, suggestion in _find_misspelled_columns(list(headings), required)
    ]
    message = f"no header row with the columns {', '.join(required)}"
    if suggestions:
        message += f"; {', '.join(suggestions)}?"
    return InputError(message, path, line_number)
