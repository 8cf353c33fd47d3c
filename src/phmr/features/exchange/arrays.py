"""Reads precomputed features: an HDF5 file with one dataset per clip, or directories with one npz file per clip."""

import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from phmr.core.errors import InputError
from phmr.core.text import normalize_text
from phmr.corpus.formats.layout import list_entries

# The output directories of HERO's extractor and their feature widths, in the order in which HERO concatenates them.
HERO_DIRECTORIES = {"resnet_features": 2048, "slowfast_features": 2304}
# An npz file's `recipe` and `duration` are read eagerly, so they are ignored from this size on.
_MAX_METADATA_BYTES = 1 << 16


@dataclass(frozen=True)
class LazyArray:
    """A clip's feature array, whose header has been read and whose values `load` reads on demand.

    `recipe` and `duration` are present in phmr's exports. `load_times` reads the start and end of each row, if an npz
    file has them.
    """

    clip: str
    shape: tuple[int, ...]
    dtype_kind: str
    load: Callable[[], np.ndarray]
    recipe: str | None
    duration: float | None
    load_times: Callable[[], np.ndarray] | None = None


def _iter_hdf5_arrays(path: Path) -> Iterator[LazyArray]:
    import h5py

    with h5py.File(path, "r") as file:
        recipe = file.attrs.get("recipe")
        for name in file:
            # Links and external storage would read other files on this machine.
            item = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
            if not isinstance(item, h5py.Dataset) or item.is_virtual or item.external:
                raise InputError(f"{name}: expected a dataset that is stored in this file", path)
            yield LazyArray(
                clip=normalize_text(str(name)),
                shape=item.shape or (),
                dtype_kind=item.dtype.kind,
                load=partial(item.__getitem__, ()),
                recipe=recipe,
                duration=item.attrs.get("duration"),
            )


def _read_npz_header(archive: zipfile.ZipFile, key: str) -> tuple[tuple[int, ...], Any]:
    """Read the shape and dtype of the array `key`, without its values."""
    with archive.open(f"{key}.npy") as member:
        if np.lib.format.read_magic(member) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(member)
    return shape, dtype


@contextmanager
def _open_npz_array(path: Path) -> Iterator[LazyArray]:
    with ExitStack() as stack:
        with _translate_read_errors(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            file = stack.enter_context(np.load(path, allow_pickle=False))
            if "features" not in file:
                raise InputError("has no array called `features`", path)
            shape, dtype = _read_npz_header(archive, "features")
            has_metadata = all(
                key in file and archive.getinfo(f"{key}.npy").file_size < _MAX_METADATA_BYTES
                for key in ("recipe", "duration")
            )
            recipe = str(file["recipe"]) if has_metadata else None
            duration = float(file["duration"]) if has_metadata else None
            has_times = "times" in file and _read_npz_header(archive, "times")[0] == (*shape[:1], 2)
        yield LazyArray(
            clip=normalize_text(path.stem),
            shape=shape,
            dtype_kind=dtype.kind,
            load=partial(file.__getitem__, "features"),
            recipe=recipe,
            duration=duration,
            load_times=partial(file.__getitem__, "times") if has_times else None,
        )


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise I/O and format errors as an `InputError` for `path`."""
    try:
        yield
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"not readable as HDF5 or npz: {error}", path) from None


def list_feature_paths(paths: Sequence[Path]) -> list[Path]:
    """Validate `paths`, each of which holds some columns of every clip. Expand HERO's output to its two directories."""
    for path in paths:
        if not path.exists():
            raise InputError("no such file or directory", path)
        if len(paths) > 1 and not path.is_dir():
            raise InputError("give one file, or one directory of npz files per backbone", path)
    hero_directories = [paths[0] / name for name in HERO_DIRECTORIES]
    is_hero_output = len(paths) == 1 and all(map(Path.is_dir, hero_directories))
    return hero_directories if is_hero_output else list(paths)


def list_feature_files(path: Path) -> list[Path]:
    """List the feature files at `path`.

    If a directory has no npz file, its subdirectories are searched, since HERO writes one per show.
    """
    if not path.is_dir():
        return [path]
    files = _list_npz_files(path)
    if not files:
        for subdirectory in list_entries(path):
            files += _list_npz_files(subdirectory)
    return files


def _list_npz_files(directory: Path) -> list[Path]:
    return [file for file in list_entries(directory) if file.suffix == ".npz"]


def _index_files_by_clip(path: Path) -> dict[str, Path]:
    """Map clip names to the feature files at `path`. Raise `InputError` for a duplicate name."""
    files = list_feature_files(path)
    clips = [normalize_text(file.stem) for file in files]
    for clip, count in Counter(clips).most_common(1):
        if count > 1:
            expected_names = " and ".join(HERO_DIRECTORIES)
            message = f"holds {clip}.npz {count} times; HERO's two directories must be named {expected_names}"
            raise InputError(message, path)
    return dict(zip(clips, files))


def iter_clip_arrays(paths: Sequence[Path]) -> Iterator[list[LazyArray]]:
    """Yield each clip's arrays, one from each of `paths` that has it. They are valid until the next iteration."""
    if not paths[0].is_dir() and paths[0].suffix != ".npz":
        with _translate_read_errors(paths[0]):
            yield from ([array] for array in _iter_hdf5_arrays(paths[0]))
        return
    file_indexes = [_index_files_by_clip(path) for path in paths]
    for clip in sorted(set[str]().union(*file_indexes)):
        with ExitStack() as stack:
            yield [stack.enter_context(_open_npz_array(files[clip])) for files in file_indexes if clip in files]
