"""A clip with missing video data raises `VideoError`, so it is never stored as complete."""

import random
import re
import subprocess
import sys

import pytest

from phmr.features.video.decode import decode_windows
from phmr.features.video.probe import VideoError, probe_video

from fixtures import make_video, run_ffmpeg

PROBE_AND_PRINT_STATUS = """
from pathlib import Path
from phmr.features.video.probe import probe_video
probe_video(Path(input()), 3)
print(Path("/proc/self/status").read_text())
"""


@pytest.fixture(scope="module")
def video_bytes(tmp_path_factory):
    """The content of a 60 s video, by container suffix."""
    directory = tmp_path_factory.mktemp("videos")
    make_video(directory / "a.ts", 60, "64x48", options=("-c:v", "libx264", "-preset", "veryfast", "-g", 20))
    outputs = []
    for suffix in ("mp4", "mkv", "flv", "avi"):
        outputs += ["-c", "copy", directory / f"a.{suffix}"]
    run_ffmpeg("-i", directory / "a.ts", *outputs, "-c:v", "mpeg2video", directory / "a.vob")
    return {path.suffix[1:]: path.read_bytes() for path in directory.iterdir()}


def count_decoded_windows(path, data):
    path.write_bytes(data)
    return sum(1 for _ in decode_windows(path, probe_video(path, 3), 3))


def measure_probe_peak_bytes(path):
    status = subprocess.check_output([sys.executable, "-c", PROBE_AND_PRINT_STATUS], input=bytes(path))
    return 1024 * int(re.search(rb"VmHWM:\s*(\d+)", status)[1])


@pytest.mark.parametrize("suffix", ["ts", "vob", "mp4", "mkv", "flv", "avi"])
@pytest.mark.parametrize("make_filler", [bytes, random.Random(0).randbytes], ids=["zeros", "noise"])
def test_overwritten_middle_is_rejected(video_bytes, tmp_path, suffix, make_filler):
    data = video_bytes[suffix]
    third = len(data) // 3
    with pytest.raises(VideoError, match="corrupt"):
        count_decoded_windows(tmp_path / f"a.{suffix}", data[:third] + make_filler(third) + data[2 * third :])


@pytest.mark.parametrize("suffix", ["ts", "vob", "mkv"])
def test_zero_filled_end_is_rejected(video_bytes, tmp_path, suffix):
    data = video_bytes[suffix]
    with pytest.raises(VideoError, match=r"corrupt|truncated"):
        count_decoded_windows(tmp_path / f"a.{suffix}", data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("seconds", [3, 21])
def test_dropped_transport_packets_are_not_treated_as_a_discontinuity(video_bytes, tmp_path, seconds):
    data = video_bytes["ts"]
    frame_offsets = [offset for offset in range(0, len(data), 188) if data[offset + 1 : offset + 3] == b"\x41\x00"]
    gap_start = frame_offsets[102]
    # The continuity counter has 4 bits, so it can't reveal the loss of a multiple of 16 packets.
    start_counter = data[gap_start + 3] & 15
    gap_end = next(offset for offset in frame_offsets[102 + 10 * seconds :] if data[offset + 3] & 15 != start_counter)
    with pytest.raises(VideoError, match=rf"corrupt: {seconds}\.\d s of video are missing"):
        count_decoded_windows(tmp_path / "a.ts", data[:gap_start] + data[gap_end:])


def test_recording_cut_at_a_packet_boundary_is_a_shorter_clip(video_bytes, tmp_path):
    data = video_bytes["ts"]
    assert 15 < count_decoded_windows(tmp_path / "a.ts", data[: len(data) // 376 * 188]) < 25


def test_single_flipped_bit_is_tolerated(video_bytes, tmp_path):
    data = bytearray(video_bytes["mp4"])
    data[len(data) // 2] ^= 4
    assert count_decoded_windows(tmp_path / "a.mp4", data) == 40


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_corruption_check_does_not_keep_the_file_in_memory(tmp_path, suffix):
    high_bit_rate = ("-vf", "noise=alls=40:allf=t", "-c:v", "libx264", "-preset", "ultrafast", "-qp", 10)
    short_video = make_video(tmp_path / "short.mp4", 2, "320x180", options=high_bit_rate)
    long_video = tmp_path / f"long.{suffix}"
    run_ffmpeg("-stream_loop", (150 << 20) // short_video.stat().st_size, "-i", short_video, "-c", "copy", long_video)
    extra_bytes = measure_probe_peak_bytes(long_video) - measure_probe_peak_bytes(short_video)
    assert extra_bytes < long_video.stat().st_size / 3
