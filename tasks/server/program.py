"""The entry point of the child process of `Server`.

Arguments: the parent's PID, a listening socket, `full` or `embedded`, the secret's file and the start-up lock file.
"""

import asyncio
import datetime
import os
import socket
import sqlite3
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

from phmr.core.filesystem import create_staging_path
from phmr.core.processes import exit_with_parent

_FLUSH_DELAY_SECONDS = 0.3
_STOP_TIMEOUT_SECONDS = 8
_RELATIVE_DATABASE_URL = "sqlite+aiosqlite:///prefect.db"


def _patch_prefect(home: Path) -> None:
    from prefect.settings import get_current_settings
    from pydantic import SecretStr

    # Prefect puts the path into a URL unquoted, where `?` ends it and `%` starts an escape.
    database = get_current_settings().server.database
    if database.connection_url == SecretStr(f"sqlite+aiosqlite:///{home}/prefect.db"):
        os.chdir(home)
        database.connection_url = SecretStr(_RELATIVE_DATABASE_URL)

    from prefect.server.events.ordering import memory

    # Automations wait 15 minutes for the event of a run's previous state. That never comes if the scheduler or an
    # earlier server set the state. This server is one process, whose events are in order anyway.
    memory.PRECEDING_EVENT_LOOKBACK = datetime.timedelta(0)  # pyright: ignore[reportPrivateImportUsage]


def _is_empty(database: sqlite3.Connection) -> bool:
    return database.execute("select 1 from sqlite_master").fetchone() is None


def _initialize_database(path: Path) -> None:
    """Give a missing or empty database Prefect's schema, in one transaction.

    Prefect's migrations commit as they go, and an interrupted one may fail when it is repeated. They therefore run on
    a temporary database, which is then copied.
    """
    from prefect.server.database.configurations import AioSqliteConfiguration
    from prefect.server.database.dependencies import provide_database_interface, temporary_database_config

    with closing(sqlite3.connect(path)) as database:
        if not _is_empty(database):
            return
        with create_staging_path(path) as temporary_path:
            url = f"sqlite+aiosqlite:///{temporary_path.relative_to(Path.cwd())}"
            with temporary_database_config(AioSqliteConfiguration(connection_url=url)):
                asyncio.run(provide_database_interface().create_db())
            with closing(sqlite3.connect(temporary_path)) as migrated:
                if _is_empty(database):  # An external server doesn't take the start-up lock.
                    migrated.backup(database)


def main() -> None:
    """Serve until the parent process exits or sends SIGTERM."""
    os.umask(0o077)
    parent_pid, listener_fd, mode, secret_file, lock_path = sys.argv[1:]
    exit_with_parent(int(parent_pid), _STOP_TIMEOUT_SECONDS)

    import gc

    import uvicorn
    from filelock import FileLock

    # Start-up allocates millions of long-lived objects, so garbage collection only slows it down.
    gc.disable()
    home = Path(os.environ["PREFECT_HOME"])
    _patch_prefect(home)
    from prefect.server.api.server import create_app
    from prefect.settings import PREFECT_API_DATABASE_CONNECTION_URL

    # Two servers must not migrate the same database concurrently.
    startup_lock = FileLock(lock_path)
    startup_lock.acquire()
    if PREFECT_API_DATABASE_CONNECTION_URL.value() == _RELATIVE_DATABASE_URL:
        _initialize_database(Path("prefect.db"))

    class ManagedUvicornServer(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            startup_lock.release()
            gc.freeze()
            gc.enable()

        def handle_exit(self, sig: int, frame: object) -> None:
            with suppress(OSError):
                os.unlink(secret_file)
            # The last task runs have not been flushed to the database yet.
            threading.Timer(_FLUSH_DELAY_SECONDS, setattr, (self, "should_exit", True)).start()

    app = create_app(ephemeral=mode != "full", final=True)
    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=1)
    ManagedUvicornServer(config).run([socket.socket(fileno=int(listener_fd))])
    os._exit(0)


if __name__ == "__main__":
    main()
