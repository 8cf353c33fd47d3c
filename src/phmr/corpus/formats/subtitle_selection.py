"""Select one of an episode's subtitle files and embedded tracks."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from phmr.core.errors import InputError
from phmr.core.text import normalize_text

# Forced subtitles hold only signs and foreign speech.
_FORCED = re.compile(r"(?<!non.)(?<!not )(?<![a-z])(?:forced|forc[ée]e?s?|forzad[oa]s?|foreign|signs?)(?![a-z])", re.I)
_FULL = re.compile(r"\b(?:full|dialog(?:ue)?|complete?)\b", re.IGNORECASE)
_COMMENTARY = re.compile("comment", re.IGNORECASE)
# File name tags that are not languages, although `sdh` is also a language code.
_NON_LANGUAGE_TAGS = {"sdh", "cc", "default", "und"}
# Below this langcodes distance, two codes are one language, as `no` and `nb` are. Danish is 12 from Norwegian.
_LANGUAGE_DISTANCE_THRESHOLD = 10


@dataclass(frozen=True, slots=True)
class SubtitleSource:
    """A subtitle file, or with `track` a track of the video. `tags` may name its language, as `en` or `English`."""

    path: Path
    tags: tuple[str, ...]
    is_forced: bool
    track: int | None = None
    is_commentary: bool = False

    @classmethod
    def from_file(cls, path: Path, clip: str) -> Self:
        """Describe the subtitle file `path`, whose tags follow the name `clip` in its stem."""
        tags = normalize_text(path.stem)[len(clip) :].split(".")[1:]
        return cls(path, tuple(tags), any(map(_FORCED.search, tags)))

    @classmethod
    def from_track(cls, video: Path, track: int, language: str | None, title: str, is_forced: bool) -> Self:
        """Describe the subtitle track number `track` of `video`, from the container's metadata."""
        is_forced = is_forced or bool(_FORCED.search(title) and not _FULL.search(title))
        tags = (language,) if language else tuple(re.findall(r"\w{4,}", title))
        return cls(video, tags, is_forced, track, bool(_COMMENTARY.search(title)))

    @property
    def language(self) -> str | None:
        """The language code that `tags` declare, or None."""
        languages = (parse_language(tag) for tag in self.tags if tag.lower() not in _NON_LANGUAGE_TAGS)
        return next(filter(None, languages), None)

    def __str__(self) -> str:
        return self.path.name if self.track is None else f"track {self.track} of {self.path.name}"


def parse_language(text: str) -> str | None:
    """Return the standard language code for `text`, or None: `de` for de, ger, deu, German and Deutsch."""
    import langcodes

    if langcodes.tag_is_valid(text):
        return langcodes.standardize_tag(text, macro=True)
    with suppress(LookupError):
        return str(langcodes.find(text)) if len(text) > 3 else None
    return None


def select_subtitles(
    candidates: Sequence[SubtitleSource], language: str | None, advice: str = "keep one"
) -> SubtitleSource:
    """Select the best of `candidates` for `language`.

    The order of preference is: no commentary, full over forced, a file over a track, the closest language, and the
    fewest tags. Subtitles of unknown language serve for `language` only if no candidate declares one. `advice` ends the
    error message for files in several languages.
    """
    eligible = [candidate for candidate in candidates if has_language(candidate, language)]
    if not eligible:
        available_languages = sorted({candidate.language for candidate in candidates if candidate.language})
        if available_languages:
            message = f"no subtitles in {language}, only in {', '.join(available_languages)}"
            raise InputError(message, candidates[0].path)
        eligible = candidates

    def compute_rank(candidate: SubtitleSource) -> tuple[bool, bool, bool, int]:
        distance = _compute_language_distance(candidate, language)
        return candidate.is_commentary, candidate.is_forced, candidate.track is not None, distance

    best_rank = min(map(compute_rank, eligible))
    tied = [candidate for candidate in eligible if compute_rank(candidate) == best_rank]
    if len(tied) == 1 or tied[0].track is not None:
        return tied[0]
    first, second, *_ = sorted(tied, key=lambda candidate: len(candidate.tags))
    for candidate in tied:
        if candidate.language != first.language:
            raise InputError(f"{candidate} is for the same episode; {advice}", first.path)
    if len(first.tags) == len(second.tags):
        raise InputError(f"{second} is for the same episode; keep one", first.path)
    return first


def has_language(candidate: SubtitleSource, language: str | None) -> bool:
    """Return whether `candidate` declares `language`. Every candidate matches a `language` of None."""
    return _compute_language_distance(candidate, language) < _LANGUAGE_DISTANCE_THRESHOLD


def _compute_language_distance(candidate: SubtitleSource, requested_language: str | None) -> int:
    if not requested_language:
        return 0
    declared_language = candidate.language
    if not declared_language:
        return _LANGUAGE_DISTANCE_THRESHOLD
    import langcodes

    distance = langcodes.tag_distance(requested_language, declared_language)
    if requested_language.split("-")[0] == declared_language.split("-")[0]:
        # Another script of the same language still matches, but ranks last.
        return min(distance, _LANGUAGE_DISTANCE_THRESHOLD - 1)
    return distance


def format_forced_warning(candidate: SubtitleSource) -> str:
    """Format the warning for an episode whose only subtitles are the forced `candidate`."""
    return f"{candidate} is forced, so it likely holds only signs and foreign speech, and there are no full subtitles"
