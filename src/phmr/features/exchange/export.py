"""Exports stored features as one HDF5 file, as a directory of npz files, or in the layout of HERO's extractor."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from phmr.core.errors import InputError
from phmr.core.filesystem import create_directory_atomically, replace_atomically
from phmr.features.exchange.arrays import HERO_DIRECTORIES
from phmr.store.feature_sets import FeatureSet, iter_clip_features
from phmr.store.features import FeatureStore


class _DeferredErrorFile(io.FileIO):
    """A file that defers write errors until `raise_deferred_error` is called.

    The HDF5 library crashes when it closes a file that has raised one.
    """

    _error: OSError | None = None

    def write(self, data: Any, /) -> int:
        unwritten = memoryview(data).cast("B")
        byte_count = len(unwritten)
        with self._defer_errors():
            while unwritten and not self._error:
                written_count = super().write(unwritten)
                unwritten = unwritten[written_count:]
        return byte_count

    def truncate(self, size: int | None = None, /) -> int:
        with self._defer_errors():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error

    def raise_deferred_error(self) -> None:
        if self._error:
            raise self._error


def export_hdf5(store: FeatureStore, features: FeatureSet, output_path: Path) -> None:
    """Write `features` to the HDF5 file `output_path`, with one dataset per clip."""
    import h5py

    if any(clip.times for clip in features.clips.values()):
        raise InputError("these features have explicit row times, which only npz files store")
    with replace_atomically(output_path) as temporary_path, _DeferredErrorFile(temporary_path, "w+") as raw_file:
        try:
            with h5py.File(raw_file, "w") as file:
                file.attrs["recipe"] = features.recipe.model_dump_json()
                for name, values in iter_clip_features(store, features):
                    clip = features.clips[name]
                    file.create_dataset(name, data=values).attrs.update(step=clip.step, duration=clip.duration)
                    raw_file.raise_deferred_error()
        finally:
            raw_file.raise_deferred_error()


def export_npz(store: FeatureStore, features: FeatureSet, output_directory: Path) -> None:
    """Write `features` to `output_directory`, with one npz file per clip."""
    _write_npz_files(store, features, output_directory, {"": slice(None)})


def export_hero(store: FeatureStore, features: FeatureSet, output_directory: Path) -> None:
    """Write `features` to one subdirectory of `output_directory` per backbone, with one npz file per clip."""
    recipe = features.recipe
    if any(clip.step != recipe.step or clip.times for clip in features.clips.values()):
        raise InputError("HERO's layout has one step for all clips, and some of these were resampled; use hdf5 or npz")
    if len(recipe.parts) == len(HERO_DIRECTORIES):
        width_2d = recipe.parts[0].width
        column_slices = dict(zip(HERO_DIRECTORIES, (slice(width_2d), slice(width_2d, None))))
    else:
        column_slices = {name: slice(None) for name, width in HERO_DIRECTORIES.items() if width == recipe.width}
    if not column_slices:
        raise InputError(f"HERO's layout is for a 2D and a 3D backbone, but the recipe is {recipe}; use hdf5 or npz")
    _write_npz_files(store, features, output_directory, column_slices)


def _write_npz_files(
    store: FeatureStore, features: FeatureSet, output_directory: Path, column_slices: Mapping[str, slice]
) -> None:
    """Write npz files atomically. `column_slices` maps each subdirectory to the feature columns that it receives."""
    with create_directory_atomically(output_directory) as temporary_directory:
        for subdirectory in column_slices:
            (temporary_directory / subdirectory).mkdir(exist_ok=True)
        for clip, values in iter_clip_features(store, features):
            for subdirectory, columns in column_slices.items():
                np.savez(
                    temporary_directory / subdirectory / f"{clip}.npz",
                    features=values[:, columns],
                    times=features.get_times(clip),
                    recipe=features.recipe.model_dump_json(),
                    duration=features.clips[clip].duration,
                )
