"""Infer a clip's show and episode from its name, for datasets whose `clips` table does not give them."""

import re
from collections.abc import Collection

_SEPARATOR = r"[\W_]"
# S01E01, "Season 1 Episode 2" and 1x01. A double episode (S06E24-25, S06E24E25) is one code.
_SEASON_EPISODE = (
    rf"(?:s(?:eason)?{_SEPARATOR}*\d{{1,2}}{_SEPARATOR}*e(?:p|pisode)?{_SEPARATOR}*\d+|\d{{1,2}}x\d\d)"
    r"(?:(?:-?e|-)\d\d(?=_seg|$))*"
)
_EPISODE_CODE = re.compile(rf"(?<![^\W_])(?:{_SEASON_EPISODE}|e(?:p|pisode){_SEPARATOR}*\d+)(?!\d)", re.IGNORECASE)
_SEGMENT_WORD = "clip|seg|segment|scene|shot|chunk|chapter|cd|disc"
_SEGMENT_SUFFIX = re.compile(rf"(?:{_SEPARATOR}+(?:{_SEGMENT_WORD}){_SEPARATOR}*\d+)+$", re.IGNORECASE)

_YEAR = r"(?:19|20)\d\d"
_BRACKETED_YEAR = re.compile(rf"^{_SEPARATOR}*[(\[]{_YEAR}[)\]]")
# What may follow a show's name: a numbered unit, a code such as 1x01, a zero-padded number or an air date.
_EPISODE_MARKER = re.compile(
    rf"(?:{_YEAR}{_SEPARATOR}+)?(?:s|season|e|ep|episode|{_SEGMENT_WORD}){_SEPARATOR}*\d"
    rf"|\d{{1,2}}x\d\d|0\d|{_YEAR}{_SEPARATOR}\d\d{_SEPARATOR}\d\d(?!\d)"
)
# An episode's number, or a sequel's: "Lost 12", "Rocky 2". A year is part of a title: "Blade Runner 2049".
_PLAIN_NUMBER = re.compile(rf"(?:(?:part|pt){_SEPARATOR}*)?(?!{_YEAR})\d+(?![^\W_])")


def infer_show(clip_name: str, shows: Collection[str], film_names: Collection[str] = ()) -> str | None:
    """Return the longest of `shows` that makes up `clip_name`, apart from a trailing episode marker.

    `film_names` are the dataset's clip names, case-folded. A show that is also a clip's whole name is a film, so a
    plain number after it marks a sequel and not an episode.
    """
    name = clip_name.casefold()
    matching_shows = [show for show in shows if _is_episode_of(name, show.casefold(), film_names)]
    return max(matching_shows, key=len, default=None)


def _is_episode_of(name: str, show: str, film_names: Collection[str]) -> bool:
    if not name.startswith(show):
        return False
    suffix = _BRACKETED_YEAR.sub("", name.removeprefix(show))
    marker = re.sub(rf"^{_SEPARATOR}+", "", suffix)
    if not marker:
        return True
    if marker == suffix and suffix[0].isdigit() == show[-1].isdigit() and not _EPISODE_CODE.match(suffix):
        # The show's name ends inside a word or a number: "Alien" in "Aliens 01", "24" in "2400".
        return False
    return bool(_EPISODE_MARKER.match(marker) or (_PLAIN_NUMBER.match(marker) and show not in film_names))


def infer_episode(clip_name: str) -> str:
    """Return the prefix of `clip_name` that names its episode or film: `s01e01` for `s01e01_clip2`.

    The result depends on this name alone, so adding clips never changes a clip's group.
    """
    if episode_code := _EPISODE_CODE.search(clip_name):
        return clip_name[: episode_code.end()]
    return _SEGMENT_SUFFIX.sub("", clip_name) or clip_name
