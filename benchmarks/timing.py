"""Measurement of a command's wall time and peak memory."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

PHMR = str(Path(sys.executable).with_name("phmr"))


def time_command(*command: object, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> float:
    """Run `command`, and return its wall time in seconds."""
    start_time = time.perf_counter()
    completed = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=env)
    if completed.returncode:
        raise RuntimeError(f"{command} exited with status {completed.returncode}:\n{completed.stderr}")
    return time.perf_counter() - start_time


def profile_command(*command: object, cwd: Path | None = None) -> tuple[float, float]:
    """Run `command`, and return its wall time in seconds and the peak RSS of its process tree in GB."""
    peak_bytes = 0
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        with psutil.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=cwd) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    process_tree = [process, *process.children(recursive=True)]
                    peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
                time.sleep(0.1)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} exited with status {process.returncode}:\n{log.read()}")
    return time.perf_counter() - start_time, peak_bytes / 1e9
