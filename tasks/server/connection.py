"""The connection to Prefect: to the user's external server if one is configured, or else to a managed one."""

import atexit
import importlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from phmr.core.errors import WorkError, get_first_line
from phmr.core.progress import print_status
from phmr.tasks.environment import bypass_proxy_for_loopback, set_environment
from phmr.tasks.server.home import PrefectHome, is_prefect_set_up, open_home
from phmr.tasks.server.process import TELEMETRY_OPT_OUT, Server

# A managed server is reused by all flows that this process runs with the same home.
_SERVERS_BY_HOME: dict[PrefectHome, Server] = {}


def _disable_telemetry() -> AbstractContextManager[None]:
    return set_environment({name: os.environ.get(name, value) for name, value in TELEMETRY_OPT_OUT.items()})


def get_configured_api_url() -> str | None:
    """Return the API URL from the environment or the Prefect profile, or None."""
    url = os.environ.get("PREFECT_API_URL") or None
    if not is_prefect_set_up():
        return url
    with _disable_telemetry():
        from prefect.settings import get_current_settings

    return get_current_settings().api.url or url


@contextmanager
def use_server(url: str, home: PrefectHome, server: Server | None) -> Iterator[None]:
    """Configure Prefect to use `url` in this process and its children. `server` is None for an external server."""
    bypass_proxy_for_loopback()
    with _disable_telemetry(), set_environment({"PREFECT_HOME": str(home.path)}):
        # Prefect captures the environment permanently on import, which must include the home but not the secret.
        from prefect import settings

        secret = server.secret if server else settings.PREFECT_API_AUTH_STRING.value()
        secret = secret or os.environ.get("PREFECT_API_AUTH_STRING")
        values = {"PREFECT_HOME": str(home.path), "PREFECT_API_URL": url}
        if secret:
            values["PREFECT_API_AUTH_STRING"] = secret
        with (
            set_environment(values),
            settings.temporary_settings({getattr(settings, name): value for name, value in values.items()}),
            silence_prefect_logs(),
            _translate_http_errors(url, server),
        ):
            yield


@contextmanager
def silence_prefect_logs() -> Iterator[None]:
    """Suppress Prefect's console logs within the block, unless PREFECT_LOGGING_LEVEL is set."""
    from prefect.logging.configuration import setup_logging
    from prefect.logging.handlers import PrefectConsoleHandler

    setup_logging()  # Otherwise Prefect calls it later, which replaces the handlers.

    def is_logging_requested(_: object) -> bool:
        return "PREFECT_LOGGING_LEVEL" in os.environ

    handlers = {handler for name in ("", "prefect") for handler in logging.getLogger(name).handlers}
    console_handlers = [handler for handler in handlers if isinstance(handler, PrefectConsoleHandler)]
    console_handlers += logging.getLogger("prefect._internal").handlers
    for handler in console_handlers:
        handler.addFilter(is_logging_requested)
    # Prefect prints each log batch that the server rejects if `raiseExceptions` is set.
    previous_raise_exceptions = logging.raiseExceptions
    logging.raiseExceptions = is_logging_requested(None)
    try:
        yield
    finally:
        logging.raiseExceptions = previous_raise_exceptions
        for handler in console_handlers:
            handler.removeFilter(is_logging_requested)


@contextmanager
def _translate_http_errors(url: str, server: Server | None) -> Iterator[None]:
    """Convert failed HTTP requests to `url` into a one-line `WorkError`."""
    import httpx

    try:
        yield
    except Exception as error:
        # Prefect wraps some HTTP errors in a RuntimeError.
        cause = error.__cause__ if isinstance(error, RuntimeError) else error
        if not isinstance(cause, httpx.HTTPStatusError | httpx.TransportError):
            raise
        if not str(cause.request.url).startswith(url):
            raise
        if server:
            raise server.describe_failure("failed") from error
        raise WorkError(f"the Prefect server at {url} failed: {get_first_line(cause)}") from error


def wait_for_server(url: str, server: Server | None) -> None:
    """Wait until the managed `server` is ready, or, if it is None, check the external server at `url`."""
    if server:
        return server.wait()
    import httpx
    from prefect import get_client
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 1}), get_client(sync_client=True) as client:
        connection_error = client.api_healthcheck()
        if connection_error:
            message = f"the Prefect server at {url} is unreachable ({connection_error})"
            raise WorkError(f"{message}; start it, or unset PREFECT_API_URL")
        try:
            client.hello()
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                raise WorkError(
                    f"the Prefect server at {url} requires credentials in PREFECT_API_AUTH_STRING"
                ) from None


@atexit.register
def _stop_servers() -> None:
    while _SERVERS_BY_HOME:
        _, server = _SERVERS_BY_HOME.popitem()
        server.stop()


@contextmanager
def connect_to_server(workspace: Path, modules: Sequence[str] = ()) -> Iterator[None]:
    """Connect to Prefect within the block. `modules` are imported while a managed server starts."""
    home = open_home(workspace)
    url = get_configured_api_url()
    server = None
    if not url:
        if (
            home not in _SERVERS_BY_HOME
            or _SERVERS_BY_HOME[home].has_ended()
            or not _SERVERS_BY_HOME[home].log.exists()
        ):
            _stop_servers()
            _SERVERS_BY_HOME[home] = Server(home)
            print_status("Starting Prefect, which records this run.")
        server = _SERVERS_BY_HOME[home]
        url = server.url
    with use_server(url, home, server):
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        if server:
            for name in modules:
                importlib.import_module(name)
        wait_for_server(url, server)
        try:
            yield
        finally:
            # Task runs and logs are sent by background threads.
            EventsWorker.drain_all(timeout=5)
            APILogWorker.drain_all(timeout=5)
