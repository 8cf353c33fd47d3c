"""Thumbnails for the question browser, from the last visible window before the masked span and the first after it."""

import base64
import io
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from phmr.experiments.attention_traces import AttentionTrace
from phmr.features.video.seeking import seek_frames

# Each thumbnail needs a seek, which can take most of a second in a long HD video.
_MAX_QUESTION_COUNT = 100
_JPEG_QUALITY = 70

# The start and end of a video window, in seconds.
type Window = tuple[float, float]


@dataclass(frozen=True)
class Thumbnail:
    """A frame as a data URL, with its timestamp in seconds."""

    time: float
    url: str


def extract_thumbnails(
    traces: Sequence[AttentionTrace], media: Mapping[str, Path], frame_rate: float
) -> dict[str, list[Thumbnail]]:
    """Extract thumbnails by question id, for the first `_MAX_QUESTION_COUNT` of `traces` that have visible video."""
    video_traces = [trace for trace in traces if trace.scene.windows and trace.scene.clip in media]
    requests_by_clip = defaultdict[str, list[tuple[str, Window]]](list)
    for trace in video_traces[:_MAX_QUESTION_COUNT]:
        for window in _select_adjacent_windows(trace):
            requests_by_clip[trace.scene.clip].append((trace.question.id, window))

    def decode_clip(clip: str) -> dict[Window, Thumbnail]:
        frames = seek_frames(media[clip], {window for _, window in requests_by_clip[clip]}, frame_rate)
        return {window: Thumbnail(time, _to_data_url(image)) for window, (time, image) in frames.items()}

    thumbnails = defaultdict[str, list[Thumbnail]](list)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for clip, clip_thumbnails in zip(requests_by_clip, pool.map(decode_clip, requests_by_clip)):
            for question_id, window in requests_by_clip[clip]:
                if window in clip_thumbnails:
                    thumbnails[question_id].append(clip_thumbnails[window])
    return thumbnails


def _select_adjacent_windows(trace: AttentionTrace) -> list[Window]:
    """Select the nearest visible window on each side of the masked span of `trace`."""
    windows = [tuple(trace.row_times["video"][row].tolist()) for row in trace.scene.windows]
    windows_before = [window for window in windows if window[0] < trace.scene.start]
    windows_after = windows[len(windows_before) :]
    return windows_before[-1:] + windows_after[:1]


def _to_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
