"""Detects the version of an ffmpeg or ffprobe executable."""

import functools
import re
import subprocess
from pathlib import Path

from phmr.core.processes import run_child_process

MIN_VERSION = (4, 4)
# A git build has no version number, but its libavformat version identifies the release. Newest first.
_VERSION_BY_MIN_LIBAVFORMAT = {
    (59, 27): (5, 1),
    (58, 76): (4, 4),
    (58, 45): (4, 3),
    (58, 29): (4, 2),
    (58, 12): (4, 0),
    (0, 0): (3, 4),
}


def get_ffmpeg_version(executable: str, timeout: float) -> tuple[int, int] | None:
    """Return the (major, minor) version of `executable`, or None if it reports none within `timeout` seconds."""
    return _read_version(executable, Path(executable).stat().st_mtime_ns, timeout)


@functools.cache
def _read_version(executable: str, mtime_ns: int, timeout: float) -> tuple[int, int] | None:
    """Run `executable -version`. `mtime_ns` only invalidates the cache when the file is replaced."""
    try:
        output = run_child_process([executable, "-version"], capture_output=True, timeout=timeout, check=False).stdout
    except subprocess.TimeoutExpired, OSError:
        return None
    release_match = re.match(rb"\w+ version n?(\d{1,2})\.(\d+)", output)
    if release_match:
        return int(release_match[1]), int(release_match[2])
    library_match = re.search(rb"libavformat +(\d+)\. *(\d+)", output)
    if library_match:
        library_version = (int(library_match[1]), int(library_match[2]))
        for min_library_version, version in _VERSION_BY_MIN_LIBAVFORMAT.items():
            if library_version >= min_library_version:
                return version
    return None
