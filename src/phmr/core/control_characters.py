"""Sanitization of control characters for exported files and the terminal. Tabs and newlines are preserved."""

import re

# C0, DEL and C1, and lone surrogates, which UTF-8 cannot encode.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOR_SEQUENCE = re.compile(r"\x1b\[[\d;]*m")


def drop_control_characters(text: str) -> str:
    """Remove ANSI color sequences and control characters from `text`. One that separates words becomes a space."""
    return _CONTROL_CHARACTER.sub(lambda match: " " if match[0].isspace() else "", _COLOR_SEQUENCE.sub("", text))


def mask_control_characters(text: str) -> str:
    """Replace each control character in `text` with "?", so that a message still shows where a file name has one."""
    return _CONTROL_CHARACTER.sub("?", text)
