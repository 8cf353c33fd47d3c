"""Finds stored features that an older decoder version computed from wrong frames. All others remain valid."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from phmr.core.errors import InputError
from phmr.core.progress import map_clips_in_threads
from phmr.features.video.decode import DECODER, decode_frames
from phmr.features.video.probe import FrameDirectory, ToolError, VideoError, probe_video, require_ffmpeg
from phmr.features.video.timeline import SLOT_DURATION
from phmr.store.features import Catalog, Segment

# The check needs only timestamps, so frames are decoded at a minimal size.
_CHECK_FRAME_SIDE = 16

# Whether each (content key, frame rate) was misdecoded. A process may plan twice, but decodes each video once.
_check_results: dict[tuple[str, float], bool] = {}


def check_old_segments(
    catalog: Catalog, videos: Mapping[str, Path], frame_rate: float
) -> tuple[dict[str, list[Segment]], list[Segment]]:
    """Check the segments of `catalog` from an older decoder against `videos`, which are paths by content key.

    Return the misdecoded segments by content key, and the valid segments. Segments that can't be checked, for example
    without ffmpeg, are in neither, and remain in use.
    """
    old_segments = defaultdict[str, list[Segment]](list)
    for segment in catalog:
        if segment.decoder < DECODER and segment.source in videos:
            old_segments[segment.source].append(segment)
    if not (old_segments and _has_ffmpeg()):
        return {}, []

    def check_source(source: str) -> bool | None:
        return _is_misdecoded_by_version_0(videos[source], frame_rate)

    unchecked_sources = [source for source in old_segments if (source, frame_rate) not in _check_results]
    with map_clips_in_threads("Verifying features from an older decoder", check_source, unchecked_sources) as futures:
        for source, future in futures:
            is_misdecoded = future.result()
            if is_misdecoded is not None:
                _check_results[source, frame_rate] = is_misdecoded

    misdecoded_segments = {}
    valid_segments = []
    for source, segments in old_segments.items():
        is_misdecoded = _check_results.get((source, frame_rate))
        if is_misdecoded:
            misdecoded_segments[source] = segments
        elif is_misdecoded is not None:
            valid_segments += segments
    return misdecoded_segments, valid_segments


def _has_ffmpeg() -> bool:
    try:
        require_ffmpeg()
    except InputError:
        return False
    return True


def _is_misdecoded_by_version_0(path: Path, frame_rate: float) -> bool | None:
    """Return whether decoder version 0 gave different frames for `path`, or None after a transient error.

    Version 0 took the largest stream, counted time from its first decoded frame, and ignored HDR, EXIF and corruption.
    """
    try:
        probe = probe_video(path, frame_rate)
        source = probe.source
        if isinstance(source, FrameDirectory):
            return source.codec is None
        if source.has_cover_art or source.hdr_transfer or not source.timeline.is_simple:
            return True
        # Decode to the end, because some corruption is detected only by decoding.
        small_probe = replace(probe, width=_CHECK_FRAME_SIDE, height=_CHECK_FRAME_SIDE)
        frame_times = [frame.time for frame in decode_frames(path, small_probe, frame_rate)]
        return frame_times[0] >= SLOT_DURATION
    except ToolError, OSError:
        return None
    except VideoError:
        return True if path.exists() else None
