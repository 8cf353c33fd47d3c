"""Lists and extracts the text subtitle tracks embedded in a video."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ffmpeg
import pysubs2

from phmr.core.processes import run_child_process
from phmr.features.video.probe import (
    SAFE_INPUT_OPTIONS,
    UNSUPPORTED_CONTAINER_MESSAGE,
    ToolError,
    VideoError,
    compute_read_timeout,
    require_ffmpeg,
    run_ffprobe,
    to_ffmpeg_url,
)

# ASS is not converted to SRT, which would drop its speaker names.
_FILE_FORMAT_BY_CODEC = {"subrip": "srt", "webvtt": "srt", "mov_text": "srt", "text": "srt", "ass": "ass", "ssa": "ass"}


@dataclass(frozen=True)
class Track:
    """A subtitle track. `language` is the file's language tag, such as `ger`, or None if it is undefined."""

    index: int
    codec: str
    language: str | None
    title: str | None
    forced: bool
    default: bool


def list_subtitle_tracks(video: Path) -> list[Track]:
    """List the text subtitle tracks of `video` in file order. Bitmap tracks, as on a DVD, are omitted."""
    entries = "stream=index,codec_name:stream_disposition=forced,default:stream_tags"
    streams = _read_metadata(video, "-select_streams", "s", "-show_entries", entries).get("streams", [])
    return [_parse_track(stream) for stream in streams if stream.get("codec_name") in _FILE_FORMAT_BY_CODEC]


def save_track(video: Path, track: Track, output_directory: Path) -> Path:
    """Write `track` to `output_directory` as `.srt` or `.ass`, on the presentation timeline, and return its path."""
    file_format = _FILE_FORMAT_BY_CODEC[track.codec]
    output_path = output_directory / f"{video.stem}.{file_format}"
    input_node: Any = ffmpeg.input(to_ffmpeg_url(video), **SAFE_INPUT_OPTIONS)
    output_node = input_node[str(track.index)].output(to_ffmpeg_url(output_path))
    # Without -copyts, a cue before the container's start time makes ffmpeg shift all later cues.
    command = output_node.compile(["ffmpeg", "-nostdin", "-y", "-copyts"])
    timeout = compute_read_timeout(video)
    try:
        run_child_process(command, capture_output=True, check=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise ToolError(f"ffmpeg timed out after {timeout:.0f} s") from None
    except subprocess.CalledProcessError:
        raise VideoError("ffmpeg can't extract the subtitle track") from None

    format_entry = _read_metadata(video, "-show_entries", "format=start_time")["format"]
    start_time = float(format_entry.get("start_time", 0))
    if start_time:
        cues = pysubs2.load(output_path, format_=file_format, keep_html_tags=True)
        cues.shift(s=-start_time)
        cues.events = [cue for cue in cues if cue.end > 0]
        for cue in cues:
            cue.start = max(cue.start, 0)
        cues.save(output_path, keep_ssa_tags=True)
    return output_path


def _read_metadata(video: Path, *arguments: str) -> dict[str, Any]:
    """Run ffprobe on `video` with `arguments`, and return its parsed JSON output."""
    require_ffmpeg()
    if not video.is_file():
        raise VideoError("no such file")
    result = run_ffprobe(video, *arguments, "-of", "json")
    if result.returncode:
        raise VideoError(UNSUPPORTED_CONTAINER_MESSAGE)
    return json.loads(result.stdout)


def _parse_track(stream: dict[str, Any]) -> Track:
    tags = {name.lower(): value for name, value in stream.get("tags", {}).items()}
    language = tags.get("language", "und")
    return Track(
        index=stream["index"],
        codec=stream["codec_name"],
        language=None if language == "und" else language,
        title=tags.get("title") or tags.get("name"),
        forced=bool(stream["disposition"]["forced"]),
        default=bool(stream["disposition"]["default"]),
    )
