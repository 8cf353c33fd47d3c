"""Replace character names with tags such as `Person 3`, or with one anonymous placeholder."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from phmr.corpus.casts import CastIndex
from phmr.corpus.example import Example
from phmr.corpus.records import Dataset
from phmr.corpus.words import FUNCTION_WORDS

# The tag of any person who is not in the vocabulary.
NEW_PERSON = "Person 0"
TAG = re.compile(r"\bPerson \d+\b")
PLACEHOLDER = "someone"

_WORD = re.compile(r"[^\W\d_]+")
_CAPITALIZED_WORD = re.compile(r"\b[^\W\d_a-z][^\W\d_]+")
# Brackets a person's key while a text is pseudonymized. Texts are normalized on reading, and hold no control character.
_KEY_DELIMITER = "\x00"
_REPEATED_PLACEHOLDER = re.compile(rf"{PLACEHOLDER}(?: {PLACEHOLDER})+")
# A proper name is capitalized at least this many times as often as it is in lower case.
_MIN_CAPITALIZATION_RATIO = 4
# Speaker labels that are also common words at the start of a sentence.
_GENERIC_SPEAKERS = FUNCTION_WORDS | set("all both everyone everybody man woman girl boy guy guys i".split())


def find_recurring_characters(dataset: Dataset) -> list[str]:
    """Return the sorted keys of the characters who can appear in both training and test.

    A film is one group, and so lies in one split: its characters are excluded.
    """
    show_groups = {(clip.show, clip.group) for clip in dataset.clips.values()}
    group_counts = Counter(show for show, _ in show_groups)
    return sorted(
        character.key for character in dataset.characters if not character.show or group_counts[character.show] > 1
    )


def assign_tags(dataset: Dataset) -> dict[str, str]:
    """Map each character's key to a tag, numbered by key so that the table's row order has no effect.

    Each recurring character has a unique tag. The other characters reuse the same tags in every show, so that the test
    split has no untrained tag.
    """
    tag_numbers = {key: number for number, key in enumerate(find_recurring_characters(dataset), 1)}
    recurring_count = len(tag_numbers)
    counts_by_show = Counter[str | None]()
    for character in sorted(dataset.characters, key=lambda character: character.key):
        if character.key not in tag_numbers:
            counts_by_show[character.show] += 1
            tag_numbers[character.key] = recurring_count + counts_by_show[character.show]
    return {key: f"Person {number}" for key, number in tag_numbers.items()}


def has_case(word: str) -> bool:
    """Return whether the script of `word` has upper and lower case."""
    return word.lower() != word.upper()


def find_proper_names(dataset: Dataset) -> list[str]:
    """Return, in lower case, the words of character and training speaker names that are mostly capitalized in training.

    The personality predictor's input omits these too, because a surname or a guest's name identifies a speaker. In a
    script without case, every such word of two or more letters counts.
    """
    lines = [line for clip in dataset.clips.values() if clip.split == "train" for line in clip.dialogue]
    names = {line.speaker for line in lines if line.speaker}
    for character in dataset.characters:
        names.update((character.name, *character.aliases))
    word_counts = Counter(_WORD.findall(" ".join(line.text for line in lines)))

    def is_proper_name(word: str) -> bool:
        if not has_case(word):
            return len(word) > 1
        return len(word) > 2 and word_counts[word.capitalize()] >= _MIN_CAPITALIZATION_RATIO * word_counts[word]

    name_words = {word.lower() for name in names for word in _WORD.findall(name)}
    return sorted(filter(is_proper_name, name_words))


def replace_names(text: str, names: frozenset[str], placeholder: str) -> str:
    """Replace each run of tags and `names` (in lower case) in the tagged `text` with one `placeholder`."""
    text = _WORD.sub(lambda match: NEW_PERSON if match[0].lower() in names else match[0], text)
    return re.sub(rf"{TAG.pattern}(?: {TAG.pattern})*", placeholder, text)


class Anonymizer:
    """A callable that removes the names of listed characters, and of every speaker in the same show."""

    def __init__(self, dataset: Dataset) -> None:
        self.casts = CastIndex.from_dataset(dataset)
        self._replacements = {character.key: PLACEHOLDER for character in dataset.characters}
        speakers_by_show = defaultdict[str | None, set[str]](set)
        for clip in dataset.clips.values():
            speakers_by_show[clip.show].update(line.speaker.casefold() for line in clip.dialogue if line.speaker)
        self._speakers_by_show = {show: speakers - _GENERIC_SPEAKERS for show, speakers in speakers_by_show.items()}

    def __call__(self, text: str, clip: str) -> str:
        """Return `text`, which belongs to the clip named `clip`, with each name replaced by `PLACEHOLDER`."""
        speakers = self._speakers_by_show[self.casts.get_show(clip)]
        text = self.casts.get_name_matcher(clip).replace(text, self._replacements)
        text = _CAPITALIZED_WORD.sub(lambda match: PLACEHOLDER if match[0].casefold() in speakers else match[0], text)
        return _REPEATED_PLACEHOLDER.sub(PLACEHOLDER, text)


class Pseudonymizer:
    """Replaces the names in an `Example` with `Person 1`, `Person 2` and so on, numbered anew in each example.

    It covers the listed characters, and each word of a speaker's name in the same show that the dialogue mostly
    capitalizes. Places, plots and catchphrases remain.
    """

    def __init__(self, dataset: Dataset, casts: CastIndex) -> None:
        self._casts = casts
        dialogue = " ".join(line.text for clip in dataset.clips.values() for line in clip.dialogue)
        word_counts = Counter(_WORD.findall(dialogue))
        self._name_words_by_show = defaultdict[str | None, set[str]](set)
        speakers = {(clip.show, line.speaker) for clip in dataset.clips.values() for line in clip.dialogue}
        for show, speaker in speakers:
            for word in set(_WORD.findall((speaker or "").lower())) - _GENERIC_SPEAKERS:
                if word_counts[word.capitalize()] >= _MIN_CAPITALIZATION_RATIO * word_counts[word]:
                    self._name_words_by_show[show].add(word)

    def anonymize(self, example: Example, question_clip: str, context_clip: str) -> Example:
        """Return `example` without names. Its options belong to `question_clip`, and its lines to `context_clip`."""
        tags: dict[str, str] = {}

        def get_tag(key: str) -> str:
            return tags.setdefault(key.casefold(), f"Person {len(tags) + 1}")

        def replace_speaker(name: str | None, clip: str) -> str | None:
            return name and get_tag(self._casts.find_character(clip, name) or name.split()[0])

        def replace_text(text: str, clip: str) -> str:
            matcher = self._casts.get_name_matcher(clip)
            delimited_keys = {key: f"{_KEY_DELIMITER}{key}{_KEY_DELIMITER}" for key in matcher.find_all(text)}
            name_words = self._name_words_by_show[self._casts.get_show(clip)]
            parts = matcher.replace(text, delimited_keys).split(_KEY_DELIMITER)
            for index, part in enumerate(parts):
                if index % 2:
                    parts[index] = get_tag(part)
                else:
                    parts[index] = _CAPITALIZED_WORD.sub(
                        lambda match: get_tag(match[0]) if match[0].lower() in name_words else match[0], part
                    )
            return "".join(parts)

        person = replace_speaker(example.person, question_clip)
        lines = []
        for line in example.lines:
            speaker = replace_speaker(line.speaker, context_clip)
            lines.append(replace(line, speaker=speaker, text=replace_text(line.text, context_clip)))
        # In sorted order, so that the numbering doesn't depend on the order of the options.
        options = {option: replace_text(option, question_clip) for option in sorted(example.options)}
        ordered_options = tuple(options[option] for option in example.options)
        return replace(example, person=person, lines=tuple(lines), options=ordered_options)
