"""Detects missing data in a video file without decoding it. A timestamp gap alone is not evidence of corruption."""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from statistics import median_low

from phmr.features.video.container import ContainerInfo, StreamInfo
from phmr.features.video.timeline import SECOND, Packet

# In microseconds. Players conceal a shorter loss, and it leaves no window without frames.
MAX_TOLERATED_LOSS = SECOND // 2
# Recorders write headers of nearly this size before a stream, and concatenating two cut streams leaves fewer bytes.
_MAX_UNPARSED_BYTES = 3800
# Blu-ray has 4 extra bytes before each sync byte ("G"), and some tuners write 16 after each packet.
_TRANSPORT_RUN_PATTERN = re.compile(rb"(?s)(?:G.{187}){3,999}|(?:G.{191}){3,999}|(?:G.{203}){3,999}")
_PROGRAM_HEADER_PATTERN = re.compile(rb"(?s)\0\0\x01(?:\xba|[\xbb-\xff](..))")
_MPEG_TICKS_PER_SECOND = 90_000
# A Video CD pads its bit rate with empty sectors.
_SECTOR_BYTES = 2324
_SECTOR_PADDING_BYTES = 20
# No valid packet of these codecs starts with eight zero bytes.
_NONZERO_HEADER_CODECS = ("h264", "hevc", "av1", "vp9", "mpeg4", "mpeg2video", "mjpeg", "prores")
# Pages read from a memory-mapped file count as resident memory until they are released.
_MAX_RESIDENT_BYTES = 16 << 20


def detect_corruption(path: Path, container: ContainerInfo, stream: StreamInfo) -> str | None:
    """Return an error message if data of `stream` is missing from the file at `path`, and None otherwise."""
    format_name = container.format_name
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if format_name == "mpegts":
            message = _detect_unparsed_bytes(_iter_transport_ranges(data), data)
            return message or _detect_dropped_packets(stream, container.log)
        if format_name == "mpeg":
            return _detect_unparsed_bytes(_iter_program_ranges(data), data)
        if format_name.startswith("mov") and stream.codec in _NONZERO_HEADER_CODECS:
            zeroed_duration = _measure_zeroed_packets(file.fileno(), stream.packets)
            if zeroed_duration > MAX_TOLERATED_LOSS:
                return f"corrupt: {zeroed_duration / SECOND:.1f} s of video packets are overwritten with zeros"
    if re.search(rf"(?m)^\[{re.escape(format_name)} @ \w+\] \[(error\]|warning\] Packet corrupt)", container.log):
        return _detect_skipped_data(container, stream.packets)
    return None


def _measure_zeroed_packets(file_descriptor: int, packets: Sequence[Packet]) -> int:
    """Return the total duration of the `packets` that start with eight zero bytes."""
    return sum(
        packet.duration for packet in packets if os.pread(file_descriptor, 8, max(packet.byte_offset, 0)) == bytes(8)
    )


def _iter_transport_ranges(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    """Yield the byte range of each run of MPEG-TS packets. A truncated last packet ends past the end of `data`."""
    end = 0
    for run in _TRANSPORT_RUN_PATTERN.finditer(data):
        start, end = run.span()
        yield start, end
    # The last packets may be too few to match as a run, but a complete file ends with a complete packet.
    ends_with_packet = any(data[-packet_size:][:1] == b"G" for packet_size in (188, 204))
    if len(data) - end <= _MAX_UNPARSED_BYTES and not ends_with_packet:
        yield end, len(data) + 1


def _iter_program_ranges(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    """Yield the byte range of each MPEG-PS packet, including the empty sectors before it."""
    end = 0
    while header := _PROGRAM_HEADER_PATTERN.search(data, end):
        follows_empty_sectors = (header.start() - end) % _SECTOR_BYTES in (0, _SECTOR_PADDING_BYTES)
        start = end if follows_empty_sectors else header.start()
        end = header.end() + int.from_bytes(header[1] or b"")
        yield start, end


def _detect_unparsed_bytes(packet_ranges: Iterator[tuple[int, int]], data: mmap.mmap) -> str | None:
    """Return an error message if `packet_ranges` leave a large part of `data` uncovered, or overrun its end."""
    file_size = len(data)
    released_offset = 0
    for (_, gap_start), (gap_end, _) in pairwise(chain([(0, 0)], packet_ranges, [(file_size, file_size)])):
        if gap_start - released_offset > _MAX_RESIDENT_BYTES:
            data.madvise(mmap.MADV_DONTNEED)
            released_offset = gap_start
        if gap_start > file_size:
            return "truncated: the file ends in the middle of a packet"
        if gap_end - gap_start > _MAX_UNPARSED_BYTES:
            return f"corrupt: {gap_end - gap_start:,} bytes at offset {gap_start:,} can't be parsed"
    return None


def _detect_dropped_packets(stream: StreamInfo, log: str) -> str | None:
    """Return an error message for an MPEG-TS continuity error at a gap that doesn't end on a keyframe.

    Concatenated streams have continuity errors too, but resume on a keyframe.
    """
    error_ticks = re.findall(rf"Packet corrupt \(stream = {stream.index}, dts = (-?\d+)", log)
    if not error_ticks:
        return None
    error_times = [int(ticks) * SECOND // _MPEG_TICKS_PER_SECOND for ticks in error_ticks]
    for before, after in _find_gaps(stream.packets):
        if not after.is_keyframe and any(before.dts - SECOND <= time <= after.dts + SECOND for time in error_times):
            return _describe_gap(stream.packets, before, after)
    return None


def _detect_skipped_data(container: ContainerInfo, packets: Sequence[Packet]) -> str | None:
    """Return an error message if the demuxer, which resumes at the next readable data after an error, lost any."""
    gaps = _find_gaps(packets)
    if gaps:
        return _describe_gap(packets, *gaps[0])
    end = max(packet.pts + packet.duration for packet in packets)
    actual_seconds = (end - packets[0].pts) / SECOND
    if actual_seconds < container.declared_seconds - MAX_TOLERATED_LOSS / SECOND:
        return (
            f"corrupt: the header declares {container.declared_seconds:.1f} s, but {actual_seconds:.1f} s are present"
        )
    return None


def _find_gaps(packets: Sequence[Packet]) -> list[tuple[Packet, Packet]]:
    """Return the consecutive `packets` whose dts step exceeds the median by more than `MAX_TOLERATED_LOSS`."""
    steps = [after.dts - before.dts for before, after in pairwise(packets)]
    max_step = median_low(steps or [0]) + MAX_TOLERATED_LOSS
    return [(before, after) for before, after in pairwise(packets) if after.dts - before.dts > max_step]


def _describe_gap(packets: Sequence[Packet], before: Packet, after: Packet) -> str:
    gap_seconds = (after.dts - before.dts) / SECOND
    start_seconds = (before.dts - packets[0].dts) / SECOND
    return f"corrupt: {gap_seconds:.1f} s of video are missing at {start_seconds:.1f} s"
