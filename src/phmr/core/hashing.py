"""Content hashes, which serve as cache keys. Paths, devices and worker counts are never part of one."""

import functools
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

_KEY_LENGTH = 32


def hash_values(*values: Any) -> str:
    """Hash the JSON serialization of `values`. The order of a mapping's keys has no effect."""
    return hash_bytes(json.dumps(values, default=to_jsonable_python, sort_keys=True).encode())


def hash_bytes(data: bytes | memoryview) -> str:
    """Return the truncated SHA-256 hex digest of `data`."""
    return hashlib.sha256(data).hexdigest()[:_KEY_LENGTH]


def hash_file(path: Path) -> str:
    """Return the truncated SHA-256 hex digest of the file `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_KEY_LENGTH]


def hash_to_int(*values: object) -> int:
    """Hash `values` to a 64-bit integer that is stable across processes and releases."""
    return int.from_bytes(hashlib.sha256("\x1f".join(map(str, values)).encode()).digest()[:8], "big")


def hash_stats(*stats: os.stat_result) -> str:
    """Return a signature of the sizes and timestamps in `stats`, which changes if a file may have changed."""
    # A copy can preserve the size and mtime, but not the ctime.
    return hash_values([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])[:16]


def list_files(path: Path) -> list[Path]:
    """List the files under the directory `path` in sorted order, or `path` itself if it is a file."""
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def hash_files(files: Sequence[Path]) -> str:
    """Hash the content of `files`. They are read again only if their stat signature has changed."""
    return _hash_files_cached(tuple(files), hash_stats(*map(Path.stat, files)))


@functools.cache
def _hash_files_cached(files: tuple[Path, ...], stat_signature: str) -> str:
    """Hash the content of `files`. `stat_signature` only invalidates the cache."""
    return hash_values([hash_file(file) for file in files])
