"""A durable cache of likelihoods and server replies, keyed by content hash."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from phmr.core.errors import WorkError

_BUSY_TIMEOUT_SECONDS = 60


class ContentCache:
    """JSON values in the SQLite file `path`, which threads and processes may share. Each write is committed at once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the value of each of `keys` that is stored. This creates no file."""
        if not self.path.exists():
            return {}
        values = {}
        with self._connect() as connection:
            for key in keys:
                for (value,) in connection.execute("SELECT value FROM entries WHERE key = ?", (key,)):
                    values[key] = json.loads(value)
        return values

    def save(self, values: Mapping[str, Any]) -> None:
        """Store `values` in one transaction."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        with self._connect() as connection:
            connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)

    def lock(self) -> AbstractContextManager[object]:
        """Return an inter-process lock, with which concurrent jobs avoid computing the same entry twice."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path.with_suffix(".lock"))

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection, connection:
                connection.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value) WITHOUT ROWID")
                yield connection
        except sqlite3.Error as error:
            raise WorkError(f"{self.path}: {error}; if the file is corrupt, move it away to start a new one") from None
