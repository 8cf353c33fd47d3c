"""Selects each example's input: a question's scene and cast under a `View`, or a speaker in a chunk of a clip."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from phmr.core.hashing import hash_to_int
from phmr.corpus.casts import CastIndex
from phmr.corpus.hiding import Scene, SceneFinder
from phmr.corpus.records import Clip, Dataset, Line, Question
from phmr.corpus.speakers import SpeakerExample
from phmr.corpus.traits import Traits
from phmr.corpus.vocabulary import Lexicon
from phmr.store.feature_sets import FeatureSets, get_row_times
from phmr.training.settings import View

_MARGIN_SETTINGS = ("dialogue_margin", "behavior_margin", "video_margin")


def build_question_scenes(
    dataset: Dataset, questions: Sequence[Question], features: FeatureSets, view: View
) -> list[Scene]:
    """Return each question's masked scene, restricted to the context and modalities that `view` selects."""
    margins = {name: max(view.margin, getattr(dataset.settings, name)) for name in _MARGIN_SETTINGS}
    find_scene = SceneFinder(dataset.settings.replace(**margins))
    side = view.context if view.context in ("past", "future") else "both"
    casts = CastIndex.from_dataset(dataset)
    context_questions = _pair_with_other_questions(dataset, questions) if view.context == "other" else questions
    scenes = []
    for question, context_question in zip(questions, context_questions):
        clip = context_question.clip
        scene = find_scene(context_question, dataset.clips[clip], get_row_times(features, clip), side)
        if view.context == "others":
            scene = _remove_target_lines(scene, question, casts)
        # The context of another question in the same clip could include this question's masked span.
        is_empty = view.context == "none" or (view.context == "other" and clip == question.clip)
        scenes.append(scene.select_modalities(() if is_empty else view.modalities))
    return scenes


def _remove_target_lines(scene: Scene, question: Question, casts: CastIndex) -> Scene:
    """Remove the dialogue and behaviors of the question's target person from `scene`."""
    target_key = casts.get_person_key(question.clip, question.person)
    if not target_key:
        return scene
    dialogue = [line for line in scene.dialogue if casts.get_person_key(scene.clip, line.speaker) != target_key]
    behaviors = [line for line in scene.behaviors if casts.find_subject(scene.clip, line.text) != target_key]
    return replace(scene, dialogue=dialogue, behaviors=behaviors)


def _pair_with_other_questions(dataset: Dataset, questions: Sequence[Question]) -> list[Question]:
    """Pick a pseudorandom partner for each question: from another group, else from another clip, else itself."""
    groups_by_clip = {question.clip: dataset.clips[question.clip].group for question in questions}
    if len(groups_by_clip) <= 1:
        return list(questions)
    if len(set(groups_by_clip.values())) == 1:
        groups_by_clip = {clip: clip for clip in groups_by_clip}
    # Results depend on the hash salt, so it must not change.
    shuffled = sorted(questions, key=lambda question: hash_to_int("stranger", question.id))
    shuffled_indices = {question.id: index for index, question in enumerate(shuffled)}

    def find_partner(question: Question) -> Question:
        for step in range(1, len(shuffled)):
            candidate = shuffled[(shuffled_indices[question.id] + step) % len(shuffled)]
            if groups_by_clip[candidate.clip] != groups_by_clip[question.clip]:
                return candidate
        return question

    return [find_partner(question) for question in questions]


def list_scene_cast(question: Question, scene: Scene, lexicon: Lexicon) -> list[str]:
    """List the question's target person, and the listed characters who speak or are named in `scene`."""
    names = {lexicon.casts.find_character(question.clip, question.person)}
    for line in (*scene.dialogue, *scene.behaviors):
        names.add(lexicon.casts.find_character(scene.clip, line.speaker))
        names.update(lexicon.find_characters(line.text, scene.clip))
    return sorted(name for name in names if name)


def shuffle_types(traits_by_name: Mapping[str, Traits], seed: int) -> dict[str, Traits]:
    """Permute the traits among the characters along one pseudorandom cycle, so that there is no fixed point."""
    cycle = sorted(traits_by_name, key=lambda name: hash_to_int("ring", seed, name))
    return {name: traits_by_name[next_name] for name, next_name in zip(cycle, cycle[1:] + cycle[:1])}


def build_clip_speaker_examples(dataset: Dataset, clips: Sequence[Clip], features: FeatureSets) -> list[SpeakerExample]:
    """Build an example for each speaker in each clip. A clip longer than a context window is split into chunks."""
    casts = CastIndex.from_dataset(dataset)
    examples = []
    for clip in clips:
        for scene in _split_clip(clip, features, max_seconds=2 * dataset.settings.context):
            for name in sorted({line.speaker for line in scene.dialogue if line.speaker}):
                examples.append(SpeakerExample(scene, name, casts.get_person_key(clip.name, name) or name))
    return examples


def _split_clip(clip: Clip, features: FeatureSets, max_seconds: float) -> list[Scene]:
    """Split `clip` into equal chunks of at most `max_seconds`, and return a scene for each chunk with dialogue."""
    duration = max((line.end for line in clip.dialogue), default=0)
    chunk_count = max(1, math.ceil(duration / max_seconds))
    chunk_seconds = max(duration, 1) / chunk_count
    lines_by_chunk: defaultdict[int, list[Line]] = defaultdict(list)
    for line in clip.dialogue:
        lines_by_chunk[min(int(line.start / chunk_seconds), chunk_count - 1)].append(line)
    row_chunks = {
        modality: np.minimum(times[:, 0] // chunk_seconds, chunk_count - 1)
        for modality, times in get_row_times(features, clip.name).items()
    }
    scenes = []
    for chunk_index, lines in lines_by_chunk.items():
        midpoint = (chunk_index + 0.5) * chunk_seconds
        rows = {modality: np.flatnonzero(chunks == chunk_index).tolist() for modality, chunks in row_chunks.items()}
        scenes.append(Scene(clip.name, midpoint, midpoint, lines, (), rows))
    return scenes
