"""A report table, and its export to CSV, Markdown and LaTeX. Each format escapes text cells."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from phmr.core.control_characters import drop_control_characters

Cell = str | int | float | None
# A smaller p-value is formatted as "below 0.001".
_MIN_DISPLAYED_P_VALUE = 0.001

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, either would be parsed as an argument of the preceding line break.
    "[": "{[}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


class PValue(float):
    """A cell that is formatted with three decimals."""


def format_cell(cell: Cell) -> str:
    """Format `cell` for display: None as "", a `PValue` with three decimals, and any other float with one."""
    if cell is None:
        return ""
    if isinstance(cell, PValue):
        return f"below {_MIN_DISPLAYED_P_VALUE}" if cell < _MIN_DISPLAYED_P_VALUE else f"{cell:.3f}"
    if isinstance(cell, float):
        return f"{round(cell, 1) + 0:.1f}"  # Adding 0 turns -0.0 into 0.0.
    return str(cell)


def _to_single_line(text: str) -> str:
    """Drop the control characters of `text`. A tab or a newline, which would break a table's row, becomes a space."""
    return re.sub(r"[\t\n]", " ", drop_control_characters(text))


def escape_markdown(text: str) -> str:
    """Escape the Markdown syntax in `text`, and put it on one line."""
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", _to_single_line(text))


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in _to_single_line(text))


def _to_csv_field(cell: Cell) -> Cell:
    if isinstance(cell, str):
        text = _to_single_line(cell)
        # The apostrophe keeps a spreadsheet from evaluating the text as a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    if isinstance(cell, PValue):
        return float(f"{cell:.3g}")
    return round(cell, 3) if isinstance(cell, float) else cell


def _format_markdown_row(row: Sequence[Cell]) -> str:
    return "| " + " | ".join(escape_markdown(format_cell(cell)) for cell in row) + " |"


def _format_latex_row(row: Sequence[Cell]) -> str:
    return " & ".join(_escape_latex(format_cell(cell)) for cell in row) + r" \\"


@dataclass(frozen=True)
class Table:
    """A table of a report. `name` is the stem of its files, and its key in the JSON output."""

    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    def is_numeric(self, column_index: int) -> bool:
        """Return whether the column at `column_index` contains a number."""
        return any(isinstance(row[column_index], int | float) for row in self.rows)

    def list_nonempty_columns(self) -> list[int]:
        """List the indices of the columns that contain a cell other than None."""
        return [index for index in range(len(self.columns)) if any(row[index] is not None for row in self.rows)]

    def to_records(self) -> list[dict[str, Cell]]:
        """Convert each row to a dict for pandas. In a numeric column, a string such as "failed" becomes None."""
        numeric_mask = [self.is_numeric(index) for index in range(len(self.columns))]
        records = []
        for row in self.rows:
            record = {}
            for name, cell, is_numeric in zip(self.columns, row, numeric_mask):
                record[name] = None if is_numeric and isinstance(cell, str) else cell
            records.append(record)
        return records

    def to_csv(self) -> str:
        """Format the header and rows as CSV."""
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        for row in (self.columns, *self.rows):
            writer.writerow(map(_to_csv_field, row))
        return buffer.getvalue()

    def to_markdown(self) -> str:
        """Format the table as Markdown, with its title and note."""
        delimiters = ["---:" if self.is_numeric(index) else "---" for index in range(len(self.columns))]
        lines = [
            f"**{escape_markdown(self.title)}**",
            "",
            *map(_format_markdown_row, (self.columns, delimiters, *self.rows)),
            "",
            escape_markdown(self.note),
        ]
        return "\n".join(lines).rstrip() + "\n"

    def to_latex(self) -> str:
        """Format the table as a LaTeX float, with its title and note as the caption."""
        alignment = "".join("r" if self.is_numeric(index) else "l" for index in range(len(self.columns)))
        caption = _escape_latex(f"{self.title}. {self.note}".strip())
        lines = [
            r"\begin{table}\centering",
            rf"\begin{{tabular}}{{{alignment}}}\hline",
            rf"{_format_latex_row(self.columns)}\hline",
            *map(_format_latex_row, self.rows),
            r"\hline\end{tabular}",
            rf"\caption{{{caption}}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"
