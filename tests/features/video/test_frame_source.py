"""The PyAV source matches the ffmpeg source, and falls back to it only after a decoder error."""

import os
import signal
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from phmr.features.video.decode import decode_windows
from phmr.features.video.decoder_process import DecoderError, DecoderProcess
from phmr.features.video.frame_source import create_frame_source
from phmr.features.video.probe import VideoError, probe_video
from phmr.features.video.pyav_source import PyAVSource

from fixtures import get_frame_passthrough_options, make_video

SLOTS = (0, 16, 31)


@pytest.fixture(scope="module")
def process():
    with closing(DecoderProcess(timeout=30)) as process:
        yield process


def read_with_fallback(path, process, slots=SLOTS):
    return create_frame_source(path, 3, process).read_windows(0, slots, 1)


def assert_matches_ffmpeg(windows, path, start_window=0):
    """Allow for ffmpeg versions' different chroma locations. A wrong frame of this video differs far more."""
    probe = probe_video(path, 3)
    expected_windows = list(decode_windows(path, probe, 3, start_window))
    assert len(windows) == len(expected_windows)
    for (duration, frames), expected_frames in zip(windows, expected_windows):
        assert duration == pytest.approx(probe.duration, abs=0.11)
        for slot in SLOTS:
            errors = [np.abs(frames[slot].mean(2) - expected.mean(2)).mean() for expected in expected_frames]
            assert errors[slot] == min(errors) < 3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", ("-c:v", "mpeg4", "-bf", 2)),
        ("a.mkv", ("-c:v", "mpeg4", "-vf", "setsar=3/2")),
        ("a.mov", ("-c:v", "mpeg4", "-vf", "select='lt(n,3)+gt(n,80)'", *get_frame_passthrough_options())),
    ],
)
def test_pyav_frames_match_ffmpeg(tmp_path, process, name, options):
    path = make_video(tmp_path / name, seconds=4, rate=25, options=options)
    source = PyAVSource(path, process)
    assert_matches_ffmpeg(list(source.read_windows(0, SLOTS, 1)), path)
    assert_matches_ffmpeg(list(source.read_windows(2, SLOTS, 2)), path, start_window=2)


def test_unsupported_container_falls_back_to_ffmpeg(tmp_path, process):
    path = make_video(tmp_path / "a.ts")
    with pytest.raises(DecoderError, match="container mpegts"):
        next(PyAVSource(path, process).read_windows(0, SLOTS, 1))
    assert_matches_ffmpeg(list(read_with_fallback(path, process)), path)


def test_tag_that_is_not_utf8_is_tolerated(tmp_path, process):
    path = make_video(tmp_path / "a.mp4", options=("-c:v", "mpeg4", "-metadata", "title=Cafe"))
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("latin-1")))
    assert_matches_ffmpeg(list(read_with_fallback(path, process)), path)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_truncated_file_is_rejected_after_the_fallback(tmp_path, process, suffix):
    path = make_video(tmp_path / f"a.{suffix}", 6, options=("-c:v", "mpeg4", "-movflags", "faststart"))
    os.truncate(path, path.stat().st_size // 2 + 101)
    with pytest.raises(VideoError, match="truncated"):
        list(read_with_fallback(path, process))


def test_programming_error_propagates_with_its_traceback(tmp_path, process):
    path = make_video(tmp_path / "a.mp4")
    with pytest.raises(RuntimeError, match=r"(?s)pyav_source\.py.*IndexError"):
        list(read_with_fallback(path, process, slots=[32]))


def test_ffmpeg_resumes_at_the_window_where_the_decoder_process_crashed(tmp_path):
    path = make_video(tmp_path / "a.mp4", seconds=6)
    initial_children = set(psutil.Process().children())
    with closing(DecoderProcess(timeout=30)) as process:
        windows = read_with_fallback(path, process)
        first_window = next(windows)
        [child] = set(psutil.Process().children()) - initial_children
        child.send_signal(signal.SIGKILL)
        assert_matches_ffmpeg([first_window, *windows], path)
        assert list(process.run(range, 3)) == [0, 1, 2]


def test_unresponsive_decoder_process_times_out():
    with closing(DecoderProcess(timeout=0.3)) as process, pytest.raises(DecoderError, match="timed out"):
        list(process.run(time.sleep, 600))
