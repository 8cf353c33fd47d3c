"""The cache of frozen text models' outputs, which is a separate feature store inside the main one."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from phmr.core.errors import WorkError
from phmr.store.features import FeatureStore, Piece, Segment, create_next_piece, is_finite
from phmr.store.recipe import Part

_COMMIT_INTERVAL_SECONDS = 20


def open_text_store(store: FeatureStore) -> FeatureStore:
    """Open the text feature store in the `text` subdirectory of `store`."""
    return FeatureStore(f"{store.backend.url}/text")


def round_to_float16(values: np.ndarray, label: str) -> np.ndarray:
    """Convert `values` to float16, or raise a `WorkError` that names the model `label` if any is not finite."""
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, np.float16)
    if not is_finite(values):
        raise WorkError(f"{label} gave NaN, infinity, or values too large for float16")
    return values


def get_or_compute(
    store: FeatureStore,
    model: tuple[str, str],
    keys: Sequence[str],
    compute: Callable[[list[int]], Iterator[np.ndarray]],
) -> list[np.ndarray]:
    """Return a float16 matrix for each of `keys`, computing and storing those that are not cached.

    `model` is the text model's (key, label). `compute` takes the indices of the missing keys, and yields a matrix for
    each. A read-only store is still read, and what it lacks is computed on every call.
    """
    model_key, model_label = model
    values_by_key = _read_cached_values(store, model_key, keys)
    index_by_missing_key = {key: index for index, key in enumerate(keys) if key not in values_by_key}
    missing_indices = list(index_by_missing_key.values())
    pending_pieces: list[Piece] = []
    last_commit_time = time.monotonic()
    try:
        for key, output in zip(index_by_missing_key, compute(missing_indices) if missing_indices else ()):
            values = round_to_float16(output, model_label)
            part = Part(key=model_key, label=model_label, width=values.shape[1])
            piece = create_next_piece((), values, source=key, part=part, clip="a text", precision="", duration=0)
            pending_pieces.append(piece)
            _, values_by_key[key] = piece
            if time.monotonic() - last_commit_time > _COMMIT_INTERVAL_SECONDS:
                with suppress(OSError):
                    store.commit(pending_pieces)
                pending_pieces = []
                last_commit_time = time.monotonic()
    finally:
        with suppress(OSError):
            store.commit(pending_pieces)
    return [values_by_key[key] for key in keys]


def _read_cached_values(store: FeatureStore, model_key: str, keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Read the valid cached matrices of `keys`. Corrupt or non-finite ones, and corrupt manifests, are deleted."""
    catalog = store.load_catalog()
    segments: list[Segment] = []
    for key in set(keys):
        segments.extend(catalog.segments.get((key, model_key), ()))
    corrupt_segments = store.find_corrupt_segments(segments)
    values_by_key = {}
    for segment, values in store.read(set(segments) - set(corrupt_segments)):
        if values is None:
            continue
        if is_finite(values):
            values_by_key[segment.source] = values
        else:
            corrupt_segments.append(segment)
    with suppress(OSError):
        store.drop(corrupt_segments)
        for name in catalog.damaged_manifests:
            store.backend.remove(name)
    return values_by_key
