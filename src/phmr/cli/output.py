"""Printing of a command's result, as text or as one JSON object."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from phmr.core.control_characters import mask_control_characters


class Output:
    """The stream and format of the current command's result. `main` sets both."""

    stream: TextIO = sys.stdout
    as_json = False

    @classmethod
    def print_result(cls, value: Any, *blocks: str) -> None:
        """Print `value` if `as_json` is set, and otherwise the non-empty text `blocks`."""
        from pydantic_core import to_jsonable_python

        text = json.dumps(value, default=to_jsonable_python) if cls.as_json else "\n\n".join(filter(None, blocks))
        encoding = cls.stream.encoding or "utf-8"
        encodable_text = mask_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)
        print(encodable_text, file=cls.stream, flush=True)

    @classmethod
    def print_error(cls, exit_status: int, message: str, extra_fields: dict[str, Any] | None = None) -> int:
        """Print `message` to stderr, and with `extra_fields` as JSON if `as_json` is set. Return `exit_status`."""
        print(mask_control_characters(f"phmr: {message}"), file=sys.stderr)
        if cls.as_json:
            cls.print_result({"error": message, **(extra_fields or {})})
        return exit_status


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format `header` and `rows` in aligned columns. Return "" if `rows` is empty."""
    lines = [list(header)]
    for row in rows:
        lines.append([str(cell) for cell in row])
    if len(lines) == 1:
        return ""
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_list(items: Iterable[object]) -> str:
    """Format `items` as a bulleted list."""
    return "\n".join(f"- {item}" for item in items)
