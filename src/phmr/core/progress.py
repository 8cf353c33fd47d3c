"""Progress output on stderr: a progress bar on a terminal, and periodic log lines otherwise."""

import datetime
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from phmr.core.control_characters import mask_control_characters

_LOG_INTERVAL_SECONDS = 20
# With fewer units in total, each may take long, so progress within one is shown.
_MIN_TOTAL_WITHOUT_DECIMALS = 10
_WORKER_LOG_INTERVAL_SECONDS = 60


class ProgressBar:
    """The progress of one operation. `total` may be updated while it runs."""

    # Set in worker processes. They share a terminal, so they print infrequent log lines instead of a bar.
    is_in_worker = False

    def __init__(self, title: str, total: float, unit: str, bar: Progress) -> None:
        self.title = title
        self.total = total
        self.unit = unit
        self._bar = bar
        self._task_id = bar.add_task(mask_control_characters(title), status="")
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        self._first_completed: float | None = None

    def update_since_first(self, completed: float) -> None:
        """Call `update`, with the rate measured from the first call. That excludes setup and work from a checkpoint."""
        if self._first_completed is None:
            self._first_completed = completed
            self._start_time = time.monotonic()
        else:
            self.update(completed, self._first_completed)

    def update(self, completed: float, resumed_at: float = 0) -> None:
        """Display `completed` units. The first `resumed_at` are from an earlier run, and don't count in the rate."""
        now = time.monotonic()
        rate = max((completed - resumed_at) / (now - self._start_time), 1e-9)
        remaining_seconds = min(max(self.total - completed, 0) / rate, 1e8)
        remaining_time = datetime.timedelta(seconds=round(remaining_seconds))
        rate_text = f"{rate:.1f} a second" if rate >= 1 else f"{60 * rate:.1f} a minute"
        if 60 * rate < 1:
            rate_text = f"{3600 * rate:.1f} an hour"
        completed_text = f"{completed:.0f}" if self.total >= _MIN_TOTAL_WITHOUT_DECIMALS else f"{round(completed, 2):g}"
        status = f"{completed_text}/{self.total:.0f} {self.unit}, {rate_text}, {remaining_time} left"
        self._bar.update(self._task_id, completed=completed, total=self.total, status=status)
        log_interval = _WORKER_LOG_INTERVAL_SECONDS if self.is_in_worker else _LOG_INTERVAL_SECONDS
        if self._bar.disable and now - self._last_log_time > log_interval:
            self._last_log_time = now
            print_status(f"{self.title}: {status}")


def print_status(message: str) -> None:
    """Print `message` on stderr."""
    print(mask_control_characters(message), file=sys.stderr, flush=True)


@contextmanager
def show_progress(title: str, total: float, unit: str) -> Iterator[ProgressBar]:
    """Yield a progress bar that counts up to `total` of `unit`, and is cleared when the block ends."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[status]}"))
    is_hidden = ProgressBar.is_in_worker or not console.is_terminal
    bar = Progress(*columns, console=console, transient=True, disable=is_hidden, redirect_stdout=False)
    if not is_hidden:
        bar.start()
    try:
        yield ProgressBar(title, total, unit, bar)
    finally:
        if not is_hidden:
            bar.stop()


@contextmanager
def map_clips_in_threads[Result](
    title: str, process_clip: Callable[[str], Result], clips: Collection[str], threads: int | None = None
) -> Iterator[Iterator[tuple[str, Future[Result]]]]:
    """Run `process_clip` on `clips` in a thread pool, and yield an iterator of (clip, future) in input order.

    `threads` defaults to the CPU count. If the block exits early, as on Ctrl-C, pending calls are cancelled.
    """
    pool = ThreadPoolExecutor(threads or os.cpu_count())

    def iter_futures(progress: ProgressBar) -> Iterator[tuple[str, Future[Result]]]:
        futures = [pool.submit(process_clip, clip) for clip in clips]
        for completed_count, (clip, future) in enumerate(zip(clips, futures), 1):
            yield clip, future
            progress.update(completed_count)

    try:
        with show_progress(title, len(clips), "clips") as progress:
            yield iter_futures(progress)
    finally:
        pool.shutdown(cancel_futures=True)
