"""Finds clips in different splits whose videos are near duplicates: re-encoded, rescaled or trimmed.

Clips that were filmed on one set have similar frames, so matching uses temporal differences of thumbnails. Each
difference is hashed with random hyperplanes, and only clips whose hashes collide at a consistent offset are compared.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from phmr.features.video.probe import THUMBNAIL_RATE

# The difference at a time step is the sum of this many thumbnails (0.5 s) after it, minus that of as many before it.
_HALF_WINDOW = THUMBNAIL_RATE // 2
# A difference with a lower RMS is codec noise. This is about a quarter of a gray level.
_MIN_DIFFERENCE_RMS = 6.0
# About 1 bit in 20 differs between a clip and its duplicate, so each hash table matches about 1 step in 4.
_TABLE_COUNT = 6
_HASH_BITS = 28
# A hash that more steps share, such as that of a fade to black, doesn't indicate a duplicate.
_MAX_BUCKET_SIZE = 8
_MIN_COLLISIONS = 2
# A duplicate overlaps half of the shorter clip. Of the steps in which either clip has motion, at least this many,
# and at least this fraction, have differences with this cosine similarity.
_MIN_MATCHING_STEPS = THUMBNAIL_RATE
_MIN_MATCHING_FRACTION = 0.6
_MIN_COSINE_SIMILARITY = 0.8
_MAX_OFFSET = 1 << 10
# RMS thumbnail values, 8 to a gray level. Blank frames have no contrast, and never match.
_MIN_STATIC_CONTRAST = 80
_MAX_STATIC_DISTANCE = 16


def find_near_duplicates(thumbnails: Sequence[np.ndarray], splits: Sequence[str]) -> list[tuple[int, int]]:
    """Return the index pairs of clips that are in different `splits` and whose `thumbnails` show the same footage."""
    pairs = {(first, second) for first, second in _match_static_clips(thumbnails) if splits[first] != splits[second]}
    _, split_ids = np.unique(splits, return_inverse=True)
    for first, second, offset in _find_candidates(thumbnails, split_ids):
        if (first, second) not in pairs and _is_duplicate(thumbnails[first], thumbnails[second], offset):
            pairs.add((first, second))
    return sorted(pairs)


def _match_static_clips(thumbnails: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Match the clips that have too little motion for hashing by their mean frames, and return index pairs."""
    mean_frames = {
        index: rows.mean(0, dtype=np.float32)
        for index, rows in enumerate(thumbnails)
        if len(rows) and _compute_differences(rows)[1].sum() < _MIN_MATCHING_STEPS
    }
    indices = [index for index, frame in mean_frames.items() if frame.std() > _MIN_STATIC_CONTRAST]
    if len(indices) < 2:
        return []
    from scipy.spatial import KDTree

    frames = np.array([mean_frames[index] for index in indices])
    pairs = KDTree(frames).query_pairs(_MAX_STATIC_DISTANCE * np.sqrt(frames.shape[1]))
    return [(indices[first], indices[second]) for first, second in pairs]


def _compute_differences(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one clip's temporal differences (steps, 64), and a mask (steps,) that is True where they exceed noise.

    Each difference is centered, which removes changes of overall brightness, and L2-normalized.
    """
    sums = np.cumsum(np.pad(thumbnails.astype(np.float32), ((1, 0), (0, 0))), axis=0)
    if len(sums) > 2 * _HALF_WINDOW:
        differences = sums[2 * _HALF_WINDOW :] - 2 * sums[_HALF_WINDOW:-_HALF_WINDOW] + sums[: -2 * _HALF_WINDOW]
    else:
        differences = sums[:0]
    differences = differences - differences.mean(1, keepdims=True)
    norms = np.linalg.norm(differences, axis=1)
    has_motion = norms > _MIN_DIFFERENCE_RMS * np.sqrt(differences.shape[1])
    return differences / np.maximum(norms, 1)[:, None], has_motion


def _find_candidates(thumbnails: Sequence[np.ndarray], split_ids: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield two clip indices and an offset, such that step t + offset of the first collides with t of the second."""
    clip_count = len(thumbnails)
    generator = np.random.default_rng(0)
    hyperplanes = generator.standard_normal((thumbnails[0].shape[1], _TABLE_COUNT * _HASH_BITS), np.float32)
    bit_values = 1 << np.arange(_HASH_BITS, dtype=np.int32)
    clip_hashes = []
    clip_steps = []
    for differences, has_motion in map(_compute_differences, thumbnails):
        bits = (differences[has_motion] @ hyperplanes > 0).reshape(-1, _TABLE_COUNT, _HASH_BITS)
        clip_hashes.append(bits @ bit_values)
        clip_steps.append(np.flatnonzero(has_motion))
    clip_indices = np.repeat(np.arange(clip_count), list(map(len, clip_steps)))
    steps = np.concatenate(clip_steps)

    # Each collision is encoded as one flat index into (first clip, second clip, offset), so that it can be counted.
    shape = (clip_count, clip_count, 2 * _MAX_OFFSET)
    collisions = []
    for table_hashes in np.concatenate(clip_hashes).T:
        for first, second in _find_collisions(table_hashes):
            is_cross_split = split_ids[clip_indices[first]] != split_ids[clip_indices[second]]
            first = first[is_cross_split]
            second = second[is_cross_split]
            offsets = steps[first] - steps[second] + _MAX_OFFSET
            collisions.append(np.ravel_multi_index((clip_indices[first], clip_indices[second], offsets), shape))
    flat_indices, counts = np.unique(np.concatenate(collisions), return_counts=True)
    for first_clip, second_clip, offset in zip(*np.unravel_index(flat_indices[counts >= _MIN_COLLISIONS], shape)):
        yield int(first_clip), int(second_clip), int(offset) - _MAX_OFFSET


def _find_collisions(hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield arrays of the lower and higher index of each pair of equal `hashes`, skipping oversized buckets."""
    order = np.argsort(hashes, kind="stable")
    _, bucket_sizes = np.unique(hashes[order], return_counts=True)
    order = order[np.repeat((bucket_sizes > 1) & (bucket_sizes <= _MAX_BUCKET_SIZE), bucket_sizes)]
    for gap in range(1, _MAX_BUCKET_SIZE):
        first = order[:-gap]
        second = order[gap:]
        is_equal = hashes[first] == hashes[second]
        yield first[is_equal], second[is_equal]


def _is_duplicate(first: np.ndarray, second: np.ndarray, offset: int) -> bool:
    """Return whether two clips' thumbnails match when step t + `offset` of `first` is aligned with t of `second`."""
    shorter_length = min(len(first), len(second))
    first = first[max(offset, 0) :]
    second = second[max(-offset, 0) :]
    overlap = min(len(first), len(second))
    first_differences, first_has_motion = _compute_differences(first[:overlap])
    second_differences, second_has_motion = _compute_differences(second[:overlap])
    similarities = (first_differences * second_differences).sum(1)[first_has_motion | second_has_motion]
    match_count = int((similarities > _MIN_COSINE_SIMILARITY).sum())
    min_match_count = max(_MIN_MATCHING_STEPS, _MIN_MATCHING_FRACTION * len(similarities))
    return 2 * overlap >= shorter_length and match_count >= min_match_count
