"""Create a dataset directory from TVQA's or VLEP's files, or from a show's videos, subtitles, scripts and notes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from phmr.core.errors import InputError, Problem
from phmr.core.filesystem import create_directory_atomically, require_new_directory
from phmr.corpus.clip_names import infer_episode
from phmr.corpus.formats.alignments import write_alignments
from phmr.corpus.formats.dataset_reader import parse_dataset, read_characters
from phmr.corpus.formats.dataset_writer import link_media, write_durations, write_tables
from phmr.corpus.formats.episodes import strip_language_tags
from phmr.corpus.formats.layout import find_clip_name_problems, index_by_clip, list_entries, list_videos
from phmr.corpus.problems import has_errors, raise_errors
from phmr.corpus.records import Clip, Dataset
from phmr.corpus.settings import DatasetSettings
from phmr.features.exchange.importing import parse_recipe, read_durations, require_durations
from phmr.features.settings import WHISPER
from phmr.importers.notes import read_notes
from phmr.importers.scripts.elements import ScriptSummary
from phmr.importers.tvqa import read_tvqa
from phmr.importers.vlep import read_vlep
from phmr.stages.workspace import Workspace

if TYPE_CHECKING:
    from phmr.importers.questions.generation import Ask

_DEFAULT_WORKSPACE = Path(".phmr")


class ImportSummary(BaseModel):
    """The result of an import.

    Attributes:
        dataset: The path of the dataset directory.
        counts: The number of rows in each table.
        dropped: The number of inputs that yielded no question or row, by reason.
        notes: Warnings for the user.
        scripts: The statistics of each script.
        transcribed: The number of episodes transcribed by this import, excluding cached transcripts.
    """

    dataset: str
    counts: dict[str, int]
    dropped: dict[str, int]
    notes: list[str] = []
    scripts: list[ScriptSummary] = []
    transcribed: int = 0


def import_tvqa(
    qa: Sequence[Path],
    subtitle_source: Path,
    characters: Path,
    out: Path,
    *,
    descriptions: Path | None = None,
    videos: Path | None = None,
    frames: Path | None = None,
    features: Path | None = None,
    recipe: str | None = None,
    durations: Path | None = None,
    show: str | None = None,
    dialogue_margin: float = 0,
) -> ImportSummary:
    """Create the dataset directory `out` from TVQA's files. The arguments are the options of `phmr import tvqa`."""
    require_new_directory(out)
    if sum(source is not None for source in (videos, frames, features)) > 1:
        raise InputError("give only one of --videos, --frames and --features")
    if bool(features) != bool(recipe):
        raise InputError("--features and --recipe must be given together")
    setting_values: dict[str, Any] = {"dialogue_margin": dialogue_margin}
    if features and recipe:
        parse_recipe(recipe, features)  # Validates the recipe before the tables are read.
        if not features.exists():
            raise InputError("no such file", features)
        setting_values["features"] = str(features.resolve())
        setting_values["feature_recipe"] = str(Path(recipe).resolve()) if recipe.endswith(".toml") else recipe
    settings = DatasetSettings.from_user_input(setting_values, "options")

    imported = read_tvqa(qa, subtitle_source, characters, descriptions, show, settings)
    dataset = imported.dataset
    clip_durations = read_durations(durations) if durations else None
    if features and recipe:
        require_durations(features, parse_recipe(recipe), clip_durations, dataset.clips)

    media_paths = list_videos(_require_directory(videos)) if videos else []
    if frames:
        media_paths = _list_frame_directories(_require_directory(frames))
    problems: list[Problem] = []
    media = {name: path for name, path in index_by_clip(media_paths, problems).items() if name in dataset.clips}
    raise_errors(problems)
    media_directory = videos or frames
    if media_directory and not media:
        raise InputError("contains no video or frame directory named after a clip", media_directory)
    if len(media_paths) > len(media):
        imported.dropped["video or frame folder of no clip"] = len(media_paths) - len(media)

    with _create_dataset_directory(out) as temporary_directory:
        write_tables(dataset, temporary_directory)
        link_media(media, temporary_directory)
        if clip_durations is not None:
            write_durations(clip_durations, temporary_directory)
    warnings = [str(finding) for finding in imported.findings]
    return ImportSummary(dataset=str(out), counts=dataset.count_rows(), dropped=imported.dropped, notes=warnings)


def import_vlep(
    questions: Sequence[Path], subtitles: Path, out: Path, *, characters: Path | None = None
) -> ImportSummary:
    """Create the dataset directory `out` from VLEP's files. The arguments are the options of `phmr import vlep`."""
    require_new_directory(out)
    imported = read_vlep(questions, subtitles, characters)
    with _create_dataset_directory(out) as temporary_directory:
        write_tables(imported.dataset, temporary_directory)
    warnings = [str(finding) for finding in imported.findings]
    return ImportSummary(
        dataset=str(out), counts=imported.dataset.count_rows(), dropped=imported.dropped, notes=warnings
    )


def import_show(
    notes: Path | None,
    characters: Path | None,
    out: Path,
    *,
    scripts: Path | None = None,
    videos: Path | None = None,
    subtitle_folder: Path | None = None,
    ask: Ask | None = None,
    transcribe: bool = False,
    whisper: str = WHISPER,
    workspace: Workspace | None = None,
    columns: Mapping[str, str] | None = None,
    subtitle_shift: float = 0,
    language: str | None = None,
    context: float = 60,
    dialogue_margin: float = 0,
) -> ImportSummary:
    """Create the dataset directory `out` from any combination of videos, subtitles, scripts and timed notes.

    `columns` maps any of "clip", "start", "end" and "text" to its header in `notes`; "A+B" joins two text columns.
    Transcripts and the episodes' splits are stored in `workspace`. The other arguments are the options of
    `phmr import show`.
    """
    # These imports are slow, and `import_tvqa` does not need them.
    from phmr.importers.show.cast import assign_casts
    from phmr.importers.show.questions import add_questions
    from phmr.importers.show.scripts import ScriptAlignmentResult, align_scripts, find_scripts
    from phmr.importers.show.splits import assign_episode_splits, record_splits
    from phmr.importers.show.subtitles import (
        list_subtitle_paths,
        read_dialogue,
        shift_dialogue,
        validate_language,
        warn_missing_subtitles,
    )
    from phmr.importers.transcription import transcribe_videos

    require_new_directory(out)
    if not (notes or scripts or videos or subtitle_folder):
        raise InputError("give at least one of --scripts, --notes, --subtitles and --videos")
    if transcribe and not videos:
        raise InputError("--transcribe needs the episodes' audio; give --videos")
    workspace_directory = workspace.root if workspace else _DEFAULT_WORKSPACE
    if transcribe and workspace_directory.resolve().is_relative_to(out.resolve()):
        raise InputError("would contain the workspace; choose another --out or --workspace", out)
    settings = DatasetSettings.from_user_input({"context": context, "dialogue_margin": dialogue_margin}, "options")
    language_code = validate_language(language)
    problems: list[Problem] = []
    warnings: list[str] = []

    # The videos define the episodes. Without videos the notes and scripts do, and without those the subtitles.
    media = index_by_clip(list_videos(_require_directory(videos)), problems) if videos else {}
    raise_errors(find_clip_name_problems(media))
    cast = read_characters(characters, problems) if characters else []
    dataset = Dataset(settings, [], cast, {name: Clip(name, name) for name in media})
    subtitle_directory = _require_directory(subtitle_folder) if subtitle_folder else videos
    if notes:
        read_notes(notes, columns or {}, dataset, media if videos else None, problems)
    episode_scripts = {}
    if scripts and not has_errors(problems):
        episode_scripts = find_scripts(scripts, dataset, warnings, add_episodes=not videos)
    if not (notes or scripts or videos):
        subtitle_paths = {strip_language_tags(path): path for path in list_subtitle_paths(subtitle_directory)}
        raise_errors(find_clip_name_problems(subtitle_paths))
        dataset.clips = {name: Clip(name, name) for name in subtitle_paths}

    # The dialogue comes from subtitles, or else from transcription.
    warnings += read_dialogue(subtitle_directory, media, dataset, language_code, problems)
    raise_errors(problems)
    shift_dialogue(dataset, subtitle_shift)
    transcribed_count = 0
    if transcribe:
        videos_without_dialogue = {name: path for name, path in media.items() if not dataset.clips[name].dialogue}
        workspace = workspace or Workspace.open(_DEFAULT_WORKSPACE)
        transcripts, transcribed_count = transcribe_videos(workspace, videos_without_dialogue, whisper, language_code)
        for name, lines in transcripts.items():
            dataset.clips[name].dialogue = lines
    if not any(clip.dialogue for clip in dataset.clips.values()):
        if language_code and not transcribe:
            raise InputError(f"no episode has subtitles in {language_code}, or in any other language", "--language")
        if not notes and (subtitle_folder or not scripts):
            detail = ", and no speech was detected" if transcribe else "; give --subtitles, or --transcribe"
            raise InputError(f"no episode has subtitles{detail}", subtitle_directory or "")
    if subtitle_directory or notes:
        warnings += warn_missing_subtitles(dataset, media, episode_scripts)

    # Derive the cast, the speakers and behaviors, the splits and the questions.
    warnings += assign_casts(dataset, {episode: script for episode, (_, script) in episode_scripts.items()})
    alignment = align_scripts(episode_scripts, dataset, warnings) if episode_scripts else ScriptAlignmentResult()
    has_only_note_questions = not scripts and ask in (None, "behaviors")
    assign_episode_splits(dataset, workspace_directory, notes if has_only_note_questions else None)
    dropped = alignment.dropped + add_questions(dataset, ask, alignment, notes, warnings)
    for clip in dataset.clips.values():
        clip.group = infer_episode(clip.group)

    with _create_dataset_directory(out) as temporary_directory:
        write_tables(dataset, temporary_directory)
        write_alignments(alignment.pairs, temporary_directory)
        link_media({name: path for name, path in media.items() if name in dataset.clips}, temporary_directory)
    record_splits(dataset, workspace_directory)
    return ImportSummary(
        dataset=str(out),
        counts=dataset.count_rows(),
        dropped=dropped,
        notes=[*warnings, *map(str, problems)],
        scripts=alignment.summaries,
        transcribed=transcribed_count,
    )


def _require_directory(path: Path) -> Path:
    if not path.is_dir():
        raise InputError("no such directory", path)
    return path


def _list_frame_directories(root: Path) -> list[Path]:
    """List the per-clip frame directories in `root`. TVQA's download nests them in `<show>_frames` directories."""
    directories: list[Path] = []
    for path in list_entries(root):
        if path.is_dir():
            directories += list_entries(path) if path.name.endswith("_frames") else [path]
    return directories


@contextmanager
def _create_dataset_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that becomes `output_directory` only if `run` can read the dataset written to it."""
    with create_directory_atomically(output_directory) as directory:
        yield directory
        problems = parse_dataset(directory).problems
        raise_errors([replace(problem, file=f"the imported {Path(problem.file).name}") for problem in problems])
