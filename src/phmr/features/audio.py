"""Decodes a video file's audio onto the same presentation timeline as its frames."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.error import FFmpegError, InvalidDataError
from av.stream import Disposition

from phmr.features.video.probe import SAFE_INPUT_OPTIONS, Probe, VideoError, VideoStream, to_ffmpeg_url
from phmr.features.video.timeline import MAX_BACKWARD_STEP, MAX_FORWARD_STEP, SECOND
from phmr.store.recipe import WINDOW, count_windows

SAMPLE_RATE = 16_000
# Chunks whose timestamps drift by less than this are contiguous. Containers round timestamps to a millisecond.
_MAX_DRIFT_SAMPLES = SAMPLE_RATE // 50


def decode_audio(path: Path, probe: Probe) -> np.ndarray:
    """Decode a clip's main audio track as mono int16, to the end of its last window. Missing audio is zero."""
    waveform = np.zeros(round(count_windows(probe.duration) * WINDOW * SAMPLE_RATE), np.int16)
    if not isinstance(probe.source, VideoStream):
        return waveform
    cursor = -len(waveform)  # Far from any chunk, so that the first chunk's timestamp sets it.
    try:
        for chunk_start, samples in _iter_resampled_chunks(path, probe.source):
            if abs(chunk_start - cursor) >= _MAX_DRIFT_SAMPLES:
                cursor = chunk_start
            start, end = np.clip([cursor, cursor + len(samples)], 0, len(waveform))
            if end > start:
                waveform[start:end] = samples[start - cursor : end - cursor]
            cursor += len(samples)
    except FFmpegError as error:
        raise VideoError(f"the audio track can't be decoded: {error.strerror}") from None
    return waveform


def _iter_resampled_chunks(path: Path, video: VideoStream) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index of the first sample on the presentation timeline, samples) for each chunk of audio."""
    segments = video.timeline.segments
    segment_index = 0
    previous_end = None
    resampler = None
    resampler_format = None
    with av.open(to_ffmpeg_url(path), options=SAFE_INPUT_OPTIONS | video.input_options) as container:
        for frame in _decode_main_track(container):
            timestamp = (previous_end or 0) if frame.time is None else round(frame.time * SECOND)
            # Audio timestamps have their discontinuities where the video's do.
            if previous_end is not None and not -MAX_BACKWARD_STEP <= timestamp - previous_end <= MAX_FORWARD_STEP:
                segment_index = min(segment_index + 1, len(segments) - 1)
            previous_end = timestamp + round(frame.samples / frame.sample_rate * SECOND)
            # A broadcast may change its channel layout mid-stream.
            frame_format = (frame.format.name, frame.layout.name, frame.sample_rate)
            if resampler is None or frame_format != resampler_format:
                resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
                resampler_format = frame_format
            first_sample = round((timestamp + segments[segment_index].offset) / SECOND * SAMPLE_RATE)
            for chunk in resampler.resample(frame):
                yield first_sample, chunk.to_ndarray()[0]


def _decode_main_track(container: Any) -> Iterator[av.AudioFrame]:
    """Yield the frames of the default audio track of `container`, or else of its first, if it has any."""
    tracks = container.streams.audio
    if not tracks:
        return
    main_track = next((track for track in tracks if track.disposition & Disposition.default), tracks[0])
    for packet in container.demux(main_track):
        with suppress(InvalidDataError):  # A player also renders a corrupt packet as silence.
            yield from packet.decode()
