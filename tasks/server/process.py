"""A managed Prefect server on loopback, in a child process that exits with its parent, even after SIGKILL."""

import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from phmr.core.errors import InputError, WorkError
from phmr.tasks.environment import bypass_proxy_for_loopback
from phmr.tasks.server.home import (
    START_LOCK,
    PrefectHome,
    is_database_corrupt,
    move_corrupt_database,
    request_integrity_check,
)

TELEMETRY_OPT_OUT = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
# With Prefect's defaults, most short tasks are still unrecorded when the server stops.
_RECORDER_SETTINGS = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}
# Prefect's vacuum service may expire events, but not runs or their logs and artifacts.
_RETENTION_SETTINGS = {"PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events"}
_START_TIMEOUT_SECONDS = 300
_STOP_TIMEOUT_SECONDS = 10
_ACCEPT_TIMEOUT_SECONDS = 0.05
# Only the log's last error is used, so a larger log is truncated at start-up.
_MAX_LOG_BYTES = 1 << 20


class Server:
    """A Prefect server in a child process. If `full`, it also serves the UI and runs the scheduler.

    `url` is available immediately, and responds once `wait` returns. Requests need `secret`, as `user:password`. It is
    regenerated at each start, so a password that a browser has saved is useless to a later listener on the port.
    """

    def __init__(self, home: PrefectHome, *, full: bool = False, port: int = 0) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise InputError(f"can't listen on port {port}: {error}") from None
        port = self._listener.getsockname()[1]
        self.home = home
        self.address = f"http://127.0.0.1:{port}"
        self.url = f"{self.address}/api"
        self.secret = f"phmr:{secrets.token_urlsafe(32)}"
        self.log = home.get_path("server.log")
        self._secret_file = home.get_path(f"secret-{port}")
        home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        bypass_proxy_for_loopback()
        lock_path = home.get_path(START_LOCK)
        # The server takes this lock before it opens the database, so the check overlaps with its imports.
        with FileLock(lock_path, mode=0o600):
            self.process = self._start_process(full, lock_path)
            if home.is_managed:
                move_corrupt_database(home)
        self._stopped = threading.Event()
        self._port_thread = threading.Thread(target=self._keep_port_bound, daemon=True)
        self._port_thread.start()

    def _start_process(self, full: bool, lock_path: Path) -> subprocess.Popen[bytes]:
        environment = {
            **TELEMETRY_OPT_OUT,
            **_RECORDER_SETTINGS,
            "PREFECT_UI_STATIC_DIRECTORY": str(self.home.get_path("ui")),
            "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
            **(_RETENTION_SETTINGS if self.home.is_managed else {}),
            **os.environ,
            "PREFECT_HOME": str(self.home.path),
            "PREFECT_API_URL": self.url,
            "PREFECT_API_AUTH_STRING": self.secret,
            "PREFECT_SERVER_API_AUTH_STRING": self.secret,
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": self.address,
            # Relative, so that the UI sends its password only to its origin, even through a tunnel.
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_UI_ENABLED": str(full),
        }
        mode = "full" if full else "embedded"
        arguments = [str(os.getpid()), str(self._listener.fileno()), mode, self._secret_file, lock_path]
        with open(self.log, "a", opener=_open_private_file) as log:
            if log.tell() > _MAX_LOG_BYTES:
                log.truncate(0)
            self._log_offset = self.log.stat().st_size
            return subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.program", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[self._listener.fileno()],
                start_new_session=True,
            )

    def _keep_port_bound(self) -> None:
        """Keep the port bound after the server dies, closing each connection, so that no other process can take it."""
        with self._listener:
            self.process.wait()
            self._listener.settimeout(_ACCEPT_TIMEOUT_SECONDS)
            while not self._stopped.is_set():
                with suppress(OSError):
                    self._listener.accept()[0].close()

    def save_secret(self) -> Path:
        """Write `secret` to a file with mode 600, which is deleted when the server stops, and return its path."""
        self._secret_file.unlink(missing_ok=True)
        with open(self._secret_file, "x", opener=_open_private_file) as file:
            file.write(self.secret)
        return self._secret_file

    def has_ended(self) -> bool:
        """Return whether the server process has exited."""
        return self.process.poll() is not None

    def describe_failure(self, event: str) -> WorkError:
        """Build a one-line error that explains `event`, such as "failed". Clients see only an HTTP status."""
        error = self.home.check_free_space()
        if error:
            return WorkError(f"{self.home.path}: {error.strerror}. What was finished before this is kept.")
        if is_database_corrupt(self.home):
            if self.home.is_managed:
                request_integrity_check(self.home)
            fix = "run this again, which renames it" if self.home.is_managed else "move it away, and run this again"
            return WorkError(f"{self.home.path / 'prefect.db'} is corrupt; {fix}")
        log_text = self.log.read_bytes()[self._log_offset :].decode(errors="replace")
        error_lines = ["no error was logged", *re.findall(r"^[\w.]+(?:Error|Exception): .*", log_text, re.MULTILINE)]
        return WorkError(f"Prefect's server {event} ({error_lines[-1]}). Its log is {self.log}.")

    def wait(self) -> None:
        """Wait until the health check succeeds, or stop the server and raise `WorkError`."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            opener.open(f"{self.url}/health", timeout=_START_TIMEOUT_SECONDS).close()
        except OSError:
            self.stop()
            raise self.describe_failure("didn't start") from None

    def stop(self) -> None:
        """Stop the server and release its port."""
        if self._stopped.is_set():
            return
        self._secret_file.unlink(missing_ok=True)
        self._stopped.set()
        self.process.terminate()
        self._port_thread.join(_STOP_TIMEOUT_SECONDS)
        self.process.kill()
        self._port_thread.join()


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
