"""Token-level matching of options with each other and with the visible lines.

It supplies the `wording`, `meaning`, `matches` and `echoes` option features. K is the number of options, L an option's
token count, and H the encoder's hidden size.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from phmr.corpus.hiding import Scene
from phmr.corpus.records import Line
from phmr.features.text.decay import (
    DECAY_SECONDS,
    compute_decay_weights,
    compute_distances,
    compute_weighted_mean,
    normalize_rows,
)
from phmr.models.text_encoders import TokenStates

# The widths of the results of `_match_lines` and `_compare_options`.
_LINE_MATCH_WIDTH = 8 * len(DECAY_SECONDS)
_OPTION_SIMILARITY_WIDTH = 5
# The weight of a stop word, relative to another token.
_STOP_WORD_WEIGHT = 0.15
# Added to an option's total weight, so that an option with few distinctive tokens cannot match fully through one.
_WEIGHT_SMOOTHING = 0.3
# The weight of the unweighted mean in a distinctive embedding. It keeps that nonzero if no token is distinctive.
_UNWEIGHTED_MEAN_WEIGHT = 1e-3
# This is encoded as one text, to get the token ids.
_STOP_WORDS = (
    "a an the and or but of to in on at by for from with as into up out is was are were be been do does did has have "
    "had he she they it i you we him her them his their its that this not no so when after before while because . , ' s"
)


class MatchFeatures(NamedTuple):
    """The column blocks of the stored matrix that `match_options` returns: (K, 24), (K, 5) and (K, H)."""

    behavior_matches: np.ndarray
    option_similarity: np.ndarray
    distinctive_embeddings: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> MatchFeatures:
        """Split the output of `match_options` into its blocks."""
        return cls(*np.split(matrix, [_LINE_MATCH_WIDTH, _LINE_MATCH_WIDTH + _OPTION_SIMILARITY_WIDTH], axis=1))


class _WeightedOption(NamedTuple):
    """An option's token `ids` (L,), normalized `states` (L, H), and `weights` (L,) for how distinctive each token is.

    `distinctive_embedding` (H,) is the weighted mean state. `sentence_embedding` (H,) is the encoder's pooled output if
    it has one, and otherwise the unweighted mean state.
    """

    ids: np.ndarray
    states: np.ndarray
    weights: np.ndarray
    distinctive_embedding: np.ndarray
    sentence_embedding: np.ndarray


def list_texts_to_encode(options: Sequence[str], lines: Sequence[Line]) -> list[str]:
    """List the texts whose token states are needed to match `options` with `lines`."""
    return [*options, *(line.text for line in lines), _STOP_WORDS]


def match_options(
    options: Sequence[str], scene: Scene, states_by_text: Mapping[str, TokenStates], chance_cosine: float
) -> np.ndarray:
    """Return the concatenated blocks of `MatchFeatures`, for the store.

    The soft match of two tokens is the amount by which their cosine similarity exceeds `chance_cosine`.
    """
    weighted_options = _build_weighted_options(options, states_by_text)
    features = MatchFeatures(
        behavior_matches=_match_lines(weighted_options, scene.behaviors, scene, states_by_text, chance_cosine),
        option_similarity=_compare_options(weighted_options),
        distinctive_embeddings=np.array([option.distinctive_embedding for option in weighted_options]),
    )
    return np.hstack(features)


def match_dialogue(
    options: Sequence[str], scene: Scene, states_by_text: Mapping[str, TokenStates], chance_cosine: float
) -> np.ndarray:
    """Return (K, 24): the equivalent of `MatchFeatures.behavior_matches` for the visible dialogue."""
    weighted_options = _build_weighted_options(options, states_by_text)
    return _match_lines(weighted_options, scene.dialogue, scene, states_by_text, chance_cosine)


def _build_weighted_options(options: Sequence[str], states_by_text: Mapping[str, TokenStates]) -> list[_WeightedOption]:
    """Weight each option's tokens. Options share most words, so a weight falls as more options contain the token."""
    encoded_options = [states_by_text[option] for option in options]
    stop_word_ids = states_by_text[_STOP_WORDS].ids
    weighted_options = []
    for option in encoded_options:
        containing_counts = sum(np.isin(option.ids, other.ids) for other in encoded_options)
        shared_fractions = (containing_counts - 1) / (len(options) - 1)
        weights = (1 - shared_fractions) ** 2 * np.where(np.isin(option.ids, stop_word_ids), _STOP_WORD_WEIGHT, 1)
        states = normalize_rows(option.states)
        distinctive_embedding = normalize_rows(weights @ states + _UNWEIGHTED_MEAN_WEIGHT * states.mean(0))
        pooled_state = option.states.astype(np.float32).mean(0) if option.pooled is None else option.pooled
        weighted_options.append(
            _WeightedOption(option.ids, states, weights, distinctive_embedding, normalize_rows(pooled_state))
        )
    return weighted_options


def _compare_options(options: Sequence[_WeightedOption]) -> np.ndarray:
    """Return (K, 5): the mean and maximum cosine to the other options by each embedding, and the total token weight."""
    is_other_option = ~np.eye(len(options), dtype=bool)
    distinctive_embeddings = np.array([option.distinctive_embedding for option in options])
    sentence_embeddings = np.array([option.sentence_embedding for option in options])
    columns = []
    for embeddings in (distinctive_embeddings, sentence_embeddings):
        cosines = (embeddings @ embeddings.T)[is_other_option].reshape(len(options), -1)
        columns += [cosines.mean(1), cosines.max(1)]
    columns.append([option.weights.sum() for option in options])
    return np.stack(columns, 1)


def _match_lines(
    options: Sequence[_WeightedOption],
    lines: Sequence[Line],
    scene: Scene,
    states_by_text: Mapping[str, TokenStates],
    chance_cosine: float,
) -> np.ndarray:
    """Return (K, 24): 8 features for each time constant. Each token scores its best exact and soft match in `lines`."""
    if not lines:
        return np.zeros((len(options), _LINE_MATCH_WIDTH))
    encoded_lines = [states_by_text[line.text] for line in lines]
    line_starts = np.cumsum([0, *(len(line.ids) for line in encoded_lines)])[:-1]
    token_ids = np.concatenate([line.ids for line in encoded_lines])
    token_states = normalize_rows(np.concatenate([line.states for line in encoded_lines]))
    mean_embeddings = normalize_rows(np.add.reduceat(token_states, line_starts))
    if encoded_lines[0].pooled is None:
        sentence_embeddings = mean_embeddings
    else:
        sentence_embeddings = normalize_rows(np.array([line.pooled for line in encoded_lines]))
    decay_weights = compute_decay_weights(compute_distances(lines, scene))

    def iter_features(option: _WeightedOption) -> Iterator[float]:
        # Matches have the shape (L, lines), and cosines (lines,).
        exact_matches = np.maximum.reduceat(option.ids[:, None] == token_ids, line_starts, axis=1)
        max_token_cosines = np.maximum.reduceat(option.states @ token_states.T, line_starts, axis=1)
        soft_matches = (max_token_cosines - chance_cosine).clip(0)
        distinctive_cosines = mean_embeddings @ option.distinctive_embedding
        sentence_cosines = sentence_embeddings @ option.sentence_embedding
        total_weight = option.weights.sum() + _WEIGHT_SMOOTHING
        for line_weights in decay_weights:
            exact_scores = (exact_matches * line_weights).max(1) * option.weights
            soft_scores = (soft_matches * line_weights).max(1) * option.weights
            yield exact_scores.sum()
            yield exact_scores.sum() / total_weight
            yield soft_scores.sum()
            yield soft_scores.sum() / total_weight
            yield soft_scores.max()
            yield (distinctive_cosines * line_weights).max()
            yield compute_weighted_mean(distinctive_cosines, line_weights)
            yield compute_weighted_mean(sentence_cosines, line_weights)

    return np.array([list(iter_features(option)) for option in options], float)
