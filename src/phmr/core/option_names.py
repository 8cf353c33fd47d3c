"""Adapts the option names in an error message to its caller.

Messages are written with command-line options. Outside the CLI these are rendered as Python keyword arguments.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

# The options whose keyword argument is not the option's name in snake case.
_KEYWORDS = {"set": "overrides", "subtitles": "subtitle_folder", "column": "columns", "from": "source"}
_BOOLEAN_OPTIONS = {"cached-only", "dry-run", "overwrite", "transcribe"}
# A value ends before the punctuation of the surrounding sentence.
_VALUE = r"\S*?(?=[.,;)]?(?:\s|$))"
_OPTION = re.compile(
    rf"""
    `phmr\ [^`]*` | (?<!\w)'[^'\n]*'(?!\w) | "[^"\n]*"  # A shell command or a quoted value, which is left unchanged.
    | (?<![^\s(`])(?:
        (?P<assignments>--set\ [\w.]+={_VALUE}(?:\ --set\ [\w.]+={_VALUE})*)
        | --force\ (?P<stage>[a-z]+)
        | --preset\ (?P<preset>paper|best|demo)\b
        | --(?P<name>[a-z]+(?:-[a-z]+)*)(?![\w/-]|\.\w)
    )
    """,
    re.VERBOSE,
)

# Not a context variable, since errors are also rendered in worker threads.
_is_command_line = False


@contextmanager
def use_command_line_names() -> Iterator[None]:
    """Leave command-line options unchanged in the errors that are rendered within the block."""
    global _is_command_line
    previous = _is_command_line
    _is_command_line = True
    try:
        yield
    finally:
        _is_command_line = previous


def adapt_option_names(message: str) -> str:
    """Rewrite the command-line options in `message` as keyword arguments, unless the caller is the CLI."""
    return message if _is_command_line else _OPTION.sub(_format_keyword_argument, message)


def _format_keyword_argument(match: re.Match[str]) -> str:
    if match["assignments"]:
        overrides = dict(re.findall(r"--set ([\w.]+)=(\S*)", match["assignments"]))
        return f"overrides={json.dumps(overrides, ensure_ascii=False)}"
    if match["stage"]:
        return f'overrides={{"force": "{match["stage"]}"}}'
    if match["preset"]:
        return f'preset="{match["preset"]}"'
    name = match["name"]
    if not name:
        return match[0]
    keyword = _KEYWORDS.get(name, name.replace("-", "_"))
    return f"`{keyword}=True`" if name in _BOOLEAN_OPTIONS else f"`{keyword}`"
