import pytest

from phmr.core.filesystem import list_staging_directories
from phmr.store.checksums import is_valid_directory, write_checksummed_directory

from kill_jobs import kill_inside_context


def test_abandoned_staging_directory_is_removed_on_rewrite(tmp_path):
    kill_inside_context(write_checksummed_directory, tmp_path / "one")
    assert len(list_staging_directories(tmp_path)) == 1
    with write_checksummed_directory(tmp_path / "two") as active_directory:
        with write_checksummed_directory(tmp_path / "one") as directory:
            (directory / "result.json").write_text("{}")
        assert is_valid_directory(tmp_path / "one")
        assert list_staging_directories(tmp_path) == [active_directory.parent]


def test_failed_rewrite_leaves_the_directory_valid(tmp_path):
    with write_checksummed_directory(tmp_path / "one") as directory:
        (directory / "result.json").write_text("{}")
    with pytest.raises(KeyError), write_checksummed_directory(tmp_path / "one"):
        raise KeyError
    assert is_valid_directory(tmp_path / "one")
    assert not list_staging_directories(tmp_path)
