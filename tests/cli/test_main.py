import json
import signal
import sqlite3
import subprocess
import sys

import psutil
import pytest

from fixtures import FAST_OPTIONS, PHMR_EXECUTABLE, get_environment_without_prefect, have_all_exited, wait_until


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["run", "nowhere"], "nowhere: no such dataset directory"),
        (["run", ".", "--set", "train.epoch=3"], "train.epoch: no such setting; did you mean epochs?"),
        (["run", ".", "--set", "train.epochs=many"], "train.epochs: Input should be a valid integer"),
        (["run", ".", "--frobnicate"], "--frobnicate"),
        (["extract", "absent.mp4"], "no such file"),
        (["predict", ".", "--out", "o"], "no questions"),
        (["models", "rollback"], "no earlier champion"),
        (["features", "export", "--format", "hdf5", "--out", "o"], "no complete features"),
        (["schedule", "."], "either --cron"),
    ],
)
def test_invalid_input_exits_with_status_2_and_an_error_message(
    phmr, tmp_path, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    outcome = phmr(*arguments, status=2)
    assert expected_message in outcome.err
    assert expected_message in outcome.json["error"]


def test_check_reports_counts_for_valid_and_invalid_datasets(phmr, text_show):
    counts = {"clips": 8, "questions": 96, "utterances": 96, "behaviors": 24}
    assert phmr("check", text_show).json == {
        "counts": counts,
        "problems": [],
        "placed": {},
        "alignment": None,
        "notes": [],
    }
    with (text_show / "questions.jsonl").open("a") as file:
        file.write("{}\n")
    result = phmr("check", text_show, status=2).json
    assert (result["counts"], result["problems"][0]["line"]) == (counts, 97)


def test_help_imports_no_heavy_library():
    program = "import sys, phmr.cli.main; print(*{'torch', 'prefect', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def wait_for_new_checkpoint(workspace):
    old_checkpoints = set(workspace.glob("checkpoints/*/epoch-*"))
    wait_until(lambda: set(workspace.glob("checkpoints/*/epoch-*")) - old_checkpoints)


def test_embedded_server_is_silent_records_runs_in_the_workspace_and_exits_on_signals(text_show, tmp_path):
    popen_options = {"cwd": tmp_path, "env": get_environment_without_prefect() | {"HOME": str(tmp_path / "home")}}
    # If pytest runs as a background job of a shell, it inherits SIG_IGN for SIGINT.
    popen_options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    command = [PHMR_EXECUTABLE, "run", text_show, *FAST_OPTIONS, "--json"]
    for signal_number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        with subprocess.Popen(
            [*command, "--set=train.epochs=500", "--set=train.patience=500"], **popen_options
        ) as process:
            wait_until(psutil.Process(process.pid).children)
            if signal_number != signal.SIGKILL:
                wait_for_new_checkpoint(tmp_path / ".phmr")
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal_number)
        assert process.returncode
        wait_until(lambda children=children: have_all_exited(children), 15)
    completed = subprocess.run(command, capture_output=True, text=True, check=True, **popen_options)
    assert json.loads(completed.stdout)["stages"]["train"]["computed"] == 4
    assert "Task run" not in completed.stderr
    assert not (tmp_path / "home/.prefect").exists()
    database = sqlite3.connect(tmp_path / ".phmr/prefect/prefect.db")
    count_query = "select count(*) from task_run where name like 'PRM, %' and state_name = 'Completed'"
    assert database.execute(count_query).fetchone() == (4,)


def test_unencodable_characters_are_backslash_escaped(tmp_path):
    (tmp_path / "characters.csv").write_text("name,mbti\nZoë,ÉNTJ\n")
    environment = get_environment_without_prefect() | {"PYTHONIOENCODING": "ascii"}
    completed = subprocess.run([PHMR_EXECUTABLE, "check", tmp_path], capture_output=True, text=True, env=environment)
    assert (completed.returncode, "\\xc9NTJ" in completed.stdout) == (2, True)
