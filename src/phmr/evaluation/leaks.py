"""Finds the leaks that inflate dev or test metrics, and the questions and groups that each one affects."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, filterfalse, pairwise

import numpy as np

from phmr.core.errors import Problem
from phmr.core.text import format_count
from phmr.corpus.hiding import SceneFinder
from phmr.corpus.names import normalize_name
from phmr.corpus.problems import create_finding, format_examples
from phmr.corpus.records import Character, Dataset
from phmr.corpus.words import FUNCTION_WORDS, join_padded_words, split_words
from phmr.evaluation.near_duplicates import find_near_duplicates

# A passage that is in more clips than this is boilerplate, such as a theme song, and doesn't indicate a copy.
_MAX_CLIPS_PER_PASSAGE = 3
# Below these sizes, a single passage and the total shared text of two clips can match by chance.
_MIN_PASSAGE_BYTES = 30
_MIN_COPIED_BYTES = 80
# Options with more characters than this in total identify a question, whatever its context.
_UNIQUE_OPTION_CHARACTERS = 250
# Two shows have one cast if they share this many listed names, and at least half of the smaller cast.
_MIN_SHARED_NAMES = 2
# A name in more shows than this counts as shared only if most of them give it the same traits.
_MAX_SHOWS_PER_NAME = 3


@dataclass(frozen=True)
class Leak:
    """A finding, with the `question_ids` and the `groups` whose metrics it inflates.

    The personality predictor is scored on the speakers of a group, so `groups` concern it alone.
    """

    finding: Problem
    question_ids: Collection[str] = ()
    groups: Collection[str] = ()


def find_leaks(dataset: Dataset, sources: Mapping[str, str], thumbnails: Mapping[str, np.ndarray]) -> Iterator[Leak]:
    """Find the leaks of a dataset whose splits are assigned. `sources` and `thumbnails` are keyed by clip."""
    yield from _find_repeated_questions(dataset)
    yield from _describe_copies(dataset, _find_copied_text(dataset), "clips", "share most of their text")
    yield from _describe_copies(
        dataset, _find_copied_videos(dataset, sources, thumbnails), "videos", "show the same footage"
    )
    yield from _find_shared_casts(dataset)


def _find_repeated_questions(dataset: Dataset) -> Iterator[Leak]:
    """Find gold answers that are in the visible context, and questions that are in two splits."""
    normalize_text = cache(join_padded_words)
    find_scene = SceneFinder(dataset.settings)
    revealed_ids = []
    ids_by_wording = defaultdict[tuple[object, ...], list[tuple[str | None, str]]](list)
    for question in dataset.questions:
        if question.answer is None:
            continue
        clip = dataset.clips[question.clip]
        scene = find_scene(question, clip)
        visible_text = "\n".join(normalize_text(line.text) for line in (*scene.dialogue, *scene.behaviors))
        options = [normalize_text(option) for option in question.options]
        gold_answer = options[question.answer]
        if gold_answer.count(" ") > 2 and [option for option in options if option in visible_text] == [gold_answer]:
            revealed_ids.append(question.id)
        # Generic options recur in any show. A duplicate also has the same time, or the same dialogue around it.
        context = tuple(line.text for line in scene.dialogue) or (question.start, question.end)
        wording = (gold_answer, *sorted(options))
        ids_by_wording[*wording, context].append((clip.split, question.id))
        if len("".join(wording)) > _UNIQUE_OPTION_CHARACTERS:
            ids_by_wording[wording].append((clip.split, question.id))
    if revealed_ids:
        count = format_count(len(revealed_ids), "gold answer is", "gold answers are")
        message = f"{count} repeated in the visible context: {format_examples(revealed_ids)}"
        yield Leak(create_finding("answer-in-context", "questions", message), revealed_ids)
    duplicate_sets = [copies for copies in ids_by_wording.values() if len(dict(copies)) > 1]
    if duplicate_sets:
        labels = sorted({" = ".join(dict(copies).values()) for copies in duplicate_sets})
        message = (
            f"{format_count(len(labels), 'question is', 'questions are')} in two splits: {format_examples(labels)}"
        )
        duplicate_ids = [question_id for copies in duplicate_sets for _, question_id in copies]
        yield Leak(create_finding("question-in-two-splits", "questions", message), duplicate_ids)


def _find_copied_text(dataset: Dataset) -> list[tuple[str, str]]:
    """Find pairs of clips in two splits with mostly equal lines, behaviors or questions, whatever their times."""
    question_texts = defaultdict[str, list[str]](list)
    for question in dataset.questions:
        gold_answer = "" if question.answer is None else question.options[question.answer]
        question_texts[question.clip].append(" ".join([gold_answer, *sorted(question.options)]))
    clips_by_passage = defaultdict[tuple[int, str], set[str]](set)
    total_bytes = Counter[tuple[int, str]]()
    for name, clip in dataset.clips.items():
        line_pairs = [f"{first.text} {second.text}" for first, second in pairwise(clip.dialogue)]
        for table, passages in enumerate((line_pairs, [line.text for line in clip.behaviors], question_texts[name])):
            for passage in {text.casefold() for text in passages if len(text.encode()) >= _MIN_PASSAGE_BYTES}:
                clips_by_passage[table, passage].add(name)
                total_bytes[table, name] += len(passage.encode())
    shared_bytes = Counter[tuple[int, str, str]]()
    for (table, passage), names in clips_by_passage.items():
        if 1 < len(names) <= _MAX_CLIPS_PER_PASSAGE:
            for first, second in combinations(sorted(names), 2):
                if dataset.clips[first].split != dataset.clips[second].split:
                    shared_bytes[table, first, second] += len(passage.encode())
    pairs = {
        (first, second)
        for (table, first, second), size in shared_bytes.items()
        if size >= max(_MIN_COPIED_BYTES, min(total_bytes[table, first], total_bytes[table, second]) / 2)
    }
    return sorted(pairs)


def _find_copied_videos(
    dataset: Dataset, sources: Mapping[str, str], thumbnails: Mapping[str, np.ndarray]
) -> list[tuple[str, str]]:
    """Find pairs of clips in two splits with the same footage. Identical files are reported separately."""
    names = sorted(thumbnails)
    splits = [str(dataset.clips[name].split) for name in names]
    if len(set(splits)) < 2:
        return []
    index_pairs = find_near_duplicates([thumbnails[name] for name in names], splits)
    pairs = [(names[first], names[second]) for first, second in index_pairs]
    return [(first, second) for first, second in pairs if sources[first] != sources[second]]


def _describe_copies(dataset: Dataset, pairs: Sequence[tuple[str, str]], table: str, evidence: str) -> Iterator[Leak]:
    if not pairs:
        return
    labels = [" = ".join(f"{name} ({dataset.clips[name].split})" for name in pair) for pair in pairs]
    message = f"clips in two splits {evidence} ({format_count(len(pairs), 'pair')}); give each pair one group"
    names = {name for pair in pairs for name in pair}
    yield Leak(
        create_finding("clip-in-two-splits", table, f"{message}: {format_examples(labels)}"),
        question_ids=[question.id for question in dataset.questions if question.clip in names],
        groups={dataset.clips[name].group for name in names},
    )


def _find_shared_casts(dataset: Dataset) -> Iterator[Leak]:
    """Find shows with one cast in different splits, such as sequels, whose characters would count as unseen."""
    splits = defaultdict[str | None, set[str | None]](set)
    for clip in dataset.clips.values():
        splits[clip.show].add(clip.split)
    casts = defaultdict[str, set[str]](set)
    namesakes = defaultdict[str, list[Character]](list)
    for character in dataset.characters:
        if character.show and character.show in splits:
            casts[character.show].add(normalize_name(character.name))
            namesakes[normalize_name(character.name)].append(character)
    shared_counts = Counter[tuple[str, str]]()
    for characters in filterfalse(_is_common_name, namesakes.values()):
        shared_counts.update(combinations(sorted({str(character.show) for character in characters}), 2))
    pairs = []
    for (first, second), shared_count in sorted(shared_counts.items()):
        smaller_cast_size = min(len(casts[first]), len(casts[second]))
        is_same_cast = shared_count >= max(_MIN_SHARED_NAMES, smaller_cast_size / 2) or _has_similar_title(
            first, second
        )
        if is_same_cast and splits[first] != splits[second]:
            pairs.append((first, second))
    if pairs:
        shows = {show for pair in pairs for show in pair}
        message = (
            f"shows in different splits share their cast ({format_count(len(pairs), 'pair')}), whose characters are "
            f"therefore not unseen; give each pair one group: {format_examples([' = '.join(pair) for pair in pairs])}"
        )
        groups = {clip.group for clip in dataset.clips.values() if clip.show in shows}
        yield Leak(create_finding("cast-in-two-splits", "characters", message), groups=groups)


def _is_common_name(namesakes: Sequence[Character]) -> bool:
    """Return whether many shows list this name, mostly with different traits, so it identifies no character."""
    trait_counts = Counter((character.mbti, character.big_five) for character in namesakes)
    return len(namesakes) > _MAX_SHOWS_PER_NAME and 2 * max(trait_counts.values()) <= len(namesakes)


def _has_similar_title(first_show: str, second_show: str) -> bool:
    """Return whether two titles share two content words, or one title's only content word starts the other."""
    first, second = (
        [word for word in split_words(show.replace("_", " ")) if word not in FUNCTION_WORDS]
        for show in (first_show, second_show)
    )
    return len({*first} & {*second}) >= 2 or (min(len(first), len(second)) == 1 and first[0] == second[0])
