"""The `FrameSource` protocol, and the fallback from PyAV, which is faster, to ffmpeg, which reads every clip."""

from collections.abc import Collection, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from phmr.features.extractor_protocol import ClipJob
from phmr.features.video.decoder_process import DecoderError, DecoderProcess
from phmr.features.video.ffmpeg_source import FFmpegSource
from phmr.features.video.probe import Probe
from phmr.features.video.pyav_source import PyAVSource


class FrameSource(Protocol):
    """A decoder for one clip. It raises `VideoError` if the clip is unusable, or `DecoderError` if it can't tell."""

    def read_probe(self) -> Probe:
        """Read the clip's metadata."""
        ...

    def read_windows(
        self, start_window: int, slots: Collection[int], thread_count: int
    ) -> Generator[tuple[float, dict[int, np.ndarray]]]:
        """Yield, per window from `start_window` on, the clip's duration and the (H, W, 3) RGB frames of `slots`."""
        ...

    def read_gray_frames(self, probe: Probe, start: float, duration: float, rate: int, side: int) -> np.ndarray:
        """Return (T, `side`, `side`) uint8 frames, `rate` per second, for `duration` seconds from `start`."""
        ...


@dataclass(frozen=True)
class FallbackSource:
    """A `FrameSource` that reads from `primary`, and from `fallback` after a `DecoderError`. Other errors propagate."""

    primary: FrameSource
    fallback: FrameSource

    def read_probe(self) -> Probe:
        """Read the clip's metadata."""
        with suppress(DecoderError):
            return self.primary.read_probe()
        return self.fallback.read_probe()

    def read_windows(
        self, start_window: int, slots: Collection[int], thread_count: int
    ) -> Generator[tuple[float, dict[int, np.ndarray]]]:
        """Yield the windows from `start_window` on. `fallback` resumes at the window where `primary` failed."""
        next_window = start_window
        with suppress(DecoderError), closing(self.primary.read_windows(start_window, slots, thread_count)) as windows:
            for window in windows:
                yield window
                next_window += 1
            return
        yield from self.fallback.read_windows(next_window, slots, thread_count)

    def read_gray_frames(self, probe: Probe, start: float, duration: float, rate: int, side: int) -> np.ndarray:
        """Return grayscale frames, as `FrameSource.read_gray_frames` specifies."""
        with suppress(DecoderError):
            return self.primary.read_gray_frames(probe, start, duration, rate, side)
        return self.fallback.read_gray_frames(probe, start, duration, rate, side)


def create_frame_source(path: Path, frame_rate: float, process: DecoderProcess) -> FrameSource:
    """Create the fastest source for the clip at `path`. PyAV runs in `process`; only ffmpeg declares a clip corrupt."""
    ffmpeg_source = FFmpegSource(path, frame_rate)
    if not path.is_file():
        return ffmpeg_source
    return FallbackSource(primary=PyAVSource(path, process), fallback=ffmpeg_source)


def read_windows(
    job: ClipJob, start_window: int, slots: Collection[int], thread_count: int, process: DecoderProcess
) -> Generator[tuple[float, dict[int, np.ndarray]]]:
    """Yield the windows of the clip of `job` from its fastest source. See `FrameSource.read_windows`."""
    source = create_frame_source(job.path, job.frame_rate, process)
    yield from source.read_windows(start_window, slots, thread_count)
