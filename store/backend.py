"""File access for a store, on a local file system or at any fsspec URL."""

import json
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import fsspec
from filelock import FileLock
from fsspec.implementations.local import LocalFileSystem

from phmr.core.errors import InputError
from phmr.core.filesystem import (
    create_staging_path,
    fsync_tree,
    get_output_name,
    is_abandoned,
    list_staging_directories,
    write_atomically,
)
from phmr.store.checksums import CorruptDataError, add_checksum, require_known_format, verify_checksum
from phmr.store.ownership import STORE_ENTRY_NAMES, is_foreign_json

FORMAT_VERSION = 1


class Backend:
    """The files of the store at `url`.

    A document is a small checksummed JSON file. It is replaced atomically: by a rename on a local file system, and by
    the PUT request on an object store.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        options = {"use_listings_cache": False} if "://" in url else {}
        try:
            self.fs, self.root = fsspec.url_to_fs(self.url, **options)
        except (ImportError, ValueError) as error:
            raise InputError(f"{error} (for s3://, install phmr with its `s3` extra)", url) from None
        self.is_local = isinstance(self.fs, LocalFileSystem)
        if self.is_local:
            self.url = self.root
        self._has_format_file = False
        # A `format.json` with any other content belongs to the user, and is not overwritten.
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            format_json = self.fs.cat_file(self.get_path("format.json"))
            self._has_format_file = True
            require_known_format(json.loads(format_json)["format"], FORMAT_VERSION, "store", url)

    def get_path(self, name: str) -> str:
        """Return the fsspec path of `name`, which is relative to the store's root."""
        return f"{self.root}/{name}"

    def list_names(self, directory: str) -> list[str]:
        """List the entries of `directory` whose names match the pattern that phmr generates there."""
        try:
            paths = self.fs.ls(self.get_path(directory), detail=False)
        except FileNotFoundError:
            return []
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return sorted(filter(STORE_ENTRY_NAMES[directory].fullmatch, names))

    def read_documents(self, directory: str) -> tuple[dict[str, bytes], dict[str, str]]:
        """Read the documents in `directory`. Return the valid ones' bodies and the corrupt ones' errors, by name."""
        bodies = {}
        errors = {}
        names = [f"{directory}/{name}" for name in self.list_names(directory)]
        paths = [self.get_path(name) for name in names]
        contents = self.fs.cat_ranges(paths, [None] * len(paths), [None] * len(paths))
        for name, content in zip(names, contents):
            if isinstance(content, FileNotFoundError):
                continue
            if isinstance(content, Exception):
                raise content
            try:
                bodies[name] = verify_checksum(content, f"{self.url}/{name}")
            except CorruptDataError as error:
                if not is_foreign_json(content):
                    errors[name] = str(error)
        return bodies, errors

    def put(self, name: str, body: bytes) -> None:
        """Atomically write the JSON `body` with its checksum to `name`."""
        if not self._has_format_file:
            self._write("format.json", json.dumps({"format": FORMAT_VERSION}).encode())
            self._has_format_file = True
        self._write(name, add_checksum(body))

    def _write(self, name: str, data: bytes) -> None:
        if self.is_local:
            write_atomically(Path(self.get_path(name)), data)
        else:
            self.fs.pipe_file(self.get_path(name), data)

    def lock(self, name: str) -> AbstractContextManager[object]:
        """Return the inter-process lock `name`. It is a no-op on an object store, which has no locks."""
        return FileLock(self.get_path(f"locks/{name}")) if self.is_local else nullcontext()

    def track_write(self, name: str) -> AbstractContextManager[object]:
        """Return a context manager in which to write `name`.

        On a local file system, `list_interrupted_writes` reports `name` if the writer is killed inside the block.
        """
        return create_staging_path(Path(self.get_path(name))) if self.is_local else nullcontext()

    def list_interrupted_writes(self, directory: str) -> set[str | None]:
        """Return the names in `directory` whose writers were killed inside `track_write`."""
        if not self.is_local:
            return set()
        staging_directories = list_staging_directories(Path(self.get_path(directory)))
        return {get_output_name(path) for path in staging_directories if is_abandoned(path)}

    def sync(self, name: str) -> None:
        """Flush the directory `name` to disk, if the store is local."""
        if self.is_local:
            fsync_tree(Path(self.get_path(name)))

    def remove(self, name: str) -> None:
        """Remove the file or directory `name`, if it exists."""
        with suppress(FileNotFoundError):
            if self.is_local:
                self.fs.rm(self.get_path(name), recursive=True)
            else:
                for path in self.fs.find(self.get_path(name)):
                    self.fs.rm_file(path)
