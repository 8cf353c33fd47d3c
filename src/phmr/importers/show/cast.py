"""Assign each episode to a show, and infer the cast where no character list gives it."""

from collections.abc import Mapping

from phmr.corpus.casts import CastIndex
from phmr.corpus.clip_names import infer_show
from phmr.corpus.names import NameMatcher
from phmr.corpus.problems import format_examples
from phmr.corpus.records import Dataset
from phmr.importers.scripts.elements import Script
from phmr.importers.scripts.speakers import count_speeches, infer_casts, normalize_speaker_names


def assign_casts(dataset: Dataset, scripts: Mapping[str, Script]) -> list[str]:
    """Set each clip's show, and add the frequent speakers of episodes with no listed character. Return warnings."""
    listed_characters = dataset.characters
    shows = {character.show for character in listed_characters if character.show}
    clip_names = {name.casefold() for name in dataset.clips}
    for clip in dataset.clips.values():
        clip.show = infer_show(clip.name, shows, clip_names)
    if any(not character.show for character in listed_characters):
        return []  # A character without a show belongs to every episode.
    speech_counts = {}
    for name, clip in dataset.clips.items():
        if not clip.show:
            lines = normalize_speaker_names(scripts[name], ()).speeches if name in scripts else clip.dialogue
            speech_counts[name] = count_speeches(line.speaker for line in lines)
    nonempty_counts = {name: counts for name, counts in speech_counts.items() if counts}
    cast, show_by_episode = infer_casts(nonempty_counts, always_name_shows=bool(listed_characters))
    for name, show in show_by_episode.items():
        dataset.clips[name].show = show
    characters = [*listed_characters, *cast]
    dataset.characters = sorted(characters, key=lambda character: (character.show or "", character.name))
    if not cast:
        return []
    scope = ""
    if listed_characters:
        episodes = format_examples(list(speech_counts))
        scope = f" of {len(speech_counts)} episodes whose names match no listed show ({episodes})"
    names = format_examples([character.name for character in cast])
    return [f"The cast{scope} was inferred from the frequent speakers: {names}. Fill in their types in characters.csv."]


def warn_unmentioned_characters(dataset: Dataset) -> list[str]:
    """Return a warning if listed characters never speak and are never named, as when an encoding is misdetected."""
    cast_index = CastIndex.from_dataset(dataset)
    clips = dataset.clips.values()
    speaker_keys = {key for clip in clips for key in cast_index.get_speaker_keys(clip)}
    shows = {None, *(clip.show for clip in clips)}
    silent_characters = [
        character for character in dataset.characters if character.key not in speaker_keys and character.show in shows
    ]
    unmentioned = {character.key for character in silent_characters}
    for show in {character.show for character in silent_characters}:
        texts: list[str] = []
        for clip in clips:
            if show in (None, clip.show):
                texts += [line.text for line in (*clip.behaviors, *clip.dialogue)]
        names = NameMatcher(character for character in dataset.characters if character.show in (None, show))
        unmentioned -= set(names.find_all("\n".join(texts)))
    if not unmentioned:
        return []
    hint = "" if "".join(unmentioned).isascii() else " If a name looks garbled, save the files as UTF-8."
    return [f"No note or line names {format_examples(sorted(unmentioned))}.{hint}"]
