"""A command with nothing to compute starts no server, unless the user has one that records it."""

import json
import subprocess
import sys

from phmr.stages.status import get_run_status
from phmr.stages.workspace import Workspace

from fixtures import FAST_OPTIONS, get_environment_without_prefect

PROGRAM = """
import json, sys
from phmr.cli.main import main
for command in json.loads(sys.argv[1]):
    assert main(command) == 0
print(sorted({"prefect", "torch"} & {*sys.modules}))
"""


def test_idle_commands_import_neither_prefect_nor_torch(phmr, trained, small_show, tmp_path):
    commands = [["run"], ["extract"], ["retrain"], ["study", "--tables=6", "--set=study.seeds=1"]]
    for name, *options in commands:
        phmr(name, small_show, *options)
    common = [str(small_show), "--workspace", str(tmp_path / "workspace"), *FAST_OPTIONS]
    program = [sys.executable, "-c", PROGRAM, json.dumps([[name, *common, *options] for name, *options in commands])]
    output = subprocess.check_output(
        program, env=get_environment_without_prefect() | {"HOME": str(tmp_path)}, text=True
    )
    assert output.endswith("\n[]\n")
    assert output.count(trained["model"]) == 2
    assert not (tmp_path / "workspace/prefect").exists()


def test_idle_run_is_recorded_on_an_external_server(phmr, trained, small_show, api):
    previous_count = api.post("/flow_runs/count", json={}).json()
    assert phmr("run", small_show).get_computed_counts() == {}
    assert api.post("/flow_runs/count", json={}).json() == previous_count + 1


def test_status_check_writes_nothing(small_show, tmp_path):
    status = get_run_status(Workspace.open(tmp_path / "workspace", "demo"), small_show)
    assert not status.is_complete
    assert len(status.extraction_plans[0].pending) == 8
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
