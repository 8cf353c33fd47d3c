"""Normalize a script's speaker names, identify the named characters, and infer the main cast."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from phmr.corpus.names import NameMatcher, normalize_name
from phmr.corpus.records import Character
from phmr.importers.scripts.elements import Heading, Script

_GROUP_LABEL = re.compile(
    r"[,&/+]|\b(?:and|all|both|everyone|everybody|together|crowd|voices?|gang|guys|girls)\b", re.I
)
_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]{2,})?")
_EPISODE_NUMBER_SUFFIX = re.compile(
    r"[\W_]*(?:(?<![a-z])(?:s|e|ep|season|episode)?[\W_]*\d[\dexEX]*)?[\W_]*$", re.IGNORECASE
)
# A frequent speaker has this fraction of a show's speeches, as in the `untyped-speaker` finding of `check`.
_MIN_SPEECH_FRACTION = 0.02
_MIN_SPEECH_COUNT = 2
# Two episodes belong to one show if they share two or more speakers, who have this fraction of the speeches of each.
_MIN_SHARED_SPEECH_FRACTION = 0.5


def normalize_speaker_names(script: Script, cast: Sequence[Character]) -> Script:
    """Return `script` with one spelling per speaker: that of `cast`, or else the most frequent, never uppercase."""
    name_counts = Counter(getattr(element, "speaker", None) for element in script.elements)
    spellings = {normalize_name(alias): alias for character in cast for alias in (character.name, *character.aliases)}
    for name, _ in name_counts.most_common():
        if name:
            spelling = _to_title_case(name) if name.isupper() or name.islower() else name
            spellings.setdefault(normalize_name(name), spelling)
    canonical_names = {name: spellings[normalize_name(name)] for name in name_counts if name}
    elements = list(script.elements)
    for index, element in enumerate(script.elements):
        if not isinstance(element, Heading) and element.speaker and canonical_names[element.speaker] != element.speaker:
            elements[index] = type(element)(text=element.text, speaker=canonical_names[element.speaker])
    return replace(script, elements=elements)


def list_named_speakers(script: Script, cast: Sequence[Character]) -> list[Character]:
    """List `cast` and the other speakers with a proper name. "Waiter" is excluded if the text has it in lowercase."""
    cast_names = NameMatcher(cast)
    word_counts = Counter[str]()
    for element in script.elements:
        if not isinstance(element, Heading):
            word_counts.update(_WORD.findall(element.text))

    def is_unlisted_name(speaker: str) -> bool:
        words = _WORD.findall(speaker.lower())
        if not words or len(speaker) <= 1 or _GROUP_LABEL.search(speaker) or cast_names.match_exact(speaker):
            return False
        last_word = words[-1]
        return word_counts[last_word.capitalize()] + word_counts[last_word.upper()] >= 4 * word_counts[last_word]

    speakers = sorted({speech.speaker for speech in script.speeches})
    return [*cast, *(Character(speaker) for speaker in speakers if is_unlisted_name(speaker))]


def count_speeches(speakers: Iterable[str | None]) -> Counter[str]:
    """Count the occurrences of each of `speakers`, excluding group labels such as "All"."""
    counts = Counter(speakers)
    return Counter({name: count for name, count in counts.items() if name and not _GROUP_LABEL.search(name)})


def infer_casts(
    speech_counts: Mapping[str, Counter[str]], *, always_name_shows: bool
) -> tuple[list[Character], dict[str, str]]:
    """Infer the cast and each episode's show from `speech_counts`, which maps episodes to `count_speeches` results.

    Episodes with the same main speakers form one show. A single show gets no name unless `always_name_shows` is set.
    """
    shows: list[tuple[list[str], Counter[str]]] = []
    for episode, episode_counts in speech_counts.items():
        for episodes, show_counts in shows:
            if _has_same_cast(episode_counts, show_counts):
                episodes.append(episode)
                show_counts.update(episode_counts)
                break
        else:
            shows.append(([episode], episode_counts.copy()))
    cast: list[Character] = []
    show_by_episode: dict[str, str] = {}
    for episodes, show_counts in shows:
        show = None
        if always_name_shows or len(shows) > 1:
            show = _infer_show_name(episodes, set(show_by_episode.values()))
        if show:
            show_by_episode |= dict.fromkeys(episodes, show)
        min_count = max(_MIN_SPEECH_COUNT, _MIN_SPEECH_FRACTION * show_counts.total())
        # In ascending order, so that the most frequent spelling of a name wins.
        frequent_speakers = [speaker for speaker, count in reversed(show_counts.most_common()) if count >= min_count]
        spellings = {normalize_name(speaker): speaker for speaker in frequent_speakers}
        cast += [Character(speaker, show=show) for speaker in spellings.values()]
    return cast, show_by_episode


def _to_title_case(name: str) -> str:
    title_cased = re.sub(r"(?<=\w['’])S\b", "s", name.title())
    return re.sub(r"(?<=\bMc)[a-z]", lambda letter: letter[0].upper(), title_cased)


def _has_same_cast(first_counts: Counter[str], second_counts: Counter[str]) -> bool:
    shared_speakers = first_counts.keys() & second_counts.keys()
    return len(shared_speakers) > 1 and all(
        sum(counts[speaker] for speaker in shared_speakers) >= _MIN_SHARED_SPEECH_FRACTION * counts.total()
        for counts in (first_counts, second_counts)
    )


def _infer_show_name(episodes: list[str], used_names: set[str]) -> str:
    """Return the common prefix of `episodes` without a season number, or else the first episode's name."""
    shared_columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*episodes))
    name = _EPISODE_NUMBER_SUFFIX.sub("", "".join(letters[0] for letters in shared_columns))
    return name if len(episodes) > 1 and len(name) > 2 and name not in used_names else episodes[0]
