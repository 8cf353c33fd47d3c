"""Indexes, which map clip names to source hashes, and leases, which mark the sources that running jobs use."""

import os
import socket
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import psutil
from pydantic import TypeAdapter

from phmr.core.hashing import hash_values
from phmr.store.backend import Backend
from phmr.store.recipe import Recipe

_LEASE_SECONDS = 14 * 24 * 3600
# The `precision` of imported features. In a lease it covers all of them, since an import hashes sources as it reads.
IMPORTED = "imported"

# The checksums of a few sampled rows, by table and clip.
Sample = dict[str, dict[str, list[int]]]


@dataclass(frozen=True, slots=True)
class Entry:
    """A clip's content hash `source`, which is reused while the file's stat signature `stamp` is unchanged."""

    source: str
    stamp: str = ""


@dataclass
class Index:
    """The clips of one `origin`: a dataset directory, a directory of standalone videos or weights, or an imported file.

    Attributes:
        recipe: The recipe of the imported file, or of the videos' latest extraction.
        written: The Unix time of the last `write_index`.
        texts: A sample of the tables of the dataset that uses the clips.
        durations: For an import, a hash of the dataset's clip durations. It is empty for a manual import.
        skipped: For an import, the clips that were skipped as invalid.
        modality: For an import, the modality of its features.
    """

    origin: str
    kind: Literal["dataset", "loose", "imported", "weights"]
    clips: dict[str, Entry] = field(default_factory=dict)
    recipe: Recipe | None = None
    stamp: str = ""
    written: float = 0
    texts: Sample | None = None
    durations: str = ""
    skipped: list[str] = field(default_factory=list)
    modality: str = "video"

    @property
    def document(self) -> str:
        """The index's file name, relative to the store's root."""
        return f"index/{hash_values(self.origin, self.kind)}.json"


@dataclass(frozen=True)
class _Lease:
    host: str
    pid: int
    expires: float
    sources: list[str]


_INDEX_ADAPTER = TypeAdapter(Index)
_LEASE_ADAPTER = TypeAdapter(_Lease)


def read_indexes(backend: Backend) -> list[Index]:
    """Read the valid indexes in `backend`, newest first."""
    bodies, _ = backend.read_documents("index")
    return sorted(map(_INDEX_ADAPTER.validate_json, bodies.values()), key=lambda index: -index.written)


def write_index(backend: Backend, index: Index) -> None:
    """Set `index.written` to the current time, and store `index`."""
    index.written = time.time()
    backend.put(index.document, _INDEX_ADAPTER.dump_json(index))


def update_index(backend: Backend, document: str, **changes: Any) -> None:
    """Apply `changes` to the stored index `document`, preserving `written`. A read-only store is left unchanged."""
    for index in read_indexes(backend):
        if index.document != document:
            continue
        updated_index = replace(index, **changes)
        if updated_index != index:
            with suppress(OSError):
                backend.put(document, _INDEX_ADAPTER.dump_json(updated_index))


@contextmanager
def lease_sources(backend: Backend, sources: Collection[str]) -> Iterator[None]:
    """Protect `sources` from garbage collection within the block. A read-only store needs no lease."""
    name = f"leases/{uuid.uuid4().hex}.json"
    if sources:
        with suppress(OSError):
            lease = _Lease(socket.gethostname(), os.getpid(), time.time() + _LEASE_SECONDS, sorted(sources))
            backend.put(name, _LEASE_ADAPTER.dump_json(lease))
    try:
        yield
    finally:
        with suppress(OSError):
            backend.remove(name)


def _is_active(lease: _Lease) -> bool:
    """Return whether the holder of `lease` is running. One on another host is assumed to run until it expires."""
    if lease.expires <= time.time():
        return False
    try:
        return lease.host != socket.gethostname() or psutil.Process(lease.pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def list_leased_sources(backend: Backend) -> set[str]:
    """Return the source hashes in all active leases."""
    bodies, _ = backend.read_documents("leases")
    sources: set[str] = set()
    for lease in map(_LEASE_ADAPTER.validate_json, bodies.values()):
        if _is_active(lease):
            sources.update(lease.sources)
    return sources


def list_stale_leases(backend: Backend) -> list[str]:
    """List the document names of inactive and corrupt leases."""
    bodies, errors = backend.read_documents("leases")
    inactive_names = [name for name, body in bodies.items() if not _is_active(_LEASE_ADAPTER.validate_json(body))]
    return [*inactive_names, *errors]
