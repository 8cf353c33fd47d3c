"""Truncates long options to a bounded number of tokens without making two of them equal."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np


def truncate_options(options: Sequence[Sequence[int]], head_length: int, tail_length: int) -> list[list[int]]:
    """Keep each option's first `head_length` tokens, and the `tail_length` later ones nearest to where options diverge.

    All options keep the same indices, whatever their order. n options diverge at no more than n - 1 indices, so
    different options stay different if `tail_length` is at least that.
    """
    tails = [option[head_length:] for option in options]
    indices = np.arange(max(map(len, tails)))
    if len(indices) > tail_length:
        divergences = {_find_divergence(first, second) for first, second in combinations(tails, 2) if first != second}
        distances = np.abs(indices[:, None] - np.array([*divergences] or [0])).min(1)
        indices = np.sort(distances.argsort(kind="stable")[:tail_length])
    truncated = []
    for option, tail in zip(options, tails):
        truncated.append([*option[:head_length], *(tail[index] for index in indices.tolist() if index < len(tail))])
    return truncated


def _find_divergence(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the common prefix."""
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)
