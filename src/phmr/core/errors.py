"""Exceptions whose messages are shown to the user."""

import errno
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from phmr.core.control_characters import mask_control_characters
from phmr.core.option_names import adapt_option_names

# A full disk, an exceeded quota, and an exceeded file size limit.
NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_DISPLAYED_PROBLEMS = 30
_MAX_QUOTED_LENGTH = 200


@dataclass(frozen=True, slots=True)
class Problem:
    """A validation problem at `file`:`line`, with the message `cause`.

    Severity `error` stops a run. Severity `finding` is a warning about the data.
    """

    file: str
    line: int | None
    cause: str
    severity: Literal["error", "finding"] = "error"
    kind: str = "invalid"

    def __str__(self) -> str:
        location = f"{self.file}:{self.line}" if self.line else self.file
        return f"{location}: {self.cause}" if location else self.cause


def _render_message(message: str) -> str:
    """Render an error's `message` for its caller, which may print it in a traceback."""
    return mask_control_characters(adapt_option_names(message))


class InputError(Exception):
    """Invalid input or usage, which a retry can't fix. The CLI exits with status 2."""

    def __init__(self, cause: str | Sequence[Problem], file: str | Path = "", line: int | None = None) -> None:
        self.problems = [Problem(str(file), line, cause)] if isinstance(cause, str) else list(cause)
        super().__init__(self.problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:_MAX_DISPLAYED_PROBLEMS]]
        omitted_count = len(self.problems) - len(lines)
        if omitted_count:
            lines.append(f"... and {omitted_count} more")
        return _render_message("\n".join(lines))


class WorkError(Exception):
    """A runtime failure with a user-facing message. The CLI exits with status 1."""

    def __str__(self) -> str:
        return _render_message(super().__str__())


class TransientError(WorkError):
    """A failure that may not recur on a retry."""


class Incomplete(WorkError):
    """A partial failure. `failures` maps each failed clip or job to its message, and `summary` covers the rest."""

    def __init__(self, failures: Mapping[str, str], summary: object) -> None:
        super().__init__(failures, summary)
        self.failures = failures
        self.summary = summary

    def __str__(self) -> str:
        unique_messages = dict.fromkeys(self.failures.values())
        return _render_message("\n".join([f"{len(self.failures)} failed:", *unique_messages]))


def get_first_line(error: Exception) -> str:
    """Return the truncated first line of `error`, or its class name if it has no message."""
    return str(error).strip().partition("\n")[0][:_MAX_QUOTED_LENGTH] or type(error).__name__
