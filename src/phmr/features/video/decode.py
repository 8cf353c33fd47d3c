"""Decodes a clip with ffmpeg in one streaming pass, and samples its frames into windows of 32."""

import tempfile
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import ffmpeg
import numpy as np

from phmr.features.video.corruption import MAX_TOLERATED_LOSS
from phmr.features.video.ffmpeg_pipe import iter_piped_frames
from phmr.features.video.hdr import apply_tone_mapping
from phmr.features.video.images import IMAGE_ERRORS, read_image
from phmr.features.video.probe import SAFE_INPUT_OPTIONS, FrameDirectory, Probe, VideoError, VideoStream, to_ffmpeg_url
from phmr.features.video.timeline import SECOND, SLOT_DURATION, SLOTS_PER_WINDOW, Timeline
from phmr.store.recipe import count_windows

# The decoder version, stored with features. Increment it when the frames of some clips change, and make
# `phmr.features.migrations` detect those clips.
DECODER = 1


class Frame[Pixels](NamedTuple):
    """`pixels`, displayed from `time` in microseconds. With `starts_segment`, the screen is black just before it."""

    time: int
    pixels: Pixels
    starts_segment: bool


def decode_windows(
    path: Path, probe: Probe, frame_rate: float, start_window: int = 0, thread_count: int = 1
) -> Generator[list[np.ndarray]]:
    """Yield each window from `start_window` on, as 32 (H, W, 3) RGB frames. Repeated frames share one array."""
    black_frame = np.zeros((probe.height, probe.width, 3), np.uint8)
    frames = decode_frames(path, probe, frame_rate, thread_count)
    return sample_windows(frames, black_frame, probe.duration, start_window)


def sample_windows[Pixels](
    frames: Generator[Frame[Pixels]], black_frame: Pixels, duration: float, start_window: int
) -> Generator[list[Pixels]]:
    """Sample `frames` into the windows of a clip of `duration` seconds, and yield those from `start_window` on.

    A window has 32 equal slots. Each takes the first frame that starts in it, or else repeats the nearest earlier frame
    of the same window. A window in which no frame starts holds what a player displays: the previous frame, or
    `black_frame` before the video begins. It never holds a frame of a later window.
    """
    window_count = count_windows(duration)
    window_index = 0
    slots: list[Pixels | None] = [None] * SLOTS_PER_WINDOW
    displayed_pixels = black_frame
    with closing(frames):
        for frame in frames:
            frame_window, slot = divmod(frame.time // SLOT_DURATION, SLOTS_PER_WINDOW)
            if frame.starts_segment:
                displayed_pixels = black_frame
            while window_index < min(frame_window, window_count - 1):
                if window_index >= start_window:
                    yield _fill_empty_slots(slots, displayed_pixels)
                slots = [None] * SLOTS_PER_WINDOW
                window_index += 1
            if frame_window == window_index and slots[slot] is None:
                slots[slot] = frame.pixels
            displayed_pixels = frame.pixels
    for remaining_index in range(window_index, window_count):
        if remaining_index >= start_window:
            yield _fill_empty_slots(slots, displayed_pixels)
        slots = [None] * SLOTS_PER_WINDOW


def _fill_empty_slots[Pixels](slots: list[Pixels | None], default: Pixels) -> list[Pixels]:
    """Forward-fill `slots`. Leading empty slots take the first frame, or `default` if all are empty."""
    current = next((pixels for pixels in slots if pixels is not None), default)
    filled: list[Pixels] = []
    for pixels in slots:
        if pixels is not None:
            current = pixels
        filled.append(current)
    return filled


def decode_frames(path: Path, probe: Probe, frame_rate: float, thread_count: int = 1) -> Generator[Frame[np.ndarray]]:
    """Yield a clip's frames, at least the first of each slot. Raise `VideoError` if some can't be decoded."""
    if isinstance(probe.source, VideoStream):
        return _decode_stream(path, probe, probe.source, thread_count)
    if probe.source.codec:
        return _decode_uniform_images(probe, probe.source, frame_rate, thread_count)
    return _decode_mixed_images(probe, probe.source, frame_rate)


def _select_first_frame_per_slot(graph: Any) -> Any:
    """Add a filter to `graph` that drops the frames that no slot samples, so that they aren't scaled."""
    return graph.filter("select", f"isnan(prev_pts)+gt(floor(pts/{SLOT_DURATION}),floor(prev_pts/{SLOT_DURATION}))")


def _decode_stream(path: Path, probe: Probe, stream: VideoStream, thread_count: int) -> Generator[Frame[np.ndarray]]:
    timeline = stream.timeline
    first_segment = timeline.segments[0]
    input_options = SAFE_INPUT_OPTIONS | stream.input_options
    input_node: Any = ffmpeg.input(to_ffmpeg_url(path), **input_options, reinit_filter=0, threads=thread_count)
    graph = input_node[str(stream.index)].filter("settb", "AVTB")

    pts_expression = "PTS"
    if not timeline.has_pts and first_segment.starts_on_keyframe:
        # Without pts, as in AVI, frames get the timestamps of later packets, so only their differences are correct.
        pts_expression = f"PTS-STARTPTS+({first_segment.start})"
    graph = graph.filter("setpts", f"{pts_expression}+({first_segment.offset})")
    if len(timeline.segments) == 1:
        graph = _select_first_frame_per_slot(graph)

    scale_options = {}
    if stream.is_bt2020:
        scale_options["in_color_matrix"] = "bt2020"
    if stream.hdr_transfer:
        scale_options["flags"] = "bicubic+accurate_rnd+full_chroma_int"
    graph = graph.filter("scale", probe.width, probe.height, **scale_options)

    piped_frames = iter_piped_frames(
        graph, probe.width, probe.height, thread_count, is_16_bit=bool(stream.hdr_transfer)
    )
    with closing(assign_presentation_times(timeline, piped_frames)) as frames:
        for time, pixels, starts_segment in frames:
            if stream.hdr_transfer:
                pixels = apply_tone_mapping(pixels, stream.hdr_transfer, stream.is_bt2020)
            yield Frame(time, pixels, starts_segment)


def assign_presentation_times[Pixels](
    timeline: Timeline, frames: Generator[tuple[int, Pixels]]
) -> Generator[Frame[Pixels]]:
    """Map `frames` onto `timeline`, and raise `VideoError` if expected frames are missing.

    Each item of `frames` is (stream timestamp + offset of the first segment, pixels).
    """
    first_segment = timeline.segments[0]
    previous_index = 0
    previous_timestamp = first_segment.start
    latest_time = None
    with closing(frames):
        for offset_timestamp, pixels in frames:
            timestamp = offset_timestamp - first_segment.offset
            segment_index = timeline.find_segment(timestamp, previous_timestamp, previous_index)
            segment = timeline.segments[segment_index]
            starts_segment = latest_time is None or segment_index != previous_index
            time = timestamp + segment.offset
            gap_end = time
            if starts_segment and not segment.starts_on_keyframe:
                # No player can decode the packets before a recording's first keyframe, so they don't count as lost.
                gap_end = segment.start + segment.offset
            _validate_gap(timeline, latest_time or 0, gap_end)
            previous_index = segment_index
            previous_timestamp = timestamp
            latest_time = time if latest_time is None else max(latest_time, time)
            yield Frame(time, pixels, starts_segment)
    if latest_time is None:
        raise VideoError("corrupt: no frame can be decoded")
    _validate_gap(timeline, latest_time, timeline.end)


def _validate_gap(timeline: Timeline, start: int, end: int) -> None:
    """Raise `VideoError` if `timeline` expects a frame well inside (`start`, `end`), where none was decoded."""
    margin = MAX_TOLERATED_LOSS // 2
    expected_time = timeline.get_next_frame_time(start + margin)
    if expected_time is not None and expected_time < end - margin:
        raise VideoError(f"corrupt: no frame from {start / SECOND:.1f} s to {end / SECOND:.1f} s can be decoded")


def _decode_uniform_images(
    probe: Probe, directory: FrameDirectory, frame_rate: float, thread_count: int
) -> Generator[Frame[np.ndarray]]:
    """Decode images of one codec with ffmpeg, through numbered symlinks, so that their file names don't matter."""
    time = None
    with tempfile.TemporaryDirectory() as link_directory:
        for index, file in enumerate(directory.frames):
            Path(link_directory, str(index)).symlink_to(file.absolute())
        pattern = to_ffmpeg_url(Path(link_directory)).replace("%", "%%") + "/%d"
        input_options = {"f": "image2", "codec:v": directory.codec, "framerate": 1, "protocol_whitelist": "file"}
        input_node: Any = ffmpeg.input(pattern, **input_options, reinit_filter=0, threads=thread_count)
        graph = input_node["0"].filter("settb", "AVTB").filter("setpts", f"round(N*{SECOND}/{frame_rate})")
        graph = _select_first_frame_per_slot(graph).filter("scale", probe.width, probe.height)
        with closing(iter_piped_frames(graph, probe.width, probe.height, thread_count)) as frames:
            for time, pixels in frames:
                yield Frame(time, pixels, starts_segment=time == 0)
    expected_last_time = round((len(directory.frames) - 1) * SECOND / frame_rate)
    if time is None or time // SLOT_DURATION < expected_last_time // SLOT_DURATION:
        raise VideoError(f"corrupt: some of the {len(directory.frames)} frame files can't be decoded")


def _decode_mixed_images(probe: Probe, directory: FrameDirectory, frame_rate: float) -> Generator[Frame[np.ndarray]]:
    """Decode images with Pillow. ffmpeg can't switch codecs within a stream, and its versions differ on EXIF."""
    for index, file in enumerate(directory.frames):
        try:
            pixels = read_image(file, probe.width, probe.height)
        except IMAGE_ERRORS:
            raise VideoError(f"corrupt: {file.name} can't be decoded") from None
        yield Frame(round(index * SECOND / frame_rate), pixels, starts_segment=index == 0)
