"""The `FrameSource` that uses PyAV. It avoids starting ffprobe and ffmpeg, and scales only the sampled frames.

It supports unrotated SDR MP4 and Matroska files up to 4K, with one continuous video stream, for which libav logs no
warning. Any other file raises `DecoderError`.
"""

from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import av
import av.logging
import numpy as np
from av.error import FFmpegError
from av.video.reformatter import VideoReformatter

from phmr.features.video.container import ContainerInfo, RawPacket, StreamInfo, convert_packets
from phmr.features.video.decode import Frame, assign_presentation_times, sample_windows
from phmr.features.video.decoder_process import DecoderError, DecoderProcess
from phmr.features.video.probe import SAFE_INPUT_OPTIONS, Probe, VideoError, VideoStream, build_probe, to_ffmpeg_url
from phmr.features.video.timeline import SECOND, Timeline

_SUPPORTED_CONTAINERS = ("mov", "matroska")
_SUPPORTED_CODECS = ("h264", "hevc", "mpeg4", "vp9")
_SUPPORTED_PIXEL_FORMATS = ("yuv420p", "yuvj420p")
# AVCOL_TRC_SMPTE2084 and AVCOL_TRC_ARIB_STD_B67.
_HDR_TRANSFER_IDS = (16, 18)
# AVCHROMA_LOC_CENTER, which ffmpeg assumes before version 7.1. With it, both sources give identical pixels.
_CHROMA_LOCATION_CENTER = 2
# A window's frames are buffered at full size until the sampled ones are known. At 4K that takes 0.4 GB.
_MAX_FRAME_PIXELS = 4096 * 2176
# Errors that a file can cause. PyAV raises `UnicodeError` for tags that aren't UTF-8. Any other exception is a bug.
_INPUT_ERRORS = (FFmpegError, VideoError, OSError, MemoryError, UnicodeError)


@dataclass(frozen=True)
class PyAVSource:
    """A `FrameSource` for the video file at `path`, which runs PyAV in `process`."""

    path: Path
    process: DecoderProcess

    def read_probe(self) -> Probe:
        """Read the metadata. No frame is decoded, so a rotated video's width and height may be swapped."""
        [probe] = self.process.run(_yield_probe, self.path)
        return probe

    def read_windows(
        self, start_window: int, slots: Collection[int], thread_count: int
    ) -> Generator[tuple[float, dict[int, np.ndarray]]]:
        """Yield, per window from `start_window` on, the clip's duration and the frames of `slots`."""
        return self.process.run(_decode_windows, self.path, start_window, slots, thread_count)

    def read_gray_frames(self, probe: Probe, start: float, duration: float, rate: int, side: int) -> np.ndarray:
        """Return (T, `side`, `side`) uint8 frames. `probe` may come from another source, so it is read again."""
        [frames] = self.process.run(_yield_gray_frames, self.path, start, rate, round(duration * rate), side)
        return frames


class _OpenVideo(NamedTuple):
    """An open PyAV container. libav appends (level, component, message) to `log_records` while it is read."""

    container: Any
    probe: Probe
    timeline: Timeline
    log_records: list[Any]


def _require_support(condition: object, reason: str) -> None:
    if not condition:
        raise DecoderError(f"unsupported by the PyAV source: {reason}")


@contextmanager
def _open_video(path: Path) -> Iterator[_OpenVideo]:
    """Open and probe `path`. Convert `_INPUT_ERRORS`, including those of the `with` body, to `DecoderError`."""
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    try:
        with (
            av.logging.Capture(local=False) as log_records,
            av.open(to_ffmpeg_url(path), options=SAFE_INPUT_OPTIONS) as container,
        ):
            # Audio is needed only for discontinuous timelines, which are rejected below.
            probe = build_probe(path, _read_container_info(container), input_options={}, read_audio_packets=list)
            assert isinstance(probe.source, VideoStream)
            timeline = probe.source.timeline
            _require_support(not log_records, "libav logged a warning")
            _require_support(timeline.is_simple, "timestamps are offset or discontinuous")
            _require_support(timeline.segments[0].starts_on_keyframe, "the first frame is not a keyframe")
            yield _OpenVideo(container, probe, timeline, log_records)
    except _INPUT_ERRORS as error:
        raise DecoderError(repr(error)) from error


def _read_container_info(container: Any) -> ContainerInfo:
    """Demux the only video stream of `container`, and return the metadata."""
    _require_support(container.format.name.startswith(_SUPPORTED_CONTAINERS), f"container {container.format.name}")
    _require_support(len(container.streams.video) == 1, f"{len(container.streams.video)} video streams")
    stream = container.streams.video[0]
    codec = stream.codec_context
    _require_support(codec and stream.time_base, "no decoder or no time base")
    _require_support(codec.name in _SUPPORTED_CODECS, f"codec {codec.name}")
    _require_support(codec.format and codec.pix_fmt in _SUPPORTED_PIXEL_FORMATS, "pixel format is not 8-bit 4:2:0")
    _require_support(codec.color_trc not in _HDR_TRANSFER_IDS, "HDR")
    _require_support(codec.width * codec.height <= _MAX_FRAME_PIXELS, f"frame size {codec.width}x{codec.height}")
    aspect_ratio = stream.sample_aspect_ratio or 1
    time_base = (stream.time_base.numerator, stream.time_base.denominator)
    raw_packets = [_to_raw_packet(packet) for packet in container.demux(stream) if packet.size]
    _require_support(len(raw_packets) > 1, "fewer than 2 packets")
    _require_support(all(packet.pts is not None for packet in raw_packets), "a packet has no pts")
    stream_info = StreamInfo(
        index=stream.index,
        codec=codec.name,
        time_base=time_base,
        width=codec.width,
        height=codec.height,
        pixel_format=codec.pix_fmt,
        sample_aspect_ratio=(aspect_ratio.numerator, aspect_ratio.denominator),
        declared_frame_count=stream.frames,
        declared_seconds=float((stream.duration or 0) * stream.time_base),
        packets=convert_packets(raw_packets, time_base),
        demuxed_packet_count=len(raw_packets),
    )
    return ContainerInfo(
        format_name=container.format.name,
        stream_count=len(container.streams),
        start_time=container.start_time,
        streams=[stream_info],
    )


def _to_raw_packet(packet: Any) -> RawPacket:
    return RawPacket(
        stream_index=packet.stream_index,
        pts=packet.pts,
        dts=packet.dts,
        duration=packet.duration or 0,
        byte_offset=-1 if packet.pos is None else packet.pos,
        size=packet.size,
        is_keyframe=packet.is_keyframe,
        is_discarded=packet.is_discard,
    )


def _yield_probe(path: Path) -> Generator[Probe]:
    """Yield the probe of `path` once: `DecoderProcess` runs only generators."""
    with _open_video(path) as video:
        yield video.probe


def _decode_windows(
    path: Path, start_window: int, slots: Collection[int], thread_count: int
) -> Generator[tuple[float, dict[int, np.ndarray]]]:
    with _open_video(path) as video:
        probe = video.probe
        video.container.seek(-3600 * SECOND)  # Rewind after probing. Timestamps may start below 0.
        codec = video.container.streams.video[0].codec_context
        codec.thread_type = "AUTO"
        codec.thread_count = thread_count
        reformatter = VideoReformatter()
        black_frame = np.zeros((probe.height, probe.width, 3), np.uint8)
        frames: Generator[Frame[Any]] = assign_presentation_times(video.timeline, _decode_timed_frames(video))
        for window in sample_windows(frames, None, probe.duration, start_window):
            pixels_by_frame = {
                frame: _scale_to_rgb(reformatter, frame, probe.width, probe.height) if frame else black_frame
                for frame in {window[slot] for slot in slots}
            }
            pixels_by_slot = {slot: pixels_by_frame[window[slot]] for slot in slots}
            del window, pixels_by_frame  # Release the full-size frames before the next window is decoded.
            # swscaler warns about every full-range video, which is harmless.
            has_warning = any(component != "swscaler" for _, component, _ in video.log_records)
            _require_support(not has_warning, "libav logged a warning")
            yield probe.duration, pixels_by_slot


def _yield_gray_frames(path: Path, start: float, rate: int, frame_count: int, side: int) -> Generator[np.ndarray]:
    """Yield once a (`frame_count`, `side`, `side`) array of the frames displayed from `start` on, `rate` a second."""
    gray_frames: list[np.ndarray] = []
    with _open_video(path) as video:
        video.container.streams.video[0].codec_context.options = {"skip_loop_filter": "all"}
        video.container.seek(round(start * SECOND) - video.timeline.segments[0].offset)
        reformatter = VideoReformatter()
        end_sentinel = (round(video.probe.duration * SECOND), av.VideoFrame())
        for (_, frame), (next_time, _) in pairwise(chain(_decode_timed_frames(video), [end_sentinel])):
            samples_before_next = min(round((next_time / SECOND - start) * rate), frame_count)
            repeat_count = samples_before_next - len(gray_frames)
            if repeat_count > 0:
                scaled = reformatter.reformat(frame, side, side, "gray", interpolation="AREA", threads=1)
                gray_frames += [scaled.to_ndarray()] * repeat_count
            if len(gray_frames) == frame_count:
                break
    yield np.array(gray_frames, np.uint8).reshape(-1, side, side)


def _scale_to_rgb(reformatter: VideoReformatter, frame: Any, width: int, height: int) -> np.ndarray:
    frame.chroma_location = _CHROMA_LOCATION_CENTER
    scaled = reformatter.reformat(frame, width, height, "rgb24", interpolation="BICUBIC", threads=1)
    return np.ascontiguousarray(scaled.to_ndarray())


def _decode_timed_frames(video: _OpenVideo) -> Generator[tuple[int, av.VideoFrame]]:
    """Yield each frame of `video` with its presentation time in microseconds."""
    stream = video.container.streams.video[0]
    offset = video.timeline.segments[0].offset
    expected_format = (stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt)
    frames: Iterator[Any] = video.container.decode(stream)
    for frame in frames:
        _require_support((frame.width, frame.height, frame.format.name) == expected_format, "the frame format changes")
        _require_support(frame.pts is not None and not frame.is_corrupt, "a frame is corrupt or has no pts")
        _require_support(frame.color_trc not in _HDR_TRANSFER_IDS, "HDR")
        _require_support(not _is_possibly_rotated(frame), "a frame may be rotated")
        microseconds = frame.pts * stream.time_base * SECOND
        yield (2 * microseconds + 1) // 2 + offset, frame


def _is_possibly_rotated(frame: Any) -> bool:
    try:
        return "DISPLAYMATRIX" in frame.side_data
    except ValueError:  # PyAV can't list side data that includes a type missing from its enum.
        return True
