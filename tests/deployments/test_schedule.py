import importlib
import json
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import yaml

from phmr.tasks.server.connection import use_server
from phmr.tasks.server.home import PrefectHome

from fixtures import (
    FAST_OPTIONS,
    PHMR_EXECUTABLE,
    create_api_client,
    get_environment_without_prefect,
    have_all_exited,
    make_video,
    wait_until,
)

PREFECT_YAML = Path(__file__).parents[2] / "deployments" / "prefect.yaml"
DOCS = Path(__file__).parents[2] / "docs" / "deployment.md"


@contextmanager
def start_schedule(show, directory, **variables):
    command = [PHMR_EXECUTABLE, "schedule", show, "--every", "2", "--port", "0", *FAST_OPTIONS, "--json"]
    environment = get_environment_without_prefect() | {"HOME": str(directory), "TZ": "Asia/Tokyo", **variables}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=directory, env=environment) as process:
        try:
            description = json.loads(process.stdout.readline())
            with create_api_client(description["api"], Path(description["secret_file"]).read_text()) as api:
                yield process, description, api
        finally:
            process.terminate()


def list_runs(api, *names):
    query = {"flow_runs": {"state": {"name": {"any_": names}}}, "sort": "START_TIME_ASC"}
    return api.post("/flow_runs/filter", json=query).json()


def stop_process(process, signal_number):
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    process.wait(30)
    wait_until(lambda: have_all_exited(children), 15)


def test_schedule_retrains_only_for_new_clips_and_recovers_from_sigkill(show, tmp_path):
    workspace = tmp_path / ".phmr"
    with start_schedule(show, tmp_path) as (process, description, api):
        assert [time[-6:] for time in description["next_runs"]] == ["+09:00"] * 3
        assert "<html" in httpx.get(description["ui"], follow_redirects=True).text
        wait_until(lambda: list_runs(api, "Running"))
        stop_process(process, signal.SIGKILL)
    with start_schedule(show, tmp_path) as (process, description, api):
        wait_until(lambda: len(list_runs(api, "Completed")) >= 2)
        assert len(list_runs(api, "Crashed")) == 1
        assert all("dev accuracy" in run["state"]["message"] for run in list_runs(api, "Completed"))
        assert len(read_history(workspace)) == 1
        previous_manifests = set(workspace.glob("store/manifests/*.json"))
        shutil.move(make_video(tmp_path / "ep08.mp4"), show / "videos")
        wait_until(lambda: len(read_history(workspace)) == 2)
        (added,) = set(workspace.glob("store/manifests/*.json")) - previous_manifests
        assert {segment["clip"] for segment in json.loads(added.read_text())["body"]} == {"ep08"}
        completed_runs = list_runs(api, "Completed")
        assert all(earlier["end_time"] <= later["start_time"] for earlier, later in pairwise(completed_runs))
        assert list_runs(api, "Skipped")
        stop_process(process, signal.SIGTERM)
        assert process.returncode == 0


@contextmanager
def serve_request_recorder():
    """Start an HTTP server on loopback, and yield its URL and the list of request bodies that it receives."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers.get("content-length", 0))))
            self.send_response(200)
            self.end_headers()

        do_GET = do_CONNECT = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def edge_case(small_show, tmp_path_factory):
    """A schedule with a proxy, URL metacharacters in its path, and a world-readable home with a corrupt database."""
    directory = tmp_path_factory.mktemp("edge_case") / "Who Is It?" / "#1 100%25"
    home = directory / ".phmr" / "prefect"
    home.mkdir(mode=0o755, parents=True)
    (home / "created-by-phmr").touch()
    (home / "prefect.db").write_text("Not a database. " * 500)
    show = shutil.copytree(small_show, directory / "show")
    with serve_request_recorder() as (proxy, proxied):
        proxies = {"HTTP_PROXY": proxy, "https_proxy": proxy, "ALL_PROXY": proxy.replace("http", "socks")}
        with start_schedule(show, directory, **proxies) as (process, description, api):
            (show / "questions.jsonl").write_text("{}\n")
            yield SimpleNamespace(home=home, process=process, description=description, api=api, proxied=proxied)


def test_documented_automation_fires_on_failure_and_bypasses_the_proxy(edge_case, tmp_path):
    example = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    secret = Path(edge_case.description["secret_file"]).read_text()
    login = {"PREFECT_API_URL": edge_case.description["api"], "PREFECT_API_AUTH_STRING": secret, "HOME": str(tmp_path)}
    with serve_request_recorder() as (webhook_url, webhook_bodies):
        program = example.replace("https://example.org", webhook_url)
        subprocess.run([sys.executable, "-c", program], env=get_environment_without_prefect() | login, check=True)
        assert b"questions.jsonl" in wait_until(lambda: webhook_bodies)[0]
    assert wait_until(lambda: edge_case.api.post("/task_runs/count", json={}).json())
    assert edge_case.proxied == []


def test_corrupt_database_is_replaced_inside_the_workspace(edge_case):
    (corrupt_database,) = edge_case.home.glob("damaged-*.db")
    assert corrupt_database.read_text().startswith("Not a database.")
    with closing(sqlite3.connect(edge_case.home / "prefect.db")) as database:
        assert database.execute("select count(*) from deployment").fetchone() == (1,)


def test_secret_is_stored_only_in_one_private_file(edge_case):
    file = Path(edge_case.description["secret_file"])
    password = file.read_text().partition(":")[2]
    assert not any(path.stat().st_mode & 0o077 for path in (edge_case.home, file, edge_case.home / "prefect.db"))
    files = [path for path in (*edge_case.home.iterdir(), *edge_case.home.glob("ui/*/index.html")) if path.is_file()]
    assert [path for path in files if password.encode() in path.read_bytes()] == [file]
    assert password not in str([process.info for process in psutil.process_iter(["cmdline"])]) + str(
        edge_case.description
    )
    for path in ("ui-settings", f"v2/%2e%2e/%2e%2e/{file.name}", f"v2/..%2f..%2f{file.name}", f"v2/{file}"):
        assert password not in httpx.get(f"{edge_case.description['ui']}/{path}", timeout=30).text


def test_a_run_with_other_parameters_is_skipped(edge_case):
    (deployment,) = edge_case.api.post("/deployments/filter", json={}).json()
    other = {"parameters": {"overrides": ["train.seed=9"]}, "state": {"type": "SCHEDULED"}}
    run = edge_case.api.post(f"/deployments/{deployment['id']}/create_flow_run", json=other).json()
    skipped = wait_until(lambda: [row for row in list_runs(edge_case.api, "Skipped") if row["id"] == run["id"]])
    assert "parameters" in skipped[0]["state"]["message"]


def test_registering_again_resets_the_deployment(server, api, tmp_path):
    with use_server(server.url, PrefectHome(tmp_path), server):
        from phmr.deployments.serving import build_schedule, register_deployment

        def register_and_fetch():
            deployment = register_deployment("changed", {"dataset": "show"}, build_schedule("0 6 1 1 *", None, "UTC"))
            return api.get(f"/deployments/{deployment}").json()

        first = register_and_fetch()
        changes = {"pull_steps": [{"some.step": {}}], "job_variables": {"a": 1}, "entrypoint": "a.b", "paused": True}
        api.patch(f"/deployments/{first['id']}", json=changes)
        api.post(f"/deployments/{first['id']}/pause_deployment")
        second = register_and_fetch()
    assert {name: second[name] for name in changes} == {name: first[name] for name in changes}
    assert [schedule["active"] for schedule in second["schedules"]] == [True]


def read_history(workspace):
    return json.loads((workspace / "models/history.json").read_text())["body"]


def test_deployments_reference_existing_flows_and_parameters():
    deployments = yaml.safe_load(PREFECT_YAML.read_text())["deployments"]
    assert [deployment["name"] for deployment in deployments] == ["run", "extract", "study", "retrain"]
    for deployment in deployments:
        module, _, name = deployment["entrypoint"].rpartition(".")
        assert set(deployment["parameters"]) <= set(
            getattr(importlib.import_module(module), name).parameters.properties
        )
