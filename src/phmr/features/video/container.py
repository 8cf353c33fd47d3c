"""Typed metadata of a media container, which both ffprobe and PyAV fill in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from phmr.features.video.timeline import SECOND, Packet


class RawPacket(NamedTuple):
    """A packet as demuxed, with times in its stream's time base. A long video has millions, hence a tuple.

    `is_discarded` marks a packet that an edit list removes: it is decoded, but not displayed.
    """

    stream_index: int
    pts: int | None
    dts: int | None
    duration: int
    byte_offset: int
    size: int
    is_keyframe: bool
    is_discarded: bool


@dataclass(frozen=True, kw_only=True)
class StreamInfo:
    """One stream. `packets` holds the displayed packets, and `demuxed_packet_count` includes the discarded ones.

    Ratios are (numerator, denominator). The `declared_` fields come from the header, and are 0 if it lacks them.
    """

    index: int
    codec: str | None
    time_base: tuple[int, int]
    width: int
    height: int
    pixel_format: str | None
    sample_aspect_ratio: tuple[int, int]
    declared_frame_count: int
    declared_seconds: float
    packets: list[Packet]
    demuxed_packet_count: int
    rotation_degrees: float = 0
    color_transfer: str | None = None
    color_primaries: str | None = None


@dataclass(frozen=True, kw_only=True)
class ContainerInfo:
    """A container and the selected `streams` of its `stream_count`. `start_time` is in microseconds.

    `log` holds the demuxer's warnings and errors, as ffprobe prints them.
    """

    format_name: str
    stream_count: int
    start_time: int | None
    streams: list[StreamInfo]
    declared_seconds: float = 0
    log: str = ""


def convert_packets(raw_packets: Iterable[RawPacket], time_base: tuple[int, int]) -> list[Packet]:
    """Convert one stream's `raw_packets` to microseconds, in file order, without the discarded and untimed ones."""
    numerator, denominator = time_base

    def to_microseconds(ticks: int) -> int:
        return (2 * ticks * numerator * SECOND + denominator) // (2 * denominator)

    packets: list[Packet] = []
    has_discarded = False
    for raw in raw_packets:
        if raw.is_discarded:
            has_discarded = True
            continue
        pts = raw.dts if raw.pts is None else raw.pts
        if pts is None:
            continue
        dts = pts if raw.dts is None else raw.dts
        packets.append(
            Packet(
                pts=to_microseconds(pts),
                dts=to_microseconds(dts),
                duration=to_microseconds(raw.duration),
                byte_offset=raw.byte_offset,
                size=raw.size,
                # Discarded packets are still decoded, so the first displayed packet after them needs no keyframe.
                is_keyframe=raw.is_keyframe or (has_discarded and not packets),
                has_pts=raw.pts is not None,
            )
        )
    return packets
