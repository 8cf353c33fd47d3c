"""The Prefect task runner for a Ray cluster."""

import importlib
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from prefect.settings import get_current_settings
from prefect.task_runners import TaskRunner

from phmr.core.errors import InputError
from phmr.experiments.settings import RaySettings
from phmr.tasks.environment import set_environment

# One token per process, since Ray keeps the first one that it reads.
_AUTH_TOKEN = secrets.token_hex(32)


@contextmanager
def open_ray_runner(settings: RaySettings, gpu_count: float) -> Iterator[TaskRunner[Any]]:
    """Yield a task runner on the cluster `settings.address`. Each task reserves `gpu_count` GPUs.

    The address `local` starts a new cluster. Ray itself resubmits a task whose worker dies.
    """
    is_local = settings.address == "local"
    # A cluster without a token runs anyone's code. Ray reads these variables when it is imported.
    with set_environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _AUTH_TOKEN} if is_local else {}):
        try:
            prefect_ray = importlib.import_module("prefect_ray")
            remote_options = importlib.import_module("prefect_ray.context").remote_options
        except ImportError:
            raise InputError("ray.address needs phmr's `ray` extra: pip install '.[ray]'") from None
        init_options = {"log_to_driver": False}
        if is_local:
            init_options["include_dashboard"] = False
        with (
            prefect_ray.RayTaskRunner(address=settings.address, init_kwargs=init_options) as runner,
            remote_options(num_cpus=settings.cpus, num_gpus=gpu_count),
        ):
            if not is_local:
                _require_reachable_server(importlib.import_module("ray").nodes())
            yield runner


def _require_reachable_server(nodes: Sequence[dict[str, Any]]) -> None:
    """Reject remote `nodes` if the server is on loopback: they would send its secret to their own loopback port."""
    api = get_current_settings().api
    has_remote_nodes = any(node["Alive"] and node["NodeManagerHostname"] != socket.gethostname() for node in nodes)
    if has_remote_nodes and api.auth_string and urlsplit(api.url or "").hostname == "127.0.0.1":
        raise InputError("this Ray cluster has other machines; set PREFECT_API_URL to a server that they can reach")
