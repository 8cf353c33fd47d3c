"""Resolve a name to a character within a show, since two films may each have a Jerry."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from phmr.corpus.names import NameMatcher
from phmr.corpus.records import Character, Clip, Dataset, make_person_key


def select_cast(show: str | None, characters: Iterable[Character]) -> list[Character]:
    """Return the `characters` who exist in `show`, with their `show` cleared so that their key is their name."""
    return [replace(character, show=None) for character in characters if character.show in (None, show)]


class CastIndex:
    """A lookup from a name in a clip to a `Character.key`. `literal` is passed to `NameMatcher`."""

    def __init__(self, characters: Iterable[Character], clips: Iterable[Clip], literal: bool = False) -> None:
        characters_by_show = defaultdict[str | None, list[Character]](list)
        for character in characters:
            characters_by_show[character.show].append(character)

        @cache
        def build_matcher(show: str | None) -> NameMatcher:
            show_characters = characters_by_show[show] if show else []
            return NameMatcher([*characters_by_show[None], *show_characters], literal)

        @cache
        def match_speaker(show: str | None, speaker: str | None) -> str | None:
            return build_matcher(show).match_exact(speaker)

        self._shows_by_clip = {clip.name: clip.show for clip in clips}
        self._get_show_matcher = build_matcher
        self._match_speaker = match_speaker

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> CastIndex:
        """Build the index of the characters and clips of `dataset`."""
        return cls(dataset.characters, dataset.clips.values())

    def get_show(self, clip: str) -> str | None:
        """Return the show of the clip named `clip`, or None."""
        return self._shows_by_clip.get(clip)

    def get_name_matcher(self, clip: str) -> NameMatcher:
        """Return the matcher for the characters of the show of `clip`."""
        return self._get_show_matcher(self._shows_by_clip.get(clip))

    def find_character(self, clip: str, speaker: str | None) -> str | None:
        """Return the key of the listed character that `speaker` names in `clip`, or None."""
        return self._match_speaker(self._shows_by_clip.get(clip), speaker)

    def get_person_key(self, clip: str, speaker: str | None) -> str | None:
        """Return the key of `speaker` in `clip`, whether or not they are a listed character."""
        return speaker and (self.find_character(clip, speaker) or make_person_key(speaker, self.get_show(clip)))

    def find_subject(self, clip: str, behavior: str) -> str | None:
        """Return the key of the character whose name starts `behavior`, or None."""
        match = self.get_name_matcher(clip).match_prefix(behavior)
        return match[0] if match else None

    def get_speaker_keys(self, clip: Clip) -> set[str]:
        """Return the keys of all speakers in `clip`."""
        speakers = {line.speaker for line in clip.dialogue}
        keys = (self.get_person_key(clip.name, speaker) for speaker in speakers)
        return {key for key in keys if key}
