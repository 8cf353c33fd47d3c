"""Locks that divide work items among concurrent jobs, so that each item is processed once."""

import json
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from phmr.core.filesystem import create_staging_path, is_abandoned, list_staging_directories

# Stored names, which concurrent jobs must agree on.
_LOCK_RECORD_NAME = "claim"
_MUTEX_NAME = "claiming"
_POLL_INTERVAL_SECONDS = 0.2


@contextmanager
def lock_work_items(directory: Path, resources_by_item: Mapping[str, Collection[str]]) -> Iterator[set[str]]:
    """Lock and yield the items none of whose resources another job has locked. Wait until there is at least one.

    The lock is a staging file in `directory` that lists the resources, so it is released even if the job is killed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        while True:
            with FileLock(directory / _MUTEX_NAME):
                locked_resources = _read_locked_resources(directory)
                items = {item for item in resources_by_item if locked_resources.isdisjoint(resources_by_item[item])}
                if items:
                    resources = [resource for item in items for resource in resources_by_item[item]]
                    record_path = stack.enter_context(create_staging_path(directory / _LOCK_RECORD_NAME))
                    record_path.write_text(json.dumps(resources))
                    break
            time.sleep(_POLL_INTERVAL_SECONDS)
        yield items


def _read_locked_resources(directory: Path) -> set[str]:
    resources: set[str] = set()
    for staging_directory in list_staging_directories(directory, _LOCK_RECORD_NAME):
        with suppress(FileNotFoundError, ValueError):  # The job has just exited, or failed to write its record.
            if not is_abandoned(staging_directory):
                resources.update(json.loads((staging_directory / _LOCK_RECORD_NAME).read_text()))
    return resources
