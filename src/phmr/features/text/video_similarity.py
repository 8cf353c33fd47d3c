"""The `pictures` and `windows` option features: zero-shot similarity between options and visible video windows.

They need a backbone with a joint video-text embedding space. K is the number of options, T the number of visible
windows, and H the embedding size.
"""

import functools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phmr.core.devices import select_inference_dtype
from phmr.core.errors import InputError
from phmr.corpus.hiding import Scene
from phmr.features.identity import identify_backbones
from phmr.features.runtime import Runtime
from phmr.features.text.cache import LONG_OPTIONS, get_or_compute_rows
from phmr.features.text.decay import DECAY_SECONDS, compute_decay_weights, compute_weighted_mean, normalize_rows
from phmr.models.backbones import IMAGE_TEXT_BACKBONES, build_backbone
from phmr.models.text_encoders import map_in_threads
from phmr.store.feature_sets import FeatureSet
from phmr.store.recipe import Part

SIMILARITY_WIDTH = 2 * len(DECAY_SECONDS)
# SigLIP's token limit is 64 and X-CLIP's is 77. This many UTF-8 bytes are about 55 tokens.
_CHUNK_BYTES = 240


@dataclass(frozen=True)
class VideoTextSimilarity:
    """A scorer of options against video `features`, whose rows are in `table`.

    `training_mean` is the mean row of the training groups, if it is known.
    """

    runtime: Runtime
    device: torch.device
    features: FeatureSet
    table: Tensor
    training_mean: np.ndarray | None
    encoding_version: int

    def compute_similarity(
        self, option_lists: Sequence[Sequence[str]], scenes: Sequence[Scene], *, is_centered: bool
    ) -> list[np.ndarray]:
        """Return (K, `SIMILARITY_WIDTH`) for each question: the maximum and mean similarity for each time constant.

        If `is_centered`, the mean option is subtracted from the options, and `training_mean` from the windows.
        The results of all backbones with a text tower are summed, so they are zero if there is none.
        """
        totals = [np.zeros((len(options), SIMILARITY_WIDTH)) for options in option_lists]
        clip_offsets = self.features.compute_offsets()
        first_column = 0
        for part in self.features.recipe.parts:
            columns = slice(first_column, first_column + part.width)
            first_column += part.width
            for total, option_embeddings, scene in zip(totals, self._embed_options(part, option_lists), scenes):
                row_indices = [clip_offsets[scene.clip] + row for row in scene.windows]
                if not row_indices:
                    continue
                windows = self.table[row_indices, columns].cpu().numpy()
                if is_centered:
                    option_embeddings = _normalize_and_center(option_embeddings)
                    if self.training_mean is not None:
                        windows = windows - self.training_mean[columns]
                time_offsets = scene.compute_row_offsets("video", self.features.get_times(scene.clip))
                total += _pool_similarities(option_embeddings, windows, np.abs(time_offsets))
        return totals

    def _embed_options(self, part: Part, option_lists: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Return each question's (K, H) option embeddings, or an empty list if `part` has no trained text tower."""
        name = part.label.partition(" (")[0]
        if name not in IMAGE_TEXT_BACKBONES or part.label.endswith("(untrained)"):
            return []

        def embed_questions(indices: list[int]) -> Iterator[np.ndarray]:
            backbone, cached_embeddings = _get_text_tower(name, self._find_weights(part), part.key, self.device)
            options = {option for index in indices for option in option_lists[index]}
            chunks = {chunk for option in options for chunk in self._split_option(option)}
            new_chunks = sorted(chunks - cached_embeddings.keys())
            new_embeddings = map_in_threads(lambda chunk: backbone.embed_texts([chunk])[0].cpu().numpy(), new_chunks)
            cached_embeddings.update(zip(new_chunks, new_embeddings))

            def average_chunks(option: str) -> np.ndarray:
                return np.mean([cached_embeddings[chunk] for chunk in self._split_option(option)], 0)

            for index in indices:
                yield np.array([average_chunks(option) for option in option_lists[index]])

        inputs = [
            (options, LONG_OPTIONS) if any(map(self._is_long_option, options)) else options for options in option_lists
        ]
        return get_or_compute_rows(self.runtime, "options", name, part.key, inputs, embed_questions)

    def _is_long_option(self, option: str) -> bool:
        return self.encoding_version > 1 and len(option.encode()) > _CHUNK_BYTES

    def _split_option(self, option: str) -> list[str]:
        """Split a long `option` into chunks within the backbone's token limit."""
        if not self._is_long_option(option):
            return [option]
        return textwrap.wrap(option, _CHUNK_BYTES * len(option) // len(option.encode()))

    def _find_weights(self, part: Part) -> str:
        """Return the weights that produced the rows of `part`. Text embeddings from others would not be comparable."""
        if part.label.endswith("(pretrained)"):
            return "pretrained"
        for (key, _), backbone in zip(identify_backbones(self.runtime), self.runtime.settings.video.list_backbones()):
            if key == part.key:
                return backbone.weights
        fix = "pass the same weights with --set video.weights_2d=DIRECTORY or --set video.weights_3d=DIRECTORY"
        raise InputError(f"the video features were extracted with {part.label}; {fix}")


@functools.lru_cache(maxsize=len(IMAGE_TEXT_BACKBONES))
def _get_text_tower(name: str, weights: str, key: str, device: torch.device) -> tuple[Any, dict[str, np.ndarray]]:
    """Return a backbone with its text encoder loaded, and its cache of embeddings by text.

    `key` only invalidates the `lru_cache`, since the weights in a directory may change.
    """
    backbone: Any = build_backbone(name, weights).to(device)
    backbone.load_text_encoder(select_inference_dtype(device))
    return backbone, {}


def _normalize_and_center(embeddings: np.ndarray) -> np.ndarray:
    normalized = normalize_rows(embeddings)
    return normalized - normalized.mean(0)


def _pool_similarities(options: np.ndarray, windows: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return (K, `SIMILARITY_WIDTH`) from `options` (K, H), `windows` (T, H) and their `distances` (T,) in seconds."""
    similarities = _normalize_and_center(options) @ normalize_rows(windows).T
    columns = []
    for weights in compute_decay_weights(distances):
        columns += [(similarities * weights).max(1), compute_weighted_mean(similarities, weights)]
    return np.stack(columns, 1)
