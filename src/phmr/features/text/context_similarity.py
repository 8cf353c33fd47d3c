"""The `fit` option feature: the similarity of each option to the visible lines, by embeddings and shared stems.

K is the number of options, and N the number of visible lines.
"""

import numpy as np

from phmr.corpus.hiding import Scene
from phmr.corpus.records import Line, Question
from phmr.features.text.decay import compute_decay_weights, normalize_rows
from phmr.features.text.line_table import LineTable

# The first time constant covers little more than the adjacent line.
_DECAY_SECONDS = (2, 20)
# A line's category has three bits: it is a behavior, it is the target person's, it follows the masked span.
_CATEGORY_COUNT = 8
# Cosine similarity in the encoder's middle layer, which retains more style, and in its last layer, and stem overlap.
_SIMILARITY_COUNT = 3
# Added to the sum of the weights, so that a mean over only distant lines stays small.
_WEIGHT_SMOOTHING = 0.3
_FEATURE_WIDTH = _SIMILARITY_COUNT * (_CATEGORY_COUNT * len(_DECAY_SECONDS) + 2)


def compute_context_similarity(question: Question, scene: Scene, table: LineTable) -> np.ndarray:
    """Return (K, 54): each similarity's decay-weighted mean per line category, and its maximum per text modality."""
    lines: list[Line] = [*scene.dialogue, *scene.behaviors]
    if not lines:
        return np.zeros((len(question.options), _FEATURE_WIDTH))
    option_rows = table.get_option_rows(question.clip, question.options)
    line_rows = table.get_row_indices(scene.clip, (line.text for line in lines))
    similarities = _compute_similarities(option_rows, line_rows, table)

    offsets = np.array([scene.compute_offset(line.start, line.end) for line in lines])
    is_behavior = np.arange(len(lines)) >= len(scene.dialogue)
    categories = 4 * is_behavior + 2 * _mark_target_lines(question, scene, table) + (offsets >= 0)
    is_in_category = categories[:, None] == np.arange(_CATEGORY_COUNT)
    decay_weights = compute_decay_weights(np.abs(offsets), _DECAY_SECONDS).T
    weights = (is_in_category[..., None] * decay_weights[:, None]).reshape(len(lines), -1)

    means = similarities @ (weights / (weights.sum(0) + _WEIGHT_SMOOTHING))
    maxima = [similarities[..., mask].max(-1, initial=0, keepdims=True) for mask in (~is_behavior, is_behavior)]
    return np.concatenate([means, *maxima], -1).swapaxes(0, 1).reshape(len(option_rows), -1)


def _compute_similarities(option_rows: list[int], line_rows: list[int], table: LineTable) -> np.ndarray:
    """Return (3, K, N): each similarity between options and lines, centered over the options."""
    cosines = _get_layer_embeddings(option_rows, table) @ _get_layer_embeddings(line_rows, table).swapaxes(1, 2)
    stem_overlaps = []
    for option_row in option_rows:
        option_stems = table.stems[option_row]
        stem_overlaps.append([len(option_stems & table.stems[row]) / (2 + len(option_stems)) for row in line_rows])
    similarities = np.concatenate([cosines, [stem_overlaps]])
    return similarities - similarities.mean(1, keepdims=True)


def _get_layer_embeddings(rows: list[int], table: LineTable) -> np.ndarray:
    """Return (2, rows, hidden size): the L2-normalized embeddings from the middle and the last layer."""
    return normalize_rows(table.vectors[rows].reshape(len(rows), 2, -1)).swapaxes(0, 1)


def _mark_target_lines(question: Question, scene: Scene, table: LineTable) -> np.ndarray:
    """Return (N,): whether the target person is the speaker of each dialogue line, then each behavior's subject."""
    target_key = table.casts.get_person_key(question.clip, question.person)
    person_keys = [table.casts.get_person_key(scene.clip, line.speaker) for line in scene.dialogue]
    person_keys += [table.casts.find_subject(scene.clip, line.text) for line in scene.behaviors]
    return np.array([bool(target_key) and key == target_key for key in person_keys])
