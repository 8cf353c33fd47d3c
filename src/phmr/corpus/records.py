"""The dataset as typed records. Times are seconds on the video's presentation timeline."""

from dataclasses import dataclass, field
from typing import Literal

from phmr.corpus.modalities import TEXT_FIELDS, Modalities
from phmr.corpus.settings import DatasetSettings

Split = Literal["train", "dev", "test"]
SPLITS: tuple[Split, ...] = ("train", "dev", "test")
# A type's letters, or a score for each axis.
Personality = str | tuple[float, ...]
# Where only the order of lines is known, each is assumed to last this many seconds.
NOMINAL_SECONDS = 3


def make_person_key(name: str, show: str | None) -> str:
    """Return the key, shown in tables, that distinguishes `name` in `show` from the same name in other shows."""
    return f"{name} ({show})" if show else name


@dataclass(frozen=True, slots=True)
class Question:
    """A masked span of a clip, and the options for what `person` does in it. `answer` is a 0-based index."""

    id: str
    clip: str
    start: float
    end: float
    options: tuple[str, ...]
    answer: int | None = None
    person: str | None = None
    generated: bool = False


@dataclass(frozen=True, slots=True)
class Line:
    """An utterance, with an optional `speaker`, or a behavior, which may be the gold answer of `question`.

    The line is always masked for that question, and for the question ids in `hidden_from`.
    """

    start: float
    end: float
    text: str
    speaker: str | None = None
    question: str | None = None
    hidden_from: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Character:
    """A listed person, with a field for each trait scheme. One with a `show` exists only in that show's clips."""

    name: str
    mbti: str | None = None
    aliases: tuple[str, ...] = ()
    big_five: Personality | None = None
    show: str | None = None

    @property
    def key(self) -> str:
        """The character's name, followed by their show if they have one."""
        return make_person_key(self.name, self.show)


@dataclass(slots=True)
class Clip:
    """A video's lines. Clips of one `group` are always in one split. Nominal times give only the lines' order."""

    name: str
    group: str
    split: Split | None = None
    dialogue: list[Line] = field(default_factory=list)
    behaviors: list[Line] = field(default_factory=list)
    show: str | None = None
    has_nominal_times: bool = False


@dataclass(slots=True)
class Dataset:
    """The contents of a dataset directory, except videos. It holds no path, so moving it keeps its hash."""

    settings: DatasetSettings
    questions: list[Question]
    characters: list[Character]
    clips: dict[str, Clip]
    # The name of the active trait scheme.
    scheme: str = "mbti"

    def __repr__(self) -> str:
        return f"<dataset of {', '.join(f'{count:,} {name}' for name, count in self.count_rows().items())}>"

    def count_rows(self) -> dict[str, int]:
        """Return the row count of each table."""
        return {
            "clips": len(self.clips),
            "questions": len(self.questions),
            "utterances": sum(len(clip.dialogue) for clip in self.clips.values()),
            "behaviors": sum(len(clip.behaviors) for clip in self.clips.values()),
        }

    def labelled(self, split: Split) -> list[Question]:
        """Return the questions of `split` that have a gold answer."""
        return [
            question
            for question in self.questions
            if question.answer is not None and self.clips[question.clip].split == split
        ]

    def types(self) -> dict[str, Personality]:
        """Map the key of each character who has a gold label in the active trait scheme to that label."""
        labels = {}
        for character in self.characters:
            personality = getattr(character, self.scheme)
            if personality:
                labels[character.key] = personality
        return labels

    def list_text_modalities(self) -> Modalities:
        """Return the text modalities in which at least one clip has a line."""
        return tuple(
            modality
            for modality, field_name in TEXT_FIELDS.items()
            if any(getattr(clip, field_name) for clip in self.clips.values())
        )
