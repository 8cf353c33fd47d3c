import datetime
import sqlite3
from contextlib import closing

import pytest

from phmr.core.errors import WorkError
from phmr.tasks.server.connection import connect_to_server
from phmr.tasks.server.home import PrefectHome, is_database_corrupt, open_home
from phmr.tasks.server.process import Server

from fixtures import create_api_client, wait_until

START = datetime.datetime(2020, 1, 1)


@pytest.fixture
def unconfigured_prefect(monkeypatch, tmp_path):
    monkeypatch.delenv("PREFECT_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def database(server, tmp_path):
    """A database with Prefect's schema and no runs."""
    with closing(sqlite3.connect(tmp_path / "prefect.db", isolation_level=None)) as copy:
        with closing(sqlite3.connect(server.home.path / "prefect.db")) as original:
            original.backup(copy)
        for table in ("flow_run", "task_run", "log", "artifact", "events", "event_resources"):
            copy.execute(f"delete from {table}")
        copy.execute("vacuum")
        yield copy


def add_run(database, number, state="COMPLETED"):
    """Insert about 0.5 MB of rows for the flow run `number`."""
    time = str(START + datetime.timedelta(minutes=number))
    text = "x" * 100_000
    event = {"occurred": time, "resource_id": "", "resource": text}
    rows = {
        "flow_run": {"id": number, "name": number, "flow_id": "", "state_type": state, "end_time": time},
        "task_run": {"name": "", "task_key": number, "dynamic_key": "", "task_inputs": text, "flow_run_id": number},
        "log": {"name": "", "level": 0, "timestamp": time, "message": text},
        "artifact": {"data": text},
        "events": {**event, "event": "", "payload": "", "received": time, "recorded": time},
        "event_resources": {**event, "resource_role": "", "event_id": ""},
    }
    for table, row in rows.items():
        row["created"] = time
        database.execute(f"insert into {table} ({','.join(row)}) values (:{', :'.join(row)})", row)


def read_run_numbers(database):
    return {int(name) for (name,) in database.execute("select name from flow_run")}


def test_old_runs_are_retained_in_a_large_database(database, unconfigured_prefect, tmp_path):
    home = open_home(tmp_path)
    for number in range(40):
        add_run(database, number)
    database.execute("vacuum into ?", [str(home.path / "prefect.db")])
    with connect_to_server(tmp_path):
        pass
    with closing(sqlite3.connect(home.path / "prefect.db")) as history:
        server = Server(home, full=True)
        try:
            server.wait()
            # The vacuum service has run once the expired events are gone.
            wait_until(lambda: not history.execute("select 1 from events where event = ''").fetchall())
        finally:
            server.stop()
        assert read_run_numbers(history) == set(range(40))


def test_a_large_database_is_checked_only_after_a_failure(tmp_path):
    home = PrefectHome(tmp_path, is_managed=True)
    with (tmp_path / "prefect.db").open("wb") as file:
        file.write(b"x" * 100)
        file.truncate(100 << 20)
    server = Server(home)
    with pytest.raises(WorkError, match="run this again"):
        server.wait()
    assert not list(tmp_path.glob("damaged-*"))
    Server(home).stop()
    assert len(list(tmp_path.glob("damaged-*.db"))) == 1


def test_a_users_home_keeps_its_database_and_files_despite_a_stale_marker(database, tmp_path):
    add_run(database, 7)
    database.close()
    files = {"first-start": "", "server.log": "line\n" * 300_000, "starting.lock": "mine"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    server = Server(PrefectHome(tmp_path))
    secret_name = f"secret-{server.address.rpartition(':')[2]}"
    files[secret_name] = "mine"
    (tmp_path / secret_name).write_text("mine")
    server.wait()
    server.save_secret()
    server.stop()
    assert [name for name, text in files.items() if (tmp_path / name).read_text() != text] == []
    with closing(sqlite3.connect(tmp_path / "prefect.db")) as history:
        assert read_run_numbers(history) == {7}


def test_a_first_start_that_is_killed_during_migration_recovers(tmp_path):
    killed = Server(PrefectHome(tmp_path))
    wait_until(lambda: any(path.stat().st_size > 200_000 for path in tmp_path.glob("**/prefect.db-wal")))
    killed.process.kill()
    killed.stop()
    server = Server(PrefectHome(tmp_path))
    try:
        server.wait()
        with create_api_client(server.url, server.secret) as api:
            assert api.post("/flow_runs/count", json={}).json() == 0
    finally:
        server.stop()
    assert not list(tmp_path.glob(".draft-*"))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"x" * 100 + data[100:],
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + bytes(len(data) - 8192),
        lambda data: data.replace(b"CREATE TABLE", b"CREATE \xff\xfeBLE"),
    ],
)
@pytest.mark.parametrize("is_managed", [True, False])
def test_corrupt_database_is_renamed_only_in_a_managed_home(database, tmp_path, corrupt, is_managed):
    database.close()
    home = PrefectHome(tmp_path, is_managed)
    file = tmp_path / "prefect.db"
    assert not is_database_corrupt(home)
    corrupt_bytes = corrupt(file.read_bytes())
    file.write_bytes(corrupt_bytes)
    Server(home).stop()
    (retained_file,) = tmp_path.glob("damaged-*.db" if is_managed else "prefect.db")
    assert retained_file.read_bytes() == corrupt_bytes


def test_world_accessible_home_is_made_private(unconfigured_prefect, tmp_path):
    open_home(tmp_path).path.chmod(0o777)
    assert open_home(tmp_path) == PrefectHome(tmp_path / "prefect", is_managed=True)
    assert (tmp_path / "prefect").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("mode", [0o755, 0o700])
def test_a_users_prefect_directory_in_the_workspace_is_not_used(unconfigured_prefect, tmp_path, mode):
    directory = tmp_path / "prefect"
    directory.mkdir()
    directory.chmod(mode)
    (directory / "flows.py").touch()
    assert open_home(tmp_path).path.is_relative_to(tmp_path / "user")
    assert directory.stat().st_mode & 0o777 == mode
    assert list(directory.iterdir()) == [directory / "flows.py"]


def test_an_unmarked_home_of_an_existing_workspace_is_used(unconfigured_prefect, tmp_path):
    (tmp_path / "prefect").mkdir(mode=0o700)
    for name in ("prefect.db", "server.log", "starting.lock"):
        (tmp_path / "prefect" / name).touch()
    assert open_home(tmp_path) == PrefectHome(tmp_path / "prefect", is_managed=True)


def test_home_is_not_used_if_chmod_has_no_effect(unconfigured_prefect, tmp_path, monkeypatch):
    open_home(tmp_path).path.chmod(0o777)
    monkeypatch.setattr("pathlib.Path.chmod", lambda *_: None)
    assert open_home(tmp_path).path.is_relative_to(tmp_path / "user")


def test_user_configured_home_is_not_managed(tmp_path):
    assert not open_home(tmp_path).is_managed
