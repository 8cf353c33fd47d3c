"""Parse labels such as `ANN:` and `[Ann]` in subtitles, and decide which of them name speakers."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from phmr.corpus.names import NameMatcher, normalize_name

_NAME = r"[^\W\d_][\w\u0300-\u036f\u0900-\u0dff\u0e31-\u0e4e.'’&#/・·\- ]{0,39}?"
_ANNOTATION = r"[(\[（][^()\[\]（）]*[)\]）]"
_TVQA_LABEL = re.compile(r"\((?P<name>[^():]{1,40}):\)\s*")
_COLON_LABEL = re.compile(rf"(?P<name>{_NAME})\s*(?P<annotation>{_ANNOTATION})?\s*(?:：|:(?!//)(?!(?<=\d:)\d))\s*")
_BRACKET_LABEL = re.compile(rf"[(\[（【]\s*(?P<name>{_NAME})\s*[)\]）】]\s*(?P<colon>[:：])?\s*")
_DIARIZATION_LABEL = re.compile(r"speaker[ _]?(?:\d+|[A-Z])", re.IGNORECASE)
_NAME_PARTICLES = {"of", "the", "and", "de", "van", "von", "&"}
_MAX_NAME_WORDS = 4
# In a script without case, only length distinguishes a name from a clause.
_MAX_CASELESS_NAME_WORDS = 2
_MAX_UNSPACED_NAME_LETTERS = 5
# Words that precede a colon, or describe a sound, often enough to recur.
_NON_NAME = re.compile(
    r"""(?:note|n\.?b|p\.?s|fyi|remember|warning|caution|attention|danger|important|reminder|update|question|answer
    |fact|tip|hint|example|problem|subject|translation|subtitles?|sync|source|look|listen|yes|no|ok|okay|well|so|now
    |one|two|three|first|second|third|next|finally|step|rule|number|chapter|part|episode|season|scene|act|day|plan
    |here|this|that|it|in|on|music|applause|laugh|laughter|sigh|gasp|inaudible)(?![\w'’-]).*|.*[说說道是]|注意|记住""",
    re.IGNORECASE | re.VERBOSE,
)
_SOUND_DESCRIPTION = re.compile(r".*(?:s|ing|ly|ed)|.*[音声聲]|笑い?")
# A file that labels its speakers does so at least once in this many rows. Incidental colons are rarer.
_MAX_ROWS_PER_LABEL = 200
# A label with this many distinct lines is a speaker, however sparse it is in each file.
_FREQUENT_SPEAKER_LINES = 10


class LabelForm(Enum):
    """How strongly a label's syntax indicates a speaker, from strongest to weakest."""

    CERTAIN = auto()  # (Ann:), [Ann]: and SPEAKER_01:
    CAPITALS = auto()  # ANN: before ordinary text
    NAME = auto()  # Ann: and [Ann]
    OTHER = auto()  # Here is the plan: and [sighs]


@dataclass(frozen=True, slots=True)
class Label:
    """A possible speaker name that precedes speech in a cue.

    `annotation` is the bracketed text in `ANN (on TV):`, and `end` is the index in the row where the speech starts.
    """

    name: str
    form: LabelForm
    annotation: str
    end: int
    first_words: tuple[str, ...]
    has_colon: bool


def parse_label(text: str, index: int, next_row: str) -> Label | None:
    """Parse a possible label at `index` in the row `text`. If the label ends the row, the speech is `next_row`."""
    match = _TVQA_LABEL.match(text, index) or _COLON_LABEL.match(text, index) or _BRACKET_LABEL.match(text, index)
    if not match:
        return None
    name = match["name"].strip()
    speech = text[match.end() :] or next_row
    has_colon = match.re is not _BRACKET_LABEL or bool(match["colon"])
    if match.re is _TVQA_LABEL or _DIARIZATION_LABEL.fullmatch(name):
        form = LabelForm.CERTAIN
    elif not _is_plausible_name(name):
        form = LabelForm.OTHER
    elif match.re is _COLON_LABEL:
        form = LabelForm.CAPITALS if name.isupper() and not speech.isupper() else LabelForm.NAME
    elif has_colon and text[index] == "[" and not name.upper().endswith("ING"):
        form = LabelForm.CERTAIN
    else:
        form = LabelForm.OTHER if name.isupper() or _SOUND_DESCRIPTION.fullmatch(name) else LabelForm.NAME
    annotation = match.groupdict().get("annotation") or ""
    return Label(name, form, annotation, match.end(), tuple(speech.split()[:2]), has_colon)


def _is_plausible_name(name: str) -> bool:
    if _NON_NAME.fullmatch(name):
        return False
    words = name.split()
    if name.lower() == name.upper():
        unspaced_letter_count = len(re.findall("[\u3040-\u9fff]", name))
        return len(words) <= _MAX_CASELESS_NAME_WORDS and unspaced_letter_count <= _MAX_UNSPACED_NAME_LETTERS
    has_lower_case_word = any(word[0].islower() and word not in _NAME_PARTICLES for word in words)
    return len(words) <= _MAX_NAME_WORDS and not has_lower_case_word


class SpeakerLabelClassifier:
    """The labels that name speakers, inferred from all subtitle files of a dataset. Test a label with `in`.

    `names` matches the listed characters, and `files` holds each file's labels and row count.
    """

    def __init__(self, names: NameMatcher, files: Collection[tuple[list[Label], int]]) -> None:
        self._names = names
        labels = [label for file_labels, _ in files for label in file_labels]
        line_counts = _count_distinct_lines(labels)
        self._speakers = {name for name, count in line_counts.items() if count >= _FREQUENT_SPEAKER_LINES}
        self._speakers |= _normalize_names(label for label in labels if label.form is LabelForm.CERTAIN)

        # Weaker evidence counts only in a file that labels its speakers regularly.
        candidates = {name for name, count in line_counts.items() if count > 1}
        candidates |= _normalize_names(
            label for label in labels if label.form is LabelForm.CAPITALS and label.first_words
        )
        accepted_candidates: set[str] = set()
        for file_labels, row_count in files:
            likely_labels = [
                label for label in file_labels if normalize_name(label.name) in candidates or label in self
            ]
            if len(likely_labels) * _MAX_ROWS_PER_LABEL >= row_count:
                accepted_candidates |= _normalize_names(likely_labels) & candidates
        self._speakers |= accepted_candidates

    def __contains__(self, label: Label) -> bool:
        is_speaker = normalize_name(label.name) in self._speakers or bool(self._names.match_exact(label.name))
        return is_speaker and bool(label.first_words)


def _count_distinct_lines(labels: Collection[Label]) -> dict[str, int]:
    """Count the distinct lines after each plausible name in `labels`, by normalized name.

    A name that also occurs alone in brackets, such as `[Thunder]`, describes a sound and is omitted.
    """
    sounds = _normalize_names(label for label in labels if not label.first_words and not label.has_colon)
    first_words_by_name: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for label in labels:
        name = normalize_name(label.name)
        if label.form is not LabelForm.OTHER and label.first_words and name not in sounds:
            first_words_by_name[name].add(label.first_words)
    return {name: len(first_words) for name, first_words in first_words_by_name.items()}


def _normalize_names(labels: Iterable[Label]) -> set[str]:
    return {normalize_name(label.name) for label in labels}
