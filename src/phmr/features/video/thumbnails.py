"""Grayscale 8x8 thumbnails from the middle of a clip, for near-duplicate detection."""

import numpy as np

from phmr.features.video.frame_source import FrameSource
from phmr.features.video.probe import THUMBNAIL_RATE, Probe

_THUMBNAIL_SIDE = 8
# The middle is least likely to be trimmed, or to be a title sequence that all episodes share.
_EXCERPT_SECONDS = 24


def decode_thumbnails(source: FrameSource, probe: Probe) -> np.ndarray:
    """Return (T, 64) uint16 thumbnails from 0 to 2,040, `THUMBNAIL_RATE` per second, of the decodable frames."""
    start = max(probe.duration - _EXCERPT_SECONDS, 0) / 2
    duration = min(probe.duration, _EXCERPT_SECONDS)
    # Sum pooling over 2 frames and 2x2 pixels reduces the effects of rounding and of the sampling phase.
    frames = source.read_gray_frames(probe, start, duration, rate=2 * THUMBNAIL_RATE, side=2 * _THUMBNAIL_SIDE)
    even_frame_count = len(frames) // 2 * 2
    blocks = frames[:even_frame_count].reshape(-1, 2, _THUMBNAIL_SIDE, 2, _THUMBNAIL_SIDE, 2)
    return blocks.sum((1, 3, 5), dtype=np.uint16).reshape(-1, _THUMBNAIL_SIDE**2)
