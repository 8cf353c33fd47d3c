"""The `rows` option feature: cross-modal projections from any dense modality to the line encoder's embedding space.

Each behavior, line and gold answer of the training groups is paired with the rows at its time, so no extra labels are
needed. Ridge regression on those pairs maps rows to text embeddings, which can be compared with an option's.
N is the number of pairs, K the number of options, D the row width, and H the line encoder's hidden size.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np
from scipy import linalg
from torch import Tensor

from phmr.corpus.hiding import Scene, is_masked
from phmr.corpus.modalities import TEXT_FIELDS, Modality
from phmr.corpus.records import Dataset, Question
from phmr.corpus.splits import assign_folds
from phmr.features.text.decay import DECAY_SECONDS, compute_decay_weights, normalize_rows
from phmr.features.text.line_table import LineTable
from phmr.store.feature_sets import FeatureSets

_L2_STRENGTH = 15
_FOLD_COUNT = 5
_MAX_PAIRS = 20_000
# One similarity for each time constant, then the mean and standard deviation of the similarity over the training rows.
_FEATURES_PER_PROJECTION = len(DECAY_SECONDS) + 2


class _TimedText(NamedTuple):
    clip: str
    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Projection:
    """A linear map from centered rows to centered text embeddings. The field names are safetensors keys.

    `weights` is (D, H). `usual` (H,) and `spread` (H, H) are the mean and covariance of the projected training rows.
    Some texts are similar to every projected row, and those moments let the reasoner discount them.
    """

    row_mean: np.ndarray
    text_mean: np.ndarray
    weights: np.ndarray
    usual: np.ndarray
    spread: np.ndarray

    def compute_features(self, option_embeddings: np.ndarray, pooled_rows: np.ndarray) -> np.ndarray:
        """Return (K, 5) from `option_embeddings` (K, H) and `pooled_rows` (time constants, D)."""
        options = normalize_rows(option_embeddings - self.text_mean)
        projected_rows = normalize_rows(normalize_rows(pooled_rows - self.row_mean) @ self.weights)
        standard_deviations = np.sqrt(((options @ self.spread) * options).sum(1).clip(0))
        return np.column_stack([options @ projected_rows.T, options @ self.usual, standard_deviations])


@dataclass(frozen=True)
class Projections:
    """A projection for each dense modality and text modality, by a key such as "video.dialogue".

    `full` is fitted on all training groups. `out_of_fold` maps each of those groups to projections fitted without it.
    """

    full: Mapping[str, Projection] = field(default_factory=dict)
    out_of_fold: Mapping[str, Mapping[str, Projection]] = field(default_factory=dict)

    def get_mean_row(self, modality: Modality) -> np.ndarray | None:
        """Return the training mean of the rows of `modality`, or None if it has no projection."""
        for text_modality in TEXT_FIELDS:
            projection = self.full.get(f"{modality}.{text_modality}")
            if projection:
                return projection.row_mean
        return None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays of `full` by name, for a saved model."""
        arrays = {}
        for key, projection in self.full.items():
            for name, values in vars(projection).items():
                arrays[f"{key}.{name}"] = np.ascontiguousarray(values)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Projections:
        """Restore the projections from the output of `to_arrays`."""
        projections = {}
        for key in {name.rpartition(".")[0] for name in arrays}:
            projections[key] = Projection(*(arrays[f"{key}.{attribute.name}"] for attribute in fields(Projection)))
        return cls(projections)


@dataclass(frozen=True)
class PairedRowsAndTexts:
    """A dataset's dense rows and text embeddings. `tables` holds the rows of `features`."""

    dataset: Dataset
    features: FeatureSets
    tables: Mapping[Modality, Tensor]
    line_table: LineTable

    def fit(self) -> Projections:
        """Fit the projections on the training split only."""
        clips = self.dataset.clips
        folds_by_group = assign_folds((clip.group for clip in clips.values() if clip.split == "train"), _FOLD_COUNT)
        full_projections: dict[str, Projection] = {}
        fold_projections: list[dict[str, Projection]] = [{} for _ in range(_FOLD_COUNT)]
        for modality in self.features:
            for text_modality in TEXT_FIELDS:
                pairs = list(self._iter_pairs(modality, text_modality))
                if not pairs:
                    continue
                clip_names, rows, embeddings = zip(*pairs)
                folds = np.array([folds_by_group[clips[name].group] for name in clip_names])
                fits = _fit_cross_validated(np.array(rows), np.array(embeddings), folds)
                for projections, projection in zip([*fold_projections, full_projections], fits, strict=True):
                    projections[f"{modality}.{text_modality}"] = projection
        return Projections(full_projections, {group: fold_projections[fold] for group, fold in folds_by_group.items()})

    def _list_training_texts(self, text_modality: Modality) -> list[_TimedText]:
        """List the distinct training texts, evenly subsampled to at most `_MAX_PAIRS`. Gold answers are behaviors."""
        texts = []
        for clip in self.dataset.clips.values():
            if clip.split == "train":
                lines = getattr(clip, TEXT_FIELDS[text_modality])
                texts += [_TimedText(clip.name, line.text, line.start, line.end) for line in lines]
        if text_modality == "behavior":
            for question in self.dataset.labelled("train"):
                gold_answer = question.options[question.answer or 0]
                texts.append(_TimedText(question.clip, gold_answer, question.start, question.end))
        texts = list(dict.fromkeys(texts))
        return texts[:: max(1, math.ceil(len(texts) / _MAX_PAIRS))]

    def _iter_pairs(self, modality: Modality, text_modality: Modality) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yield (clip name, pooled row (D,), text embedding (H,)) for each training text that overlaps a row.

        A question shows only the rows around its answer, so the context window weighs as much as the overlapping rows.
        """
        features = self.features[modality]
        context_seconds = self.dataset.settings.context
        clip_offsets = features.compute_offsets()
        texts_by_clip: defaultdict[str, list[_TimedText]] = defaultdict(list)
        for timed_text in self._list_training_texts(text_modality):
            texts_by_clip[timed_text.clip].append(timed_text)
        for clip, timed_texts in texts_by_clip.items():
            if clip not in features.clips:
                continue
            row_starts, row_ends = features.get_times(clip).T
            rows = self.tables[modality][clip_offsets[clip] :][: len(row_starts)].float().cpu().numpy()
            for _, text, start, end in timed_texts:
                is_overlapping = is_masked(row_starts, row_ends, (start, end))
                if not is_overlapping.any():
                    continue
                is_in_context = is_masked(row_starts, row_ends, (start - context_seconds, end + context_seconds))
                pooled_row = (rows[is_overlapping].mean(0) + rows[is_in_context].mean(0)) / 2
                yield clip, pooled_row, self._get_embeddings(self.line_table.get_row_indices(clip, [text]))[0]

    def _get_embeddings(self, text_rows: list[int]) -> np.ndarray:
        """Return the L2-normalized last-layer embeddings at `text_rows` of the line table."""
        return normalize_rows(np.hsplit(self.line_table.vectors[text_rows], 2)[1])

    def compute_option_features(
        self, projections: Projections, questions: Sequence[Question], scenes: Sequence[Scene]
    ) -> list[np.ndarray]:
        """Return each question's (K, width) features. They are zero without a visible row or a fitted projection."""
        option_shape = (len(self.features), len(TEXT_FIELDS), _FEATURES_PER_PROJECTION)
        results = [np.zeros((len(question.options), *option_shape)) for question in questions]
        for modality_index, modality in enumerate(sorted(self.features)):
            clip_offsets = self.features[modality].compute_offsets()
            for question, scene, result in zip(questions, scenes, results):
                if not scene.rows.get(modality):
                    continue
                pooled_rows = self._pool_visible_rows(scene, modality, clip_offsets[scene.clip])
                embeddings = self._get_embeddings(self.line_table.get_option_rows(question.clip, question.options))
                group = self.dataset.clips[question.clip].group
                group_projections = projections.out_of_fold.get(group, projections.full)
                for text_index, text_modality in enumerate(TEXT_FIELDS):
                    projection = group_projections.get(f"{modality}.{text_modality}")
                    if projection:
                        result[:, modality_index, text_index] = projection.compute_features(embeddings, pooled_rows)
        return [result.reshape(len(result), -1) for result in results]

    def _pool_visible_rows(self, scene: Scene, modality: Modality, clip_offset: int) -> np.ndarray:
        """Return (time constants, D): the decay-weighted means of the visible rows of `modality`."""
        distances = np.abs(scene.compute_row_offsets(modality, self.features[modality].get_times(scene.clip)))
        # Subtracting the minimum prevents underflow, and cancels out in the normalization.
        weights = compute_decay_weights(distances - distances.min())
        rows = self.tables[modality][[clip_offset + row for row in scene.rows[modality]]].float().cpu().numpy()
        return weights / weights.sum(1, keepdims=True) @ rows


def _fit_cross_validated(rows: np.ndarray, embeddings: np.ndarray, folds: np.ndarray) -> Iterator[Projection]:
    """Yield projections of `rows` (N, D) to `embeddings` (N, H) with each fold held out, then with none held out."""
    row_mean = rows.mean(0)
    text_mean = embeddings.mean(0)
    rows = normalize_rows(rows - row_mean)
    embeddings = normalize_rows(embeddings - text_mean)
    gram_matrix = rows.T @ rows + _L2_STRENGTH * np.eye(len(row_mean), dtype=np.float32)
    cross_products = rows.T @ embeddings
    for fold in range(_FOLD_COUNT + 1):
        is_held_out = folds == fold
        weights = linalg.solve(
            gram_matrix - rows[is_held_out].T @ rows[is_held_out],
            cross_products - rows[is_held_out].T @ embeddings[is_held_out],
            assume_a="pos",
        )
        projected_rows = normalize_rows(rows[~is_held_out] @ weights)
        pair_count = max(len(projected_rows), 1)
        mean = projected_rows.sum(0) / pair_count
        covariance = (projected_rows - mean).T @ (projected_rows - mean) / pair_count
        yield Projection(row_mean, text_mean, weights, mean, covariance)
