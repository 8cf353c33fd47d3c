"""Reads the size, duration and timeline of a video or a frame directory, and checks that it is complete."""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from phmr.core import limits
from phmr.core.errors import InputError, WorkError
from phmr.core.processes import run_child_process
from phmr.corpus.formats.layout import list_entries
from phmr.features.video.container import ContainerInfo, RawPacket, StreamInfo, convert_packets
from phmr.features.video.corruption import MAX_TOLERATED_LOSS, detect_corruption
from phmr.features.video.ffmpeg_version import MIN_VERSION, get_ffmpeg_version
from phmr.features.video.hdr import HDR_TRANSFERS
from phmr.features.video.images import IMAGE_ERRORS, ImageHeader, read_image_header
from phmr.features.video.timeline import SECOND, Packet, Timeline, build_timeline

# A decoder that outputs nothing for this long has timed out.
STALL_SECONDS = 60.0
# Thumbnails per second, for near-duplicate detection.
THUMBNAIL_RATE = 6
# Only self-contained containers are allowed: a playlist named like a video would open other files or URLs.
SAFE_INPUT_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": (
        "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng,mxf,nut,dv,rm,ivf,yuv4mpegpipe,mp3,wav,flac,aac"
    ),
}
BROADCAST_FORMATS = ("mpegts", "mpeg")
UNSUPPORTED_CONTAINER_MESSAGE = "not a video, or its container format is unsupported"

_DECODED_SHORT_SIDE = 224
_MIN_READ_BYTES_PER_SECOND = 10e6
# ffmpeg infers a stream's size and format from the first 5 s. A late video stream or a distant keyframe needs more.
_DEEP_PROBE_OPTIONS = {"analyzeduration": str(3600 * SECOND), "probesize": str(1 << 29)}
_PACKET_ENTRIES = "packet=stream_index,pts,dts,duration,pos,size,flags"
_IMAGE_CODECS = ("mjpeg", "png", "bmp", "webp", "tiff")
# A stream with less than this fraction of the longest stream's frames is cover art or a thumbnail track.
_MIN_FRAME_FRACTION = 0.1
# Images of one directory whose aspect ratios differ by less than this fraction are resized without padding.
_ASPECT_RATIO_TOLERANCE = 0.02
_TRUNCATION_PATTERN = re.compile("ended prematurely|partial file|moov atom not found")
_FRAME_SUFFIXES = (".jpg", ".jpeg", ".png")


class VideoError(WorkError):
    """One clip is unusable. Other clips are unaffected."""


class ToolError(VideoError):
    """ffmpeg or ffprobe timed out or crashed. The clip may be valid, so the error is transient."""


@dataclass(frozen=True)
class VideoStream:
    """A file's main video stream, and the `input_options` that ffmpeg needs to open it.

    `hdr_transfer` is None for SDR. `is_bt2020` means HDR with BT.2020 primaries. `has_cover_art` means that a stream
    with larger frames was skipped.
    """

    index: int
    timeline: Timeline
    input_options: dict[str, str] = field(default_factory=dict)
    hdr_transfer: str | None = None
    is_bt2020: bool = False
    has_cover_art: bool = False


@dataclass(frozen=True)
class FrameDirectory:
    """A directory's frame files in order. `codec` is set if all are upright and share a format and an aspect ratio."""

    frames: tuple[Path, ...]
    codec: str | None


@dataclass(frozen=True)
class Probe:
    """A clip's metadata.

    `width` and `height` are the decoded size that the backbones receive. `duration` is the end of the video on the
    presentation timeline, in seconds.
    """

    width: int
    height: int
    duration: float
    source: VideoStream | FrameDirectory


def require_ffmpeg() -> None:
    """Raise `InputError` if ffmpeg or ffprobe is missing or older than `MIN_VERSION`."""
    for name in ("ffmpeg", "ffprobe"):
        executable = shutil.which(name)
        if not executable:
            raise InputError(
                "ffmpeg is not installed: install it with `apt install ffmpeg`, `brew install ffmpeg` or "
                "`conda install -c conda-forge ffmpeg`"
            )
        version = get_ffmpeg_version(executable, STALL_SECONDS)
        if version and version < MIN_VERSION:
            raise InputError(
                f"{name} {version[0]}.{version[1]} is too old: phmr requires {MIN_VERSION[0]}.{MIN_VERSION[1]} or "
                "newer; upgrade with `conda install -c conda-forge ffmpeg`"
            )


def to_ffmpeg_url(path: Path) -> str:
    """Convert `path` to a URL, so that ffmpeg doesn't parse a leading dash as an option or a colon as a protocol."""
    return f"file:{path.absolute()}"


def list_frame_files(directory: Path) -> list[Path]:
    """List the frame files in `directory`, sorted by frame number."""
    files = [path for path in list_entries(directory) if path.suffix.lower() in _FRAME_SUFFIXES]
    return sorted(files, key=_parse_frame_number)


def _parse_frame_number(path: Path) -> int:
    """Return the last number in the stem of `path`, or -1 if it has none."""
    numbers = re.findall(r"\d+", path.stem)
    return int(numbers[-1]) if numbers else -1


def probe_video(path: Path, frame_rate: float) -> Probe:
    """Probe a video file, or a directory of frames at `frame_rate`. Raise `VideoError` if it is unusable."""
    if not path.exists():
        raise VideoError("no such file")
    return _probe_directory(path, frame_rate) if path.is_dir() else _probe_file(path)


def compute_read_timeout(path: Path) -> float:
    """Return the timeout in seconds for a command that reads the whole file at `path`."""
    return STALL_SECONDS + path.stat().st_size / _MIN_READ_BYTES_PER_SECOND


def run_ffprobe(
    path: Path, *arguments: str, input_options: dict[str, str] = SAFE_INPUT_OPTIONS
) -> subprocess.CompletedProcess[str]:
    """Run ffprobe on `path`. Each line of its stderr names its log level. Raise `ToolError` on a timeout or crash."""
    command = ["ffprobe", "-v", "repeat+level+warning"]
    for name, value in input_options.items():
        command += [f"-{name}", value]
    command += [*arguments, to_ffmpeg_url(path)]
    timeout = compute_read_timeout(path)
    try:
        result = run_child_process(
            command, capture_output=True, text=True, errors="replace", timeout=timeout, check=False
        )
    except subprocess.TimeoutExpired:
        raise ToolError(f"ffprobe timed out after {timeout:.0f} s") from None
    if result.returncode < 0:
        raise ToolError(f"ffprobe was terminated by signal {-result.returncode}")
    return result


def _probe_file(path: Path) -> Probe:
    input_options: dict[str, str] = {}
    container = _read_container_info(path, "V", input_options)
    if not all(stream.width and stream.pixel_format for stream in container.streams):
        input_options = _DEEP_PROBE_OPTIONS
        container = _read_container_info(path, "V", input_options)

    def read_audio_packets() -> list[Packet]:
        audio_streams = _read_container_info(path, "a:0", input_options).streams
        return audio_streams[0].packets if audio_streams else []

    return build_probe(path, container, input_options, read_audio_packets)


def _read_container_info(path: Path, stream_specifier: str, input_options: dict[str, str]) -> ContainerInfo:
    """Read the container at `path` with ffprobe, including the streams that match `stream_specifier`."""
    # All stream entries are requested, because the name of the section with the rotation differs between versions.
    entries = ("-show_streams", "-show_format", "-show_entries", _PACKET_ENTRIES)
    arguments = ("-select_streams", stream_specifier, *entries, "-of", "json=compact=1")
    result = run_ffprobe(path, *arguments, input_options=SAFE_INPUT_OPTIONS | input_options)
    # For a non-MP4 file named .mp4, ffprobe guesses the format with a low score and then reports a missing index.
    if _TRUNCATION_PATTERN.search(result.stderr) and "detected only with low score" not in result.stderr:
        raise VideoError("truncated: the file ends before its video stream does")
    if result.returncode:
        raise VideoError(UNSUPPORTED_CONTAINER_MESSAGE)

    output = json.loads(result.stdout, object_hook=_parse_packet)
    packets_by_stream = defaultdict[int, list[RawPacket]](list)
    for packet in output.get("packets", ()):
        packets_by_stream[packet.stream_index].append(packet)
    format_entry = output["format"]
    return ContainerInfo(
        format_name=format_entry["format_name"],
        stream_count=format_entry["nb_streams"],
        start_time=round(float(format_entry["start_time"]) * SECOND) if "start_time" in format_entry else None,
        streams=[_parse_stream(entry, packets_by_stream[entry["index"]]) for entry in output["streams"]],
        declared_seconds=float(format_entry.get("duration", 0)),
        log=result.stderr,
    )


def _parse_packet(entry: dict[str, Any]) -> RawPacket | dict[str, Any]:
    """Convert a packet `entry` during JSON parsing, which saves memory. Return any other entry unchanged."""
    if "stream_index" not in entry:
        return entry
    return RawPacket(
        stream_index=entry["stream_index"],
        pts=entry.get("pts"),
        dts=entry.get("dts"),
        duration=entry.get("duration", 0),
        byte_offset=int(entry.get("pos", -1)),
        size=int(entry["size"]),
        is_keyframe="K" in entry["flags"],
        is_discarded="D" in entry["flags"],
    )


def _parse_stream(entry: dict[str, Any], raw_packets: Sequence[RawPacket]) -> StreamInfo:
    """Convert a stream `entry` of ffprobe's JSON output."""
    time_base = _parse_ratio(entry["time_base"])
    rotations = [side_data["rotation"] for side_data in entry.get("side_data_list", ()) if "rotation" in side_data]
    return StreamInfo(
        index=entry["index"],
        codec=entry.get("codec_name"),
        time_base=time_base,
        width=entry.get("width", 0),
        height=entry.get("height", 0),
        pixel_format=entry.get("pix_fmt"),
        sample_aspect_ratio=_parse_ratio(entry.get("sample_aspect_ratio", "1:1")),
        declared_frame_count=int(entry.get("nb_frames", 0)),
        declared_seconds=float(entry.get("duration", 0)),
        packets=convert_packets(raw_packets, time_base),
        demuxed_packet_count=len(raw_packets),
        rotation_degrees=float(rotations[0]) if rotations else 0,
        color_transfer=entry.get("color_transfer"),
        color_primaries=entry.get("color_primaries"),
    )


def _parse_ratio(text: str) -> tuple[int, int]:
    numerator, denominator = re.split("[/:]", text)
    return int(numerator), int(denominator)


def build_probe(
    path: Path,
    container: ContainerInfo,
    input_options: dict[str, str],
    read_audio_packets: Callable[[], Sequence[Packet]],
) -> Probe:
    """Select the main video stream of `container`, validate it, and build its timeline.

    Raise `VideoError` if the file at `path` is corrupt or exceeds a limit.
    """
    video_streams = [stream for stream in container.streams if stream.width]
    stream = _select_main_stream(video_streams, container.stream_count)
    width, height = _compute_decoded_size(*_compute_display_size(stream))
    error_message = detect_corruption(path, container, stream)
    if error_message:
        raise VideoError(error_message)
    is_broadcast = container.format_name in BROADCAST_FORMATS
    timeline = build_timeline(stream.packets, container.start_time, is_broadcast, read_audio_packets)
    _validate_declared_duration(container, stream, timeline)
    duration = timeline.end / SECOND
    _validate_duration(duration)
    is_hdr = stream.color_transfer in HDR_TRANSFERS
    source = VideoStream(
        index=stream.index,
        timeline=timeline,
        input_options=input_options,
        hdr_transfer=stream.color_transfer if is_hdr else None,
        is_bt2020=is_hdr and stream.color_primaries != "bt709",
        has_cover_art=stream is not max(video_streams, key=_count_pixels),
    )
    return Probe(width, height, duration, source)


def _count_pixels(stream: StreamInfo) -> int:
    return stream.width * stream.height


def _select_main_stream(video_streams: list[StreamInfo], total_stream_count: int) -> StreamInfo:
    """Return the largest stream that isn't cover art. Remuxing drops the cover flag, so the frame count decides."""
    max_frame_count = max((len(stream.packets) for stream in video_streams), default=0)
    if video_streams and not max_frame_count:
        raise VideoError("truncated: the video stream has no frames")
    min_frame_count = max(_MIN_FRAME_FRACTION * max_frame_count, min(max_frame_count, 2))
    candidates = [stream for stream in video_streams if len(stream.packets) >= min_frame_count]
    if max_frame_count == 1 and total_stream_count > 1:
        candidates = [stream for stream in candidates if stream.codec not in _IMAGE_CODECS]
    if not candidates:
        raise VideoError("no video stream")
    return max(candidates, key=_count_pixels)


def _validate_declared_duration(container: ContainerInfo, stream: StreamInfo, timeline: Timeline) -> None:
    """Compare `timeline` with the header. A truncated AVI or MP4 may log no warning, but keeps its frame count."""
    declared_seconds = 0.0
    if container.format_name == "avi":
        numerator, denominator = stream.time_base
        declared_seconds = stream.declared_frame_count * numerator / denominator
    elif container.format_name.startswith("mov") and stream.demuxed_packet_count < stream.declared_frame_count:
        declared_seconds = stream.declared_seconds
    actual_seconds = sum(segment.end - segment.start for segment in timeline.segments) / SECOND
    if actual_seconds < declared_seconds - MAX_TOLERATED_LOSS / SECOND:
        raise VideoError(
            f"truncated or corrupt: the header declares {declared_seconds:.1f} s, "
            f"but {actual_seconds:.1f} s are present"
        )


def _probe_directory(directory: Path, frame_rate: float) -> Probe:
    files = tuple(list_frame_files(directory))
    if not files:
        raise VideoError("no .jpg or .png frames in this directory")
    _validate_frame_numbers(files)
    duration = len(files) / frame_rate
    _validate_duration(duration)

    first_header, *other_headers = dict.fromkeys(map(_read_valid_header, files))
    if first_header.needs_transpose or not all(_has_same_format(first_header, header) for header in other_headers):
        width, height = _compute_decoded_size(first_header.width, first_header.height)
        return Probe(width, height, duration, FrameDirectory(files, codec=None))

    input_options = {"protocol_whitelist": "file", "f": f"{first_header.codec.replace('mjpeg', 'jpeg')}_pipe"}
    entries = "stream=index,time_base,width,height,sample_aspect_ratio"
    result = run_ffprobe(files[0], "-show_entries", entries, "-of", "json", input_options=input_options)
    streams = [] if result.returncode else json.loads(result.stdout)["streams"]
    if not (streams and streams[0].get("width")):
        raise VideoError(f"{files[0].name} is not a valid image")
    width, height = _compute_decoded_size(*_compute_display_size(_parse_stream(streams[0], ())))
    return Probe(width, height, duration, FrameDirectory(files, first_header.codec))


def _validate_frame_numbers(files: Sequence[Path]) -> None:
    """Raise `VideoError` unless the frame numbers of `files` increase by a constant step."""
    steps = [after - before for before, after in pairwise(map(_parse_frame_number, files))]
    min_step = min(steps, default=1)
    for path, step in zip(files, steps):
        if step != min_step or step == 0:
            raise VideoError(f"a frame is missing or repeated after {path.name}, so later timestamps are unknown")


def _read_valid_header(path: Path) -> ImageHeader:
    try:
        header = read_image_header(path)
    except IMAGE_ERRORS as error:
        if isinstance(error, OSError) and error.errno:  # An I/O error, which says nothing about the content.
            raise
        raise VideoError(f"{path.name} is not a valid image") from None
    _validate_frame_size(header.width, header.height)
    return header


def _has_same_format(first: ImageHeader, second: ImageHeader) -> bool:
    """Return whether two images agree in codec, orientation and aspect ratio."""
    relative_aspect_ratio = first.width * second.height / (first.height * second.width)
    return (
        first.codec == second.codec
        and first.needs_transpose == second.needs_transpose
        and abs(relative_aspect_ratio - 1) < _ASPECT_RATIO_TOLERANCE
    )


def _validate_duration(seconds: float) -> None:
    if seconds > limits.SECONDS:
        raise VideoError(f"duration is {seconds / 3600:.2f} hours; the maximum is {limits.SECONDS // 3600}")


def _validate_frame_size(width: int, height: int) -> None:
    if max(width, height) > limits.FRAME_SIDE:
        raise VideoError(f"frame size {width}x{height} is too large; the maximum is {limits.FRAME_SIDE} pixels a side")


def _compute_display_size(stream: StreamInfo) -> tuple[float, float]:
    """Return the (width, height) of `stream` in square pixels, after rotation."""
    _validate_frame_size(stream.width, stream.height)
    width = float(stream.width)
    height = float(stream.height)
    numerator, denominator = stream.sample_aspect_ratio
    if numerator and denominator:
        width *= numerator / denominator
    return (height, width) if round(stream.rotation_degrees) % 180 == 90 else (width, height)


def _compute_decoded_size(width: float, height: float) -> tuple[int, int]:
    """Scale `width` and `height` so that the short side is `_DECODED_SHORT_SIDE`."""
    short_side, long_side = sorted((width, height))
    if long_side > limits.ASPECT_RATIO * short_side:
        raise VideoError(
            f"frame size {width:.0f}x{height:.0f} exceeds the maximum aspect ratio of {limits.ASPECT_RATIO}:1"
        )
    scale = _DECODED_SHORT_SIDE / short_side
    return round(width * scale), round(height * scale)
