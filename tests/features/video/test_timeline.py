"""Decoded frames follow the presentation timeline, whatever the container's timestamps."""

import pytest

from phmr.features.video.decode import decode_windows
from phmr.features.video.probe import probe_video

from fixtures import get_frame_passthrough_options, run_ffmpeg

FRAME_RATE = 10


def make_clock_video(
    path, seconds=4.5, *options, first_time=0, video_delay=0, audio_seconds=None, codec="libx264", select="1"
):
    """Write a video whose gray level encodes the time, from `first_time`. It starts `video_delay` s into the file."""
    source = f"color=size=64x48:rate={FRAME_RATE}:duration={seconds}"
    graph = f"{source},geq=lum=30+10*(T+{first_time}):cb=128:cr=128,select='{select}'"
    inputs = ["-itsoffset", video_delay, "-f", "lavfi", "-i", graph]
    if audio_seconds:
        inputs += ["-f", "lavfi", "-i", f"sine=duration={audio_seconds}"]
    run_ffmpeg(*inputs, *get_frame_passthrough_options(), "-c:v", codec, "-q:v", 1, *options, path)
    return path


def decode_clock_times(path):
    """Return the time that each window's middle frame encodes, or None for a black frame."""
    levels = [window[16].mean() for window in decode_windows(path, probe_video(path, 3), 3)]
    return [(level * 219 / 255 - 14) / 10 if level > 5 else None for level in levels]


def get_window_midpoints(window_count, black_windows=()):
    midpoints = [None if index in black_windows else 1.5 * index + 0.75 for index in range(window_count)]
    return pytest.approx(midpoints, abs=0.3)


def concatenate_files(path, *input_paths):
    path.write_bytes(b"".join(input_path.read_bytes() for input_path in input_paths))
    return path


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "ts"])
def test_delayed_video_stream_is_preceded_by_black_windows(tmp_path, suffix):
    path = make_clock_video(tmp_path / f"a.{suffix}", 6, first_time=3, video_delay=3, audio_seconds=9)
    assert decode_clock_times(path) == get_window_midpoints(6, black_windows=(0, 1))


def test_video_stream_beyond_the_default_probe_duration_is_detected(tmp_path):
    path = make_clock_video(tmp_path / "a.ts", 3, first_time=12, video_delay=12, audio_seconds=15)
    assert decode_clock_times(path) == get_window_midpoints(10, black_windows=range(8))


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "ts"])
def test_container_start_time_maps_to_zero(tmp_path, suffix):
    path = make_clock_video(tmp_path / f"a.{suffix}", 4.5, "-output_ts_offset", 17)
    assert decode_clock_times(path) == get_window_midpoints(3)


def test_audio_encoder_delay_does_not_shift_frames(tmp_path):
    without_audio = make_clock_video(tmp_path / "a.ts")
    with_audio = make_clock_video(tmp_path / "b.ts", audio_seconds=4.5)
    assert decode_clock_times(with_audio) == decode_clock_times(without_audio)


@pytest.mark.parametrize(
    ("suffix", "codec", "offsets"),
    [
        ("ts", "libx264", (0, 0)),
        ("ts", "libx264", (0, 600)),
        ("ts", "libx264", (600, 0)),
        ("vob", "mpeg2video", (0, 0)),
        ("mkv", "libx264", (0, 0)),
    ],
)
def test_timestamp_discontinuities_leave_no_gap(tmp_path, suffix, codec, offsets):
    segment_paths = [tmp_path / f"{index}.{suffix}" for index in range(len(offsets))]
    for index, (path, offset) in enumerate(zip(segment_paths, offsets)):
        make_clock_video(path, 4.5, "-output_ts_offset", offset, first_time=4.5 * index, audio_seconds=4.5, codec=codec)
    assert decode_clock_times(concatenate_files(tmp_path / f"a.{suffix}", *segment_paths)) == get_window_midpoints(6)


def test_timestamp_wraparound_leaves_no_gap(tmp_path):
    path = make_clock_video(tmp_path / "a.ts", 6, "-output_ts_offset", 2**33 / 90_000 - 4)
    assert decode_clock_times(path) == get_window_midpoints(4)


def test_audio_only_interval_at_a_discontinuity_keeps_its_duration(tmp_path):
    first = make_clock_video(tmp_path / "1.ts", 3, audio_seconds=4.5)
    second = make_clock_video(tmp_path / "2.ts", 2.5, first_time=6.1, video_delay=1.6, audio_seconds=4.1)
    path = concatenate_files(tmp_path / "a.ts", first, second)
    assert decode_clock_times(path) == get_window_midpoints(6, black_windows=(2, 3))


def test_recording_is_black_before_its_first_keyframe(tmp_path):
    data = make_clock_video(tmp_path / "complete.ts", 9, "-g", 40, "-bf", 0, "-sc_threshold", 0).read_bytes()
    # Each frame starts with a transport packet of the video PID that has the payload start flag.
    frame_offsets = [offset for offset in range(0, len(data), 188) if data[offset + 1 : offset + 3] == b"\x41\x00"]
    (tmp_path / "a.ts").write_bytes(data[frame_offsets[2 * FRAME_RATE] :])
    assert decode_clock_times(tmp_path / "a.ts") == pytest.approx([None, 4.25, 5.75, 7.25, 8.75], abs=0.3)


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "ts"])
def test_long_freeze_frame_is_neither_corruption_nor_a_discontinuity(tmp_path, suffix):
    path = make_clock_video(tmp_path / f"a.{suffix}", 15, audio_seconds=15, select="lt(t,1.45)+gt(t,13.45)")
    assert decode_clock_times(path) == pytest.approx([0.75, *[1.4] * 8, 14.25], abs=0.3)
