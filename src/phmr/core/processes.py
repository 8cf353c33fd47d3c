"""Process utilities: child processes that exit with their parent, and garbage collector tuning."""

import gc
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_GC_ALLOCATION_THRESHOLD = 100_000
_POLL_INTERVAL_SECONDS = 0.2


@contextmanager
def reduce_garbage_collection() -> Iterator[None]:
    """Raise the garbage collector's threshold within the block.

    Imports and datasets allocate millions of long-lived objects, and scanning them for cycles takes seconds.
    """
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)


def exit_with_parent(parent_pid: int, grace_seconds: float = 0) -> None:
    """Send this process SIGTERM when `parent_pid` exits for any reason, and SIGKILL `grace_seconds` later.

    If this process leads a process group, the whole group gets the SIGKILL.
    """

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_POLL_INTERVAL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace_seconds)
        if os.getpgrp() == os.getpid():
            os.killpg(os.getpid(), signal.SIGKILL)
        else:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch_parent, daemon=True).start()


@contextmanager
def create_process_group() -> Iterator[int]:
    """Yield the ID of a process group that is killed when the block or this process ends, even by SIGKILL.

    It is for programs such as ffmpeg, which can't call `exit_with_parent`. The group's leader waits for EOF on a pipe
    from this process.
    """
    command = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as leader:
        yield leader.pid


def run_child_process(command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[Any]:
    """Call `subprocess.run` with `options`, for a child that ends when this process does."""
    with create_process_group() as group_id:
        return subprocess.run(command, stdin=subprocess.DEVNULL, process_group=group_id, **options)
