import json
import os
import re
import resource
import socket
import subprocess
import sys
import urllib.request
from uuid import uuid4

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from phmr.core.errors import WorkError
from phmr.tasks.environment import bypass_proxy_for_loopback
from phmr.tasks.server.home import PrefectHome
from phmr.tasks.server.process import Server

from fixtures import FAST_OPTIONS, PHMR_EXECUTABLE, get_environment_without_prefect, wait_until


def test_runs_and_artifacts_appear_on_the_users_server(finished_run, api):
    def list_field_values(kind, field):
        return {row[field] for row in api.post(f"/{kind}/filter", json={}).json()}

    assert "phmr-run" in list_field_values("flows", "name")
    assert "phmr-run-verdicts" in list_field_values("artifacts/latest", "key")
    assert wait_until(lambda: "Completed" in list_field_values("task_runs", "state_name"))


def test_only_health_routes_respond_without_the_secret(server, api):
    paths = api.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"{.*?}", str(uuid4()), path)) for path in paths for method in paths[path]]
    routes += [("get", path) for path in ("/variables/name/health", "/health/%2e%2e/admin/settings", "/openapi.json")]
    assert len(routes) > 100
    with httpx.Client(base_url=server.url, timeout=30) as anonymous_client:
        open_routes = {route for route in routes if anonymous_client.request(*route).status_code != 401}
        assert open_routes <= {("get", "/health"), ("get", "/ready")}
        for login in (("phmr", ""), ("phmr", "wrong"), ("", "")):
            assert anonymous_client.post("/flows/filter", auth=login).status_code == 401
    assert "access-control-allow-origin" not in api.get("/health", headers={"origin": "http://127.0.0.1:1"}).headers


@pytest.mark.parametrize(
    "path",
    ["events/in", "events/out", "logs/out", "task_runs/subscriptions/scheduled", "work_pools/any/workers/connect"],
)
def test_websocket_requires_the_secret(server, path):
    def send_auth_token(token, subprotocols=("prefect",)):
        with connect(f"ws{server.url.removeprefix('http')}/{path}", subprotocols=subprotocols, proxy=None) as stream:
            stream.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(stream.recv(30))["type"]

    assert send_auth_token(server.secret) == "auth_success"
    for arguments in ((None,), ("phmr:wrong",), (None, None)):
        with pytest.raises((ConnectionClosed, InvalidStatus)):
            send_auth_token(*arguments)


def test_missing_secret_error_names_the_variable(text_show, server):
    environment = get_environment_without_prefect() | {"PREFECT_API_URL": server.url, "HOME": str(text_show.parent)}
    result = subprocess.run(
        [PHMR_EXECUTABLE, "run", text_show], cwd=text_show.parent, env=environment, capture_output=True
    )
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
    assert b"PREFECT_API_AUTH_STRING" in result.stderr


def test_secret_is_unique_and_port_stays_bound_after_the_server_dies(server, tmp_path):
    other = Server(PrefectHome(tmp_path))
    other.process.kill()
    other.process.wait()
    assert other.secret != server.secret
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", httpx.URL(other.url).port))
    with pytest.raises(WorkError, match="didn't start"):
        other.wait()


def test_secret_is_not_reused_for_the_next_server(tmp_path):
    program = """
import os, pathlib, types
from phmr.tasks.server.connection import use_server
from phmr.tasks.server.home import PrefectHome
for server in (types.SimpleNamespace(secret="phmr:ours"), None):
    with use_server("http://127.0.0.1:1/api", PrefectHome(pathlib.Path.cwd()), server):
        from prefect.settings import PREFECT_API_AUTH_STRING as secret
        print(secret.value(), os.environ.get(secret.name))
"""
    stdout = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=get_environment_without_prefect(), text=True
    )
    assert stdout.splitlines() == ["phmr:ours phmr:ours", "None None"]


@pytest.mark.parametrize("name", ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"])
@pytest.mark.parametrize("bypass_variable", ["NO_PROXY", "no_proxy"])
def test_only_loopback_is_added_to_no_proxy(monkeypatch, name, bypass_variable):
    monkeypatch.setattr(os, "environ", {name: "http://proxy.test", bypass_variable: "inside.test"})
    bypass_proxy_for_loopback()
    hosts = ["127.0.0.1:4200", "localhost", "inside.test", "outside.test"]
    assert [bool(urllib.request.proxy_bypass(host)) for host in hosts] == [True, True, True, False]
    assert urllib.request.getproxies()[name.lower().removesuffix("_proxy")] == "http://proxy.test"


def test_full_disk_gives_a_one_line_error(text_show, tmp_path):
    result = subprocess.run(
        [PHMR_EXECUTABLE, "run", text_show, *FAST_OPTIONS],
        cwd=tmp_path,
        env=get_environment_without_prefect() | {"HOME": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.removeprefix("Starting Prefect, which records this run.\n").count("\n") == 1
    assert "prefect: File too large" in result.stderr
