"""Build a dataset from TVQA's files. Rules replace the manual annotation of the paper's authors."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from phmr.core.errors import InputError, Problem
from phmr.core.hashing import hash_to_int
from phmr.core.text import normalize_text
from phmr.corpus.formats import cells
from phmr.corpus.formats.cues import FORMATS, read_cues
from phmr.corpus.formats.dataset_reader import read_characters
from phmr.corpus.formats.layout import list_entries
from phmr.corpus.formats.subtitles import extract_utterances
from phmr.corpus.formats.tables import Row, parse_table
from phmr.corpus.names import NameMatcher
from phmr.corpus.problems import raise_errors
from phmr.corpus.records import Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings

_TIME_CLAUSE = re.compile(r"\b(?:right |just |immediately )?(?:when|after|before|while|during)\b", re.IGNORECASE)
_QUESTION_WORD = re.compile(r"\b(?:what|who|whom|whose|where|why|how|which)\b", re.IGNORECASE)
_AUXILIARY = r"did|does|do|is|was|are|were|has|have|had|will|would|can|could"
_INVERTED_QUESTION = re.compile(
    rf"(?P<question_word>\w+)(?P<modifier>(?: \S+){{0,4}}?) (?P<auxiliary>{_AUXILIARY}) (?P<clause>.+)", re.IGNORECASE
)
_SUBJECT = re.compile(r"(?:[A-Z][\w.]*(?: 's \w+| ,| and| \.)? ?)+|(?:the|his|her|their) \w+ ?|\w+ ?")
_PRONOUN = re.compile(r"he|she|they", re.IGNORECASE)
# A double episode is one group: friends_s06e24-25_seg02_clip_40.
_CLIP_NAME = re.compile(r"(?P<episode>(?:(?P<show>\w+?)_)?s\d+e\d+[^_]*)_.*")
_SPEAKER_PREFIX = re.compile(r"([^:]{1,40}?) : ?")
_MAX_SPEAKER_WORDS = 4
_TVQA_ANSWER_COUNT = 5
_DISTRACTOR_COUNT = 3


@dataclass(slots=True)
class ImportedDataset:
    """A dataset built from a benchmark's files. `dropped` counts the skipped rows, by reason."""

    dataset: Dataset
    findings: list[Problem]
    dropped: Counter[str] = field(default_factory=Counter)


def read_tvqa(
    question_paths: Sequence[Path],
    subtitle_source: Path,
    characters: Path,
    descriptions: Path | None,
    show: str | None,
    settings: DatasetSettings,
) -> ImportedDataset:
    """Read TVQA's questions, subtitles and descriptions.

    `show` is a clip prefix such as `friends`, or `bbt` for the clips that have none.
    """
    problems: list[Problem] = []
    dataset = Dataset(settings, [], read_characters(characters, problems), {})
    builder = _DatasetBuilder(dataset, show)
    for path in question_paths:
        parse_table(path, ["qid", "vid_name", "q"], builder.add_question, problems)
    if descriptions:
        parse_table(descriptions, ["vid_name", "ts", "desc"], builder.add_description, problems)
    if subtitle_source.is_dir():
        paths = [path for path in list_entries(subtitle_source) if path.suffix.lower() in FORMATS]
        cues = {path.stem: read_cues(path) for path in paths if builder.ensure_clip(path.stem)}
        for clip_name, lines in extract_utterances(cues, builder.names).items():
            dataset.clips[clip_name].dialogue = [replace(line, speaker=_parse_speaker(line.speaker)) for line in lines]
    else:
        parse_table(subtitle_source, ["vid_name", "sub"], builder.add_dialogue, problems)
    raise_errors(problems)
    if not dataset.questions:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in builder.dropped.items())
        raise InputError(f"no question was imported ({reasons or 'the file has none'})", question_paths[0])
    return ImportedDataset(dataset, problems, builder.dropped)


class _DatasetBuilder:
    """A builder that adds the TVQA rows of `show` to `dataset`, and counts the skipped ones in `dropped`."""

    def __init__(self, dataset: Dataset, show: str | None) -> None:
        self.dataset = dataset
        self.show = show.lower() if show else None
        self.names = NameMatcher(dataset.characters)
        self.dropped: Counter[str] = Counter()
        self._seen_questions: dict[str, tuple[str, str]] = {}

    def ensure_clip(self, name: str) -> Clip | None:
        """Return the clip `name`, creating it if necessary, or None if it belongs to another show."""
        if self.show and self.show != get_show(name):
            return None
        match = _CLIP_NAME.fullmatch(name)
        return self.dataset.clips.setdefault(name, Clip(name, group=match["episode"] if match else name))

    def add_question(self, row: Row) -> None:
        """Add the question in `row`, and its gold answer as a behavior."""
        question_id = cells.get_required_text(row, "qid")
        text = cells.get_required_text(row, "q")
        clip_name = cells.parse_clip_name(row, "vid_name")
        answers = [cells.get_optional_text(row, f"a{index}") for index in range(_TVQA_ANSWER_COUNT)]
        gold_index = cells.parse_answer(row, len(answers), "answer_idx")
        is_repeated = question_id in self._seen_questions
        if self._seen_questions.setdefault(question_id, (clip_name, text)) != (clip_name, text):
            raise ValueError(f"the qid {question_id} already belongs to another question")
        clip = self.ensure_clip(clip_name)
        span = parse_span(row.cells.get("ts"))
        statements = [build_statement(text, answer) if answer else None for answer in answers]
        people = self.names.find_all(text)
        if is_repeated:
            self.dropped["repeated question"] += 1
        elif clip is None:
            self.dropped["another show"] += 1
        elif span is None:
            self.dropped["no valid span"] += 1
        elif not people:
            self.dropped["names no listed character"] += 1
        elif not (options := _select_options(question_id, statements, gold_index)):
            self.dropped["fewer than four different options"] += 1
        else:
            gold_statement = None if gold_index is None else statements[gold_index]
            answer_index = options.index(gold_statement) if gold_statement else None
            self.dataset.questions.append(Question(question_id, clip_name, *span, options, answer_index, people[0]))
            if gold_statement:
                clip.behaviors.append(Line(*span, gold_statement, question=question_id))

    def add_description(self, row: Row) -> None:
        """Add the description in `row` as a behavior."""
        clip = self.ensure_clip(cells.parse_clip_name(row, "vid_name"))
        span = parse_span(row.cells.get("ts"))
        if clip and span:
            clip.behaviors.append(Line(*span, cells.get_required_text(row, "desc")))
        elif clip:
            self.dropped["description with no valid span"] += 1

    def add_dialogue(self, row: Row) -> None:
        """Add the subtitles in `row` as a clip's dialogue."""
        clip = self.ensure_clip(cells.parse_clip_name(row, "vid_name"))
        if clip:
            clip.dialogue += parse_subtitles(row, self.dropped)


def get_show(clip_name: str) -> str:
    """Return the show prefix of `clip_name`, such as `friends`, or `bbt` for the clips that have none."""
    match = _CLIP_NAME.fullmatch(clip_name)
    return (match and match["show"]) or "bbt"


def parse_subtitles(row: Row, dropped: Counter[str]) -> list[Line]:
    """Parse the `sub` column of `row`, in which a cue may start with ` Name : `. Count unusable cues in `dropped`."""
    cues = row.cells.get("sub")
    if not isinstance(cues, list) or not all(isinstance(cue, dict) for cue in cues):
        raise ValueError("sub must be a list of objects with start, end and text")
    lines = []
    for cue in cues:
        text = cells.parse_text(cue.get("text"), "text")
        span = parse_span([cue.get("start"), cue.get("end")])
        speaker = None
        prefix = _SPEAKER_PREFIX.match(text)
        if prefix and len(prefix[1].split()) <= _MAX_SPEAKER_WORDS:
            speaker = _parse_speaker(prefix[1])
            text = text[prefix.end() :]
        if span and text:
            lines.append(Line(*span, text, speaker))
        else:
            dropped["utterance with no text or valid span"] += 1
    return lines


def _parse_speaker(speaker: str | None) -> str | None:
    """Map TVQA's placeholder for an unknown speaker to None."""
    return None if speaker == "UNKNAME" else speaker


def parse_span(value: object) -> tuple[float, float] | None:
    """Parse "start-end" or [start, end]. Return None if `value` is not a valid span."""
    times = value.split("-") if isinstance(value, str) else value
    if not isinstance(times, list) or len(times) != 2:
        return None
    try:
        return cells.parse_span(Row(0, {"start": times[0], "end": times[1]}))
    except ValueError:
        return None


def _select_options(question_id: str, statements: list[str | None], gold_index: int | None) -> tuple[str, ...]:
    """Select the gold answer and three distractors in a deterministic order, or () if there are too few.

    If `gold_index` is None, any of `statements` may be the gold answer, so all are selected.
    """
    options = sorted({text for text in statements if text}, key=lambda text: hash_to_int("pick", question_id, text))
    if gold_index is not None:
        gold_statement = statements[gold_index]
        if not gold_statement:
            return ()
        distractors = [text for text in options if text != gold_statement]
        options = [gold_statement, *distractors[:_DISTRACTOR_COUNT]]
    if len(options) <= _DISTRACTOR_COUNT:
        return ()
    return tuple(sorted(options, key=lambda text: hash_to_int("order", question_id, text)))


def build_statement(question: str, answer: str) -> str:
    """Combine `question` and `answer` into a declarative sentence.

    "How did Ann feel when Bo left?" and "Sad." give "Ann did feel Sad when Bo left .".
    """
    main_clause, time_clause = _split_time_clause(_strip_final_punctuation(question))
    statement = _insert_answer(main_clause, _strip_final_punctuation(answer))
    return normalize_text(f"{statement} {time_clause}") + " ."


def _strip_final_punctuation(text: str) -> str:
    return normalize_text(text).rstrip(" ?.")


def _split_time_clause(question: str) -> tuple[str, str]:
    """Split `question` into its main clause and its "when ..." clause, which may come first or be empty."""
    match = _TIME_CLAUSE.search(question)
    if not match:
        return question, ""
    if match.start():
        return question[: match.start()].rstrip(" ,"), question[match.start() :]
    question_words = list(_QUESTION_WORD.finditer(question))
    if not question_words:
        return question, ""
    main_start = question_words[-1].start()
    time_clause = question[:main_start].rstrip(" ,")
    return question[main_start:], time_clause[:1].lower() + time_clause[1:]


def _insert_answer(question: str, answer: str) -> str:
    """Rewrite the main clause `question` as a statement that contains `answer`."""
    match = _INVERTED_QUESTION.fullmatch(question)
    if not match:
        second_word = question.partition(" ")[2].partition(" ")[0]
        return _replace_question_word(question, answer, verb=second_word)
    subject_match = _SUBJECT.match(match["clause"])
    if not subject_match or not _QUESTION_WORD.fullmatch(match["question_word"]) or _is_subject_question(match):
        return _replace_question_word(question, answer, verb=match["clause"].split()[0])
    subject = subject_match[0].strip()
    predicate = match["clause"][subject_match.end() :]
    first_word, _, remainder = answer.partition(" ")
    if remainder and first_word.lower() == subject.split()[0].lower() and not remainder.startswith("'s"):
        return answer
    if match["question_word"].lower() == "why":
        conjunction = "" if first_word.lower() in ("because", "to", "so") else "because"
        return f"{subject} {match['auxiliary']} {predicate} {conjunction} {answer}"
    if remainder and _PRONOUN.fullmatch(first_word):
        return f"{subject} {remainder}"
    if predicate in ("do", "doing"):
        return f"{subject} {answer}"
    return f"{subject} {match['auxiliary']} {predicate} {match['modifier']} {answer}"


def _replace_question_word(question: str, answer: str, *, verb: str) -> str:
    """Replace the question word in "Who opened the door" with `answer`, unless `answer` already contains `verb`."""
    if verb in ("happens", "happened") or verb in answer.split()[1:]:
        return answer
    statement, replacement_count = _QUESTION_WORD.subn(lambda _: answer, question, count=1)
    return statement if replacement_count else f"{question} : {answer}"


def _is_subject_question(match: re.Match[str]) -> bool:
    """Return True for a question like "Who is sitting there", and False for "Who is Ann calling"."""
    return (
        match["question_word"].lower() in ("who", "what")
        and match["auxiliary"].lower() not in ("did", "does", "do")
        and match["clause"][0].islower()
    )
