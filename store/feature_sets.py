"""A dataset's features as one table, with clips concatenated along rows and backbones along columns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from phmr.core.caching import cache_recent
from phmr.core.hashing import hash_values
from phmr.corpus.hiding import NO_WINDOWS
from phmr.corpus.modalities import Modality
from phmr.store.checksums import CorruptDataError
from phmr.store.features import BLANK, Catalog, Chain, FeatureStore, Segment, count_rows, is_complete
from phmr.store.recipe import Recipe, compute_window_times
from phmr.store.results import Ref, ResultStore

_READ_BATCH_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class ClipRows:
    """The metadata of a clip's stored rows.

    `checksums` has the final CRC-32C for each part of the recipe. The other fields are as in `Segment`.
    """

    source: str
    rows: int
    step: float
    duration: float
    checksums: tuple[int, ...]
    times: tuple[tuple[float, float], ...] = ()
    is_blank: bool = False

    @classmethod
    def from_chains(cls, chains: list[Chain]) -> ClipRows:
        """Build the metadata from a clip's complete `chains`, one per part of the recipe."""
        last = chains[0][-1]
        assert last.duration is not None
        checksums = tuple(chain[-1].after for chain in chains)
        is_blank = all(segment.precision == BLANK for chain in chains for segment in chain)
        return cls(last.source, count_rows(chains[0]), last.step, last.duration, checksums, last.times, is_blank)


@dataclass(frozen=True)
class FeatureSet:
    """A reference to complete features in a store. It names no packs, so it stays valid after repacking."""

    recipe: Recipe
    clips: dict[str, ClipRows]

    def compute_key(self) -> str:
        """Hash the recipe and the content of all rows."""
        clip_contents = {name: (clip.source, clip.rows, clip.step, clip.checksums) for name, clip in self.clips.items()}
        return hash_values(self.recipe, clip_contents)

    def get_times(self, clip: str) -> np.ndarray:
        """Return the start and end in seconds of each row of `clip`, with shape (rows, 2)."""
        clip_rows = self.clips.get(clip)
        if not clip_rows:
            return NO_WINDOWS
        if clip_rows.times:
            return np.array(clip_rows.times)
        return compute_window_times(0, clip_rows.rows, clip_rows.step, clip_rows.duration)

    def compute_offsets(self) -> dict[str, int]:
        """Return each clip's first row index in the table. Row 0 is zeros, so that padding leaks no clip's features."""
        row_counts = [clip.rows for clip in self.clips.values()]
        return dict(zip(self.clips, np.cumsum([1, *row_counts]).tolist()))

    @property
    def rows(self) -> int:
        """The total row count of all clips."""
        return sum(clip.rows for clip in self.clips.values())

    def select_clips(self, names: set[str]) -> FeatureSet:
        """Return the subset with only the clips in `names`."""
        return FeatureSet(self.recipe, {name: clip for name, clip in self.clips.items() if name in names})


FeatureSets = Mapping[Modality, FeatureSet]


def get_row_times(features: FeatureSets, clip: str) -> dict[Modality, np.ndarray]:
    """Return the (rows, 2) start and end times of `clip` for each modality in `features`."""
    return {modality: feature_set.get_times(clip) for modality, feature_set in features.items()}


def iter_blocks(
    store: FeatureStore, features: FeatureSet, catalog: Catalog | None = None
) -> Iterator[tuple[str, slice, slice, np.ndarray]]:
    """Yield (clip, row slice, column slice, values) for each segment. Reading pack by pack bounds memory use."""
    catalog = catalog or store.load_catalog()
    parts = features.recipe.parts
    column_offsets = np.cumsum([0, *(part.width for part in parts)]).tolist()
    column_slices = [slice(start, stop) for start, stop in pairwise(column_offsets)]
    destinations: dict[Segment, list[tuple[str, slice]]] = {}
    for name, clip in features.clips.items():
        for part, checksum, columns in zip(parts, clip.checksums, column_slices):
            chain = catalog.get_chain(clip.source, part.key)
            if not is_complete(chain) or chain[-1].after != checksum:
                raise CorruptDataError(f"the stored features of {name} changed during the run; run it again")
            for segment in chain:
                destinations.setdefault(segment, []).append((name, columns))
    for segment, values in store.read(destinations):
        for name, columns in destinations[segment]:
            if values is None:
                raise CorruptDataError(f"the stored features of {name} are corrupt; `phmr run` computes them again")
            yield name, slice(segment.first, segment.first + segment.rows), columns, values


def iter_clip_features(store: FeatureStore, features: FeatureSet) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each clip's name and float16 array of shape (rows, width). Clips are read in batches, in pack order."""
    catalog = store.load_catalog()
    first_backbone = features.recipe.parts[0].key

    def list_array_paths(name: str) -> list[str]:
        return [segment.array for segment in catalog.get_chain(features.clips[name].source, first_backbone)]

    clip_names = sorted(features.clips, key=list_array_paths)
    batch: dict[str, np.ndarray] = {}
    batch_bytes = 0
    for name in clip_names:
        batch[name] = np.empty((features.clips[name].rows, features.recipe.width), np.float16)
        batch_bytes += batch[name].nbytes
        if batch_bytes > _READ_BATCH_BYTES or name == clip_names[-1]:
            for clip, rows, columns, values in iter_blocks(store, features.select_clips(set(batch)), catalog):
                batch[clip][rows, columns] = values
            yield from batch.items()
            batch = {}
            batch_bytes = 0


_FEATURE_SET_ADAPTER = TypeAdapter(FeatureSet)


def get_feature_set_ref(features: FeatureSet) -> Ref:
    """Return the reference under which `save_feature_set` stores `features`."""
    return Ref(stage="features", key=features.compute_key())


def save_feature_set(results: ResultStore, features: FeatureSet) -> Ref:
    """Store `features` in `results`, so that it can be passed to a job by reference."""
    ref = results.ensure_json(get_feature_set_ref(features), lambda: _FEATURE_SET_ADAPTER.dump_json(features))
    return ref.replace(cached=False)


@cache_recent(4)
def load_feature_set(root: Path, ref: Ref) -> FeatureSet:
    """Load the feature set `ref` from the workspace at `root`."""
    return _FEATURE_SET_ADAPTER.validate_json(ResultStore(root).load_json(ref))
