"""Window sampling, input validation, and the handling of the ffmpeg executable."""

import os
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

from phmr.core.errors import InputError
from phmr.features.video import ffmpeg_pipe
from phmr.features.video.decode import decode_windows
from phmr.features.video.probe import VideoError, probe_video, require_ffmpeg

from fixtures import get_frame_passthrough_options, make_video, run_ffmpeg


def decode_to_array(path, start_window=0):
    return np.array(list(decode_windows(path, probe_video(path, 3), 3, start_window)))


def make_counter_video(path, *options, frame_rate=10):
    """Write a 4 s video whose frame n has gray level 5 n."""
    graph = f"color=size=64x48:rate={frame_rate}:duration=4,format=gray,geq=lum=5*N"
    run_ffmpeg("-f", "lavfi", "-i", graph, *options, "-c:v", "ffv1", path)
    return path


def decode_frame_numbers(path, start_window=0):
    """Return the (window, slot) array of frame numbers of a counter video."""
    return np.round(decode_to_array(path, start_window)[:, :, 0, 0, 0] / 5).astype(int)


def list_unique_per_window(frame_numbers):
    return [sorted(set(window)) for window in frame_numbers]


def test_windows_sample_only_their_interval_and_the_last_is_padded(tmp_path):
    numbers = decode_frame_numbers(make_counter_video(tmp_path / "a.mkv"))
    assert list_unique_per_window(numbers) == [list(range(15)), list(range(15, 30)), list(range(30, 40))]
    assert numbers[0, 16] == 7
    assert (numbers[2, 20:] == 39).all()


def test_variable_frame_rate_is_sampled_by_time_also_when_resuming(tmp_path):
    path = make_counter_video(tmp_path / "a.mkv", "-vf", "select='lt(n,3)+gt(n,31)'", *get_frame_passthrough_options())
    numbers = decode_frame_numbers(path)
    assert list_unique_per_window(numbers) == [[0, 1, 2], [2], list(range(32, 40))]
    assert (decode_frame_numbers(path, start_window=2) == numbers[2:]).all()


def test_frame_directory_is_read_in_numeric_order(tmp_path):
    directory = tmp_path / "it's"
    directory.mkdir()
    video = make_counter_video(tmp_path / "a.mkv", frame_rate=3)
    run_ffmpeg("-i", video, "-q:v", 1, "-pix_fmt", "yuvj420p", directory / "%d.jpg")
    assert list_unique_per_window(decode_frame_numbers(directory)) == [[0, 1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11]]
    (directory / "5.jpg").unlink()
    with pytest.raises(VideoError, match=r"missing or repeated after 4\.jpg"):
        probe_video(directory, 3)


def test_single_frame_video_has_one_window(tmp_path):
    assert decode_to_array(make_video(tmp_path / "a.mp4", seconds=0.1)).shape == (1, 32, 224, 299, 3)


def test_rotation_metadata_is_applied(tmp_path):
    upright = make_video(tmp_path / "upright.mp4", seconds=1, size="120x160")
    run_ffmpeg("-i", upright, "-vf", "transpose=clock", "-c:v", "mpeg4", "-q:v", 2, tmp_path / "sideways.mp4")
    # Patch a 90 degree rotation into the track header, because ffmpeg's option for it differs between versions.
    data = bytearray((tmp_path / "sideways.mp4").read_bytes())
    matrix_offset = data.index(b"tkhd") + 44
    data[matrix_offset : matrix_offset + 20] = np.array([0, -1 << 16, 0, 1 << 16, 0], ">i4").tobytes()
    (tmp_path / "phone.mp4").write_bytes(data)
    assert np.abs(decode_to_array(tmp_path / "phone.mp4").astype(int) - decode_to_array(upright)).mean() < 6


def test_sample_aspect_ratio_is_applied(tmp_path):
    path = make_video(tmp_path / "a.mp4", size="120x120", options=("-vf", "setsar=2", "-c:v", "mpeg4"))
    probe = probe_video(path, 3)
    assert (probe.width, probe.height) == (448, 224)


@pytest.mark.parametrize("name", ["-dash.mp4", "a: b.mp4", "серия 1%d.mp4"])
def test_special_characters_in_file_names_are_supported(tmp_path, monkeypatch, name):
    path = make_video(tmp_path / name, seconds=1)
    monkeypatch.chdir(tmp_path)
    assert len(decode_to_array(path.relative_to(tmp_path))) == 1


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "vob"])
def test_truncated_file_is_rejected(tmp_path, suffix):
    faststart = ("-movflags", "faststart") if suffix == "mp4" else ()
    path = make_video(tmp_path / f"a.{suffix}", seconds=6, options=("-c:v", "mpeg4", *faststart))
    os.truncate(path, path.stat().st_size // 2 + 101)
    with pytest.raises(VideoError, match="truncated"):
        decode_to_array(path)


def test_missing_file_invalid_file_and_missing_ffmpeg_have_distinct_errors(tmp_path, monkeypatch):
    (tmp_path / "text.mp4").write_text("no video here")
    with pytest.raises(VideoError, match="no such file"):
        probe_video(tmp_path / "absent.mp4", 3)
    with pytest.raises(VideoError, match="not a video"):
        probe_video(tmp_path / "text.mp4", 3)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="apt install ffmpeg"):
        require_ffmpeg()


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile real.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nreal.ts\n#EXT-X-ENDLIST\n"],
)
def test_playlist_with_a_video_suffix_is_rejected(tmp_path, playlist):
    make_video(tmp_path / "real.ts")
    (tmp_path / "playlist.mp4").write_text(playlist)
    with pytest.raises(VideoError, match="not a video"):
        probe_video(tmp_path / "playlist.mp4", 3)


@pytest.mark.parametrize(("size", "message"), [("8200x1100", "is too large"), ("400x16", "exceeds the maximum aspect")])
def test_frame_size_beyond_the_limits_is_rejected(tmp_path, size, message):
    path = make_video(tmp_path / "a.mkv", 0.1, size, source="color", options=("-c:v", "ffv1"))
    with pytest.raises(VideoError, match=f"{size} {message}"):
        probe_video(path, 3)


def test_hanging_ffmpeg_times_out(tmp_path, monkeypatch):
    path = make_video(tmp_path / "a.mp4")
    probe = probe_video(path, 3)
    (tmp_path / "ffmpeg").write_text(f"#!/bin/sh\nexec {shutil.which('sleep')} 600\n")
    (tmp_path / "ffmpeg").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(ffmpeg_pipe, "STALL_SECONDS", 0.3)
    with pytest.raises(VideoError, match="ffmpeg timed out"):
        list(decode_windows(path, probe, 3))


@pytest.mark.parametrize(
    ("banner", "rejected_version"),
    [
        ("version 4.2.7-0ubuntu0.1 Copyright", "4.2"),
        ("version n3.4.11", "3.4"),
        ("version N-98000-gabcdef\nlibavformat    58. 45.100 / 58. 45.100", "4.3"),
        ("version 4.4.2-0ubuntu0.22.04.1", None),
        ("version 10.0", None),
        ("version 2025-01-01-git-abcdef\nlibavformat    61.  9.104 / 61.  9.104", None),
    ],
)
def test_ffmpeg_below_the_minimum_version_is_rejected(tmp_path, monkeypatch, banner, rejected_version):
    for name in ("ffmpeg", "ffprobe"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{name} {banner}'\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    message_pattern = rf"^ffmpeg {rejected_version} is too old: .*4\.4.*$"
    with pytest.raises(InputError, match=message_pattern) if rejected_version else nullcontext():
        require_ffmpeg()
