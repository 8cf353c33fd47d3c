"""Fits the `profile` predictor on speaker documents by ridge regression, and calibrates it on out-of-fold scores."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, optimize, sparse, special

from phmr.core.hashing import hash_to_int
from phmr.corpus.hiding import Scene
from phmr.corpus.speaker_documents import list_scene_speakers, slice_scene
from phmr.corpus.speakers import SpeakerExample
from phmr.corpus.splits import assign_folds
from phmr.corpus.traits import Traits
from phmr.features.text.line_table import LineTable
from phmr.models.predictors.profile import (
    Chunks,
    ProfilePredictor,
    apply_calibration,
    compute_speaker_scores,
    fit_features,
)

# A long document is split into chunks of about this many words, so that its score has the scale of a typical one.
_MAX_CHUNK_WORDS = 1500
# This fraction of the scene's mean is subtracted from each speaker, since much of their style is the screenwriter's.
_SCENE_MEAN_FRACTION = 0.35
# A speaker with this many words is shrunk halfway towards the average speaker.
_SHRINKAGE_WORDS = 20

_FOLD_COUNT = 8
_L2_CANDIDATES = (0.25, 0.5, 1, 2, 4, 8, 16, 64)
# Only this many of the longest documents are used for fitting, which bounds the memory.
_MAX_DOCUMENTS = 3000
# The calibration is also fitted on excerpts of these fractions of a group, so that short inputs stay near the prior.
_EXCERPT_FRACTIONS = (1 / 4, 1 / 16, 1 / 64)
# The L2 penalty on the differences between the axes' calibration slopes, since each axis has few examples.
_SLOPE_DIFFERENCE_L2 = 3
# The L2 penalty on all calibration parameters. It keeps a label that training lacks at a nonzero probability.
_CALIBRATION_L2 = 0.02


@dataclass(frozen=True)
class SpeakerChunks:
    """The dialogue chunks and the behavior chunks of some speakers, and each speaker's total word count."""

    chunks: tuple[Chunks, Chunks]
    word_counts: np.ndarray


def build_speaker_chunks(speakers: Sequence[SpeakerExample], table: LineTable) -> SpeakerChunks:
    """Chunk the lines of everyone in the scenes of `speakers`, and express each speaker as a weighted sum of chunks."""
    scenes = {id(speaker.scene): speaker.scene for speaker in speakers}
    table.add_texts((scene.clip, line.text) for scene in scenes.values() for line in scene.dialogue)
    dialogue_rows = {scene_id: _group_rows(scene, table, use_behaviors=False) for scene_id, scene in scenes.items()}
    behavior_rows = {scene_id: _group_rows(scene, table, use_behaviors=True) for scene_id, scene in scenes.items()}
    dialogue_chunks, dialogue_word_counts = _build_chunks(speakers, dialogue_rows, table)
    behavior_chunks, behavior_word_counts = _build_chunks(speakers, behavior_rows, table)
    return SpeakerChunks((dialogue_chunks, behavior_chunks), dialogue_word_counts + behavior_word_counts)


def _group_rows(scene: Scene, table: LineTable, *, use_behaviors: bool) -> dict[str, list[int]]:
    """Return the table rows of the scene's dialogue by speaker key, or of its behaviors by subject key."""
    lines = scene.behaviors if use_behaviors else scene.dialogue
    rows_by_person: defaultdict[str, list[int]] = defaultdict(list)
    for line, row in zip(lines, table.get_row_indices(scene.clip, (line.text for line in lines))):
        if use_behaviors:
            person_key = table.casts.find_subject(scene.clip, line.text)
        else:
            person_key = table.casts.get_person_key(scene.clip, line.speaker)
        if person_key:
            rows_by_person[person_key].append(row)
    return rows_by_person


def _build_chunks(
    speakers: Sequence[SpeakerExample], rows_by_scene: dict[int, dict[str, list[int]]], table: LineTable
) -> tuple[Chunks, np.ndarray]:
    """Return the chunks and each speaker's word count. `rows_by_scene` maps `id(scene)` to its `_group_rows`."""
    chunk_rows: list[np.ndarray] = []
    chunks_by_person: dict[tuple[int, str], range] = {}
    chunks_by_scene: dict[int, range] = {}
    for scene_id, rows_by_person in rows_by_scene.items():
        first_chunk_index = len(chunk_rows)
        for person_key, rows in rows_by_person.items():
            chunk_count = min(len(rows), math.ceil(table.word_counts[rows].sum() / _MAX_CHUNK_WORDS))
            chunks_by_person[scene_id, person_key] = range(len(chunk_rows), len(chunk_rows) + chunk_count)
            chunk_rows += np.array_split(rows, chunk_count)
        chunks_by_scene[scene_id] = range(first_chunk_index, len(chunk_rows))

    # (speakers, chunks): the word counts of each speaker's chunks, and of all the chunks in their scene.
    chunk_sizes = np.array([table.word_counts[rows].sum() for rows in chunk_rows])
    speaker_chunks = [chunks_by_person.get((id(speaker.scene), speaker.key), ()) for speaker in speakers]
    speaker_matrix = _build_selection_matrix(speaker_chunks, chunk_sizes)
    scene_matrix = _build_selection_matrix([chunks_by_scene[id(speaker.scene)] for speaker in speakers], chunk_sizes)
    word_counts = speaker_matrix.sum(1)
    shrinkage = word_counts / (word_counts + _SHRINKAGE_WORDS)
    speaker_weights = _scale_rows(speaker_matrix, shrinkage / word_counts.clip(1))
    scene_weights = _scale_rows(scene_matrix, _SCENE_MEAN_FRACTION * shrinkage / scene_matrix.sum(1).clip(1))

    # A chunk's embedding is the mean of its lines', weighted by the square roots of their word counts.
    membership = _build_selection_matrix(chunk_rows, np.ones(len(table.word_counts)))
    used_rows = np.unique(membership.indices)
    line_weights = np.sqrt(table.word_counts)
    pooling = _scale_rows((membership * line_weights).tocsr()[:, used_rows], 1 / (membership @ line_weights))
    embeddings = pooling @ table.vectors[used_rows].astype(np.float32)
    return Chunks(membership @ table.ngram_counts, embeddings, speaker_weights - scene_weights), word_counts


def _build_selection_matrix(column_lists: Sequence[Sequence[int] | np.ndarray], values: np.ndarray) -> Any:
    """Return a sparse matrix whose row i holds `values[j]` in each column j of `column_lists[i]`."""
    columns = np.concatenate([np.zeros(0, int), *(np.asarray(indices, int) for indices in column_lists)])
    row_starts = np.cumsum([0, *map(len, column_lists)])
    return sparse.csr_array((values[columns].astype(np.float32), columns, row_starts), (len(column_lists), len(values)))


def _scale_rows(matrix: Any, factors: np.ndarray) -> Any:
    return sparse.diags_array(factors.astype(np.float32)) @ matrix


@dataclass(frozen=True)
class CrossFittedPredictor:
    """A `predictor` fitted on all training groups, and for each of those groups a predictor fitted without it."""

    predictor: ProfilePredictor
    out_of_fold: dict[str, ProfilePredictor]

    def predict_traits(
        self, speakers: Sequence[SpeakerExample], groups_by_clip: Mapping[str, str], table: LineTable
    ) -> np.ndarray:
        """Return traits (speakers, axes), each from a predictor that was not fitted on the speaker's group."""
        predictors = [self.out_of_fold.get(groups_by_clip[speaker.scene.clip], self.predictor) for speaker in speakers]
        indices_by_predictor: defaultdict[int, list[int]] = defaultdict(list)
        for index, predictor in enumerate(predictors):
            indices_by_predictor[id(predictor)].append(index)
        traits = np.zeros((len(speakers), self.predictor.weights.shape[1]))
        for indices in indices_by_predictor.values():
            selected_speakers = [speakers[index] for index in indices]
            traits[indices] = predict_profile_traits(predictors[indices[0]], selected_speakers, table)
        return traits


def predict_profile_traits(
    predictor: ProfilePredictor, speakers: Sequence[SpeakerExample], table: LineTable
) -> np.ndarray:
    """Return the traits of `speakers`, with the shape (speakers, axes)."""
    inputs = build_speaker_chunks(speakers, table)
    return predictor.predict_traits(inputs.chunks, inputs.word_counts)


def fit_profiles(
    documents: Sequence[SpeakerExample],
    traits_by_key: Mapping[str, Traits],
    groups_by_clip: Mapping[str, str],
    table: LineTable,
    seed: int,
) -> CrossFittedPredictor:
    """Fit on the speaker `documents`. `seed` determines the folds and the positions of the calibration excerpts."""
    if len(documents) > _MAX_DOCUMENTS:
        longest_first = np.argsort(-build_speaker_chunks(documents, table).word_counts, kind="stable")
        documents = [documents[index] for index in np.sort(longest_first[:_MAX_DOCUMENTS])]
    folds_by_group = assign_folds((groups_by_clip[document.scene.clip] for document in documents), _FOLD_COUNT, seed)

    def get_folds(speakers: Sequence[SpeakerExample]) -> np.ndarray:
        return np.array([folds_by_group[groups_by_clip[speaker.scene.clip]] for speaker in speakers])

    def get_labels(speakers: Sequence[SpeakerExample]) -> np.ndarray:
        return np.array([traits_by_key[speaker.key] for speaker in speakers])

    inputs = build_speaker_chunks(documents, table)
    featurizers = fit_features(inputs.chunks)
    design_matrix = np.hstack(
        [featurizer.transform_speakers(chunks) for featurizer, chunks in zip(featurizers, inputs.chunks)]
    )
    dual_weights = _fit_dual_ridge(design_matrix @ design_matrix.T, 2 * get_labels(documents) - 1, get_folds(documents))
    *fold_weights, full_weights = (design_matrix.T @ weights for weights in dual_weights)

    excerpts = _list_excerpts(documents, groups_by_clip, table, seed)
    samples = [*documents, *(excerpt for excerpt in excerpts if excerpt.key in traits_by_key)]
    inputs = build_speaker_chunks(samples, table)
    scores = compute_speaker_scores(featurizers, inputs.chunks, np.hstack(fold_weights))
    scores = scores.reshape(len(samples), len(fold_weights), -1)
    out_of_fold_scores = scores[np.arange(len(samples)), get_folds(samples)]
    calibration = _fit_calibration(out_of_fold_scores, inputs.word_counts, get_labels(samples), len(documents))

    fold_predictors = [ProfilePredictor(featurizers, weights, calibration) for weights in fold_weights]
    out_of_fold = {group: fold_predictors[fold] for group, fold in folds_by_group.items()}
    return CrossFittedPredictor(ProfilePredictor(featurizers, full_weights, calibration), out_of_fold)


def _list_excerpts(
    documents: Sequence[SpeakerExample], groups_by_clip: Mapping[str, str], table: LineTable, seed: int
) -> list[SpeakerExample]:
    """List the speakers in one slice of each document's scene for each of `_EXCERPT_FRACTIONS`."""
    scenes = {id(document.scene): document.scene for document in documents}
    excerpts: list[SpeakerExample] = []
    for scene in scenes.values():
        position = hash_to_int(seed, groups_by_clip[scene.clip]) % 100 / 100
        for fraction in _EXCERPT_FRACTIONS:
            excerpts += list_scene_speakers(slice_scene(scene, fraction, position), table.casts)
    return excerpts


def _fit_dual_ridge(gram_matrix: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> list[np.ndarray]:
    """Return dual weights (documents, axes) with each fold held out, and last with none held out.

    The L2 strength is the one of `_L2_CANDIDATES` with the lowest cross-validation error.
    """
    fit_count = folds.max() + 2
    dual_weights = np.zeros((len(_L2_CANDIDATES), fit_count, *targets.shape), np.float32)
    squared_errors = np.zeros(len(_L2_CANDIDATES))
    for fold in range(fit_count):
        is_train = folds != fold
        eigenvalues, eigenvectors = linalg.eigh(gram_matrix[np.ix_(is_train, is_train)], driver="evd")
        centered_targets = targets - targets[is_train].mean(0)
        for index, l2_strength in enumerate(_L2_CANDIDATES):
            coefficients = eigenvectors.T @ centered_targets[is_train] / (eigenvalues[:, None] + l2_strength)
            dual_weights[index, fold, is_train] = eigenvectors @ coefficients
            residuals = gram_matrix[~is_train] @ dual_weights[index, fold] - centered_targets[~is_train]
            squared_errors[index] += (residuals**2).sum()
    return [np.asarray(weights) for weights in dual_weights[squared_errors.argmin()]]


def _fit_calibration(
    scores: np.ndarray, word_counts: np.ndarray, labels: np.ndarray, document_count: int
) -> np.ndarray:
    """Fit the (3, axes) parameters of `apply_calibration` to out-of-fold `scores` by penalized maximum likelihood.

    The first `document_count` rows are whole documents. The others are excerpts, and have a lower weight.
    """
    axis_count = labels.shape[1]
    sample_weights = np.where(np.arange(len(labels)) < document_count, 1, 1 / len(_EXCERPT_FRACTIONS))[:, None]

    def unpack_parameters(parameters: np.ndarray) -> np.ndarray:
        # An intercept and a slope for each axis, and one word-count parameter that all axes share.
        return np.stack([parameters[:axis_count], parameters[axis_count:-1], np.full(axis_count, parameters[-1])])

    def compute_loss(parameters: np.ndarray) -> float:
        logits = apply_calibration(scores, word_counts, unpack_parameters(parameters))
        log_likelihoods = labels * special.log_expit(logits) + (1 - labels) * special.log_expit(-logits)
        slopes = parameters[axis_count:-1]
        slope_penalty = _SLOPE_DIFFERENCE_L2 * np.square(slopes - slopes.mean()).sum()
        return -(sample_weights * log_likelihoods).sum() + slope_penalty + _CALIBRATION_L2 * parameters @ parameters

    initial_parameters = np.r_[np.zeros(axis_count), np.ones(axis_count), 5]
    bounds = [(None, None)] * axis_count + [(0, None)] * axis_count + [(2, 8)]
    return unpack_parameters(optimize.minimize(compute_loss, initial_parameters, bounds=bounds).x)
