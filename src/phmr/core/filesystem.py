"""Atomic writes of files and directories, and validation of output paths.

An output is written inside a staging directory next to its destination, and then renamed. The writer holds a file lock
in that directory, so an unlocked staging directory was abandoned by a killed process.
"""

import errno
import fcntl
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from phmr.core.errors import InputError

# `.draft-<output name>-<uuid>`, which is specific enough not to match a user's file.
_STAGING_NAME_PATTERN = re.compile(r"\.draft-(?:(.*)-)?[0-9a-f]{32}")
_LOCK_FILE_NAME = ".lock"
# At 4 bytes per character, the staging directory's name stays within the file system's limit of 255 bytes.
_MAX_OUTPUT_NAME_LENGTH = 50


@contextmanager
def create_staging_path(path: Path) -> Iterator[Path]:
    """Yield an unused path on the file system of `path`, and remove it when the block ends.

    Abandoned staging directories of `path` are removed first.
    """
    output_name = path.name[:_MAX_OUTPUT_NAME_LENGTH]
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    for previous_directory in list_staging_directories(path.parent, output_name):
        remove_if_abandoned(previous_directory)
    while True:
        staging_directory = path.with_name(f".draft-{output_name}-{uuid.uuid4().hex}")
        staging_directory.mkdir()
        try:
            # Until it is locked, the directory appears abandoned, and another process may remove it.
            lock_file = _acquire_lock(staging_directory)
            if lock_file:
                with lock_file:
                    yield staging_directory / path.name
                return
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _acquire_lock(staging_directory: Path) -> BinaryIO | None:
    """Return the open, locked lock file, or None if another process has removed `staging_directory`."""
    try:
        lock_file = (staging_directory / _LOCK_FILE_NAME).open("ab")
    except FileNotFoundError:
        return None
    with suppress(OSError):  # On a file system without locks, no staging directory counts as abandoned.
        fcntl.flock(lock_file, fcntl.LOCK_EX)
    if os.fstat(lock_file.fileno()).st_nlink:
        return lock_file
    lock_file.close()
    return None


def remove_directory(directory: Path) -> None:
    """Remove `directory` atomically, if it exists."""
    if directory.exists():
        with create_staging_path(directory) as staging_path, suppress(FileNotFoundError):
            directory.rename(staging_path.with_name(".discarded"))


def list_staging_directories(directory: Path, output_name: str | None = None) -> list[Path]:
    """List the staging directories in `directory`, or only those for `output_name`."""
    try:
        entry_names = sorted(os.listdir(directory))
    except OSError:
        return []
    matches = filter(None, map(_STAGING_NAME_PATTERN.fullmatch, entry_names))
    return [directory / match[0] for match in matches if output_name in (None, match[1])]


def get_output_name(staging_directory: Path) -> str | None:
    """Return the name of the output that `staging_directory` was created for."""
    match = _STAGING_NAME_PATTERN.fullmatch(staging_directory.name)
    return match[1] if match else None


def is_abandoned(staging_directory: Path) -> bool:
    """Return whether the process that created `staging_directory` is known to have exited."""
    try:
        with (staging_directory / _LOCK_FILE_NAME).open("rb") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError, NotADirectoryError:
        return staging_directory.exists()
    except OSError:
        return False
    return True


def remove_if_abandoned(staging_directory: Path) -> None:
    """Remove `staging_directory`, unless its writer is still running."""
    with suppress(OSError):
        if staging_directory.is_symlink() or not staging_directory.is_dir():
            staging_directory.unlink()
            return
        with (staging_directory / _LOCK_FILE_NAME).open("ab") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock_file.fileno()).st_nlink:
                shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.rmdir()  # NFS can't remove a directory while a file in it is open.


def fsync_tree(path: Path) -> None:
    """Flush `path` to disk, recursively if it is a directory."""
    for entry in [*path.rglob("*"), path]:
        fsync_path(entry)


def fsync_path(path: Path) -> None:
    """Flush the file or directory `path` to disk, without recursion."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary file path, which atomically replaces `path` if the block succeeds."""
    with create_staging_path(path) as staging_path:
        yield staging_path
        fsync_path(staging_path)
        staging_path.replace(path)
        fsync_path(path.parent)


def write_atomically(path: Path, data: bytes) -> None:
    """Atomically create or replace the file `path` with `data`."""
    with replace_atomically(path) as staging_path:
        staging_path.write_bytes(data)


def _require_writable(directory: Path, out: Path) -> None:
    """Raise `InputError` unless `directory` can be created, if it is missing, and can take `out`."""
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=ancestor).close()
        max_name_bytes = os.pathconf(ancestor, "PC_NAME_MAX")
    except OSError as error:
        raise InputError(f"can't write to {ancestor}: {error.strerror}; choose another --out", out) from None
    if any(len(os.fsencode(name)) > max_name_bytes for name in out.parts):
        raise InputError(f"{os.strerror(errno.ENAMETOOLONG)}; the maximum is {max_name_bytes} bytes", out)


def require_new_file(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` unless the output file `path` can be written.

    An existing one needs `overwrite`, and must not be one of the `inputs` or lie under one.
    """
    if path.is_symlink():
        raise InputError(f"is a symbolic link to {path.resolve()}; give --out a regular file's path", path)
    if path.exists():
        resolved_path = path.resolve()
        mount_points = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
        if not path.is_file() or str(resolved_path) in mount_points:
            raise InputError("already exists, and is a mount point or not a regular file; choose another --out", path)
        if any(resolved_path.is_relative_to(input_path.resolve()) for input_path in inputs):
            raise InputError("already exists, and is one of phmr's inputs; choose another --out", path)
        if not overwrite:
            raise InputError("already exists; choose another --out, or replace a file with --overwrite", path)
    _require_writable(path.absolute().parent, path)


def require_new_directory(out: Path) -> None:
    """Raise `InputError` unless the output directory `out` is missing or empty, and can be written."""
    if out.exists() and (not out.is_dir() or set(out.iterdir()) - set(list_staging_directories(out))):
        raise InputError("already exists; choose another --out, or rename this one to keep its files", out)
    _require_writable(out.resolve(), out)


@contextmanager
def create_directory_atomically(out: Path) -> Iterator[Path]:
    """Yield a temporary directory whose content becomes that of `out` if the block succeeds.

    A missing `out` appears in one rename. An existing one is filled, since it may be a mount point or a working
    directory, and has the user's permissions.
    """
    require_new_directory(out)
    target = out.resolve()
    is_existing = target.exists()
    for previous_directory in list_staging_directories(target):
        remove_if_abandoned(previous_directory)
    with create_staging_path(target / "output" if is_existing else target) as staging_directory:
        staging_directory.mkdir()
        yield staging_directory
        require_new_directory(out)
        if is_existing:
            for entry in list(staging_directory.iterdir()):
                entry.rename(target / entry.name)
        else:
            staging_directory.replace(target)
