"""The predictor of the `best` preset: ridge regression on all of a person's lines and behaviors, anonymized.

Nothing here is trained by gradient descent.

Dimensions:
    S: chunks of text
    P: people
    A: axes of the trait scheme
    H: the width of a sentence embedding
    D: features
"""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

# A unigram or bigram is a feature if it occurs in this many training chunks, and is among the most frequent.
_MIN_DOCUMENT_FREQUENCY = 3
_MAX_NGRAM_COUNT = 40_000
# The relative between-person variance that the TF-IDF block and the embedding block are scaled to.
_TFIDF_VARIANCE = 1
_EMBEDDING_VARIANCE = 0.35
# The same for the modalities: dialogue, then behaviors.
_MODALITY_VARIANCES = (1, 0.5)


class Chunks(NamedTuple):
    """Chunks of one modality, dialogue or behaviors.

    Attributes:
        counts: Sparse counts (S, hashes) of hashed n-grams.
        vectors: Mean sentence embeddings (S, H).
        weights: Sparse weights (P, S) that express each person as a sum of chunks.
    """

    counts: Any
    vectors: np.ndarray
    weights: Any


@dataclass(frozen=True)
class ChunkFeaturizer:
    """Features of one modality: a TF-IDF block and a standardized embedding block, each L2-normalized.

    The field names are keys of the saved arrays.

    Attributes:
        hashes: The hashes of the selected n-grams.
        rarity: Their inverse document frequencies.
        vector_mean: The training mean (H,) of the embeddings.
        vector_spread: The training standard deviation (H,) of the embeddings.
        mean: The training mean (D,) of the features.
        scale: The factors (D,) that give each block its target variance.
    """

    hashes: np.ndarray
    rarity: np.ndarray
    vector_mean: np.ndarray
    vector_spread: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, chunks: Chunks, modality_variance: float) -> ChunkFeaturizer:
        """Fit a featurizer to the training `chunks`. `modality_variance` multiplies the variance of both blocks."""
        hashes, document_frequency = np.unique(chunks.counts.indices, return_counts=True)
        ngram_count = min(_MAX_NGRAM_COUNT, int((document_frequency >= _MIN_DOCUMENT_FREQUENCY).sum()))
        selected = np.sort(np.argsort(-document_frequency, kind="stable")[:ngram_count])
        idf = np.sqrt(1 + np.log(len(chunks.vectors) / document_frequency[selected]), dtype=np.float32)

        positive_weights = chunks.weights.maximum(0)
        chunk_weights = positive_weights.sum(0) / max(positive_weights.sum(), 1e-9)
        embedding_mean = chunk_weights @ chunks.vectors
        embedding_std = np.sqrt(chunk_weights @ (chunks.vectors - embedding_mean) ** 2) + 1e-4

        ones = np.ones(ngram_count + len(embedding_mean), np.float32)
        uncentered = cls(hashes[selected], idf, embedding_mean, embedding_std, mean=np.zeros_like(ones), scale=ones)
        centered = replace(uncentered, mean=chunk_weights @ uncentered._transform_chunks(chunks))
        variances = (centered.transform_speakers(chunks) ** 2).mean(0)
        squared_scales = []
        for block, block_variance in zip(np.split(variances, [ngram_count]), (_TFIDF_VARIANCE, _EMBEDDING_VARIANCE)):
            squared_scales.append(np.full(len(block), modality_variance * block_variance / max(block.sum(), 1e-9)))
        return replace(centered, scale=np.sqrt(np.concatenate(squared_scales), dtype=np.float32))

    def _transform_chunks(self, chunks: Chunks) -> Any:
        """Return the sparse features (S, D) of `chunks`, before centering and scaling."""
        from sklearn.preprocessing import normalize

        tfidf = sparse.csr_array(chunks.counts[:, self.hashes])
        tfidf.data = (1 + np.log(tfidf.data)) * self.rarity[tfidf.indices]
        embeddings = sparse.csr_array((chunks.vectors - self.vector_mean) / self.vector_spread)
        blocks: tuple[Any, Any] = (tfidf, embeddings)
        return sparse.hstack([normalize(block) if min(block.shape) else block for block in blocks], "csr", np.float32)

    def transform_speakers(self, chunks: Chunks) -> np.ndarray:
        """Return centered, scaled features (P, D). A person with no `chunks` gets zeros, the training mean."""
        features = (chunks.weights @ self._transform_chunks(chunks)).toarray()
        features -= np.outer(chunks.weights.sum(1), self.mean)
        features *= self.scale
        return features

    def compute_scores(self, chunks: Chunks, weights: np.ndarray) -> np.ndarray:
        """Compute `transform_speakers(chunks) @ weights` without allocating the dense (P, D) matrix."""
        scaled_weights = self.scale[:, None] * weights
        return chunks.weights @ (self._transform_chunks(chunks) @ scaled_weights - self.mean @ scaled_weights)


def fit_features(modality_chunks: tuple[Chunks, ...]) -> tuple[ChunkFeaturizer, ...]:
    """Fit one featurizer to each of `modality_chunks`: dialogue, then behaviors."""
    return tuple(map(ChunkFeaturizer.fit, modality_chunks, _MODALITY_VARIANCES))


def compute_speaker_scores(
    featurizers: tuple[ChunkFeaturizer, ...], modality_chunks: tuple[Chunks, ...], weights: np.ndarray
) -> np.ndarray:
    """Return each person's scores (P, ...) under `weights` (D, ...), where D spans all modalities."""
    boundaries = np.cumsum([len(featurizer.mean) for featurizer in featurizers])[:-1]
    scores = []
    for featurizer, chunks, modality_weights in zip(featurizers, modality_chunks, np.split(weights, boundaries)):
        scores.append(featurizer.compute_scores(chunks, modality_weights))
    return np.asarray(np.sum(scores, 0))


def apply_calibration(scores: np.ndarray, word_counts: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """Convert `scores` (P, A) to logits (P, A), with a slope that grows with `word_counts` (P,).

    `calibration` (3, A) holds the bias, the maximum slope, and the log of the word count that gives half that slope.
    """
    bias, slope, log_half_word_count = calibration
    shrinkage = word_counts[:, None] / (word_counts[:, None] + np.exp(log_half_word_count))
    return bias + slope * scores * shrinkage


@dataclass(frozen=True)
class ProfilePredictor:
    """A fitted predictor: one featurizer per modality, ridge `weights` (D, A) and `calibration` (3, A)."""

    features: tuple[ChunkFeaturizer, ...]
    weights: np.ndarray
    calibration: np.ndarray

    def predict_traits(self, modality_chunks: tuple[Chunks, ...], word_counts: np.ndarray) -> np.ndarray:
        """Return (P, A): the probability of each axis's first letter, or each trait's expected percentile."""
        scores = compute_speaker_scores(self.features, modality_chunks, self.weights)
        return special.expit(apply_calibration(scores, word_counts, self.calibration))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Serialize the predictor as named, contiguous arrays."""
        arrays = {}
        for index, featurizer in enumerate(self.features):
            for name, values in vars(featurizer).items():
                arrays[f"{index}.{name}"] = values
        arrays["weights"] = self.weights
        arrays["calibration"] = self.calibration
        return {name: np.ascontiguousarray(values) for name, values in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> ProfilePredictor:
        """Deserialize the output of `to_arrays`."""
        featurizers = []
        for index in range(len(_MODALITY_VARIANCES)):
            field_values = [arrays[f"{index}.{field.name}"] for field in fields(ChunkFeaturizer)]
            featurizers.append(ChunkFeaturizer(*field_values))
        return cls(tuple(featurizers), arrays["weights"], arrays["calibration"])
