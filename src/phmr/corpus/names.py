"""Find mentions of characters in text."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

from phmr.corpus.records import Character
from phmr.corpus.words import UNSPACED

_SEPARATORS = re.compile(r"[\s.]+")
# Names match in any case, as crowd workers type them, except those that are common words in lower case.
_COMMON_WORD_NAMES = frozenset(
    """
    angel art bill bob carol chase dawn don faith frank grace guy hope house jack joy mark max may mike pat rich
    rob rose sue summer will
    """.split()
)
# Words that can start a name but are not first names.
_TITLES = frozenset(
    """
    a agent aunt baby big captain coach colonel count dad dame detective doctor dr father first general grandma grandpa
    judge king lady lieutenant little lord madame major man miss mister mom mother mr mrs ms nurse officer old person
    president prince princess prof professor queen second sergeant sheriff sir sister st the uncle woman young
    """.split()
)
_DETERMINERS = "an?|the|my|your|his|its|our|their|one|each|every|another|some"
# "a penny", "the shiny penny", but not "the door to penny".
_NOUN_PREFIX = re.compile(rf"\b(?:{_DETERMINERS}) (?:(?!(?:to|of|at|as|by|in|on|for|and|with|from) )\w+ )?$", re.I)
# "Will you come?", "Mark my words."
_VERB_CONTINUATION = re.compile(
    rf" (?:{_DETERMINERS}|i|you|he|she|it|we|they|me|him|her|them|there|\w+(?:one|body))\b", re.I
)
_SENTENCE_START = re.compile(r"(?:^|[.?!:\"“(]) ?$")
_LOOKBEHIND_CHARACTERS = 40
_LETTER = rf"[^\W{UNSPACED}]"
# Korean joins honorifics and particles to a name.
_KOREAN_PARTICLES = (
    "(?:씨|님|이)?(?:[은는이가을를의와과도만랑아야께로에]|에게|한테|께서|으로|하고|보다|처럼|부터|까지|서){0,3}"
)


def normalize_name(name: str) -> str:
    """Case-fold `name`, remove its whitespace and periods, and normalize its apostrophes."""
    return _SEPARATORS.sub("", name).replace("’", "'").casefold()


def is_sentence_start(text: str, index: int) -> bool:
    """Return whether a sentence begins at `index` in `text`."""
    return bool(_SENTENCE_START.search(text, max(0, index - 2), index))


class NameMatcher:
    """A matcher from names to character keys: whole words, longest alias first, ignoring spaces and periods.

    A first name that is unique to one character matches that character, and a name used as a common word is skipped.
    `literal` disables both rules, because models of bundle format 1 were trained without them.
    """

    def __init__(self, characters: Iterable[Character], literal: bool = False) -> None:
        # Each spelling is a pair of an alias and its character's key.
        listed_spellings = []
        for character in characters:
            aliases = (character.name, *character.aliases)
            listed_spellings += [(alias, character.key) for alias in aliases if normalize_name(alias)]
        self._literal = literal
        self._first_names = {} if literal else _find_unique_first_names(listed_spellings)
        spellings = [*listed_spellings, *self._first_names.items()]
        self._keys_by_alias = {normalize_name(alias): key for alias, key in spellings}
        self._spellings = sorted(spellings, key=lambda spelling: -len(normalize_name(spelling[0])))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """The regex of all spellings. An empty group follows each, so `lastindex` identifies the one that matched."""
        aliases = [alias for alias, _ in self._spellings]
        alternatives = "|".join(f"{_build_alias_pattern(alias, alias in self._first_names)}()" for alias in aliases)
        initials = re.escape("".join({normalize_name(alias)[0] + alias[0] for alias in aliases})) or " "
        word_start = f"(?<!{_LETTER})"
        word_end = rf"(?!{_LETTER}|['’]t\b)"
        if not self._literal:
            word_start = f"(?:{word_start}|(?=[{UNSPACED}]))"
            word_end = f"(?:(?={_KOREAN_PARTICLES}{word_end})|(?<=[{UNSPACED}]))"
        return re.compile(rf"(?=[{initials}]){word_start}(?:{alternatives or '(?!)'}){word_end}", re.IGNORECASE)

    def match_exact(self, speaker: str | None) -> str | None:
        """Return the key of the character whose name or alias is the whole of `speaker`, or None."""
        return self._keys_by_alias.get(normalize_name(speaker)) if speaker else None

    def find_all(self, text: str) -> list[str]:
        """Return the key of each character mention in `text`, in order."""
        return [key for key, _, _ in self.find_mentions(text)]

    def find_mentions(self, text: str) -> list[tuple[str, int, int]]:
        """Return the key, start index and end index of each character mention in `text`."""
        mentions = []
        for match in self._pattern.finditer(text):
            key = self._resolve_key(match)
            if key:
                mentions.append((key, *match.span()))
        return mentions

    def match_prefix(self, text: str, start: int = 0) -> tuple[str, int] | None:
        """Return the key and end index of the name at index `start` of `text`, or None."""
        match = self._pattern.match(text, start)
        if not match:
            return None
        key = self._resolve_key(match)
        return (key, match.end()) if key else None

    def find_subject(self, text: str) -> str | None:
        """Return the key of the first character in `text`. A mid-sentence mention in lower case ranks last."""
        matches = [match for match in self._pattern.finditer(text) if self._resolve_key(match)]
        matches.sort(key=lambda match: match[0].islower() and not is_sentence_start(text, match.start()))
        return self._resolve_key(matches[0]) if matches else None

    def replace(self, text: str, replacements: Mapping[str, str]) -> str:
        """Replace each name in `text` with the value that `replacements` has for its character's key."""
        return self._pattern.sub(lambda match: replacements.get(self._resolve_key(match) or "", match[0]), text)

    def _resolve_key(self, match: re.Match[str]) -> str | None:
        """Return the key of the character that `match` names, or None if the name is used as a common word."""
        assert match.lastindex
        if not self._literal and self._is_common_word(match):
            return None
        _, key = self._spellings[match.lastindex - 1]
        return key

    def _is_common_word(self, match: re.Match[str]) -> bool:
        text = match.string
        start, end = match.span()
        if match[0].islower():
            return bool(_NOUN_PREFIX.search(text, max(0, start - _LOOKBEHIND_CHARACTERS), start))
        if match[0].lower() not in _COMMON_WORD_NAMES or not is_sentence_start(text, start):
            return False
        if _VERB_CONTINUATION.match(text, end):
            return True
        # Another name follows, as in "Will Otto come?"
        return text[end : end + 1] == " " and bool(self._pattern.match(text, end + 1))


def _find_unique_first_names(spellings: list[tuple[str, str]]) -> dict[str, str]:
    """Map each first name that belongs to one character, and is not already in `spellings`, to that character's key."""
    candidates = set[tuple[str, str]]()
    for alias, key in spellings:
        words = [word for word in _SEPARATORS.split(alias) if word and word.lower() not in _TITLES]
        if len(words) < 2:
            continue
        first_name = words[0]
        if len(first_name) > 1 and first_name.replace("-", "").isalpha():
            is_single_case = first_name.isupper() or first_name.islower()
            candidates.add((first_name.title() if is_single_case else first_name, key))
    alias_counts = Counter(normalize_name(alias) for alias, _ in (*candidates, *spellings))
    return {name: key for name, key in sorted(candidates) if alias_counts[normalize_name(name)] == 1}


def _build_alias_pattern(alias: str, is_first_name: bool) -> str:
    """Build the regex for `alias`. An inferred first name or a common word must be capitalized or in upper case."""
    if is_first_name or alias.lower() in _COMMON_WORD_NAMES:
        capitalized = alias if is_first_name else alias.capitalize()
        return f"(?-i:{re.escape(capitalized)}|{re.escape(alias.upper())})"
    words = [re.escape(word) for word in _SEPARATORS.split(alias) if word]
    return r"[\s.]*".join(word.replace("’", "'").replace("'", "['’]") for word in words)
