"""Read and validate a dataset directory."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from phmr.core.errors import InputError, Problem, WorkError
from phmr.core.hashing import hash_file, hash_values
from phmr.core.settings import read_toml
from phmr.corpus.casts import select_cast
from phmr.corpus.clip_names import infer_episode, infer_show
from phmr.corpus.formats import cells
from phmr.corpus.formats.alignments import find_poor_alignments, read_alignments
from phmr.corpus.formats.cues import Cue, read_cues
from phmr.corpus.formats.layout import (
    find_media,
    find_misnamed_files,
    get_table_name,
    is_settings_file,
    list_entries,
    list_subtitle_files,
    match_clip_name,
)
from phmr.corpus.formats.subtitle_selection import SubtitleSource, format_forced_warning, select_subtitles
from phmr.corpus.formats.subtitles import extract_utterances
from phmr.corpus.formats.tables import Row, has_columns, parse_table
from phmr.corpus.names import NameMatcher, normalize_name
from phmr.corpus.problems import create_finding, raise_errors
from phmr.corpus.records import Character, Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings, SplitSettings
from phmr.corpus.splits import NO_QUESTIONS, assign_splits, find_empty_splits, has_cross_group_options
from phmr.corpus.traits import MBTI, SCHEMES

_MAX_READ_ATTEMPTS = 5


@dataclass(slots=True)
class ParsedDataset:
    """The result of parsing a dataset `directory`. If `problems` has an error, `dataset` holds only the valid rows."""

    directory: Path
    dataset: Dataset
    media: dict[str, Path]
    problems: list[Problem]


def find_settings_file(directory: Path) -> Path | None:
    """Return the `dataset.toml` in `directory`, or None."""
    return next(filter(is_settings_file, list_entries(directory)), None)


def list_text_files(directory: Path) -> list[Path]:
    """List every file in `directory` that `parse_dataset` parses."""
    paths = [path for path in list_entries(directory) if get_table_name(path) or is_settings_file(path)]
    return paths + list_subtitle_files(directory)


def read_characters(path: Path, problems: list[Problem]) -> list[Character]:
    """Read the character list at `path`, sorted by show and name, and append its errors and findings to `problems`."""
    # For each normalized alias, the line that defines it in each show.
    alias_lines = defaultdict[str, dict[str | None, int]](dict)

    def parse_row(row: Row) -> Character:
        character = cells.parse_character(row)
        for alias in (character.name, *character.aliases):
            lines_by_show = alias_lines[normalize_name(alias)]
            for show, line_number in lines_by_show.items():
                is_same_cast = not character.show or show in (None, character.show)
                if is_same_cast and line_number != row.line:
                    raise ValueError(f"{alias!r} already names the character on line {line_number}")
            lines_by_show[character.show] = row.line
        return character

    required_columns, optional_columns = _choose_character_columns(path)
    characters = parse_table(path, required_columns, parse_row, problems, optional_columns)
    for scheme_name, scheme in SCHEMES.items():
        labels = [getattr(character, scheme_name) for character in characters]
        if len({type(label) for label in labels if label}) > 1:
            message = f"some characters have {scheme.label} letters and some have scores; give all of them one kind"
            problems.append(Problem(str(path), None, message))
    return sorted(characters, key=lambda character: (character.show or "", character.name))


def _choose_character_columns(path: Path) -> tuple[list[str], list[str]]:
    """Return the required and the optional columns of the character list at `path`.

    The first set of trait columns of which the table has any is required, so that an error names the missing ones.
    """
    column_sets: list[Sequence[str]] = []
    for scheme in SCHEMES.values():
        column_sets.append([scheme.name])
        if scheme.columns:
            column_sets.append(scheme.columns)
    trait_columns = column_sets[0]
    for columns in column_sets:
        if any(has_columns(path, ["name", column]) for column in columns):
            trait_columns = columns
            break
    other_columns = [column for columns in column_sets for column in columns if column not in trait_columns]
    return ["name", *trait_columns], ["aliases", "show", *other_columns]


def parse_dataset(directory: Path) -> ParsedDataset:
    """Parse the dataset in `directory`, collecting every problem instead of stopping at the first."""
    if not directory.is_dir():
        raise InputError("no such dataset directory", directory)
    return _DatasetParser(directory).parse_directory()


class _DatasetParser:
    """The state of one pass over a dataset directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.problems: list[Problem] = []
        self.clips: dict[str, Clip] = {}
        self.questions: dict[str, Question] = {}
        # The line number of each clip's and question's first row, for error messages.
        self.clip_lines: dict[str, int] = {}
        self.question_lines: dict[str, int] = {}
        self.group_splits: dict[str, str] = {}
        self.clips_with_explicit_show: set[str] = set()
        self.clips_with_explicit_group: set[str] = set()
        self.matchers_by_show: dict[str | None, NameMatcher] = {}
        self.table_paths = self.find_tables()
        characters_path = self.table_paths.get("characters")
        self.characters = read_characters(characters_path, self.problems) if characters_path else []
        # The character list's spelling of each show, by its case-folded name.
        self.shows = {character.show.casefold(): character.show for character in self.characters if character.show}

    def parse_directory(self) -> ParsedDataset:
        self.read_table("clips", ["clip"], ["group", "split", "show"], self.add_clip)
        self.read_table("questions", ["id", "clip", "start", "end"], ["answer", "person"], self.add_question)
        self.read_table("behaviors", ["clip", "start", "end", "text"], ["question"], self.add_behavior)
        self.read_table("dialogue", ["clip", "start", "end", "text"], ["speaker"], self.add_utterance)
        self.problems += find_misnamed_files(self.directory)
        media = find_media(self.directory, self.problems)
        table_clip_names = set(self.clips)
        paths_by_clip = self.read_subtitles(table_clip_names | set(media)) | media
        settings = self.read_settings()
        self.problems += _find_nominal_time_conflicts(self.clips.values(), media, settings, self.directory)

        for name in paths_by_clip:
            self.get_or_create_clip(name)
        unmatched_paths = [path for name, path in paths_by_clip.items() if name not in table_clip_names]
        if unmatched_paths:
            message = f"{len(unmatched_paths)} files match no clip in any table, and are read as separate clips"
            self.problems.append(create_finding("unmatched-file", unmatched_paths[0], message))

        self.infer_shows()
        self.infer_groups()
        for clip in self.clips.values():
            clip.dialogue.sort(key=lambda line: (line.start, line.end))
            clip.behaviors.sort(key=lambda line: (line.start, line.end, line.text))
        clips = dict(sorted(self.clips.items()))
        dataset = Dataset(settings, list(self.questions.values()), self.characters, clips, self.choose_scheme())
        return ParsedDataset(self.directory, dataset, media, self.problems)

    def find_tables(self) -> dict[str, Path]:
        """Map each table's name to its file, and report any second file for the same table."""
        table_paths: dict[str, Path] = {}
        for path in list_entries(self.directory):
            name = get_table_name(path)
            if name in table_paths:
                self.problems.append(Problem(str(path), None, f"{table_paths[name].name} is the same table; keep one"))
            elif name:
                table_paths[name] = path
        return table_paths

    def choose_scheme(self) -> str:
        """Return the name of the first trait scheme in which a character has a label, or else MBTI's."""
        for scheme_name in SCHEMES:
            if any(getattr(character, scheme_name) for character in self.characters):
                return scheme_name
        return MBTI.name

    def infer_shows(self) -> None:
        """Infer shows again with all clip names known, which distinguishes a film's sequel from a series' episode."""
        clip_names = {name.casefold() for name in self.clips}
        for name, clip in self.clips.items():
            if clip.show and name not in self.clips_with_explicit_show:
                clip.show = infer_show(name, self.shows.values(), clip_names)

    def infer_groups(self) -> None:
        """Group the clips that have no `group` by episode, unless `clips.split` divides that episode."""
        clips_by_episode = defaultdict[str, list[Clip]](list)
        for name, clip in self.clips.items():
            if name not in self.clips_with_explicit_group:
                clips_by_episode[infer_episode(name)].append(clip)
        for episode, clips in clips_by_episode.items():
            explicit_splits = {self.group_splits.get(episode), *(clip.split for clip in clips)} - {None}
            if len(explicit_splits) <= 1:
                for clip in clips:
                    clip.group = episode

    def read_table(
        self, name: str, required: Sequence[str], optional: Sequence[str], add_row: Callable[[Row], None]
    ) -> None:
        """Call `add_row` on each row of the table `name`, if it exists. `required` and `optional` are its columns."""
        if name in self.table_paths:
            parse_table(self.table_paths[name], required, add_row, self.problems, optional)

    def read_settings(self) -> DatasetSettings:
        """Read `dataset.toml`, or return the defaults if it is missing or invalid."""
        path = find_settings_file(self.directory)
        try:
            return DatasetSettings.from_user_input(read_toml(path), path) if path else DatasetSettings()
        except InputError as error:
            self.problems += error.problems
            return DatasetSettings()

    def get_or_create_clip(self, name: str) -> Clip:
        if name not in self.clips:
            self.clips[name] = Clip(name, group=name, show=infer_show(name, self.shows.values()))
        return self.clips[name]

    def canonicalize_name(self, clip: Clip, name: str | None) -> str | None:
        """Return the character list's spelling of `name` in the show of `clip`, or `name` if it is not listed."""
        if clip.show not in self.matchers_by_show:
            self.matchers_by_show[clip.show] = NameMatcher(select_cast(clip.show, self.characters))
        return self.matchers_by_show[clip.show].match_exact(name) or name

    def add_clip(self, row: Row) -> None:
        name = cells.parse_clip_name(row)
        show = cells.get_optional_text(row, "show") if "show" in row.cells else infer_show(name, self.shows.values())
        group = cells.get_optional_text(row, "group")
        clip = Clip(
            name,
            group or name,
            cells.parse_split(row),
            show=show and self.shows.get(show.casefold(), show),
            has_nominal_times=(cells.get_optional_text(row, "times") or "").lower() == "nominal",
        )
        if "show" in row.cells:
            self.clips_with_explicit_show.add(name)
        if group:
            self.clips_with_explicit_group.add(name)
        first_line = self.clip_lines.setdefault(name, row.line)
        if self.clips.setdefault(name, clip) != clip:
            raise ValueError(f"the clip {name!r} has another group or split on line {first_line}")
        if clip.split:
            group_split = self.group_splits.setdefault(clip.group, clip.split)
            if group_split != clip.split:
                raise ValueError(f"the group {clip.group!r} is in two splits, {group_split} and {clip.split}")

    def add_question(self, row: Row) -> None:
        question_id = cells.get_required_text(row, "id")
        first_line = self.question_lines.setdefault(question_id, row.line)
        if first_line != row.line:
            raise ValueError(f"the id {question_id!r} is already used on line {first_line}")
        options = cells.parse_options(row)
        clip = self.get_or_create_clip(cells.parse_clip_name(row))
        start, end = cells.parse_span(row)
        self.questions[question_id] = Question(
            question_id,
            clip.name,
            start,
            end,
            options,
            answer=cells.parse_answer(row, len(options)),
            person=self.canonicalize_name(clip, cells.get_optional_text(row, "person")),
            generated=(cells.get_optional_text(row, "generated") or "").lower() in ("true", "yes", "1"),
        )

    def add_behavior(self, row: Row) -> None:
        question_id = cells.get_optional_text(row, "question")
        hidden_from = cells.parse_list(row, "hidden_from")
        start, end = cells.parse_span(row)
        text = cells.get_required_text(row, "text")
        clip = self.get_or_create_clip(cells.parse_clip_name(row))
        clip.behaviors.append(Line(start, end, text, question=question_id, hidden_from=hidden_from))

    def add_utterance(self, row: Row) -> None:
        clip_name = cells.parse_clip_name(row)
        start, end = cells.parse_span(row)
        if "text" not in row.cells:
            raise ValueError("text is missing")
        text = cells.get_optional_text(row, "text")
        if text:
            clip = self.get_or_create_clip(clip_name)
            speaker = self.canonicalize_name(clip, cells.get_optional_text(row, "speaker"))
            clip.dialogue.append(Line(start, end, text, speaker))

    def read_subtitles(self, clip_names: set[str]) -> dict[str, Path]:
        """Read `subtitles/` into the clips' dialogue, matching files to `clip_names`. Return each clip's first file."""
        sources_by_clip = defaultdict[str, list[SubtitleSource]](list)
        for path in list_subtitle_files(self.directory):
            clip = self.get_or_create_clip(match_clip_name(path, clip_names))
            sources_by_clip[clip.name].append(SubtitleSource.from_file(path, clip.name))

        cues_by_clip: dict[str, list[Cue]] = {}
        for name, sources in sources_by_clip.items():
            try:
                source = select_subtitles(sources, None)
                if self.clips[name].dialogue:
                    message = f"the clip {name!r} already has dialogue in {self.table_paths['dialogue'].name}; keep one"
                    raise InputError(message, source.path)
                cues_by_clip[name] = read_cues(source.path)
                if source.is_forced:
                    self.problems.append(create_finding("forced-subtitles", source.path, format_forced_warning(source)))
            except InputError as error:
                self.problems += error.problems

        for name, lines in extract_utterances(cues_by_clip, NameMatcher(self.characters)).items():
            clip = self.clips[name]
            clip.dialogue = [replace(line, speaker=self.canonicalize_name(clip, line.speaker)) for line in lines]
        return {name: sources[0].path for name, sources in sources_by_clip.items()}


def _find_nominal_time_conflicts(
    clips: Collection[Clip], media: Mapping[str, Path], settings: DatasetSettings, directory: Path
) -> list[Problem]:
    """Return an error for each video or feature file of `clips` with nominal times, which give only the line order."""
    nominal_clips = [clip for clip in clips if clip.has_nominal_times]
    paths = {media[name] for clip in nominal_clips for name in (clip.name, clip.group) if name in media}
    if settings.features and nominal_clips and len(nominal_clips) == len(clips):
        paths.add(directory / settings.features)
    message = (
        "cannot be aligned with a script's nominal times; import again with --videos, and subtitles or --transcribe"
    )
    return [Problem(str(path), None, message, kind="nominal-times") for path in sorted(paths)]


def _hash_directory(directory: Path) -> str:
    """Hash the content of the text files, and the names of the media files, in the dataset `directory`."""
    media_names = [path.name for path in find_media(directory, []).values()]
    file_hashes = [(path.name, path.is_file() and hash_file(path)) for path in list_text_files(directory)]
    return hash_values(file_hashes, media_names)


@lru_cache(maxsize=1)
def _parse_dataset_cached(directory: Path, content_hash: str) -> ParsedDataset:
    """Call `parse_dataset`. `content_hash` serves only as part of the cache key."""
    return parse_dataset(directory)


def read_consistently(directory: Path) -> ParsedDataset:
    """Parse `directory`, retrying if a file changes meanwhile so that two versions never mix.

    The last result is cached while the directory is unchanged.
    """
    for _ in range(_MAX_READ_ATTEMPTS):
        content_hash = _hash_directory(directory)
        parsed = _parse_dataset_cached(directory, content_hash)
        if _hash_directory(directory) == content_hash:
            return parsed
        _parse_dataset_cached.cache_clear()
    raise WorkError(f"{directory}: the tables kept changing while they were read ({_MAX_READ_ATTEMPTS} attempts)")


def read_valid_dataset(directory: Path, splits: Sequence[SplitSettings] = ()) -> ParsedDataset:
    """Read `directory`. Raise `InputError` if it has errors, or if any of `splits` leaves train, dev or test empty."""
    parsed = read_consistently(directory)
    raise_errors(parsed.problems)
    for split in splits:
        raise_errors(find_split_problems(parsed, split))
    return parsed


def collect_findings(parsed: ParsedDataset) -> list[Problem]:
    """Collect the findings about the files of the valid dataset `parsed`. The audit adds those about its content."""
    return [*parsed.problems, *find_poor_alignments(read_alignments(parsed.directory, []))]


def read_question_dataset(directory: Path) -> Dataset:
    """Read `directory`. Raise `InputError` if it has errors or no questions."""
    dataset = read_valid_dataset(directory).dataset
    if not dataset.questions:
        raise InputError([Problem(str(directory), None, NO_QUESTIONS, kind="no-questions")])
    return dataset


def find_split_problems(parsed: ParsedDataset, split: SplitSettings) -> list[Problem]:
    """Return the errors that prevent splitting `parsed` with the settings `split`."""
    if split.fold is not None and has_cross_group_options(parsed.dataset):
        message = "generated questions share their options within a split, so folds would leak; use the dataset's split"
        return [Problem(str(parsed.directory), None, message)]
    problems = find_empty_splits(assign_splits(parsed.dataset, split))
    return [Problem(str(parsed.directory), None, problem.cause, kind=problem.kind) for problem in problems]
