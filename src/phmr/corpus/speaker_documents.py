"""Speaker documents: all that a person says and does in some clips, with the other speakers' lines as context."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from phmr.corpus.anonymization import Anonymizer
from phmr.corpus.casts import CastIndex
from phmr.corpus.hiding import Scene, is_masked
from phmr.corpus.records import Clip, Dataset, Line
from phmr.corpus.speakers import SpeakerExample

# A longer gap between two lines of one speaker starts a new turn.
_MAX_TURN_GAP_SECONDS = 6


def merge_turns(dialogue: Sequence[Line]) -> Iterator[Line]:
    """Merge consecutive lines of one speaker into turns. A line without a speaker is kept only inside a turn."""
    turn = None
    unattributed_texts: list[str] = []
    for line in dialogue:
        if turn and line.speaker == turn.speaker and line.start - turn.end <= _MAX_TURN_GAP_SECONDS:
            text = " ".join([turn.text, *unattributed_texts, line.text])
            turn = Line(turn.start, max(turn.end, line.end), text, turn.speaker)
        elif not line.speaker:
            unattributed_texts.append(line.text)
            continue
        else:
            if turn:
                yield turn
            turn = line
        unattributed_texts = []
    if turn:
        yield turn


def split_speeches(clip: Clip, dialogue: Sequence[Line]) -> list[Line]:
    """Segment `dialogue`, from `clip`, into speeches as in a screenplay. Lines with nominal times already are."""
    return list(dialogue if clip.has_nominal_times else merge_turns(dialogue))


def build_speaker_documents(
    clips: Iterable[Clip], casts: CastIndex, across_groups: bool = False
) -> list[SpeakerExample]:
    """Build an example for each speaker of each group, or with `across_groups` of each show.

    The example's scene is the concatenation of that group's or show's `clips`.
    """
    clips_by_group = defaultdict[tuple[str | None, str], list[Clip]](list)
    for clip in clips:
        clips_by_group[clip.show, "" if across_groups else clip.group].append(clip)
    documents = []
    for group_clips in clips_by_group.values():
        dialogue = [line for clip in group_clips for line in split_speeches(clip, clip.dialogue)]
        behaviors = [line for clip in group_clips for line in clip.behaviors]
        documents += list_scene_speakers(Scene(group_clips[0].name, 0, 0, dialogue, behaviors), casts)
    return documents


def list_scene_speakers(scene: Scene, casts: CastIndex) -> list[SpeakerExample]:
    """Return an example for each speaker in `scene`, in order of first utterance."""
    names = dict.fromkeys(line.speaker for line in scene.dialogue if line.speaker)
    return [SpeakerExample(scene, name, casts.get_person_key(scene.clip, name) or name) for name in names]


def slice_scene(scene: Scene, fraction: float, position: float) -> Scene:
    """Keep a contiguous `fraction` of the lines and behaviors of `scene`, at `position` from 0 (start) to 1 (end)."""

    def slice_lines(lines: Sequence[Line]) -> Sequence[Line]:
        start_index = round(position * (1 - fraction) * len(lines))
        return lines[start_index : start_index + round(fraction * len(lines))]

    return replace(scene, dialogue=slice_lines(scene.dialogue), behaviors=slice_lines(scene.behaviors))


def remove_masked_lines(dataset: Dataset) -> list[Clip]:
    """Return the clips of `dataset` without the lines and behaviors that any question masks or has as an option."""
    anonymize = Anonymizer(dataset)
    spans_by_clip = defaultdict[str, list[tuple[float, float]]](list)
    options_by_group = defaultdict[str, set[str]](set)
    for question in dataset.questions:
        spans_by_clip[question.clip].append((question.start, question.end))
        group = dataset.clips[question.clip].group
        options_by_group[group].update(anonymize(option, question.clip) for option in question.options)

    def select_unmasked_lines(clip: Clip, lines: list[Line], margin: float) -> list[Line]:
        masked_spans = [(start - margin, end + margin) for start, end in spans_by_clip[clip.name]]
        unmasked_lines = []
        for line in lines:
            if line.question or line.hidden_from or any(is_masked(line.start, line.end, span) for span in masked_spans):
                continue
            if anonymize(line.text, clip.name) not in options_by_group[clip.group]:
                unmasked_lines.append(line)
        return unmasked_lines

    return [
        replace(
            clip,
            dialogue=select_unmasked_lines(clip, clip.dialogue, dataset.settings.dialogue_margin),
            behaviors=select_unmasked_lines(clip, clip.behaviors, dataset.settings.behavior_margin),
        )
        for clip in dataset.clips.values()
    ]
