"""The `FrameSource` that runs ffprobe and ffmpeg. It reads every supported container, and frame directories."""

import subprocess
from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ffmpeg
import numpy as np

from phmr.core.processes import run_child_process
from phmr.features.video.decode import decode_windows
from phmr.features.video.images import IMAGE_ERRORS, read_thumbnail
from phmr.features.video.probe import (
    SAFE_INPUT_OPTIONS,
    STALL_SECONDS,
    FrameDirectory,
    Probe,
    VideoStream,
    probe_video,
    to_ffmpeg_url,
)


@dataclass(frozen=True)
class FFmpegSource:
    """A `FrameSource` for the clip at `path`. `frame_rate` applies only to a frame directory."""

    path: Path
    frame_rate: float

    def read_probe(self) -> Probe:
        """Read the clip's metadata."""
        return probe_video(self.path, self.frame_rate)

    def read_windows(
        self, start_window: int, slots: Collection[int], thread_count: int
    ) -> Generator[tuple[float, dict[int, np.ndarray]]]:
        """Yield, per window from `start_window` on, the clip's duration and the frames of `slots`."""
        probe = self.read_probe()
        with closing(decode_windows(self.path, probe, self.frame_rate, start_window, thread_count)) as windows:
            for window in windows:
                yield probe.duration, {slot: window[slot] for slot in slots}

    def read_gray_frames(self, probe: Probe, start: float, duration: float, rate: int, side: int) -> np.ndarray:
        """Return (T, `side`, `side`) uint8 frames. T is smaller than requested, or 0, if decoding fails."""
        if isinstance(probe.source, VideoStream):
            return self._decode_gray_stream(probe.source, start, duration, rate, side)
        return self._read_gray_images(probe.source, start, duration, rate, side)

    def _decode_gray_stream(
        self, stream: VideoStream, start: float, duration: float, rate: int, side: int
    ) -> np.ndarray:
        # Seeking is impossible if timestamps restart. The frames before `start` are then decoded and dropped.
        can_seek = start > 0 and len(stream.timeline.segments) == 1
        dropped_seconds = 0 if can_seek else start
        input_options = SAFE_INPUT_OPTIONS | stream.input_options | ({"ss": start} if can_seek else {})
        input_node: Any = ffmpeg.input(
            to_ffmpeg_url(self.path), **input_options, skip_loop_filter="all", reinit_filter=0, threads=1
        )
        command = (
            input_node[str(stream.index)]
            .filter("fps", rate)
            .filter("trim", start=dropped_seconds, duration=duration)
            .filter("scale", side, side, flags="area")
            .filter("setpts", "PTS-STARTPTS")
            .output("pipe:", f="rawvideo", pix_fmt="gray", threads=1)
            .compile(["ffmpeg", "-nostdin", "-filter_complex_threads", "1"])
        )
        timeout = STALL_SECONDS + dropped_seconds
        try:
            data = run_child_process(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, timeout=timeout).stdout
        except subprocess.TimeoutExpired as error:
            data = error.stdout or b""
        frame_count = len(data) // side**2
        return np.frombuffer(data, np.uint8, frame_count * side**2).reshape(frame_count, side, side)

    def _read_gray_images(
        self, directory: FrameDirectory, start: float, duration: float, rate: int, side: int
    ) -> np.ndarray:
        times = start + np.arange(int(duration * rate)) / rate
        frame_indices = np.minimum(times * self.frame_rate + 1e-6, len(directory.frames) - 1).astype(int)
        unique_indices, inverse = np.unique(frame_indices, return_inverse=True)
        try:
            images = [read_thumbnail(directory.frames[index], side) for index in unique_indices]
        except IMAGE_ERRORS:
            return np.empty((0, side, side), np.uint8)
        return np.array(images, np.uint8).reshape(-1, side, side)[inverse]
