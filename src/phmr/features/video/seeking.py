"""Extracts single small frames from arbitrary positions in a clip, for the report and for vision-language models."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import av
from av.error import FFmpegError
from PIL import Image

from phmr.features.video.images import IMAGE_ERRORS, read_image, read_image_header
from phmr.features.video.probe import (
    BROADCAST_FORMATS,
    SAFE_INPUT_OPTIONS,
    VideoError,
    VideoStream,
    list_frame_files,
    probe_video,
    to_ffmpeg_url,
)
from phmr.features.video.timeline import SECOND

Span = tuple[float, float]

_THUMBNAIL_HEIGHT = 128
# A broadcast container has no keyframe index, so a seek starts this much earlier.
_BROADCAST_PREROLL_SECONDS = 5


def seek_frames(
    path: Path, spans: Collection[Span], frame_rate: float, height: int = _THUMBNAIL_HEIGHT
) -> dict[Span, tuple[float, Image.Image]]:
    """Return, for each of `spans`, the presentation time and image of the first frame at or after its midpoint.

    A span is omitted unless a frame is known to start inside it, so no image comes from a masked span.
    """
    frames_by_span = {}
    with suppress(FFmpegError, VideoError, *IMAGE_ERRORS):
        frames = (
            _seek_in_directory(path, spans, frame_rate, height)
            if path.is_dir()
            else _seek_in_video(path, spans, height)
        )
        for span, time, image in frames:
            if span[0] <= time < span[1]:
                frames_by_span[span] = (time, image)
    return frames_by_span


def _seek_in_directory(
    directory: Path, spans: Collection[Span], frame_rate: float, height: int
) -> Iterator[tuple[Span, float, Image.Image]]:
    files = list_frame_files(directory)
    for span in spans:
        index = math.ceil(sum(span) / 2 * frame_rate)
        if index < len(files):
            header = read_image_header(files[index])
            width = round(height * header.width / header.height)
            pixels = read_image(files[index], width, height)
            yield span, index / frame_rate, Image.fromarray(pixels)


def _seek_in_video(path: Path, spans: Collection[Span], height: int) -> Iterator[tuple[Span, float, Image.Image]]:
    with av.open(to_ffmpeg_url(path), options=SAFE_INPUT_OPTIONS) as container:
        stream = container.streams.best("video")
        origin = (container.start_time or 0) / av.time_base
        preroll = 0
        if container.format.name in BROADCAST_FORMATS:
            # Only a full probe detects timestamp discontinuities, which make seeking impossible.
            probed_stream = probe_video(path, frame_rate=1).source
            assert isinstance(probed_stream, VideoStream)
            segments = probed_stream.timeline.segments
            if len(segments) != 1:
                return
            stream = container.streams[probed_stream.index]
            origin = -segments[0].offset / SECOND
            preroll = _BROADCAST_PREROLL_SECONDS
        if not isinstance(stream, av.VideoStream):
            return
        for span in sorted(spans):
            midpoint = origin + sum(span) / 2
            container.seek(round((midpoint - preroll) * av.time_base))
            for frame in container.decode(stream):
                if frame.time is not None and frame.time >= midpoint:
                    width = round(height * frame.width * (stream.sample_aspect_ratio or 1) / frame.height)
                    image = frame.to_image(width=width, height=height)
                    yield span, frame.time - origin, image.rotate(frame.rotation, expand=True)
                    break
