"""Streams frames and their timestamps from an ffmpeg subprocess."""

import fcntl
import math
import os
import re
import select
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from phmr.core.processes import create_process_group
from phmr.features.video.ffmpeg_version import get_ffmpeg_version
from phmr.features.video.probe import STALL_SECONDS, ToolError

_SHOWINFO_PATTERN = re.compile(rb"\[Parsed_showinfo.* n: *\d+ +pts: *(-?\d+)")
_POLL_MILLISECONDS = 20
_PIPE_BUFFER_BYTES = 1 << 20
# `-fps_mode` was added in this version, and a later one removed `-vsync`.
_FPS_MODE_MIN_VERSION = (5, 1)


def iter_piped_frames(
    graph: Any, width: int, height: int, thread_count: int, is_16_bit: bool = False
) -> Generator[tuple[int, np.ndarray]]:
    """Run an ffmpeg-python `graph`, and yield each timestamp with its (`height`, `width`, 3) RGB frame.

    Frames are uint8, or uint16 with `is_16_bit`. ffmpeg logs a frame's timestamp, which it copies from the input,
    to stderr before it writes the pixels to stdout.
    """
    command = _build_command(graph, thread_count, is_16_bit)
    pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        create_process_group() as group_id,
        subprocess.Popen(command, bufsize=0, process_group=group_id, **pipes) as process,
    ):
        log = _LogReader(process.stderr)
        try:
            for frame in _read_raw_frames(process.stdout, (height, width, 3), "<u2" if is_16_bit else "u1", log):
                if not log.timestamps:
                    raise ToolError("ffmpeg output a frame without a timestamp")
                yield log.timestamps.popleft(), frame
            process.wait(STALL_SECONDS)
        except subprocess.TimeoutExpired, TimeoutError:
            raise ToolError(f"ffmpeg timed out after {STALL_SECONDS:.0f} s without output") from None
        finally:
            process.kill()
            log.read_available()
    if process.returncode:
        raise ToolError(f"ffmpeg failed: {log.last_message.decode(errors='replace').strip()}")


def _build_command(graph: Any, thread_count: int, is_16_bit: bool) -> list[str]:
    executable = shutil.which("ffmpeg")
    version = get_ffmpeg_version(executable, STALL_SECONDS) if executable else None
    sync_option = "vsync" if version and version < _FPS_MODE_MIN_VERSION else "fps_mode"
    passthrough = {sync_option: "passthrough"}
    global_options = [
        "-nostdin",
        "-nostats",
        "-hide_banner",
        "-filter_complex_threads",
        str(math.ceil(thread_count / 2)),
    ]
    return (
        graph.filter("format", "rgb48le" if is_16_bit else "rgb24")
        .filter("showinfo", checksum=0)
        # The encoder requires increasing timestamps, which the input may not have.
        .filter("setpts", "N")
        # `direct` writes each frame in one call.
        .output("pipe:", f="rawvideo", enc_time_base="1:1000000", threads=1, avioflags="direct", **passthrough)
        .compile(["ffmpeg", *global_options, "-copyts", "-max_error_rate", "1"])
    )


class _LogReader:
    """A non-blocking reader of ffmpeg's stderr, polled between frames. A thread would wake several times a frame."""

    def __init__(self, pipe: Any) -> None:
        os.set_blocking(pipe.fileno(), False)
        self._pipe = pipe
        self._partial_line = b""
        self.timestamps = deque[int]()
        self.last_message = b""

    def read_available(self) -> None:
        """Parse the complete lines that ffmpeg has written so far."""
        text = self._partial_line + (self._pipe.readall() or b"")
        *lines, self._partial_line = text.split(b"\n")
        for line in lines:
            match = _SHOWINFO_PATTERN.search(line)
            if match:
                self.timestamps.append(int(match[1]))
            elif b"showinfo" not in line:
                self.last_message = line


def _read_raw_frames(pipe: Any, shape: tuple[int, int, int], dtype: str, log: _LogReader) -> Iterator[np.ndarray]:
    """Yield arrays of `shape` from `pipe` until it closes. Raise `TimeoutError` if a frame takes `STALL_SECONDS`."""
    # A buffer that holds whole frames avoids most context switches. Only Linux has F_SETPIPE_SZ.
    with suppress(AttributeError, OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BUFFER_BYTES)
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    while True:
        frame = np.empty(shape, dtype)
        unfilled = frame.data.cast("B")
        deadline = time.monotonic() + STALL_SECONDS
        while unfilled:
            while not poller.poll(_POLL_MILLISECONDS):
                if time.monotonic() > deadline:
                    raise TimeoutError
                log.read_available()  # A full stderr pipe would block ffmpeg.
            byte_count = pipe.readinto(unfilled)
            if not byte_count:
                log.read_available()
                return
            unfilled = unfilled[byte_count:]
        log.read_available()
        yield frame
