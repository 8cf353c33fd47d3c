"""The typed example that pretrained reasoners and custom classes read: a masked scene as plain text and arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from phmr.corpus.modalities import Modality


@dataclass(frozen=True, slots=True)
class VisibleLine:
    """An utterance or a behavior. `offset` is its distance from the masked span in seconds, negative in the past."""

    modality: Modality
    offset: float
    text: str
    speaker: str | None = None

    def __str__(self) -> str:
        if self.modality == "behavior":
            return f"({self.text})"
        return f"{self.speaker}: {self.text}" if self.speaker else self.text


@dataclass(frozen=True, slots=True, eq=False)
class VisibleRows:
    """A dense modality's visible feature rows: float32 `values` (rows, width), and their `offsets` (rows,)."""

    values: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True, slots=True)
class VisibleFrame:
    """A frame from a visible video window, as the bytes of a JPEG file. `offset` is as in `VisibleLine`."""

    offset: float
    jpeg: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Example:
    """A question with everything that a reasoner may see of it. It holds no gold answer and nothing that is masked.

    Attributes:
        id: The question's id.
        person: The name of the person that the question is about, if it has one.
        traits: The person's value in [0, 1] on each trait axis, or None if it is unknown or withheld by a control.
        personality: `traits` in words, such as "introverted, intuitive, thinking, judging".
        lines: The visible dialogue and behaviors in time order.
        options: The candidate answers.
        rows: The visible rows of each dense modality that has any.
        frames: A frame from each of the visible windows nearest the masked span, if the reasoner reads frames.
    """

    id: str
    person: str | None
    traits: tuple[float, ...] | None
    personality: str | None
    lines: tuple[VisibleLine, ...]
    options: tuple[str, ...]
    rows: Mapping[Modality, VisibleRows] = field(default_factory=dict)
    frames: tuple[VisibleFrame, ...] = ()

    @property
    def before(self) -> tuple[VisibleLine, ...]:
        """The lines that precede the masked span."""
        return tuple(line for line in self.lines if line.offset < 0)

    @property
    def after(self) -> tuple[VisibleLine, ...]:
        """The lines that follow the masked span."""
        return tuple(line for line in self.lines if line.offset >= 0)

    def sort_lines_by_distance(self) -> list[int]:
        """Return the indices of `lines`, nearest the masked span first. At equal offsets, the adjacent one is first."""
        past_count = len(self.before)
        distances = [(abs(line.offset), abs(index - past_count + 0.5)) for index, line in enumerate(self.lines)]
        return sorted(range(len(distances)), key=distances.__getitem__)
