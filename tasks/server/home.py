"""Prefect's home directory, which holds its database, log and settings."""

import datetime
import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from phmr.core.errors import NO_SPACE_ERRNOS, WorkError
from phmr.core.hashing import hash_values
from phmr.core.progress import print_status

# The integrity check reads every page. Up to this size it finishes while the server is still importing Prefect.
_MAX_STARTUP_CHECK_BYTES = 64 << 20
_CHECK_REQUEST_FILE = "needs-integrity-check"
_BUSY_TIMEOUT_SECONDS = 5
_CORRUPTION_ERROR_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# Space for the database's write-ahead log and a run's records.
_MIN_FREE_BYTES = 8 << 20
START_LOCK = "starting.lock"
# Marks a home that phmr created.
_OWNER_MARKER = "created-by-phmr"


@dataclass(frozen=True)
class PrefectHome:
    """The directory of Prefect's database.

    If `is_managed`, phmr created it and may rename a corrupt database in it. Otherwise it belongs to the user.
    """

    path: Path
    is_managed: bool = False

    def get_path(self, name: str) -> Path:
        """Return the path of one of phmr's files. In the user's home, a prefix avoids name collisions."""
        return self.path / (name if self.is_managed else f"phmr-{name}")

    def check_free_space(self) -> OSError | None:
        """Return the `OSError` of a full disk, or None. It writes a test file, since only a write detects a quota."""
        try:
            with tempfile.TemporaryFile(dir=self.path) as file:
                file.write(os.urandom(_MIN_FREE_BYTES))
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno in NO_SPACE_ERRNOS:
                return error
        return None


def is_prefect_set_up() -> bool:
    """Return whether the user has configured a Prefect home or profile."""
    files = (Path.home() / ".prefect" / "profiles.toml", Path("prefect.toml"))
    return "PREFECT_HOME" in os.environ or any(file.exists() for file in files)


def open_home(workspace: Path) -> PrefectHome:
    """Return the user's Prefect home if there is one, or else a managed home, preferably in `workspace`."""
    if is_prefect_set_up():
        return PrefectHome(Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser().absolute())
    default_path = workspace / "prefect"
    fallback_path = Path.home() / ".local" / "state" / "phmr" / f"prefect-{hash_values(str(workspace.resolve()))[:16]}"
    for directory in (default_path, fallback_path):
        if _acquire_directory(directory) and _make_private(directory):
            return PrefectHome(directory, is_managed=True)
    raise WorkError(
        f"Prefect needs a private directory (mode 700), but can use neither {default_path} nor {fallback_path}"
    )


def _acquire_directory(directory: Path) -> bool:
    """Create and mark `directory`, or return whether phmr created it earlier."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        directory.mkdir(mode=0o700)
    if not directory.is_dir() or directory.stat().st_uid != os.geteuid():
        return False
    names = os.listdir(directory)
    if _OWNER_MARKER in names:
        return True
    # Only managed homes are private and also empty or locked under this name.
    if directory.stat().st_mode & 0o077 or (names and START_LOCK not in names):
        return False
    (directory / _OWNER_MARKER).touch(mode=0o600)
    return True


def _make_private(directory: Path) -> bool:
    """Set mode 700. Return False if that has no effect, or if another user owns an entry of `directory`."""
    with suppress(PermissionError):
        directory.chmod(0o700)
    if directory.stat().st_mode & 0o077:
        return False
    for entry in directory.iterdir():
        with suppress(FileNotFoundError):  # Another server may delete its files concurrently.
            if entry.lstat().st_uid != os.geteuid():
                return False
    return True


def _connect_to_database(home: PrefectHome) -> closing[sqlite3.Connection]:
    uri = f"{(home.path / 'prefect.db').as_uri()}?mode=rw"
    return closing(sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, uri=True))


def is_database_corrupt(home: PrefectHome) -> bool:
    """Return whether the database in `home` is corrupt. A missing or busy one, or a full disk, gives False."""
    try:
        with _connect_to_database(home) as database:
            return database.execute("pragma quick_check(1)").fetchone() != ("ok",)
    except sqlite3.DatabaseError as error:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPTION_ERROR_CODES
    except UnicodeDecodeError:  # SQLite's message quotes the corrupt schema.
        return True


def _rename_database(home: PrefectHome) -> None:
    """Rename the database in `home`, so that the server creates a new one."""
    name = f"damaged-{datetime.datetime.now():%Y%m%d-%H%M%S}.db"
    for suffix in ("-shm", "-wal", ""):
        with suppress(FileNotFoundError):
            (home.path / f"prefect.db{suffix}").rename(home.path / f"{name}{suffix}")
    print_status(f"Prefect's database was corrupt, and was moved to {home.path / name}. No result is lost.")


def request_integrity_check(home: PrefectHome) -> None:
    """Make the next start check the database, whatever its size."""
    (home.path / _CHECK_REQUEST_FILE).touch()


def move_corrupt_database(home: PrefectHome) -> None:
    """Rename a corrupt database. A large one is checked only after `request_integrity_check`."""
    database_path = home.path / "prefect.db"
    request_path = home.path / _CHECK_REQUEST_FILE
    is_small = database_path.exists() and database_path.stat().st_size <= _MAX_STARTUP_CHECK_BYTES
    if (is_small or request_path.exists()) and is_database_corrupt(home):
        _rename_database(home)
    request_path.unlink(missing_ok=True)
