"""Checksummed JSON documents and directories, which are written atomically and verified on read."""

import datetime
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from phmr.core.errors import InputError, WorkError
from phmr.core.filesystem import create_staging_path, fsync_path, fsync_tree, remove_directory
from phmr.core.hashing import hash_file
from phmr.core.progress import print_status

MANIFEST = "manifest.json"
_CHECKSUM_PREFIX = b'{"sha256":"'
_BODY_PREFIX = b'","body":'
_SHA256_HEX_LENGTH = 64
_CHECKSUMS_ADAPTER = TypeAdapter(dict[str, str])


class CorruptDataError(WorkError):
    """Stored data is missing, or doesn't match its checksum."""


def add_checksum(body: bytes) -> bytes:
    """Wrap the JSON `body` as `{"sha256": ..., "body": ...}`."""
    return _CHECKSUM_PREFIX + hashlib.sha256(body).hexdigest().encode() + _BODY_PREFIX + body + b"}"


def verify_checksum(data: bytes, location: object) -> bytes:
    """Return the body of the checksummed document `data`, or raise a `CorruptDataError` that names `location`."""
    body = data[len(_CHECKSUM_PREFIX) + _SHA256_HEX_LENGTH + len(_BODY_PREFIX) : -1]
    if add_checksum(body) != data:
        raise CorruptDataError(f"{location} is corrupt: it doesn't match its checksum")
    return body


def require_known_format(version: int, max_version: int, artifact_type: str, location: object) -> None:
    """Raise `InputError` if the format `version` of the data at `location` exceeds `max_version`."""
    if version > max_version:
        message = f"this {artifact_type} has format version {version}, and this phmr reads up to {max_version}"
        raise InputError(f"{message}; upgrade phmr", str(location))


def has_manifest(directory: Path) -> bool:
    """Return whether `directory` has a manifest in phmr's format, valid or not."""
    return (directory / MANIFEST).is_file() and (directory / MANIFEST).read_bytes().startswith(_CHECKSUM_PREFIX)


def _compute_checksums(directory: Path) -> dict[str, str]:
    paths = (path for path in directory.rglob("*") if path.is_file() and path != directory / MANIFEST)
    return dict(sorted((path.relative_to(directory).as_posix(), hash_file(path)) for path in paths))


def _read_checksums(directory: Path) -> dict[str, str]:
    return _CHECKSUMS_ADAPTER.validate_json(verify_checksum((directory / MANIFEST).read_bytes(), directory / MANIFEST))


def _has_only_original_files(directory: Path) -> bool:
    try:
        return _compute_checksums(directory).items() <= _read_checksums(directory).items()
    except FileNotFoundError, CorruptDataError:
        return False


def _remove_or_back_up(directory: Path) -> None:
    """Remove `directory`, or back it up if it was modified: a checksum can't tell corruption from a user's edit."""
    if not directory.exists() or _has_only_original_files(directory):
        remove_directory(directory)
        return
    backup_path = directory.parent / "backups" / f"{directory.name}-{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"
    backup_path.parent.mkdir(exist_ok=True)
    directory.rename(backup_path)
    print_status(f"{directory} had modified or added files, and was moved to {backup_path}.")


@contextmanager
def write_checksummed_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, which gets a manifest of checksums and replaces `directory` on success.

    The caller must be the only writer. An existing `directory` with modified or added files is moved to `../backups`.
    """
    with create_staging_path(directory) as staging_directory:
        staging_directory.mkdir()
        yield staging_directory
        (staging_directory / MANIFEST).write_bytes(
            add_checksum(_CHECKSUMS_ADAPTER.dump_json(_compute_checksums(staging_directory)))
        )
        fsync_tree(staging_directory)
        _remove_or_back_up(directory)
        staging_directory.rename(directory)
        fsync_path(directory.parent)


def require_valid_directory(directory: Path) -> Path:
    """Return `directory`, or raise `CorruptDataError` if a file in its manifest is missing or modified."""
    try:
        for name, checksum in _read_checksums(directory).items():
            if hash_file(directory / name) != checksum:
                raise CorruptDataError(f"{directory / name} is corrupt: it doesn't match its checksum")
    except FileNotFoundError as error:
        raise CorruptDataError(f"{error.filename} is missing") from None
    return directory


def is_valid_directory(directory: Path) -> bool:
    """Return whether every file in the manifest of `directory` matches its checksum."""
    try:
        require_valid_directory(directory)
    except CorruptDataError:
        return False
    return True
