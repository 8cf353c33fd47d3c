"""Infer characters' genders from English pronouns, and swap the gender of the pronouns in a text."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from phmr.corpus.words import FUNCTION_WORDS

Gender = Literal["he", "she"]

_SWAPPED_PRONOUNS = {
    "he": "she",
    "she": "he",
    "him": "her",
    "his": "her",
    "hers": "his",
    "himself": "herself",
    "herself": "himself",
    "her": "him",
}
# Group 1 is the pronoun, and group 2 the next word, if any.
_PRONOUN = re.compile(rf"\b({'|'.join(_SWAPPED_PRONOUNS)})\b(?=(?: (\w+))?)", re.IGNORECASE)
# "her" is an object pronoun before one of these words, and a possessive before any other.
_WORDS_AFTER_OBJECT = FUNCTION_WORDS | frozenset(
    """
    about across again against all alone along around aside away behind close down forward hard inside like now one so
    some through tight toward towards under until how if not too why where who then there once
    """.split()
)
# A gender is inferred only if its pronouns outnumber the other gender's by more than this factor.
_MIN_VOTE_RATIO = 2.5


def get_pronoun_gender(pronoun: str) -> Gender:
    """Return the gender of `pronoun`."""
    return "he" if pronoun.lower() in ("he", "him", "his", "himself") else "she"


def has_pronoun(text: str) -> bool:
    """Return whether `text` contains a gendered pronoun."""
    return bool(_PRONOUN.search(text))


def swap_pronoun_gender(text: str) -> str:
    """Replace each pronoun in `text` with that of the other gender, preserving its capitalization."""
    return _PRONOUN.sub(_swap_pronoun, text)


def infer_genders(descriptions: Iterable[tuple[str, str]]) -> dict[str, Gender]:
    """Infer genders by majority vote, omitting the people whose vote is ambiguous.

    Each of `descriptions` pairs a person with a text that names nobody else. An object pronoun, as in "hugs her",
    refers to another person and is ignored.
    """
    votes = Counter[tuple[str, Gender]]()
    for person, text in descriptions:
        for match in _PRONOUN.finditer(text):
            if not _is_object_pronoun(match):
                votes[person, get_pronoun_gender(match[1])] += 1
    genders: dict[str, Gender] = {}
    for (person, gender), vote_count in votes.items():
        other_gender: Gender = "she" if gender == "he" else "he"
        if vote_count > _MIN_VOTE_RATIO * votes[person, other_gender]:
            genders[person] = gender
    return genders


def _is_object_pronoun(match: re.Match[str]) -> bool:
    pronoun = match[1].lower()
    next_word = (match[2] or "").lower()
    if pronoun == "her":
        return not next_word or next_word in _WORDS_AFTER_OBJECT or next_word.endswith("ly")
    return pronoun == "him"


def _swap_pronoun(match: re.Match[str]) -> str:
    pronoun = match[1]
    is_possessive_her = pronoun.lower() == "her" and not _is_object_pronoun(match)
    swapped = "his" if is_possessive_her else _SWAPPED_PRONOUNS[pronoun.lower()]
    if pronoun.isupper():
        return swapped.upper()
    return swapped.capitalize() if pronoun.istitle() else swapped
