"""Suggest the intended name of a file or column that is ignored because its name is slightly wrong."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator

# The minimum difflib ratio of a misspelling: `spilt` reaches it for `split`, and `start` does not.
_MIN_SIMILARITY = 0.8
# Synonyms of the names of tables, directories and columns.
_SYNONYMS = {
    "characters": ("cast", "people", "persons"),
    "behaviors": ("notes", "actions", "descriptions"),
    "dialogue": ("utterances", "lines", "transcript"),
    "clips": ("splits", "groups", "episodes"),
    "questions": ("qa",),
    "dataset": ("settings", "config"),
    "subtitles": ("subs", "captions", "srt"),
    "videos": ("episodes", "clips", "movies", "media"),
    "clip": ("episode", "video", "file", "media"),
    "group": ("episode", "season", "series", "scene", "session", "film", "movie"),
    "show": ("film", "movie", "series", "title"),
    "split": ("set", "subset", "partition", "fold"),
    "start": ("begin", "from", "onset", "in"),
    "end": ("stop", "to", "offset", "out", "finish"),
    "text": ("note", "description", "behavior", "behaviour", "utterance", "line", "action"),
    "speaker": ("character", "name", "person", "who"),
    "person": ("character", "name", "speaker", "who", "subject"),
    "answer": ("label", "correct", "right", "gold", "solution"),
    "name": ("character", "person"),
    "mbti": ("type", "personality"),
    "aliases": ("alias", "nickname", "nicknames", "aka"),
    "question": ("qid",),
}


def find_misspellings(unrecognized: Iterable[str], missing: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield (name, suggestion) for each `unrecognized` name that is a misspelling or synonym of a `missing` one."""
    for name in unrecognized:
        suggestion = _suggest_name(name, missing)
        if suggestion:
            yield name, suggestion


def _suggest_name(name: str, candidates: Collection[str]) -> str | None:
    words = re.findall(r"[^\W\d_]+", name.lower())
    for word in words:
        close_matches = difflib.get_close_matches(word, candidates, n=1, cutoff=_MIN_SIMILARITY)
        if close_matches:
            return close_matches[0]
    for candidate in candidates:
        if not set(words).isdisjoint(_SYNONYMS.get(candidate, ())):
            return candidate
    return None
