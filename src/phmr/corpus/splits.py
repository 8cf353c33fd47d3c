"""Assign whole groups to the train, dev and test splits."""

from collections.abc import Iterable
from dataclasses import replace

from phmr.core.errors import Problem
from phmr.core.hashing import hash_to_int
from phmr.corpus.records import SPLITS, Dataset, Split
from phmr.corpus.settings import SplitSettings
from phmr.corpus.speakers import split_speakers

NO_QUESTIONS = "no questions: the dataset directory needs rows in questions.jsonl, .csv, .tsv or .xlsx"


def hash_to_split(group: str, folds: int = 5, fold: int = 0) -> Split:
    """Return the split of `group` in fold `fold` of `folds`. Five folds give the ratio 3:1:1.

    The split depends only on the group's name, so adding data never changes it.
    """
    bucket = (hash_to_int(group) - fold) % folds
    return "test" if bucket == 0 else "dev" if bucket == 1 else "train"


def assign_folds(groups: Iterable[str], count: int, *seed: int) -> dict[str, int]:
    """Map each of `groups` to one of `count` equal-sized folds for cross-fitting, shuffled by `seed`."""
    shuffled_groups = sorted(set(groups), key=lambda group: hash_to_int(*seed, group))
    return {group: index % count for index, group in enumerate(shuffled_groups)}


def assign_splits(dataset: Dataset, settings: SplitSettings) -> Dataset:
    """Return a copy of `dataset` in which every clip has a split."""
    explicit_splits: dict[str, Split] = {clip.group: clip.split for clip in dataset.clips.values() if clip.split}

    def choose_split(group: str) -> Split:
        if settings.fold is None:
            return explicit_splits.get(group) or hash_to_split(group)
        return hash_to_split(group, settings.folds, settings.fold)

    clips = {name: replace(clip, split=choose_split(clip.group)) for name, clip in dataset.clips.items()}
    return replace(dataset, clips=clips)


def has_cross_group_options(dataset: Dataset) -> bool:
    """Return whether generated questions share options across groups, in which case the splits must not change."""
    return dataset.settings.options_within != "group" and any(question.generated for question in dataset.questions)


def find_empty_splits(dataset: Dataset) -> list[Problem]:
    """Return an error if a split has no labelled question or, in a dataset without questions, no labelled speaker."""
    if not dataset.questions:
        if split_speakers(dataset).is_possible:
            return []
        message = (
            f"{NO_QUESTIONS}. Without them, train, dev and test each need a speaker with a type in the character list"
        )
        return [Problem("questions", None, message, kind="no-questions")]
    empty_splits = [split for split in SPLITS if not dataset.labelled(split)]
    if not empty_splits:
        return []
    groups = {dataset.clips[question.clip].group for question in dataset.questions if question.answer is not None}
    message = (
        f"no labelled question falls in the {' or '.join(empty_splits)} split ({len(groups)} groups have any); "
        "add groups, or give each one a split in clips.split"
    )
    return [Problem("clips", None, message, kind="empty-split")]
