"""Maps a video stream's timestamps to the presentation timeline, which is the time that a media player displays.

All times in this module are in microseconds.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from phmr.store.recipe import WINDOW

SECOND = 1_000_000
# A window is divided into equal slots, and one frame is sampled per slot.
SLOTS_PER_WINDOW = 32
SLOT_DURATION = round(WINDOW * SECOND / SLOTS_PER_WINDOW)
# In a broadcast stream, ffmpeg and ffplay treat a longer forward step as a discontinuity, and play on without a gap.
MAX_FORWARD_STEP = 10 * SECOND
# A shorter backward step is jitter or frame reordering, not a discontinuity.
MAX_BACKWARD_STEP = SECOND // 4
# Audio that extends past a segment's video by at most this is encoder padding.
_MAX_AUDIO_PADDING = SECOND // 10
# Times are rounded to a microsecond, so their sums differ by up to this.
_ROUNDING_TOLERANCE = 2
# A packet this small only repeats the previous frame, and some decoders output no frame for it.
_MAX_REPEAT_PACKET_BYTES = 8
_MIN_FRAME_DURATION = 1000

type _Interval = tuple[int, int]


class Packet(NamedTuple):
    """One coded frame, displayed at `pts` and decoded at `dts`. Unless `has_pts`, `pts` is a copy of `dts`."""

    pts: int
    dts: int
    duration: int
    byte_offset: int
    size: int
    is_keyframe: bool
    has_pts: bool


class TimelineSegment(NamedTuple):
    """Continuous stream timestamps from `start` to `end`. Adding `offset` maps them to the presentation timeline."""

    start: int
    end: int
    offset: int
    starts_on_keyframe: bool


@dataclass(frozen=True)
class Timeline:
    """A stream's segments in playback order. `frame_times` holds the presentation time of each expected frame."""

    segments: tuple[TimelineSegment, ...]
    has_pts: bool
    frame_times: Sequence[int] = field(repr=False)

    @property
    def is_simple(self) -> bool:
        """Whether there is one segment, and its first frame is at presentation time 0."""
        return len(self.segments) == 1 and self.segments[0].start + self.segments[0].offset == 0

    @property
    def end(self) -> int:
        """The end of the video. An offset that pushes it less than a slot into a new window adds no window."""
        end = max(self.segments[-1].end + self.segments[-1].offset, 1)
        remainder = end % (SLOT_DURATION * SLOTS_PER_WINDOW)
        if not self.is_simple and remainder < min(SLOT_DURATION, end):
            return end - remainder
        return end

    def find_segment(self, timestamp: int, previous_timestamp: int, previous_index: int) -> int:
        """Return the segment index of a frame at `timestamp`, given the previous frame's timestamp and segment."""
        jumps_backward = timestamp < previous_timestamp - MAX_BACKWARD_STEP
        jumps_forward = timestamp > max(self.segments[previous_index].end, previous_timestamp) + SECOND
        if jumps_backward or jumps_forward:
            for index in range(previous_index + 1, len(self.segments)):
                if self.segments[index].start - SECOND <= timestamp <= self.segments[index].end:
                    return index
        return previous_index

    def get_next_frame_time(self, time: int) -> int | None:
        """Return the first expected frame time at or after `time`, or None if there is none."""
        index = bisect_left(self.frame_times, time)
        return self.frame_times[index] if index < len(self.frame_times) else None


def build_timeline(
    video_packets: Sequence[Packet],
    container_start: int | None,
    is_broadcast: bool,
    read_audio_packets: Callable[[], Sequence[Packet]],
) -> Timeline:
    """Concatenate the continuous runs of `video_packets` into a timeline whose origin is `container_start`.

    With `is_broadcast` (MPEG-TS or MPEG-PS), timestamps may jump forward as well as restart. `read_audio_packets` is
    called only if the video timestamps are ambiguous.
    """
    runs = _split_at_discontinuities(video_packets, is_broadcast)
    video_start, _ = _compute_interval(runs[0])
    origin = video_start if container_start is None else container_start
    starts_late = is_broadcast and video_start - origin > MAX_FORWARD_STEP
    audio_intervals: list[_Interval] = []
    if len(runs) > 1 or starts_late:
        audio_runs = _split_at_discontinuities(read_audio_packets(), is_broadcast)
        audio_intervals = [_compute_interval(run) for run in audio_runs]
        runs = _merge_across_freeze_frames(runs, audio_intervals)
    if starts_late:
        # `container_start` may belong to another program, which has an independent clock.
        origin = video_start
        if audio_intervals and audio_intervals[0][1] > video_start - MAX_FORWARD_STEP:
            origin = min(audio_intervals[0][0], video_start)

    # Encoder delay often puts the first frame just off the origin. Sampling can't resolve less than a slot.
    presentation_time = 0 if abs(video_start - origin) < SLOT_DURATION else video_start - origin
    segments = []
    frame_times = []
    for index, run in enumerate(runs):
        start, end = _compute_interval(run)
        if len(runs) > 1 and not all(packet.has_pts for packet in run):
            # In MPEG-PS the last frame may have no pts.
            end = max(end, start + sum(packet.duration for packet in run))
        audio_lead = audio_tail = 0
        if len(audio_intervals) == len(runs):
            audio_lead, audio_tail = _measure_audio_overhang((start, end), audio_intervals[index])
        if index > 0:
            presentation_time += audio_lead
        offset = presentation_time - start
        segments.append(TimelineSegment(start, end, offset, run[0].is_keyframe))
        frame_times += sorted(packet.pts + offset for packet in run if packet.size > _MAX_REPEAT_PACKET_BYTES)
        presentation_time = end + offset + audio_tail
    return Timeline(tuple(segments), video_packets[0].has_pts, frame_times)


def _split_at_discontinuities(packets: Sequence[Packet], is_broadcast: bool) -> list[list[Packet]]:
    """Split `packets` into runs of continuous timestamps."""
    runs = [[packets[0]]] if packets else []
    for previous, packet in pairwise(packets):
        if is_broadcast:
            is_discontinuity = not -MAX_BACKWARD_STEP <= packet.dts - previous.dts <= MAX_FORWARD_STEP
        else:
            # Here dts may be ffprobe's estimate, but a keyframe is never displayed before an earlier packet.
            is_discontinuity = (
                packet.is_keyframe and packet.pts < previous.pts - 2 * MAX_BACKWARD_STEP and packet.dts < previous.dts
            )
        if is_discontinuity:
            runs.append([])
        runs[-1].append(packet)
    return runs


def _compute_interval(run: Sequence[Packet]) -> _Interval:
    """Return the timestamps at which the display of `run` starts and ends."""
    start = min(packet.pts for packet in run)
    last_index = max(range(len(run)), key=lambda index: run[index].pts)
    last = run[last_index]
    duration = last.duration
    # MP4 stores durations in decode order, where only the final one is the display duration of the last frame.
    if last_index + 1 < len(run) and abs(last.dts + duration - run[last_index + 1].dts) <= _ROUNDING_TOLERANCE:
        duration = run[-1].duration
    if duration <= 0:
        mean_duration = round((last.pts - start) / max(len(run) - 1, 1))
        duration = max(mean_duration, _MIN_FRAME_DURATION)
    return start, last.pts + duration


def _merge_across_freeze_frames(runs: list[list[Packet]], audio_intervals: list[_Interval]) -> list[list[Packet]]:
    """Merge the `runs` around each gap that audio plays through: it is a freeze frame, not a discontinuity."""
    merged_runs = runs[:1]
    for run in runs[1:]:
        gap_start = merged_runs[-1][-1].dts
        gap_end = run[0].dts
        has_audio = any(start < gap_start + SECOND and end > gap_end - SECOND for start, end in audio_intervals)
        if gap_start < gap_end and has_audio:
            merged_runs[-1] += run
        else:
            merged_runs.append(run)
    return merged_runs


def _measure_audio_overhang(video: _Interval, audio: _Interval) -> tuple[int, int]:
    """Return how long a segment's `audio` plays before and after its `video`, ignoring encoder padding."""
    video_start, video_end = video
    audio_start, audio_end = audio
    if audio_start > video_end or audio_end < video_start:
        return 0, 0
    lead = video_start - audio_start
    tail = audio_end - video_end
    return (lead if lead > _MAX_AUDIO_PADDING else 0), (tail if tail > _MAX_AUDIO_PADDING else 0)
