"""Registration of the retraining deployment, and sequential execution of its flow runs.

Prefect's `serve` limits concurrency with a slot on the server, which a killed run holds for minutes. This module uses
one polling loop with one child process instead, so no slot has to expire.
"""

import asyncio
import datetime
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client, states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.exceptions import PrefectException
from prefect.schedules import Cron, Interval, Schedule
from prefect.settings import get_current_settings

from phmr.core.errors import InputError, get_first_line
from phmr.core.progress import print_status
from phmr.deployments.flow_run import GRACE_SECONDS
from phmr.flows.retraining import retrain_flow
from phmr.tasks.server.home import is_database_corrupt
from phmr.tasks.server.process import Server

_POLL_INTERVAL_SECONDS = 1
_NEXT_RUN_COUNT = 3
_ENTRYPOINT = "phmr.flows.retraining.retrain_flow"


def build_schedule(cron: str | None, every: float | None, timezone: str) -> Schedule:
    """Build a Prefect schedule in `timezone` from the `cron` expression, or an interval of `every` seconds."""
    try:
        # Without `active`, the schedule would stay paused after the previous shutdown.
        options: Any = {"timezone": timezone, "active": True}
        schedule = Cron(cron, **options) if cron is not None else Interval(every or 0, _get_utc_time(), **options)
        list_next_runs(schedule)
    except ValueError as error:
        raise InputError(f"{cron!r} is not a cron expression that ever fires, such as '0 6 * * 1'", "--cron") from error
    return schedule


def _get_utc_time() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def list_next_runs(schedule: Schedule) -> list[datetime.datetime]:
    """List the next run times of `schedule` in local time, as the Prefect server computes them."""
    from prefect.server.schemas.schedules import CronSchedule, IntervalSchedule

    fields: dict[str, Any] = {name: value for name, value in vars(schedule).items() if value is not None}
    schedule_class: Any = CronSchedule if schedule.cron else IntervalSchedule
    server_schedule = schedule_class(**{name: fields[name] for name in fields if name in schedule_class.model_fields})
    run_times = asyncio.run(server_schedule.get_dates(_NEXT_RUN_COUNT, _get_utc_time()))
    return [datetime.datetime.fromtimestamp(run_time.timestamp()) for run_time in run_times]


def get_ui_url() -> str:
    """Return the URL of Prefect's UI."""
    settings = get_current_settings()
    return settings.ui_url or (settings.api.url or "").removesuffix("/").removesuffix("/api")


def register_deployment(name: str, parameters: dict[str, Any], schedule: Schedule) -> UUID:
    """Create or replace the deployment `name`, and return its ID. Prefect's `apply` would keep its other fields."""
    with get_client(sync_client=True) as client:
        return client.create_deployment(
            client.create_flow(retrain_flow),
            name,
            entrypoint=_ENTRYPOINT,
            parameters=parameters,
            parameter_openapi_schema=retrain_flow.parameters.model_dump_for_openapi(),
            schedules=[DeploymentScheduleCreate.from_schedule(schedule)],
            paused=False,
            pull_steps=[],
            job_variables={},
        )


def serve_deployment(
    deployment_id: UUID, parameters: dict[str, Any], stop_event: threading.Event, server: Server | None
) -> None:
    """Execute a deployment's due flow runs until `stop_event` is set. `server` is None for an external server."""
    with get_client(sync_client=True) as client:
        runner = _DeploymentRunner(client, deployment_id, parameters)
        runner.mark_unfinished_runs_crashed("The process exited before the run finished.")
        last_warning = None
        try:
            while not stop_event.wait(_POLL_INTERVAL_SECONDS):
                if server and server.has_ended():
                    raise server.describe_failure("stopped")
                try:
                    runner.poll()
                    last_warning = None
                except (httpx.HTTPError, PrefectException) as error:
                    warning = _describe_transient_error(error, server)
                    if warning != last_warning:
                        print_status(warning)
                    last_warning = warning
        finally:
            runner.stop_child()
            with suppress(httpx.HTTPError, PrefectException):
                if not (server and server.has_ended()):
                    runner.mark_unfinished_runs_crashed("The schedule was stopped.")
                    client.pause_deployment(deployment_id)


def _describe_transient_error(error: Exception, server: Server | None) -> str:
    """Return a one-line warning for `error`. Raise `WorkError` if the database is corrupt, which is not transient."""
    if not server:
        return f"A request to the Prefect server failed, and will be retried: {get_first_line(error)}"
    failure = server.describe_failure("failed")
    if is_database_corrupt(server.home):
        raise failure
    return f"{failure} The schedule continues."


class _DeploymentRunner:
    """Executes a deployment's flow runs one at a time, each in a child process."""

    def __init__(self, client: SyncPrefectClient, deployment_id: UUID, parameters: dict[str, Any]) -> None:
        self.client = client
        self.deployment_id = deployment_id
        self.parameters = parameters
        self.active_run: tuple[UUID, subprocess.Popen[Any]] | None = None

    def poll(self) -> None:
        """Check the active run, start the latest due run if idle, and skip the other due runs."""
        if self.active_run:
            self._check_run(*self.active_run)
        due_runs = self.client.get_scheduled_flow_runs_for_deployments([self.deployment_id], _get_utc_time())
        due_runs.sort(key=lambda run: run.next_scheduled_start_time or _get_utc_time(), reverse=True)
        for run in due_runs:
            # Other parameters could name a Ray cluster, which could then execute arbitrary code on this host.
            if {"config": None, **run.parameters} != self.parameters:
                self._skip_run(run.id, "The run's parameters differ from the schedule's.")
            elif self.active_run:
                self._skip_run(run.id, "Another run was in progress.")
            else:
                self._start_run(run.id)

    def _skip_run(self, run_id: UUID, message: str) -> None:
        self.client.set_flow_run_state(run_id, states.Cancelled(name="Skipped", message=message))

    def _start_run(self, run_id: UUID) -> None:
        self.client.set_flow_run_state(run_id, states.Pending())
        environment = os.environ | get_current_settings().to_environment_variables(exclude_unset=True)
        environment.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
        # With this set, the run ignores the entrypoint and pull steps that the server has for the deployment.
        environment["PREFECT__FLOW_ENTRYPOINT"] = _ENTRYPOINT
        command = [sys.executable, "-P", "-m", "phmr.deployments.flow_run", str(run_id), str(os.getpid())]
        child = subprocess.Popen(
            command, env=environment, start_new_session=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        self.active_run = (run_id, child)

    def _check_run(self, run_id: UUID, child: subprocess.Popen[Any]) -> None:
        has_exited = child.poll() is not None
        state = self.client.read_flow_run(run_id).state
        assert state
        if state.is_cancelling():
            self.stop_child()
            self.client.set_flow_run_state(run_id, states.Cancelled(), force=True)
        elif has_exited:
            self.stop_child()
            self.mark_unfinished_runs_crashed(f"The process exited with status {child.returncode}.")
            outcome = f"{state.name}. {state.message or ''}" if state.is_final() else "Crashed."
            print_status(f"{_get_utc_time().astimezone():%Y-%m-%d %H:%M:%S} {outcome}".strip())

    def stop_child(self) -> None:
        """Send the active run's process SIGTERM, and its process group SIGKILL within `GRACE_SECONDS`."""
        if not self.active_run:
            return
        _, child = self.active_run
        self.active_run = None
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()

    def mark_unfinished_runs_crashed(self, message: str) -> None:
        """Set the deployment's pending, running and cancelling runs to Crashed, with `message`."""
        deployment_filter = DeploymentFilter.model_validate({"id": {"any_": [self.deployment_id]}})
        state_filter = FlowRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}})
        for run in self.client.read_flow_runs(deployment_filter=deployment_filter, flow_run_filter=state_filter):
            self.client.set_flow_run_state(run.id, states.Crashed(message=message), force=True)
