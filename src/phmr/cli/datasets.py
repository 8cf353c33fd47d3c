"""The commands that import and check a dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from phmr.cli.options import DEFAULTS, CommonOptions
from phmr.cli.output import Output, format_list, format_table
from phmr.core.errors import InputError

if TYPE_CHECKING:
    from phmr.stages.importing import ImportSummary

import_app = App(name="import", help="Build a dataset from TVQA's or VLEP's files, or from your own show.")


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _print_import_summary(summary: ImportSummary) -> None:
    script_rows = []
    for script in summary.scripts:
        aligned = "" if script.placed is None else f"{script.placed:.0%}"
        parsed = f"{script.understood:.0%}"
        script_rows.append([script.file, script.layout, parsed, script.lines, script.behaviors, aligned])
    transcribed = f"\nEpisodes transcribed: {summary.transcribed}" if summary.transcribed else ""
    Output.print_result(
        summary,
        format_table(["Script", "Format", "Parsed", "Lines", "Behaviors", "Subtitles aligned"], script_rows),
        f"{summary.dataset}: {_format_counts(summary.counts)}{transcribed}",
        format_table(["Dropped", "Count"], summary.dropped.items()),
        format_list(summary.notes),
    )


def _parse_column_mapping(assignments: Sequence[str]) -> dict[str, str]:
    """Parse `--column` values into a header for each field. Repeated headers for `text` are joined with "+"."""
    headers: dict[str, str] = {}
    for assignment in assignments:
        field, separator, header = assignment.partition("=")
        if not separator:
            raise InputError(f"expected FIELD=HEADER, as in clip=Episode, not {assignment!r}", "--column")
        field = field.strip().lower()
        if field == "text" and field in headers:
            header = f"{headers[field]}+{header}"
        headers[field] = header
    return headers


@import_app.command(name="tvqa")
def import_tvqa(
    *,
    qa: Annotated[list[Path], Parameter(consume_multiple=True)],
    subtitles: Path,
    characters: Path,
    out: Path,
    descriptions: Path | None = None,
    videos: Path | None = None,
    frames: Path | None = None,
    features: Path | None = None,
    recipe: str | None = None,
    durations: Path | None = None,
    show: str | None = None,
    dialogue_margin: float = 0,
    common: CommonOptions = DEFAULTS,
) -> None:
    """Import the questions and subtitles of TVQA or TVQA+.

    Parameters
    ----------
    qa
        Question files.
    subtitles
        JSON Lines file, or directory of subtitle files.
    characters
        Table with the columns name, mbti and aliases.
    out
        Directory of the new dataset.
    descriptions
        TVR's timed descriptions, which are imported as behaviors.
    videos
        Directory of videos that are named after their clips.
    frames
        Directory of TVQA's frame directories.
    features
        HDF5 file, directory of npz files, or HERO's output directory with its two feature directories.
    recipe
        How the features were extracted: hero, hero-2d, hero-3d, tvqa or a TOML file. hero@2 is 2 seconds per row.
    durations
        Clip durations, for resampled features: TVR's tvr_video2dur_idx.json, or a table of clip and duration.
    show
        Import only this show: bbt, friends, met, house, grey or castle.
    dialogue_margin
        Seconds of dialogue to mask on each side of the masked span.
    """
    from phmr.stages import importing

    summary = importing.import_tvqa(
        qa,
        subtitles,
        characters,
        out,
        descriptions=descriptions,
        videos=videos,
        frames=frames,
        features=features,
        recipe=recipe,
        durations=durations,
        show=show,
        dialogue_margin=dialogue_margin,
    )
    _print_import_summary(summary)


@import_app.command(name="vlep")
def import_vlep(
    *,
    questions: Annotated[list[Path], Parameter(consume_multiple=True)],
    subtitles: Path,
    out: Path,
    characters: Path | None = None,
    common: CommonOptions = DEFAULTS,
) -> None:
    """Import VLEP as a forecasting dataset. Its train split gives train and dev, and its dev split gives test.

    Parameters
    ----------
    questions
        Question files, such as vlep_train_release.jsonl and vlep_dev_release.jsonl.
    subtitles
        vlep_subtitles.jsonl.
    out
        Directory of the new dataset.
    characters
        Table with the columns name, mbti and aliases.
    """
    from phmr.stages import importing

    _print_import_summary(importing.import_vlep(questions, subtitles, out, characters=characters))


@import_app.command(name="show")
def import_show(
    *,
    out: Path,
    scripts: Path | None = None,
    videos: Path | None = None,
    subtitles: Path | None = None,
    characters: Path | None = None,
    notes: Annotated[Path | None, Parameter(alias="--behaviors")] = None,
    ask: Literal["behaviors", "lines", "none", "behaviours"] | None = None,
    transcribe: bool = False,
    whisper: str | None = None,
    column: list[str] | None = None,
    subtitle_shift: float = 0,
    language: str | None = None,
    context: float = 60,
    dialogue_margin: float = 0,
    common: CommonOptions = DEFAULTS,
) -> None:
    """Import any of videos, subtitles, scripts and timed notes, and generate questions from behaviors or dialogue.

    Parameters
    ----------
    out
        Directory of the new dataset.
    scripts
        Directory of transcripts or screenplays that are named after their episodes: text, Fountain, HTML or PDF.
    characters
        Table with the columns name, mbti and aliases, and show if there are several. Default: the frequent speakers.
    notes
        Table with the columns clip, start, end and text.
    ask
        What the questions mask: behaviors or lines of dialogue. Default: behaviors, if there are any.
    transcribe
        Transcribe the audio of each episode that has no subtitles.
    whisper
        Whisper model for --transcribe, as a Hugging Face name or a directory. Default: openai/whisper-small.
    videos
        Directory of episodes.
    subtitles
        Directory of subtitle files. Default: files next to the videos, or their embedded tracks.
    column
        Map a field to a header of the notes, as in clip=Episode. May be repeated. text=Subject+Behavior joins two.
    subtitle_shift
        Seconds to add to the subtitle timestamps. May be negative.
    language
        Language of the subtitle file or track to select, as in de, ger or German.
    context
        Seconds of context on each side of the masked span.
    dialogue_margin
        Seconds of dialogue to mask on each side of the masked span.
    """
    from phmr.features.settings import WHISPER
    from phmr.stages import importing

    headers = _parse_column_mapping(column or ())
    summary = importing.import_show(
        notes,
        characters,
        out,
        scripts=scripts,
        videos=videos,
        subtitle_folder=subtitles,
        ask="behaviors" if ask == "behaviours" else ask,
        transcribe=transcribe,
        whisper=whisper or WHISPER,
        workspace=common.open_workspace(),
        columns=headers,
        subtitle_shift=subtitle_shift,
        language=language,
        context=context,
        dialogue_margin=dialogue_margin,
    )
    _print_import_summary(summary)


def check_dataset(dataset: Path, *, common: CommonOptions = DEFAULTS) -> int:
    """Validate a dataset, count its rows, and audit it for leaks."""
    from phmr.stages.check import check

    workspace = common.open_workspace()
    result = check(dataset, workspace.settings.split, workspace.root / "alignments", workspace=workspace)
    alignment_rows = [[episode, f"{fraction:.1%}"] for episode, fraction in result.placed.items()]
    problems = "\n".join(f"{problem.severity}: {problem}" for problem in result.problems)
    Output.print_result(
        result,
        format_table(["Episode", "Subtitles aligned"], alignment_rows),
        f"Alignment of scripts and subtitles: {result.alignment}" if result.alignment else "",
        _format_counts(result.counts) if any(result.counts.values()) else "",
        problems or "No problems found.",
        format_list(result.notes),
    )
    return 0 if result.is_valid else 2
