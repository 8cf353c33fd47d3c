import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from phmr.core.errors import InputError
from phmr.core.filesystem import create_directory_atomically, require_new_directory, require_new_file

from kill_jobs import kill_inside_context


def write_directory(out):
    with create_directory_atomically(out) as directory:
        (directory / "table.csv").write_text("rows")


@pytest.mark.parametrize("target_exists", [True, False])
def test_an_output_directory_is_written_through_a_symlink(tmp_path, target_exists):
    if target_exists:
        (tmp_path / "target").mkdir()
    (tmp_path / "link").symlink_to("target")
    write_directory(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert os.listdir(tmp_path / "target") == ["table.csv"]


def test_existing_directory_is_filled_without_a_rename_across_its_mount_point(tmp_path, monkeypatch):
    mount_point = tmp_path / "volume"
    mount_point.mkdir()
    kill_inside_context(create_directory_atomically, mount_point)
    rename = os.rename

    def rename_within_mount(source, target):
        if not (mount_point in Path(source).parents and mount_point in Path(target).parents):
            raise OSError(errno.EBUSY, "Device or resource busy")
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_within_mount)
    monkeypatch.setattr(os, "replace", rename_within_mount)
    write_directory(mount_point)
    assert os.listdir(mount_point) == ["table.csv"]


def test_existing_directory_error_does_not_suggest_removal(tmp_path):
    (tmp_path / "characters.csv").touch()
    with pytest.raises(InputError, match="rename") as raised:
        require_new_directory(tmp_path)
    assert "remove" not in raised.value.problems[0].cause


@pytest.mark.parametrize("name", ["file/out", "file/more/out", "loop/out", "x" * 300], ids=lambda name: name[:20])
@pytest.mark.parametrize("check", [require_new_directory, lambda path: require_new_file(path, False)])
def test_unwritable_output_path_is_rejected(tmp_path, name, check):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError):
        check(tmp_path / name)
    check(tmp_path / "missing/parents/out")


@pytest.mark.parametrize("name", ["link", "dangling", "fifo", "mounted", "model/weights"])
def test_overwrite_replaces_only_a_regular_file_that_is_not_an_input(tmp_path, name, monkeypatch):
    (tmp_path / "model").mkdir()
    for file_name in ("plain", "mounted", "model/weights"):
        (tmp_path / file_name).touch()
    (tmp_path / "link").symlink_to("plain")
    (tmp_path / "dangling").symlink_to("missing")
    os.mkfifo(tmp_path / "fifo")
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [SimpleNamespace(mountpoint=str(tmp_path / "mounted"))])
    require_new_file(tmp_path / "plain", True, [tmp_path / "model"])
    with pytest.raises(InputError):
        require_new_file(tmp_path / name, True, [tmp_path / "model"])
