"""Parse fan transcripts: `Name: line`, with directions in brackets."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from phmr.core.text import normalize_text
from phmr.importers.scripts.elements import Direction, Heading, Script, split_brackets

_LABEL = re.compile(
    r"(?:[-*>] )?[*_]{0,2}(?P<name>[^\W\d_][^:：()\[\]{}!?\"*_]{0,59}?) ?(?P<aside>\([^()]*\)|\[[^\[\]]*\])?[*_]{0,2} ?"
    r"(?:：|:(?!//)(?!(?<=\d:)\d))[*_]{0,2} ?"
)
_CREDIT = re.compile(
    r".*\b(?:by|credits?)|(?:transcriber'?s? |editor'?s? )?note|teleplay|story|title|author|source|copyright|writers?"
    r"|(?:original(?:ly)? )?air(?:ed| ?date)|(?:guest )?star(?:s|ring)|(?:episode|season)(?: \d+)?|disclaimer|summary",
    re.IGNORECASE,
)
_NAME_PARTICLES = frozenset("and & the of on in at from with to a de van von".split())
_MAX_LABEL_WORDS = 6
# A label that is not capitalized like a name is still a speaker if it starts this many lines.
_MIN_LABEL_REPEATS = 3
_SCENE_PREFIX = re.compile(
    r"(?:scene|cut(?:s| back)? to|time lapse|int|ext|setting|location|flashback)\b[\s\d:;,.\-–]*", re.I
)
_UNBRACKETED_HEADING = re.compile(r"(?i:scene\b ?\d* ?[:.\-–]|scene \d+$|cut to\b)|(?:INT|EXT)[. ]|[-=*_ ]{5,}$")
_SECTION_BREAK = re.compile(
    r"\W*(?:(?:opening|closing|end(?:ing)?) (?:credits|titles|sequence)|commercial(?: break)?s?|(?:the )?end"
    r"|credits(?: sequence)?|fade (?:in|out)|act \w+)\W*",
    re.IGNORECASE,
)
# Positions where sections of a web page were joined without a line break: "End[Scene: ...", "Commercial BreakAnn: ...".
_MISSING_LINE_BREAK = re.compile(
    r"(?<=\S) ?(?=\[Scene\b)|(?:(?<=^End)|(?<=Break)|(?<=Credits))(?=[A-Z][a-z]+:)", re.MULTILINE
)


def read_transcript(text: str) -> Script:
    """Parse `text` as a transcript."""
    lines = [normalize_text(line) for line in _MISSING_LINE_BREAK.sub("\n", text).split("\n")]
    labels = [_LABEL.match(line) for line in lines]
    label_counts = Counter(label["name"].casefold() for label in labels if label)
    labels = [label if label and _is_speaker(label["name"], label_counts) else None for label in labels]
    speakers = {label["name"].casefold() for label in labels if label}
    script = Script("transcript")
    for label, paragraph in _join_paragraphs(lines, labels):
        if label:
            script.add_turn(label["name"], f"{label['aside'] or ''} {paragraph[label.end() :]}")
        elif _UNBRACKETED_HEADING.match(paragraph):
            _add_direction(script, paragraph if _SCENE_PREFIX.match(paragraph) else f"Scene {paragraph}")
        elif _SECTION_BREAK.fullmatch(paragraph):
            script.elements.append(Heading(paragraph))
        elif paragraph[0] in "([{":
            for span, _ in split_brackets(paragraph):
                _add_direction(script, span.lstrip("([{"))
        elif script.elements and paragraph.strip("*_").partition(" ")[0].casefold() in speakers:
            _add_direction(script, paragraph.strip("*_"))
        else:
            script.skip_text(paragraph)
    return script


def _is_speaker(name: str, label_counts: Counter[str]) -> bool:
    words = name.split()
    if _SCENE_PREFIX.fullmatch(name) or _CREDIT.fullmatch(name) or len(words) > _MAX_LABEL_WORDS:
        return False
    has_lowercase_tail = any(word[0].islower() and word not in _NAME_PARTICLES for word in words[2:])
    is_capitalized = not words[0][0].islower() and not has_lowercase_tail
    return is_capitalized or label_counts[name.casefold()] >= _MIN_LABEL_REPEATS


def _join_paragraphs(
    lines: Sequence[str], labels: Sequence[re.Match[str] | None]
) -> Iterator[tuple[re.Match[str] | None, str]]:
    """Join wrapped `lines` into (label, paragraph). A line with only a label joins the next nonblank line."""
    speakers = {label["name"] for label in labels if label}
    paragraph_label = None
    paragraph_lines: list[str] = []
    bracket_depth = 0
    for line, label in zip(lines, labels):
        has_only_label = bool(
            paragraph_label and len(paragraph_lines) == 1 and paragraph_label.end() == len(paragraph_lines[0])
        )
        if not line:
            starts_paragraph = not has_only_label
        elif label or _UNBRACKETED_HEADING.match(line) or (line[0] in "([" and _SCENE_PREFIX.match(line, 1)):
            starts_paragraph = True
        elif has_only_label or bracket_depth > 0:
            starts_paragraph = False
        else:
            starts_paragraph = not paragraph_label or _is_direction_or_break(line, paragraph_lines[-1], speakers)
        if starts_paragraph and paragraph_lines:
            yield paragraph_label, " ".join(paragraph_lines)
            paragraph_label = None
            paragraph_lines = []
            bracket_depth = 0
        if line:
            paragraph_label = paragraph_label or label
            bracket_depth += sum(map(line.count, "([")) - sum(map(line.count, ")]"))
            paragraph_lines.append(line)
    if paragraph_lines:
        yield paragraph_label, " ".join(paragraph_lines)


def _is_direction_or_break(line: str, previous_line: str, speakers: set[str]) -> bool:
    """Return whether `line` is a direction or a section break, rather than a continuation of the speech above it."""
    first_word, _, remainder = line.strip("*_").partition(" ")
    second_word = remainder.partition(" ")[0].rstrip(".,")
    is_narration = (
        first_word in speakers
        and second_word.endswith("s")
        and previous_line[-1] in ".!?"
        and not re.search(r"\b(?:I|you)\b", line)
    )
    is_bracketed = line[0] in "([" and line.rstrip(".")[-1:] in ")]" and len(list(split_brackets(line))) == 1
    return is_bracketed or is_narration or bool(_SECTION_BREAK.fullmatch(line))


def _add_direction(script: Script, text: str) -> None:
    """Append `text` as a direction, splitting off a leading scene heading, which often continues with action."""
    heading = _SCENE_PREFIX.match(text)
    if heading:
        script.elements.append(Heading(heading[0].strip()))
        text = text[heading.end() :]
    if text:
        script.elements.append(Direction(text))
