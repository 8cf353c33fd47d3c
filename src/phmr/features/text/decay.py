"""Exponential decay by distance from the masked span, and the array operations that option features share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from phmr.corpus.hiding import Scene
from phmr.corpus.records import Line

# The default time constants: short range, medium range, and effectively no decay.
DECAY_SECONDS = (3, 12, 1000)
# Added to the sum of the weights, so that a mean over only distant lines stays small.
_WEIGHT_SMOOTHING = 0.1


def normalize_rows(embeddings: np.ndarray) -> np.ndarray:
    """L2-normalize `embeddings` of shape (..., dim) along the last axis, and return float32."""
    embeddings = embeddings.astype(np.float32)
    return embeddings / (np.linalg.norm(embeddings, axis=-1, keepdims=True) + 1e-9)


def compute_distances(lines: Sequence[Line], scene: Scene) -> np.ndarray:
    """Return the distance in seconds from each of `lines` to the masked span of `scene`."""
    return np.abs([scene.compute_offset(line.start, line.end) for line in lines])


def compute_decay_weights(distances: np.ndarray, time_constants: Sequence[float] = DECAY_SECONDS) -> np.ndarray:
    """Return exp(-distances / tau) for each tau in `time_constants`, stacked on a new first axis. Units are seconds."""
    return np.stack([np.exp(-distances / time_constant) for time_constant in time_constants])


def compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> Any:
    """Average `values` (..., N) by `weights` (N,). The result shrinks towards zero if the weights are small."""
    return values @ weights / (weights.sum() + _WEIGHT_SMOOTHING)
