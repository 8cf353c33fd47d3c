"""Write a dataset directory, for the importers and the demo."""

import csv
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from phmr.corpus.records import Character, Clip, Dataset, Line, Question
from phmr.corpus.traits import MBTI, SCHEMES


def write_tables(dataset: Dataset, directory: Path) -> None:
    """Write the tables and settings of `dataset` into `directory`."""
    clips = dataset.clips.values()
    write_jsonl(directory / "questions.jsonl", map(_serialize_question, dataset.questions))
    for table_name in ("behaviors", "dialogue"):
        rows = (_serialize_line(clip.name, line) for clip in clips for line in getattr(clip, table_name))
        write_jsonl(directory / f"{table_name}.jsonl", rows)
    _write_characters(directory / "characters.csv", dataset.characters)
    _write_clips(directory / "clips.csv", clips)
    settings = dataset.settings.model_dump(exclude_none=True)
    toml = "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items())
    (directory / "dataset.toml").write_text(toml, encoding="utf-8")


def _serialize_question(question: Question) -> dict[str, Any]:
    row = {field.name: getattr(question, field.name) for field in fields(question)}
    row["generated"] = question.generated or None
    return row


def _serialize_line(clip_name: str, line: Line) -> dict[str, Any]:
    return {
        "clip": clip_name,
        "start": line.start,
        "end": line.end,
        "speaker": line.speaker,
        "question": line.question,
        "hidden_from": line.hidden_from or None,
        "text": line.text,
    }


def _write_clips(path: Path, clips: Collection[Clip]) -> None:
    columns: dict[str, list[str | None]] = {
        "clip": [clip.name for clip in clips],
        "group": [clip.group for clip in clips],
        "split": [clip.split for clip in clips],
    }
    if any(clip.show for clip in clips):
        columns["show"] = [clip.show for clip in clips]
    if any(clip.has_nominal_times for clip in clips):
        columns["times"] = ["nominal" if clip.has_nominal_times else None for clip in clips]
    _write_csv(path, list(columns), zip(*columns.values()))


def _serialize_traits(character: Character) -> dict[str, str]:
    """Return the cells of the character list that hold the types or scores of `character`."""
    trait_cells = {}
    for scheme_name, scheme in SCHEMES.items():
        personality = getattr(character, scheme_name)
        if isinstance(personality, str):
            trait_cells[scheme_name] = personality
        elif personality:
            trait_cells.update(zip(scheme.columns, map(str, personality)))
    return trait_cells


def _write_characters(path: Path, characters: Sequence[Character]) -> None:
    trait_rows = [_serialize_traits(character) for character in characters]
    trait_columns = list(dict.fromkeys(column for row in trait_rows for column in row))
    header = ["name", *(trait_columns or [MBTI.name]), "aliases"]
    if any(character.show for character in characters):
        header.insert(0, "show")
    rows = []
    for character, trait_cells in zip(characters, trait_rows):
        row = {"show": character.show, "name": character.name, "aliases": ";".join(character.aliases), **trait_cells}
        rows.append([row.get(column) for column in header])
    _write_csv(path, header, rows)


def write_durations(durations: Mapping[str, float], directory: Path) -> None:
    """Write `durations`, in seconds by clip name, into the dataset `directory`."""
    rows = [(clip_name, str(seconds)) for clip_name, seconds in durations.items()]
    _write_csv(directory / "durations.csv", ("clip", "duration"), rows)


def link_media(media: Mapping[str, Path], directory: Path) -> None:
    """Symlink each clip's video or frame directory in `media` into the dataset `directory`, without copying it."""
    for clip_name, path in media.items():
        link = directory / "frames" / clip_name if path.is_dir() else directory / "videos" / f"{clip_name}{path.suffix}"
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(path.resolve())


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write `rows` to `path` as JSON Lines, omitting fields whose value is None."""
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            record = {key: value for key, value in row.items() if value is not None}
            file.write(json.dumps(record, ensure_ascii=False) + "\n")


def _escape_formula(cell: str | None) -> str | None:
    """Prefix `cell` with a space if a spreadsheet would evaluate it as a formula. The reader strips the space."""
    return f" {cell}" if cell and cell[0] in "=+-@" else cell


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | None]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        for row in rows:
            writer.writerow(map(_escape_formula, row))
