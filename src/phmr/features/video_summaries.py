"""What the audit needs of each video: its content key, duration and thumbnails. All are cached by content."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress

import numpy as np
from pydantic import TypeAdapter

from phmr.core.errors import InputError, Problem
from phmr.core.filesystem import write_atomically
from phmr.core.hashing import hash_values
from phmr.core.progress import map_clips_in_threads
from phmr.core.settings import FrozenModel
from phmr.features.identity import identify_videos
from phmr.features.runtime import Runtime
from phmr.features.source import VideoSource
from phmr.features.video.probe import STALL_SECONDS, VideoError, require_ffmpeg
from phmr.store.feature_sets import FeatureSet
from phmr.store.features import FeatureStore, Piece, Segment, create_next_piece
from phmr.store.index import Entry, read_indexes
from phmr.store.recipe import Part

# Increment the version when the result of `decode_thumbnails` or a probe's duration changes.
_THUMBNAILS = Part(key=hash_values("thumbnails", 1), label="thumbnails", width=64)
_ENTRIES_ADAPTER = TypeAdapter(dict[str, Entry])


class VideoSummary(FrozenModel):
    """A clip's content key. `duration` is set only if the thumbnail store lacks the clip, as for imported features."""

    source: str
    duration: float | None = None


def open_thumbnail_store(runtime: Runtime) -> FeatureStore:
    """Open the workspace's cache of thumbnails. It is not in the feature store, which may be read-only."""
    return FeatureStore(str(runtime.root / "thumbnails"))


def summarize_videos(
    runtime: Runtime, videos: VideoSource, features: FeatureSet | None, dry_run: bool = False
) -> tuple[dict[str, VideoSummary], list[Problem]]:
    """Store the missing thumbnails of `videos`, and return each clip's summary and an error for each unreadable video.

    Clips with no video file are summarized from their `features`. A `dry_run` decodes and writes nothing.
    """
    store = open_thumbnail_store(runtime)
    sources, problems = _hash_videos(runtime, videos, dry_run)
    feature_clips = features.clips if features else {}
    feature_sources = {clip.source for clip in feature_clips.values()}
    cached_sources = _find_cached_sources(store, {*sources.values(), *feature_sources})
    present = {clip: source for clip, source in sources.items() if videos.media[clip].exists()}
    pending = {clip: source for clip, source in present.items() if source not in cached_sources}
    if dry_run:
        cached_sources.update(pending.values())
    elif pending:
        cached_sources |= _store_thumbnails(store, videos, pending, problems)
    summaries = {
        name: VideoSummary(source=clip.source, duration=None if clip.source in cached_sources else clip.duration)
        for name, clip in feature_clips.items()
    }
    summaries |= {clip: VideoSummary(source=source) for clip, source in sources.items() if source in cached_sources}
    return summaries, problems


def load_thumbnails(store: FeatureStore, sources: Collection[str]) -> dict[str, tuple[float, np.ndarray]]:
    """Load the duration and the (T, 64) thumbnails of each of `sources` that is stored and valid."""
    segments = _list_thumbnail_segments(store, sources)
    # Row 0 is padding, since a video of one frame has no thumbnail and a segment can't be empty.
    return {
        segment.source: (segment.duration or 0, rows[1:]) for segment, rows in store.read(segments) if rows is not None
    }


def _list_thumbnail_segments(store: FeatureStore, sources: Collection[str]) -> list[Segment]:
    catalog = store.load_catalog()
    return [segment for segment in catalog if segment.source in sources and segment.backbone == _THUMBNAILS.key]


def _find_cached_sources(store: FeatureStore, sources: Collection[str]) -> set[str]:
    """Return those of `sources` that have valid thumbnails, without keeping the thumbnails in memory."""
    if not sources:
        return set()
    # `read` verifies only the values' CRC. `find_corrupt_segments` would also read metadata that thumbnails don't use.
    segments = _list_thumbnail_segments(store, sources)
    return {segment.source for segment, rows in store.read(segments) if rows is not None}


def _hash_videos(runtime: Runtime, videos: VideoSource, dry_run: bool) -> tuple[dict[str, str], list[Problem]]:
    """Return each video's content key. Hash a file only if no extraction or audit recorded its stat signature."""
    if not videos.media:
        return {}, []
    indexes = read_indexes(runtime.open_store().backend)
    entries = next((index.clips for index in indexes if index.document == videos.index.document), {})
    cache_file = runtime.root / "video-hashes" / f"{hash_values(str(videos.path))}.json"
    with suppress(OSError, ValueError):
        entries = _ENTRIES_ADAPTER.validate_json(cache_file.read_bytes()) | entries
    current_entries, failures = identify_videos(videos.media, videos.frame_rate, entries)
    if not dry_run and not current_entries.items() <= entries.items():
        with suppress(OSError):
            write_atomically(cache_file, _ENTRIES_ADAPTER.dump_json(current_entries))
    problems = [Problem("", None, message, kind="bad-video") for message in failures.values()]
    return {clip: entry.source for clip, entry in current_entries.items()}, problems


def _store_thumbnails(
    store: FeatureStore, videos: VideoSource, sources: Mapping[str, str], problems: list[Problem]
) -> set[str]:
    """Decode and store the thumbnails of the clips in `sources`. Return the content keys of those that are readable."""
    # Imported here, so that a dataset without video doesn't import PyAV.
    from phmr.features.video.decoder_process import create_decoder_pool
    from phmr.features.video.frame_source import create_frame_source
    from phmr.features.video.thumbnails import decode_thumbnails

    try:
        require_ffmpeg()
    except InputError as error:
        problems += error.problems
        return set()

    readable_sources = set[str]()

    def iter_pieces(futures: Iterable[tuple[str, Future[tuple[float, np.ndarray]]]]) -> Iterator[Piece]:
        for clip, future in futures:
            try:
                duration, rows = future.result()
            except (VideoError, OSError) as error:
                problems.append(Problem(str(videos.media[clip]), None, str(error), kind="bad-video"))
                continue
            source = sources[clip]
            padded_rows = np.pad(rows, ((1, 0), (0, 0)))
            if source not in readable_sources:
                readable_sources.add(source)
                yield create_next_piece(
                    (), padded_rows, source=source, part=_THUMBNAILS, clip=clip, precision="", duration=duration
                )

    with create_decoder_pool(STALL_SECONDS) as get_decoder:

        def decode_clip(clip: str) -> tuple[float, np.ndarray]:
            frame_source = create_frame_source(videos.media[clip], videos.frame_rate, get_decoder())
            probe = frame_source.read_probe()
            return probe.duration, decode_thumbnails(frame_source, probe)

        with map_clips_in_threads("Auditing videos", decode_clip, sources) as futures:
            store.commit(iter_pieces(futures))
    return readable_sources
