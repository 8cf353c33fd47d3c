"""Recognize a dataset and its groups by content, after they were moved, renamed, extended or imported again."""

import hashlib
import heapq
import string
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from phmr.corpus.records import SPLITS, Dataset

_SAMPLE_SIZE = 128
# Two versions of a dataset have at least this fraction of the smaller one in common.
_MIN_DATASET_OVERLAP = 1 / 3
# A group is recognized by this fraction of its passages. So is a clip that has `_MIN_CLIP_MATCHES` of them.
_MIN_GROUP_OVERLAP = 1 / 4
_MIN_CLIP_MATCHES = 5
# Shorter passages recur by chance.
_MIN_PASSAGE_BYTES = 20
# A passage in more groups is boilerplate, such as a theme song.
_MAX_GROUPS_PER_PASSAGE = 3
_IGNORED_BYTES = (string.punctuation + string.whitespace).encode()


def hash_passages(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the int64 hashes of each clip's passages: pairs of consecutive lines, behaviors and questions.

    They depend on no name of a clip or speaker, nor on case, spacing or punctuation.
    """
    hashes = {name: set[int]() for name in dataset.clips}
    for clip_name, passage in _iter_passages(dataset):
        normalized = passage.casefold().encode().translate(None, _IGNORED_BYTES)
        if len(normalized) >= _MIN_PASSAGE_BYTES:
            hashes[clip_name].add(int.from_bytes(hashlib.blake2b(normalized, digest_size=8).digest(), signed=True))
    hashes_by_group = defaultdict[str, set[int]](set)
    for name, clip_hashes in hashes.items():
        hashes_by_group[dataset.clips[name].group] |= clip_hashes
    group_counts = Counter(value for group_hashes in hashes_by_group.values() for value in group_hashes)
    boilerplate_hashes = {value for value, count in group_counts.items() if count > _MAX_GROUPS_PER_PASSAGE}
    return {name: np.array(sorted(clip_hashes - boilerplate_hashes), np.int64) for name, clip_hashes in hashes.items()}


def _iter_passages(dataset: Dataset) -> Iterator[tuple[str, str]]:
    for name, clip in dataset.clips.items():
        yield from ((name, first.text + second.text) for first, second in pairwise(clip.dialogue))
        yield from ((name, line.text) for line in clip.behaviors)
    for question in dataset.questions:
        gold_answer = "" if question.answer is None else question.options[question.answer]
        wording = "".join([gold_answer, *sorted(question.options)])
        yield question.clip, wording
        # Where all questions have the same options, only their times tell them apart.
        yield question.clip, f"{question.start:09.3f}{question.end:09.3f}{wording}"


def find_matching_groups(dataset: Dataset, passages: Mapping[str, np.ndarray], known_hashes: np.ndarray) -> set[str]:
    """Find the groups of `dataset` whose `passages`, as `hash_passages` gives them, are largely in `known_hashes`."""
    known_hash_set = set(known_hashes.tolist())
    groups = set[str]()
    match_counts = Counter[str]()
    passage_counts = Counter[str]()
    for name, hashes in passages.items():
        group = dataset.clips[name].group
        match_count = len(known_hash_set.intersection(hashes.tolist()))
        match_counts[group] += match_count
        passage_counts[group] += len(hashes)
        if match_count >= max(_MIN_CLIP_MATCHES, _MIN_GROUP_OVERLAP * len(hashes)):
            groups.add(group)
    for group, match_count in match_counts.items():
        if match_count >= max(1, _MIN_GROUP_OVERLAP * passage_counts[group]):
            groups.add(group)
    return groups


def merge_hashes(*arrays: np.ndarray) -> np.ndarray:
    """Return the sorted union of `arrays` of passage hashes."""
    return np.unique(np.concatenate([np.empty(0, np.int64), *arrays]))


def hash_splits(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the passage hashes of each split of `dataset`."""
    passages = hash_passages(dataset)
    return {
        split: merge_hashes(*(hashes for name, hashes in passages.items() if dataset.clips[name].split == split))
        for split in SPLITS
    }


def sample_texts(dataset: Dataset) -> tuple[int, ...]:
    """Return the smallest hashes of a text with its clip's name, which is all that bundle formats 2 and 3 record."""
    texts = [(clip.name, line.text) for clip in dataset.clips.values() for line in (*clip.dialogue, *clip.behaviors)]
    texts += [(question.clip, " ".join(sorted(question.options))) for question in dataset.questions]
    return tuple(heapq.nsmallest(_SAMPLE_SIZE, {zlib.crc32(f"{text}\0{clip}".encode()) for clip, text in texts}))


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """The content signature of a dataset: the sorted hashes of its `passages`.

    A model of bundle format 2 or 3 may have only a `sample`, and one of format 1 only its `clips` and `cast`.
    """

    passages: np.ndarray
    sample: tuple[int, ...]
    clips: frozenset[str]
    cast: frozenset[str]

    def matches(self, other: Fingerprint) -> bool:
        """Return whether this and `other` are versions of one dataset."""
        if smaller_size := min(len(self.passages), len(other.passages)):
            shared_count = len(np.intersect1d(self.passages, other.passages, assume_unique=True))
            return shared_count >= _MIN_DATASET_OVERLAP * smaller_size
        if self.sample and other.sample:
            return is_same_sample(self.sample, other.sample)
        return _has_overlap(self.clips, other.clips) and _has_overlap(self.cast, other.cast)

    def has_same_cast(self, other: Fingerprint) -> bool:
        """Return whether this and `other` share at least `_MIN_DATASET_OVERLAP` of the smaller cast."""
        return bool(self.cast and other.cast) and _has_overlap(self.cast, other.cast)


@dataclass(frozen=True, eq=False)
class HashedDataset:
    """A dataset with its content hashes, each of which is computed on first use."""

    dataset: Dataset

    @cached_property
    def passages(self) -> dict[str, np.ndarray]:
        """The passage hashes of each clip."""
        return hash_passages(self.dataset)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The content signature of the whole dataset."""
        cast = frozenset(character.key for character in self.dataset.characters)
        passages = merge_hashes(*self.passages.values())
        return Fingerprint(passages, sample_texts(self.dataset), frozenset(self.dataset.clips), cast)


def is_same_sample(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Return whether `first` and `second`, results of `sample_texts`, come from one dataset."""
    # Up to the end of the denser sample, both are complete.
    limit = min((sample[-1] for sample in (first, second) if len(sample) == _SAMPLE_SIZE), default=1 << 32)
    first_values = {value for value in first if value <= limit}
    second_values = {value for value in second if value <= limit}
    return bool(first_values and second_values) and _has_overlap(first_values, second_values)


def _has_overlap(first: Set[object], second: Set[object]) -> bool:
    return len(first & second) >= _MIN_DATASET_OVERLAP * min(len(first), len(second))
