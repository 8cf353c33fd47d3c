"""`phmr schedule`, which serves the retraining flow on a schedule until it is stopped."""

import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import tzlocal
from filelock import FileLock, Timeout

from phmr.core.errors import InputError
from phmr.core.hashing import hash_values
from phmr.core.settings import FrozenModel
from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.stages.workspace import Workspace
from phmr.tasks.server.connection import get_configured_api_url, use_server, wait_for_server
from phmr.tasks.server.home import PrefectHome, open_home
from phmr.tasks.server.process import Server

_DEFAULT_PORT = 4200


class Scheduled(FrozenModel):
    """The description of an active schedule.

    `next_runs` are in `timezone`. `secret_file` holds the managed server's credentials while it runs.
    """

    deployment: str
    ui: str
    api: str
    secret_file: str | None
    timezone: str
    next_runs: list[str]


def schedule(
    dataset: Path,
    announce: Callable[[Scheduled], None],
    *,
    cron: str | None = None,
    every: float | None = None,
    port: int | None = None,
    workspace: Path = Path(".phmr"),
    preset: str = "paper",
    config: Path | None = None,
    overrides: Sequence[str] = (),
) -> None:
    """Retrain on `dataset` on the `cron` schedule, or at an interval of `every` seconds, until SIGTERM or Ctrl-C.

    `announce` is called once the schedule is active.
    """
    if (cron is None) == (every is None) or (every is not None and not 1 <= every <= 1e9):
        raise InputError("give either --cron EXPR, or --every SECONDS with at least 1")
    opened_workspace = Workspace.open(workspace, preset, config, overrides)
    dataset = dataset.resolve()
    read_valid_dataset(dataset, [opened_workspace.settings.split])
    deployment_key = hash_values(socket.gethostname(), str(dataset), str(opened_workspace.root.resolve()))
    name = f"retrain-{deployment_key[:8]}"
    parameters = {
        "dataset": str(dataset),
        "workspace": str(opened_workspace.root),
        "preset": preset,
        "config": config and str(config.absolute()),
        "overrides": list(overrides),
    }
    stop_event = threading.Event()
    with ExitStack() as stack:
        (opened_workspace.root / "locks").mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(opened_workspace.root / "locks" / name, timeout=0))
        except Timeout:
            raise InputError("is already scheduled in this workspace; stop that first", dataset) from None
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            previous_handler = signal.signal(signal_number, lambda *_: stop_event.set())
            stack.callback(signal.signal, signal_number, previous_handler)
        home = open_home(opened_workspace.root)
        url = get_configured_api_url()
        server = None
        if not url:
            server = _start_server(home, port)
            stack.callback(server.stop)
            url = server.url
        stack.enter_context(use_server(url, home, server))
        from phmr.deployments import serving

        timezone = tzlocal.get_localzone_name()
        prefect_schedule = serving.build_schedule(cron, every, timezone)
        wait_for_server(url, server)
        deployment = serving.register_deployment(name, parameters, prefect_schedule)
        next_runs = [
            time.astimezone().isoformat(timespec="seconds") for time in serving.list_next_runs(prefect_schedule)
        ]
        announce(
            Scheduled(
                deployment=f"phmr-retrain/{name}",
                ui=serving.get_ui_url(),
                api=url,
                secret_file=server and str(server.save_secret()),
                timezone=timezone,
                next_runs=next_runs,
            )
        )
        serving.serve_deployment(deployment, parameters, stop_event, server)


def _start_server(home: PrefectHome, port: int | None) -> Server:
    """Start a full server on `port`. If `port` is None, use Prefect's default port, or else any free one."""
    try:
        return Server(home, full=True, port=_DEFAULT_PORT if port is None else port)
    except InputError:
        if port is not None:
            raise
        return Server(home, full=True)
