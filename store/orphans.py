"""Detection of the files that killed jobs leave: uncommitted packs, staging directories, checkpoints and leases."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from phmr.core.filesystem import (
    is_abandoned,
    list_staging_directories,
    remove_directory,
    remove_if_abandoned,
    write_atomically,
)
from phmr.core.hashing import hash_values
from phmr.store.backend import Backend
from phmr.store.index import list_stale_leases
from phmr.store.ownership import KEY_PATTERN, has_only_checkpoint_files
from phmr.store.results import ResultStore

_WORKSPACE_DIRECTORY_PATTERNS = (
    "results/[!.]*",
    "checkpoints",
    "models",
    "reports",
    "runs",
    "outputs",
    "locks",
    "video-hashes",
    "imported-splits",
)
_STORE_DIRECTORIES = ("", "packs", "manifests", "index", "leases", "locks")
# A newer pack without a manifest may still be in progress, unless its writer is known to have been killed.
_MIN_ORPHAN_AGE_SECONDS = 3600


@dataclass(frozen=True)
class OrphanedFile:
    """A file or directory of `size` bytes from a killed job. `remove` is a no-op if a job has since resumed it."""

    location: str
    size: int
    remove: Callable[[], None]


def record_output_directory(results: ResultStore, out: Path) -> None:
    """Record the directory in which `out` will be written, so that `gc` searches it for staging directories."""
    directory = os.fsencode(out.resolve() if out.is_dir() else out.resolve().parent)
    record_path = results.root / "outputs" / hash_values(directory.hex())
    with suppress(OSError):  # A read-only workspace can still export.
        if not record_path.exists():
            write_atomically(record_path, directory)


def find_orphaned_files(results: ResultStore, backends: Sequence[Backend]) -> list[OrphanedFile]:
    """Find the orphaned files of the workspace `results` and of the stores `backends`.

    They are in removal order: a pack precedes the staging directory that shows that its writer was killed.
    """
    orphans = []
    for backend in backends:
        for name in (*_list_orphaned_packs(backend), *list_stale_leases(backend)):
            orphans.append(_build_orphan(f"{backend.url}/{name}", partial(backend.remove, name)))
    staging_directories = {path.parent.resolve() / path.name for path in _iter_staging_directories(results, backends)}
    for directory in sorted(staging_directories):
        if is_abandoned(directory):
            orphans.append(_build_orphan(directory, partial(remove_if_abandoned, directory)))
    for directory in _list_keyed_entries(results.root / "checkpoints"):
        with suppress(Timeout), _get_training_lock(results, directory):
            if has_only_checkpoint_files(directory):
                orphans.append(_build_orphan(directory, partial(_remove_checkpoints, results, directory)))
    return orphans


def _list_keyed_entries(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*") if KEY_PATTERN.fullmatch(path.name))


def _read_output_directories(results: ResultStore) -> Iterator[Path]:
    for record_path in filter(Path.is_file, _list_keyed_entries(results.root / "outputs")):
        content = record_path.read_bytes()
        if hash_values(content.hex()) == record_path.name:
            yield Path(os.fsdecode(content))


def _list_orphaned_packs(backend: Backend) -> list[str]:
    """List the packs that have no manifest and no running writer."""
    packs = backend.list_names("packs")
    interrupted_packs = backend.list_interrupted_writes("packs")
    # Manifests are listed last, so that those of writers that finished in the meantime are included.
    manifest_names = set(backend.list_names("manifests"))
    cutoff_ns = (time.time() - _MIN_ORPHAN_AGE_SECONDS) * 1e9
    orphaned_packs = []
    for pack in packs:
        created_ns = int(pack.partition("-")[0], 16)
        if f"{pack}.json" not in manifest_names and (pack in interrupted_packs or created_ns < cutoff_ns):
            orphaned_packs.append(f"packs/{pack}")
    return orphaned_packs


def _iter_staging_directories(results: ResultStore, backends: Sequence[Backend]) -> Iterator[Path]:
    directories = [results.root, results.root.parent, Path(), *_read_output_directories(results)]
    for pattern in _WORKSPACE_DIRECTORY_PATTERNS:
        directories.extend(results.root.glob(pattern))
    for backend in backends:
        if backend.is_local:
            directories.extend(Path(backend.get_path(name)) for name in _STORE_DIRECTORIES)
    for directory in directories:
        yield from list_staging_directories(directory)


def _build_orphan(location: str | Path, remove: Callable[[], None]) -> OrphanedFile:
    """Build an `OrphanedFile`, whose size is 0 unless `location` is a local path."""
    path = Path(location)
    size = 0
    with suppress(OSError):
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    return OrphanedFile(str(location), size, remove)


def _get_training_lock(results: ResultStore, checkpoint_directory: Path) -> FileLock:
    """Return a non-blocking handle on the lock that `ResultStore.ensure` holds during training."""
    return FileLock(results.root / "locks" / checkpoint_directory.name, timeout=0)


def _remove_checkpoints(results: ResultStore, checkpoint_directory: Path) -> None:
    with suppress(Timeout), _get_training_lock(results, checkpoint_directory):
        remove_directory(checkpoint_directory)
