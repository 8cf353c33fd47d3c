"""Read each episode's dialogue from subtitle files or embedded subtitle tracks."""

import tempfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from phmr.core.errors import InputError, Problem
from phmr.corpus.formats.cues import FORMATS, Cue, read_cues
from phmr.corpus.formats.episodes import EpisodeMatcher, strip_language_tags
from phmr.corpus.formats.layout import list_entries, match_clip_name
from phmr.corpus.formats.subtitle_selection import (
    SubtitleSource,
    format_forced_warning,
    has_language,
    parse_language,
    select_subtitles,
)
from phmr.corpus.formats.subtitles import extract_utterances
from phmr.corpus.names import NameMatcher
from phmr.corpus.problems import format_examples
from phmr.corpus.records import Dataset
from phmr.features.video.probe import VideoError
from phmr.features.video.tracks import list_subtitle_tracks, save_track


def list_subtitle_paths(directory: Path | None) -> list[Path]:
    """List the subtitle files in `directory`, or none if it is None."""
    return [path for path in list_entries(directory) if path.suffix.lower() in FORMATS] if directory else []


def validate_language(language: str | None) -> str | None:
    """Return the code for the `--language` value, or None if it is unset. Raise InputError if it is unknown."""
    if not language:
        return None
    code = parse_language(language)
    if not code:
        raise InputError(f"{language!r} is not a language; give a code or a name, such as de or German", "--language")
    return code


def read_dialogue(
    directory: Path | None,
    videos: Mapping[str, Path],
    dataset: Dataset,
    language_code: str | None,
    problems: list[Problem],
) -> list[str]:
    """Set each clip's dialogue from the files in `directory` or the tracks of `videos`. Return warnings."""
    matcher = EpisodeMatcher(dataset.clips)
    files_by_clip: dict[str, list[SubtitleSource]] = {}
    for path in list_subtitle_paths(directory):
        clip_name = matcher.match(path) or strip_language_tags(path)
        base_name = clip_name if match_clip_name(path, [clip_name]) == clip_name else strip_language_tags(path)
        files_by_clip.setdefault(clip_name, []).append(SubtitleSource.from_file(path, base_name))
    warnings = [
        f"Skipped {files[0].path}: matches no episode."
        for clip_name, files in files_by_clip.items()
        if clip_name not in dataset.clips
    ]

    selected_sources: list[SubtitleSource] = []
    cues_by_clip: dict[str, list[Cue]] = {}
    for clip_name in dataset.clips:
        try:
            selection = _read_episode_cues(files_by_clip.get(clip_name, []), videos.get(clip_name), language_code)
        except InputError as error:
            problems += error.problems
        except (VideoError, OSError) as error:
            problems.append(Problem(str(videos.get(clip_name, clip_name)), None, str(error)))
        else:
            if selection:
                source, cues = selection
                selected_sources.append(source)
                cues_by_clip[clip_name] = cues
    for clip_name, lines in extract_utterances(cues_by_clip, NameMatcher(dataset.characters)).items():
        dataset.clips[clip_name].dialogue = lines

    warnings += [f"{format_forced_warning(source)}." for source in selected_sources if source.is_forced]
    untagged = [str(source) for source in selected_sources if not source.language]
    if language_code and untagged:
        examples = format_examples(untagged)
        warnings.append(f"These subtitles have no language tag, and are assumed to be in {language_code}: {examples}")
    return warnings


def shift_dialogue(dataset: Dataset, seconds: float) -> None:
    """Shift every line of dialogue by `seconds`, dropping those that then end before time 0."""
    for clip in dataset.clips.values():
        shifted_lines = []
        for line in clip.dialogue:
            start = round(line.start + seconds, 3)
            end = round(line.end + seconds, 3)
            if end >= 0:
                shifted_lines.append(replace(line, start=max(start, 0), end=end))
        clip.dialogue = shifted_lines


def warn_missing_subtitles(
    dataset: Dataset, video_episodes: Collection[str], script_episodes: Collection[str]
) -> list[str]:
    """Return warnings about episodes without subtitles, and about videos that are unusable as a result."""
    missing = [clip.name for clip in dataset.clips.values() if not clip.dialogue]
    if not missing:
        return []
    warnings = [f"{len(missing)} episodes have no subtitles: {format_examples(missing)}"]
    unusable_videos = [
        name
        for name in missing
        if name in video_episodes and name in script_episodes and not dataset.clips[name].behaviors
    ]
    if unusable_videos:
        warnings.append(
            f"Skipped {len(unusable_videos)} videos, because a script alone has no times; "
            f"give subtitles or --transcribe to use them: {format_examples(unusable_videos)}"
        )
    return warnings


def _read_episode_cues(
    files: list[SubtitleSource], video: Path | None, language_code: str | None
) -> tuple[SubtitleSource, list[Cue]] | None:
    """Select and read an episode's subtitles, if any. Open `video` only if none of `files` is suitable."""
    has_suitable_file = any(not file.is_forced and has_language(file, language_code) for file in files)
    tracks = {}
    if video and not has_suitable_file:
        tracks = {
            SubtitleSource.from_track(video, track.index, track.language, track.title or "", track.forced): track
            for track in list_subtitle_tracks(video)
        }
    if not files and not tracks:
        return None
    source = select_subtitles([*files, *tracks], language_code, "choose one with --language")
    if source.track is None:
        return source, read_cues(source.path)
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            return source, read_cues(save_track(source.path, tracks[source], Path(temporary_directory)))
        except InputError as error:
            raise InputError(f"track {source.track}: {error.problems[0].cause}", source.path) from None
