"""The elements of a parsed script, independent of its layout."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from phmr.core.settings import FrozenModel
from phmr.core.text import normalize_text

_BRACKETED = re.compile(r"\(([^()]*(?:\([^()]*\)[^()]*)?)\)|\[([^\[\]]*)\]|\{([^{}]*)\}")


@dataclass(frozen=True, slots=True)
class Heading:
    """The start of a scene."""

    text: str


@dataclass(frozen=True, slots=True)
class Speech:
    """One speaker's consecutive words, uninterrupted by a direction."""

    speaker: str
    text: str


@dataclass(frozen=True, slots=True)
class Direction:
    """A stage direction or an action paragraph. A parenthetical within a turn (an *aside*) has its `speaker`."""

    text: str
    speaker: str | None = None


Element = Heading | Speech | Direction


@dataclass(slots=True)
class Script:
    """A script's elements in order. `unparsed_word_count` counts the other words, such as those of a title page."""

    layout: str
    elements: list[Element] = field(default_factory=list)
    unparsed_word_count: int = 0

    @property
    def speeches(self) -> list[Speech]:
        """The `Speech` elements, in order."""
        return [element for element in self.elements if isinstance(element, Speech)]

    @property
    def parsed_fraction(self) -> float:
        """The fraction of words that were parsed as a speech, a direction or a heading."""
        parsed_word_count = sum(element.text.count(" ") + 1 for element in self.elements)
        return parsed_word_count / max(parsed_word_count + self.unparsed_word_count, 1)

    def add_turn(self, speaker: str, text: str) -> None:
        """Append `text` as speeches of `speaker`, with each bracketed span as a direction."""
        for span, is_bracketed in split_brackets(text):
            self.elements.append(Direction(span, speaker) if is_bracketed else Speech(speaker, span))

    def skip_text(self, text: str) -> None:
        """Count the words of `text` as unparsed."""
        self.unparsed_word_count += len(text.split())


def split_brackets(text: str) -> Iterator[tuple[str, bool]]:
    """Split `text` at brackets, and yield (span, is_bracketed) for each span that has a letter or a digit."""
    for index, span in enumerate(_BRACKETED.split(text)):
        if span and any(map(str.isalnum, span)):
            yield normalize_text(span), index % (1 + _BRACKETED.groups) > 0


class ScriptSummary(FrozenModel):
    """Import statistics for one script.

    `understood` is the fraction of its words that were parsed, and `placed` the fraction of subtitles that aligned.
    """

    file: str
    episode: str
    layout: str
    understood: float
    lines: int
    behaviors: int
    placed: float | None = None
