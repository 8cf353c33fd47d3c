"""Read a table of timed notes as behaviors."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from phmr.core.errors import InputError, Problem
from phmr.core.text import normalize_text
from phmr.corpus.formats import cells
from phmr.corpus.formats.layout import VIDEO_SUFFIXES
from phmr.corpus.formats.tables import Row, has_columns, normalize_column_name, parse_table
from phmr.corpus.records import Clip, Dataset, Line

NOTE_COLUMNS = ("clip", "start", "end", "text")
_DEFAULT_HEADERS = {name: name for name in NOTE_COLUMNS}
# The headers of the "aggregated events" export of the annotation tool BORIS.
_BORIS_HEADERS = {"clip": "Media file name", "start": "Start (s)", "end": "Stop (s)", "text": "Subject+Behavior"}


def read_notes(
    path: Path, columns: Mapping[str, str], dataset: Dataset, videos: Mapping[str, Path] | None, problems: list[Problem]
) -> None:
    """Add the notes in `path` to `dataset`. If `videos` is given, each note must refer to one of them."""
    unknown_columns = set(columns) - set(NOTE_COLUMNS)
    if unknown_columns:
        raise InputError(f"{unknown_columns.pop()!r} is not one of {', '.join(NOTE_COLUMNS)}", "--column")
    headers = _select_headers(path, columns)
    clip_header, start_header, end_header, *text_headers = headers
    resolver = _EpisodeResolver(videos)

    def add_note(row: Row) -> None:
        episode = resolver.resolve_name(cells.get_required_text(row, clip_header))
        text_cells = [cells.get_optional_text(row, header) for header in text_headers]
        text = cells.parse_text(" ".join(filter(None, text_cells)), "+".join(text_headers))
        if not text:
            text = cells.get_required_text(row, text_headers[-1])  # Reports the empty cell.
        clip = dataset.clips.setdefault(episode, Clip(episode, episode))
        clip.behaviors.append(Line(*cells.parse_span(row, start_header, end_header), text))

    parse_table(path, headers, add_note, problems)


def _select_headers(path: Path, columns: Mapping[str, str]) -> list[str]:
    """Return the clip, start and end headers of the table at `path`, followed by those that form the text."""
    layouts: list[list[str]] = []
    for defaults in (_DEFAULT_HEADERS, _BORIS_HEADERS):
        headers = {**defaults, **columns}
        # "A+B" usually joins two columns, but a single header may also contain a plus sign.
        for text_headers in (re.split("[+,]", headers["text"]), [headers["text"]]):
            layout = [headers["clip"], headers["start"], headers["end"], *text_headers]
            layouts.append([normalize_column_name(header) for header in layout])
    return next((layout for layout in layouts if has_columns(path, layout)), layouts[0])


class _EpisodeResolver:
    """A resolver of a note's `clip` cell: an episode name, a video's file name, or a path to a video."""

    def __init__(self, videos: Mapping[str, Path] | None) -> None:
        self._videos = videos
        self._episode_by_spelling: dict[str, str] = {}
        for episode, path in (videos or {}).items():
            self._episode_by_spelling[normalize_text(path.name).casefold()] = episode
            self._episode_by_spelling[episode.casefold()] = episode
        self._directory_by_episode: dict[str, str] = {}

    def resolve_name(self, cell: str) -> str:
        """Return the episode that `cell` refers to. Raise ValueError if it is unknown or ambiguous."""
        path = PureWindowsPath(cell)  # Accepts both kinds of slash.
        is_video = path.suffix.lower() in VIDEO_SUFFIXES
        if self._videos is None:
            episode = cells.parse_clip_name(Row(0, {"clip": path.stem if is_video else cell}))
        elif cell in self._videos:
            episode = cell
        else:
            episode = self._episode_by_spelling.get((path.stem if is_video else path.name).casefold())
            if not episode:
                raise ValueError(f"no video is named {cell!r}")
        directory = path.parent.name
        if directory:
            first_directory = self._directory_by_episode.setdefault(episode, directory)
            if first_directory != directory:
                raise ValueError(
                    f"{path.name} is in two directories, {first_directory} and {directory}; give each a unique name"
                )
        return episode
