"""Detection of incomplete videos, and the per-process caches of video hashes and watch times."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from phmr.features import identity


@pytest.fixture
def media(tmp_path):
    """The paths of two newly created video files, by clip."""
    paths = {clip: tmp_path / f"{clip}.mp4" for clip in ("ep1", "ep2")}
    for path in paths.values():
        path.touch()
    return paths


@pytest.mark.parametrize(("fields", "expected"), [({}, {"ep1"}), ({"mode": "a"}, {"ep1"}), ({"mode": "r"}, set())])
def test_an_open_video_is_incomplete_unless_it_is_known_to_be_read_only(media, monkeypatch, fields, expected):
    open_file = SimpleNamespace(path=str(media["ep1"].resolve()), fd=3, **fields)  # macOS reports no mode.
    monkeypatch.setattr("psutil.process_iter", lambda: [SimpleNamespace(open_files=lambda: [open_file])])
    monkeypatch.setattr(identity, "_WATCH_SECONDS", 0)
    assert identity.find_incomplete_videos(media, 3, {}) == expected


def test_a_video_is_watched_again_only_after_it_changes(media, monkeypatch):
    sleep_durations = []
    clock = SimpleNamespace(time=identity.time.time, monotonic=lambda: sum(sleep_durations))
    clock.sleep = sleep_durations.append
    monkeypatch.setattr(identity, "time", clock)
    monkeypatch.setattr("psutil.process_iter", list)
    identity.find_incomplete_videos(media, 3, {})
    identity.find_incomplete_videos(media, 3, {})
    media["ep1"].write_bytes(b"appended")
    identity.find_incomplete_videos(media, 3, {})
    assert sleep_durations == [2, 0, 2]


def test_a_video_is_hashed_again_only_after_it_changes(media, monkeypatch):
    hash_video = Mock(wraps=identity.hash_video)
    monkeypatch.setattr(identity, "hash_video", hash_video)
    first_entries, _ = identity.identify_videos(media, 3, {})
    assert identity.identify_videos(media, 3, {}) == (first_entries, {})
    assert hash_video.call_count == 2

    media["ep1"].write_bytes(b"appended")
    new_entries, _ = identity.identify_videos(media, 3, {})
    assert hash_video.call_count == 3
    assert new_entries["ep1"].source != first_entries["ep1"].source
