"""The Prefect options that all tasks share, and a workaround that all flows need."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from prefect import State
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import TerminationSignal

from phmr.core.errors import NO_SPACE_ERRNOS, TransientError

if TYPE_CHECKING:

    def opaque[Value](value: Value) -> Value:
        """Stop Prefect from searching a large task argument for futures. The task receives `value` itself."""
        ...
else:
    from prefect.utilities.annotations import opaque

__all__ = ["TASK_OPTIONS", "opaque", "reraise_interrupts"]

_PERMANENT_ERRNOS = {*NO_SPACE_ERRNOS, errno.EROFS, errno.EACCES, errno.EPERM}


def _is_retryable(_task: object, _task_run: object, state: State) -> bool:
    error = state.data
    return isinstance(error, TransientError) or (isinstance(error, OSError) and error.errno not in _PERMANENT_ERRNOS)


# The workspace is the only cache: Prefect's would report a hit after the output was deleted or corrupted.
TASK_OPTIONS: dict[str, Any] = {
    "cache_policy": NO_CACHE,
    "persist_result": False,
    "retries": 2,
    "retry_delay_seconds": [1, 5],
    "retry_condition_fn": _is_retryable,
}


@contextmanager
def reraise_interrupts() -> Iterator[None]:
    """Restore a Ctrl-C or SIGTERM that Prefect turns into `ValueError` if it arrives while a task run is created."""
    try:
        yield
    except ValueError as error:
        if isinstance(error.__context__, KeyboardInterrupt | TerminationSignal):
            raise error.__context__ from None
        raise
