"""Parse typed screenplays: an uppercase character cue above each speech, with action between the speeches.

Indentation distinguishes speech from action. Many files have lost it, and then the parser uses row width and wording.
"""

import re
from collections import Counter
from itertools import pairwise
from statistics import median, quantiles
from typing import NamedTuple

from phmr.core.text import normalize_text
from phmr.importers.scripts.elements import Direction, Heading, Script

_REVISION_MARK = re.compile(r"(?<=\s)\*+$|^\*+$")
_SCENE_NUMBER = r"[A-Z]{0,2}\d{1,3}[A-Z]{0,2}\.?"
_PAGE_MARKER = re.compile(
    rf"(?:{_SCENE_NUMBER}\s+)?(?:\(?\s?(?:CONTINUED|MORE|OMITTED|OMIT|CONT'D|Continued)\s?\)?[:.]?(?:\s*\(\d+\))?"
    rf"|(?:(?i:page|p\.) ?)?[-(]? ?{_SCENE_NUMBER} ?[-)]?)(?:\s+{_SCENE_NUMBER})?|[\W_]+"
)
_MARGIN_NUMBER = re.compile(rf"^{_SCENE_NUMBER}(?=\s{{3,}}\S)|(?<=\S\s\s\s)\s*{_SCENE_NUMBER}$")
_PAGE_NUMBER_OR_DATE = re.compile(r"\s\d{1,3}[A-Z]?\.$|\d[/.-]\d+[/.-]\d|\s\s\d+$|(?i:\bpage \d|\brev\b|\bdraft\b)")
_NUMBER_OR_SPACE = re.compile(r"\d+[A-Z]?|\s+")
# A row with a page number or a date is a page header if it repeats this many times, ignoring its numbers.
_MIN_HEADER_REPEATS = 5
_HEADING = re.compile(r"(?:[A-Z]{0,2}\d+[A-Z]{0,2}\.?\s*)?(?:(?:INT|EXT|I/E|E/I)(?:ERIOR)?\b|(?:Int|Ext)\.|SCENE \d)")
_CUE = re.compile(
    r"(?P<name>[^\W\d_][\w.'’#&/\- ]{0,34}?)(?:\s+(?:V\.?O|O\.?S|O\.?C|CONT['’]D)\.?)?"
    r"\s*+(?:\([^()]*+\)?\s*+)*+:?"
)
_CAMERA_DIRECTION = re.compile(
    r"\b(?:CUT|FADE|DISSOLVE|ANGLE|CLOSE|CLOSER|CLOSEUP|SHOT|POV|P\.O\.V|INSERT|MONTAGE|FLASHBACK|INTERCUT|CAMERA|WIDE"
    r"|WIDER|REVERSE|RESUME|LATER|CONTINUOUS|CONTINUED|TITLE|TITLES|SUPER|SUBTITLE|END|BACK|DAY|NIGHT|PAN|CU|ECU|VIEW"
    r"|SCENE|SERIES|OMITTED|CREDITS|BEAT)\b|^(?:AN?|ON|IN|AT|TO|WITH|INSIDE|OUTSIDE|FROM|WE|HE|SHE|THEY|AND) "
    r"| - |--| \d\d"
)
_VOICE_SUFFIX = re.compile(r"['’]S? VOICE(?:[- ]OVER)?$")
_BYLINE = re.compile(r"(?:(?:an? )?(?:original )?(?:screenplay|teleplay|written|story) by\b|by$)", re.IGNORECASE)
_MAX_CUE_WORDS = 5
_COLUMN_GAP = re.compile(r"\s{3,}")
# The number of columns by which indentation may vary, as it does in scans.
_INDENT_TOLERANCE = 3
# Speech rows are rarely wider than this many columns, and most action rows are.
_MAX_SPEECH_WIDTH = 48
_SENTENCE_END = re.compile(r"(?:[.!?…)]|--?|[–—])[\"'”’]?$")
_DIRECT_ADDRESS = re.compile(r"\b(?:I|[Yy]ou|[Yy]our|[Mm]e|[Mm]y|[Ll]et's|[Pp]lease)\b|\?")
_NARRATION = re.compile(r"(?P<subject>[A-Z][\w'.]*(?: [A-Z][\w']*)?) (?:\w+ly )?(?!was\b|has\b|is\b|does\b)[a-z]+s\b")


class Row(NamedTuple):
    """A nonblank row of text, with its indentation in columns and whether a blank row precedes it."""

    indent: int
    text: str
    after_blank: bool


def read_screenplay(text: str) -> Script:
    """Parse `text` as a typed screenplay."""
    return _ScreenplayParser(extract_rows(text)).parse()


def extract_rows(text: str) -> list[Row]:
    """Split `text` into rows, removing page numbers, page headers, scene numbers and revision marks."""
    text = text.replace("\f", "\n").replace("\xa0", " ").expandtabs(8)
    lines = [line.rstrip() for line in text.split("\n")]
    page_headers = _find_page_headers(lines)
    rows: list[Row] = []
    after_blank = True
    for line in lines:
        is_header = line in page_headers
        if line.endswith("*"):
            line = _REVISION_MARK.sub("", line).rstrip()
        content = line.lstrip()
        if not content or (is_header and not re.search(r"\b(?:INT|EXT)\b", content)) or _PAGE_MARKER.fullmatch(content):
            after_blank = True
            continue
        if _can_have_margin_number(content):
            indentation = line[: -len(content)]
            line = indentation + _MARGIN_NUMBER.sub(lambda number: " " * len(number[0]), content).rstrip()
            content = line.lstrip()
        if content:
            rows.append(Row(len(line) - len(content), content, after_blank))
            after_blank = False
    return rows


def _find_page_headers(lines: list[str]) -> set[str]:
    keys = {line: _NUMBER_OR_SPACE.sub("", line) for line in set(lines) if _PAGE_NUMBER_OR_DATE.search(line[-80:])}
    key_counts = Counter(keys[line] for line in lines if line in keys)
    return {line for line, key in keys.items() if key_counts[key] >= _MIN_HEADER_REPEATS and len(key) > 8}


def _can_have_margin_number(text: str) -> bool:
    """Return whether `text` is worth searching with `_MARGIN_NUMBER`, which is slower than this test."""
    return "   " in text and (text[-1].isalnum() or text[-2:-1].isdigit() or text[:3] != text[:3].strip("0123456789"))


def _parse_cue_name(text: str) -> str | None:
    """Return the character name in `text`, or None if `text` does not have the form of a cue."""
    cue = _CUE.fullmatch(text) if len(text) <= 2 * _MAX_SPEECH_WIDTH else None
    if not cue:
        return None
    name = _VOICE_SUFFIX.sub("", " ".join(cue["name"].split()))
    is_sentence = name.endswith(("..", "-")) or (name.endswith(".") and len(name.rpartition(" ")[2]) > 4)
    if is_sentence or name in ("A", "I") or name.count(" ") >= _MAX_CUE_WORDS or _CAMERA_DIRECTION.search(name):
        return None
    return name


def _is_uppercase_name(name: str) -> bool:
    """Return whether `name` is uppercase, except for a prefix as in "McCOY"."""
    return re.sub(r"\b(?:Ma?c|De|Le|La|Di|Dr|Mrs?)(?=[A-Z.])", "", name).isupper()


def _find_cues(rows: list[Row]) -> dict[int, str]:
    """Map the index of each row that is a character cue to its uppercase name."""
    certain: dict[int, str] = {}
    probable: dict[int, str] = {}
    for index, (row, below) in enumerate(pairwise(rows)):
        if not row.text[:2].istitle() and not row.text[:2].isupper():
            continue
        is_centered = row.indent > below.indent + 1
        has_aside = below.text.startswith("(")
        if not (is_centered or row.text[:2].isupper() or row.text.startswith("Mc")):
            continue
        name = _parse_cue_name(row.text)
        if not name or _HEADING.match(row.text) or _HEADING.match(below.text):
            continue
        if _BYLINE.match(below.text):  # The title may be a character's name.
            continue
        if row.indent < below.indent - _INDENT_TOLERANCE and not has_aside and row.text[-1] != ":":
            continue
        if not _is_uppercase_name(name):
            starts_paragraph = row.after_blank and not below.after_blank
            if starts_paragraph and row.indent > below.indent + _INDENT_TOLERANCE and name.istitle():
                probable[index] = name.upper()
        elif has_aside or (not below.after_blank and (row.after_blank or is_centered)):
            if is_centered or has_aside or row.text != name:
                certain[index] = name.upper()
            else:
                probable[index] = name.upper()
        elif is_centered or not below.after_blank:
            probable[index] = name.upper()
    # A probable cue is accepted if its name occurs in another cue.
    name_counts = Counter([*certain.values(), *probable.values()])
    cues = certain | {index: name for index, name in probable.items() if name_counts[name] > 1}
    # If most cues are centered, a name at the margin above a wide row is a shot of that character.
    has_centered_cues = 2 * len(certain) > len(cues)
    accepted: dict[int, str] = {}
    for index, name in sorted(cues.items()):
        is_shot = has_centered_cues and index not in certain and len(rows[index + 1].text) > _MAX_SPEECH_WIDTH
        if not is_shot and index + 1 not in certain:
            accepted[index] = name
    return accepted


class _ScreenplayParser:
    """A parser that estimates the layout of `rows`, then converts them to script elements.

    Each `_parse_*` method takes the index of an element's first row, and returns the index after its last.
    """

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.script = Script("screenplay")
        self.cues = _find_cues(rows)
        speech_rows = [rows[index + 1] for index in self.cues if not rows[index + 1].text.startswith("(")] or rows[:1]
        wide_row_indents = [row.indent for row in rows if len(row.text) > _MAX_SPEECH_WIDTH]
        self.action_indent = median(wide_row_indents or [min((row.indent for row in rows), default=0)])
        self.speech_indent = median([row.indent for row in speech_rows] or [0])
        self.is_unindented = self.speech_indent - self.action_indent < _INDENT_TOLERANCE
        self.speech_width = quantiles([0, 0, *(len(row.text) for row in speech_rows)], n=20)[-1]
        self.is_double_spaced = sum(row.after_blank for row in rows) > 0.9 * len(rows)
        self.subjects = {"HE", "SHE", "THEY", *self.cues.values()}

    def parse(self) -> Script:
        """Parse all rows. Those before the first cue or heading are the title page, and count as unparsed."""
        index = 0
        while index < len(self.rows) and index not in self.cues and not _HEADING.match(self.rows[index].text):
            self.script.skip_text(self.rows[index].text)
            index += 1
        while index < len(self.rows):
            if _HEADING.match(self.rows[index].text):
                self.script.elements.append(Heading(normalize_text(self.rows[index].text)))
                index += 1
            elif speakers := self._match_dual_cue(index):
                index = self._parse_dual_dialogue(index, speakers)
            elif index in self.cues:
                index = self._parse_speech(index)
            else:
                index = self._parse_action(index)
        return self.script

    def _match_dual_cue(self, index: int) -> list[str] | None:
        """Return both speakers if row `index` starts two-column dialogue."""
        text = self.rows[index].text
        if not text[:2].isupper():
            return None
        columns = _COLUMN_GAP.split(text)
        if len(columns) != 2:
            return None
        names = [name.upper() for name in map(_parse_cue_name, columns) if name and _is_uppercase_name(name)]
        return names if len(names) == 2 and self.subjects.intersection(names) else None

    def _is_element_boundary(self, index: int) -> bool:
        if index == len(self.rows) or index in self.cues:
            return True
        return bool(_HEADING.match(self.rows[index].text) or self._match_dual_cue(index))

    def _parse_speech(self, cue_index: int) -> int:
        index = cue_index + 1
        last_spoken: Row | None = None
        is_aside_open = False
        while not self._is_element_boundary(index):
            row = self.rows[index]
            is_aside = is_aside_open or row.text.startswith("(")
            if last_spoken:
                is_outdented = row.after_blank and row.indent < last_spoken.indent - _INDENT_TOLERANCE
                if (is_outdented or not is_aside) and self._is_past_speech(row, self.rows[index - 1], last_spoken):
                    break
            elif not is_aside and row.after_blank and len(row.text) > max(_MAX_SPEECH_WIDTH, self.speech_width + 8):
                break
            is_aside_too_long = is_aside_open and self.rows[index - 2].text[0] != "("
            is_aside_open = is_aside and ")" not in row.text and not is_aside_too_long
            if not is_aside:
                last_spoken = row
            index += 1
        _, bracket, cue_extension = self.rows[cue_index].text.partition("(")
        texts = [row.text for row in self.rows[cue_index + 1 : index]]
        self.script.add_turn(self.cues[cue_index], " ".join([bracket, cue_extension, *texts]))
        return index

    def _is_past_speech(self, row: Row, above: Row, last_spoken: Row) -> bool:
        """Return whether `row` is outside the speech whose last row, excluding asides, is `last_spoken`."""
        if row.indent < last_spoken.indent - _INDENT_TOLERANCE:
            return True
        is_deeper = row.indent > last_spoken.indent + _INDENT_TOLERANCE
        is_too_wide = len(row.text) > self.speech_width + 8
        if row.text.isupper() and (is_deeper or row.text.endswith("TO:")):
            return True
        if not self.is_unindented and row.indent >= self.action_indent + _INDENT_TOLERANCE:
            # A speech continues across a page break or a blank row if its indentation and width are unchanged.
            return row.after_blank and (is_deeper or is_too_wide)
        if above is not last_spoken:
            return is_too_wide
        if row.after_blank and not self.is_double_spaced:
            return not row.text[0].islower()
        if is_too_wide:
            return True
        if not _SENTENCE_END.search(above.text) or row.text[0].islower() or _DIRECT_ADDRESS.search(row.text):
            return False
        first_word_fits_above = len(above.text) + len(row.text.partition(" ")[0]) < self.speech_width - 5
        narration = _NARRATION.match(row.text)
        return first_word_fits_above or bool(narration and narration["subject"].upper() in self.subjects)

    def _parse_dual_dialogue(self, cue_index: int, speakers: list[str]) -> int:
        cue_row = self.rows[cue_index]
        left_cue, right_cue = _COLUMN_GAP.split(cue_row.text)
        midpoint = cue_row.indent + (len(left_cue) + cue_row.text.rindex(right_cue)) / 2
        left_texts: list[str] = []
        right_texts: list[str] = []
        index = cue_index + 1
        while not self._is_element_boundary(index) and (index == cue_index + 1 or not self.rows[index].after_blank):
            row = self.rows[index]
            gaps = re.finditer(r"\s{2,}", row.text)
            gap = min(gaps, key=lambda gap: abs(row.indent + gap.end() - midpoint) - len(gap[0]), default=None)
            if row.indent >= midpoint - 2 * _INDENT_TOLERANCE:
                right_texts.append(row.text)
            elif gap:
                left_texts.append(row.text[: gap.start()])
                right_texts.append(row.text[gap.end() :])
            else:
                left_texts.append(row.text)
            index += 1
        for speaker, texts in zip(speakers, (left_texts, right_texts)):
            self.script.add_turn(speaker, " ".join(texts))
        return index

    def _parse_action(self, start: int) -> int:
        is_shot = self.rows[start].text.isupper() and len(self.rows[start].text) < _MAX_SPEECH_WIDTH
        index = start + 1
        while not self._is_element_boundary(index):
            row = self.rows[index]
            starts_lowercase = row.text[0].islower()
            continues_sentence = starts_lowercase or (
                self.is_double_spaced and not _SENTENCE_END.search(self.rows[index - 1].text)
            )
            if (is_shot and not starts_lowercase) or (row.after_blank and not continues_sentence):
                break
            index += 1
            is_shot = False
        rows = self.rows[start:index]
        text = normalize_text(" ".join(row.text for row in rows))
        is_speech_without_cue = len(rows) > 1 and all(
            row.indent >= self.speech_indent - 1 and len(row.text) <= self.speech_width for row in rows
        )
        if is_speech_without_cue and not self.is_unindented:
            self.script.skip_text(text)
        else:
            self.script.elements.append(Direction(text))
        return index
