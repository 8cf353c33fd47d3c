"""Build a forecasting dataset from VLEP's files: which of two events follows a premise in a clip?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from phmr.core.errors import InputError, Problem
from phmr.core.hashing import hash_to_int
from phmr.corpus.casts import CastIndex
from phmr.corpus.formats import cells
from phmr.corpus.formats.dataset_reader import read_characters
from phmr.corpus.formats.tables import Row, parse_table
from phmr.corpus.problems import raise_errors
from phmr.corpus.records import NOMINAL_SECONDS, Clip, Dataset, Line, Question, Split
from phmr.corpus.settings import DatasetSettings
from phmr.importers.tvqa import ImportedDataset, get_show, parse_span, parse_subtitles

# One clip in this many of VLEP's train split becomes dev.
_DEV_FOLDS = 10
# A YouTube clip is named like `5mjZA7K8oEg_subs_002_00:03:00_00:04:00_ep`.
_YOUTUBE_MARKER = "_subs_"
# In rolling captions, a cue this short only redraws the previous row.
_REDRAW_SECONDS = 0.05


def read_vlep(question_paths: Sequence[Path], subtitle_path: Path, characters: Path | None) -> ImportedDataset:
    """Read VLEP's questions and subtitles. Its train split gives train and dev, and its other splits give test.

    A question's masked span starts where its premise ends. Options are never added as behaviors, since questions share
    them, and each clip is its own group, as in VLEP's splits.
    """
    problems: list[Problem] = []
    cast = read_characters(characters, problems) if characters else []
    dataset = Dataset(DatasetSettings(forecast=True), [], cast, {})
    imported = ImportedDataset(dataset, problems)
    has_shows = any(character.show for character in cast)
    question_ids = set[str]()

    def add_question(row: Row) -> None:
        question = _parse_question(row)
        if question.id in question_ids:
            raise ValueError(f"the example_id {question.id} is repeated")
        question_ids.add(question.id)
        split = _choose_split(row, question.clip)
        show = get_show(question.clip) if has_shows and _YOUTUBE_MARKER not in question.clip else None
        clip = dataset.clips.setdefault(question.clip, Clip(question.clip, question.clip, split, show=show))
        if clip.split != split:
            raise ValueError(f"the clip {clip.name} has questions in VLEP's train split and in another")
        dataset.questions.append(question)

    for path in question_paths:
        parse_table(path, ["example_id", "vid_name", "ts", "events", "split"], add_question, problems)
    raise_errors(problems)
    if not dataset.questions:
        raise InputError("has no questions", question_paths[0])

    premise_ends = defaultdict[str, set[float]](set)
    for question in dataset.questions:
        premise_ends[question.clip].add(question.start)
    clips_without_subtitles = set(dataset.clips)

    def add_dialogue(row: Row) -> None:
        clip = dataset.clips.get(cells.parse_clip_name(row, "vid_name"))
        if clip:
            clips_without_subtitles.discard(clip.name)
            lines = parse_subtitles(row, imported.dropped)
            if _YOUTUBE_MARKER in clip.name:
                lines = list(_drop_repeated_rows(lines))
            for time in sorted(premise_ends[clip.name]):
                lines = [part for line in lines for part in _split_line(line, time)]
            clip.dialogue = lines

    parse_table(subtitle_path, ["vid_name", "sub"], add_dialogue, problems)
    raise_errors(problems)
    if clips_without_subtitles:
        message = (
            f"lacks {len(clips_without_subtitles)} of the questions' clips, such as {min(clips_without_subtitles)}"
        )
        raise InputError(f"{message}; give VLEP's vlep_subtitles.jsonl", subtitle_path)
    dataset.questions = _assign_persons(dataset)
    return imported


def _parse_question(row: Row) -> Question:
    premise = parse_span(row.cells.get("ts"))
    if not premise:
        raise ValueError(f"ts must be a start and an end in seconds, not {row.cells.get('ts')!r}")
    options = cells.parse_options(Row(row.line, {"options": row.cells.get("events")}))
    return Question(
        id=cells.get_required_text(row, "example_id"),
        clip=cells.parse_clip_name(row, "vid_name"),
        start=premise[1],
        end=round(premise[1] + NOMINAL_SECONDS, 6),
        options=options,
        answer=cells.parse_answer(row, len(options)),
    )


def _choose_split(row: Row, clip_name: str) -> Split:
    vlep_split = cells.parse_split(row)
    if vlep_split is None:
        raise ValueError("split is missing")
    if vlep_split != "train":
        return "test"
    return "dev" if hash_to_int(clip_name) % _DEV_FOLDS == 0 else "train"


def _drop_repeated_rows(lines: Sequence[Line]) -> Iterator[Line]:
    """Yield each word of YouTube's rolling captions once. VLEP joins a cue's rows, the first of which is a repeat."""
    previous_text = ""
    for line in lines:
        is_redraw = line.end - line.start < _REDRAW_SECONDS and previous_text.endswith(line.text)
        new_text = line.text.removeprefix(f"{previous_text} ")
        previous_text = line.text
        if not is_redraw:
            yield replace(line, text=new_text)


def _split_line(line: Line, time: float) -> list[Line]:
    """Split `line` at `time` if that is inside it, so that the words spoken during the premise stay visible.

    Words are assumed to be evenly spaced. The one that is being spoken at `time` goes to the masked part.
    """
    if not line.start < time < line.end:
        return [line]
    words = line.text.split()
    word_count = int(len(words) * (time - line.start) / (line.end - line.start))
    if not word_count:
        return [line]
    return [
        replace(line, end=time, text=" ".join(words[:word_count])),
        replace(line, start=time, text=" ".join(words[word_count:])),
    ]


def _assign_persons(dataset: Dataset) -> list[Question]:
    """Set each question's person to the listed character that both options name first, so that it favors neither."""
    casts = CastIndex.from_dataset(dataset)
    names = {character.key: character.name for character in dataset.characters}
    questions = []
    for question in dataset.questions:
        matcher = casts.get_name_matcher(question.clip)
        first_keys = {next(iter(matcher.find_all(option)), "") for option in question.options}
        questions.append(replace(question, person=names.get(first_keys.pop()) if len(first_keys) == 1 else None))
    return questions
