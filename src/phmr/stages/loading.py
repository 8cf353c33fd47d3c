"""Loads a dataset and its features in Python, without Prefect."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phmr.core.errors import Incomplete, InputError
from phmr.corpus.formats.dataset_reader import parse_dataset
from phmr.corpus.hiding import Scene, scene_of
from phmr.corpus.modalities import Modality, is_dense
from phmr.corpus.problems import raise_errors
from phmr.corpus.records import Dataset, Question
from phmr.corpus.splits import assign_splits
from phmr.features.extraction import extract_in_process, lease_features
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import resolve_video_source
from phmr.stages.settings import Overrides, PathInput
from phmr.stages.workspace import Workspace
from phmr.store.feature_sets import FeatureSet, iter_blocks, load_feature_set
from phmr.store.features import FeatureStore


def load_dataset(
    dataset: PathInput,
    *,
    workspace: PathInput = ".phmr",
    preset: str = "paper",
    config: PathInput | None = None,
    overrides: Overrides = (),
) -> Dataset:
    """Load the questions, clips and characters in the directory `dataset`, with the splits that a run would assign."""
    settings = Workspace.open(workspace, preset, config, overrides).settings
    parsed = parse_dataset(Path(dataset))
    raise_errors(parsed.problems)
    return assign_splits(settings.apply_to(parsed.dataset), settings.split)


class ClipFeatures(NamedTuple):
    """A clip's features: float32 `values` of shape (rows, width), and start and end `times` of shape (rows, 2)."""

    values: np.ndarray
    times: np.ndarray


class StoredFeatures(Mapping[str, ClipFeatures]):
    """One modality's features by clip name. Values are read lazily from the store."""

    def __init__(self, store: FeatureStore, features: FeatureSet, modality: Modality) -> None:
        self.modality = modality
        self.recipe = features.recipe
        self._store = store
        self._features = features
        self._catalog = store.load_catalog()

    def __getitem__(self, clip: str) -> ClipFeatures:
        values = np.empty((self._features.clips[clip].rows, self.recipe.width), np.float32)
        for _, rows, columns, block in iter_blocks(self._store, self._features.select_clips({clip}), self._catalog):
            values[rows, columns] = block
        return ClipFeatures(values, self.times(clip))

    def __contains__(self, clip: object) -> bool:
        return clip in self._features.clips

    def __iter__(self) -> Iterator[str]:
        return iter(self._features.clips)

    def __len__(self) -> int:
        return len(self._features.clips)

    def __repr__(self) -> str:
        return f"<{self.modality} features of {len(self)} clips: {self.recipe}>"

    def times(self, clip: str) -> np.ndarray:
        """Return the row times of `clip` without reading its values. A clip without features has zero rows."""
        return self._features.get_times(clip)


def load_features(
    dataset: PathInput,
    *,
    modality: Modality = "video",
    workspace: PathInput = ".phmr",
    preset: str = "paper",
    config: PathInput | None = None,
    overrides: Overrides = (),
) -> StoredFeatures:
    """Load the features of `dataset`, which may also be a video or a directory of videos. Extract missing ones first.

    If some clips fail, raise `Incomplete`, whose `summary` holds the features of the other clips.
    """
    if not is_dense(modality):
        raise InputError(f"{modality} is text, and has no features; `load_dataset` returns its lines")
    runtime = Workspace.open(workspace, preset, config, overrides)
    plans = [apply_plan(runtime, plan_extraction(runtime, resolve_video_source([Path(dataset)]), modality))]
    with lease_features(runtime, plans):
        result = extract_in_process(runtime, plans)
    features = None
    if modality in result.features:
        feature_set = load_feature_set(runtime.root, result.features[modality])
        features = StoredFeatures(runtime.open_store(), feature_set, modality)
    if result.failures:
        raise Incomplete(result.failures, features)
    if features is None:
        raise InputError(" ".join(["has no videos, and no imported features.", *result.notes]), Path(dataset))
    return features


def visible_context(dataset: Dataset, question: Question, *features: StoredFeatures) -> Scene:
    """Return the lines of the clip of `question`, and the row indices of `features`, that remain after masking."""
    row_times = {stored.modality: stored.times(question.clip) for stored in features}
    return scene_of(question, dataset.clips[question.clip], row_times, dataset.settings)
