"""Create and inspect a dataset's validation problems: errors, which stop a run, and findings, which do not."""

from collections.abc import Sequence
from pathlib import Path

from phmr.core.errors import InputError, Problem

_MAX_EXAMPLES = 5


def create_finding(kind: str, file: str | Path, message: str) -> Problem:
    """Create a non-fatal problem of `kind` about `file`."""
    return Problem(str(file), None, message, "finding", kind)


def format_examples(names: Sequence[str]) -> str:
    """Join the first `_MAX_EXAMPLES` of `names` for a message."""
    return ", ".join(names[:_MAX_EXAMPLES]) + (", ..." if len(names) > _MAX_EXAMPLES else "")


def has_errors(problems: Sequence[Problem]) -> bool:
    """Return whether any of `problems` is an error."""
    return any(problem.severity == "error" for problem in problems)


def raise_errors(problems: Sequence[Problem]) -> None:
    """Raise `InputError` with the errors among `problems`, if there are any."""
    errors = [problem for problem in problems if problem.severity == "error"]
    if errors:
        raise InputError(errors)
