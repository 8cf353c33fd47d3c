"""Match a script or subtitle file to an episode by its file name."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from pathlib import Path

from phmr.core.text import normalize_text
from phmr.corpus.formats.layout import match_clip_name

_LANGUAGE_TAGS = re.compile(r"(?:\.(?:[a-z]{2,3}(?:-[A-Za-z]{2,4})?|forced|default))+$")
_EPISODE_CODE = re.compile(
    r"(?<![a-z\d])s(?:eason)?[\W_]*(\d{1,2})[\W_]*e(?:p|pisode)?[\W_]*(\d{1,3})|(?<!\d)(\d{1,2})x(\d\d)(?!\d)"
)
_TITLE_AFFIXES = re.compile(r"^the |(?: (?:(?:19|20)\d\d|us|uk))+$")


def strip_language_tags(path: Path) -> str:
    """Return the stem of `path` without its language tags: `ep1` for `ep1.en.srt`."""
    stem = normalize_text(path.stem)
    return _LANGUAGE_TAGS.sub("", stem) or stem


class EpisodeMatcher:
    """A matcher from files to the episodes in `names`: by exact name, then by tokens, then by a code such as S02E01."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        self._names_by_tokens = _group_names(names, _tokenize_name)
        self._names_by_code = _group_names(names, _parse_episode_code)

    def match(self, path: Path) -> str | None:
        """Return the episode that `path` is named after, or None unless exactly one matches."""
        clip_name = match_clip_name(path, self.names)
        if clip_name in self.names:
            return clip_name
        name = strip_language_tags(path)
        candidates = self._names_by_tokens.get(_tokenize_name(name))
        if not candidates:
            same_code = self._names_by_code.get(_parse_episode_code(name), ())
            candidates = [episode for episode in same_code if _has_compatible_title(name, episode)]
        return candidates[0] if len(candidates) == 1 else None


def _group_names(names: Collection[str], compute_key: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
    """Group `names` by `compute_key`, omitting those whose key is empty."""
    names_by_key = defaultdict[Hashable, list[str]](list)
    for name in names:
        if key := compute_key(name):
            names_by_key[key].append(name)
    return dict(names_by_key)


def _tokenize_name(name: str) -> tuple[str, ...]:
    """Split `name` into case-folded words and numbers without leading zeros."""
    return tuple(token.lstrip("0") for token in re.findall(r"\d+|[^\W\d_]+", name.casefold()))


def _parse_episode_code(name: str) -> tuple[int, ...] | None:
    """Return the season and episode numbers in `name`, or None."""
    match = _EPISODE_CODE.search(name.casefold())
    return tuple(int(number) for number in match.groups() if number) if match else None


def _extract_title(name: str) -> str:
    """Return the show's title before the episode code, without a leading article or a trailing year or country."""
    prefix = _EPISODE_CODE.split(name.casefold())[0]
    title = " ".join(_tokenize_name(prefix))
    return _TITLE_AFFIXES.sub("", title).replace(" ", "")


def _has_compatible_title(first_name: str, second_name: str) -> bool:
    """Return whether the two names can belong to one show: their titles are equal, or one has no title."""
    first_title = _extract_title(first_name)
    second_title = _extract_title(second_name)
    return first_title == second_title or not (first_title and second_title)
