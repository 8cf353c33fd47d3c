"""Imports precomputed features into the store. A recipe and the clips' durations determine the rows' times."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from phmr.core import limits
from phmr.core.errors import InputError, Problem
from phmr.core.hashing import hash_bytes, hash_stats, hash_values
from phmr.core.settings import FrozenModel, read_toml
from phmr.core.text import normalize_text, read_text
from phmr.corpus.formats import cells
from phmr.corpus.formats.tables import Row, parse_table
from phmr.corpus.modalities import Modality, is_dense, validate_modality_name
from phmr.corpus.problems import format_examples, raise_errors
from phmr.features.exchange.arrays import LazyArray, iter_clip_arrays, list_feature_files, list_feature_paths
from phmr.store.features import Catalog, FeatureStore, Piece, create_next_piece, is_complete, is_finite
from phmr.store.index import IMPORTED, Entry, Index, lease_sources, write_index
from phmr.store.recipe import Part, Recipe, compute_window_times

# HERO's 2D and 3D extractors round the end of a clip differently.
_MAX_ROW_COUNT_DIFFERENCE = 1


class DeclaredRecipe(FrozenModel):
    """A recipe file: a `name` of the user's choice, the seconds per row, and each backbone's feature width."""

    name: str
    step: float
    widths: tuple[int, ...]
    max_rows: int | None = None


_BUILTIN_RECIPES = {
    "hero": DeclaredRecipe(name="hero", step=1.5, widths=(2048, 2304)),
    "hero-2d": DeclaredRecipe(name="hero-2d", step=1.5, widths=(2048,)),
    "hero-3d": DeclaredRecipe(name="hero-3d", step=1.5, widths=(2304,)),
    "tvqa": DeclaredRecipe(name="tvqa", step=1 / 3, widths=(2048,), max_rows=300),
}
# TVR's tvr_video2dur_idx.json: {split: {clip: [seconds, index]}}.
_TVR_DURATIONS = TypeAdapter(dict[str, dict[str, tuple[Annotated[float, Field(ge=0, le=limits.SECONDS)], int]]])


def parse_recipe(name: str, *paths: Path) -> Recipe:
    """Parse the recipe of the features at `paths`.

    `name` is a TOML file or a built-in recipe, with an optional step: `hero@2` is `hero` at 2 seconds per row.
    """
    if name.endswith(".toml"):
        declared = DeclaredRecipe.from_user_input(read_toml(Path(name)), name)
    else:
        declared = _parse_builtin_recipe(name)
    if name in _BUILTIN_RECIPES and paths and all(map(Path.exists, paths)) and len(list_feature_paths(paths)) > 1:
        message = "HERO's files do not record the seconds per row"
        raise InputError(f"{message}; put their --clip_len in the recipe's name, as hero@1.5 or hero@2", paths[0])
    parts = [
        {"key": hash_values("declared", declared, index), "label": f"imported {declared.name}[{index}]", "width": width}
        for index, width in enumerate(declared.widths)
    ]
    return Recipe.from_user_input({"parts": parts, "step": declared.step, "max_rows": declared.max_rows}, name)


def _parse_builtin_recipe(name: str) -> DeclaredRecipe:
    """Parse `NAME` or `NAME@STEP`. The default step gives the same recipe, and keys, as no step."""
    base_name, separator, step_text = name.partition("@")
    if base_name not in _BUILTIN_RECIPES:
        raise InputError(f"unknown recipe {name!r}; give one of {', '.join(_BUILTIN_RECIPES)}, or a .toml file")
    recipe = _BUILTIN_RECIPES[base_name]
    if not separator:
        return recipe
    step = DeclaredRecipe.from_user_input({**dict(recipe), "step": step_text}, name).step
    return recipe if step == recipe.step else recipe.replace(name=f"{base_name}@{step:g}", step=step)


def read_durations(path: Path) -> dict[str, float]:
    """Read each clip's duration in seconds, from a table with the columns `clip` and `duration`, or from TVR's JSON."""
    if path.suffix.lower() == ".json":
        with suppress(ValidationError):  # A JSON file may also be a table.
            splits = _TVR_DURATIONS.validate_json(read_text(path))
            return {normalize_text(clip): seconds for clips in splits.values() for clip, (seconds, _) in clips.items()}

    problems: list[Problem] = []
    durations = dict(parse_table(path, ["clip", "duration"], _parse_duration_row, problems))
    raise_errors(problems)
    return durations


def _parse_duration_row(row: Row) -> tuple[str, float]:
    return cells.parse_clip_name(row), cells.parse_seconds(row.cells.get("duration"), "duration", row.decimal_comma)


def require_durations(
    path: Path, recipe: Recipe, durations: Mapping[str, float] | None, clips: Collection[str]
) -> None:
    """Raise `InputError` if any of `clips` was resampled to `recipe.max_rows` and has no duration.

    Only the array headers at `path` are read.
    """
    if not recipe.max_rows:
        return
    durations = durations or {}
    missing_clips = []
    for array, *_ in iter_clip_arrays(list_feature_paths([path])):
        is_resampled = array.shape[:1] == (recipe.max_rows,)
        if is_resampled and array.clip in clips and not (array.duration or durations.get(array.clip)):
            missing_clips.append(array.clip)
    if missing_clips:
        count = len(missing_clips)
        message = f"{count:,} clips were resampled to {recipe.max_rows} rows, so their times need their durations"
        hint = "give --durations: TVR's tvr_video2dur_idx.json, or a table of clip and duration"
        raise InputError(f"{message} ({format_examples(missing_clips)}); {hint}", path)


def compute_import_signature(paths: Sequence[Path], recipe: Recipe | None) -> str:
    """Hash `recipe` and the stats of the feature files at `paths`, to detect a change without reading them."""
    stats = []
    for path in list_feature_paths(paths):
        stats += [file.stat() for file in list_feature_files(path)]
    return hash_values(hash_stats(*stats), recipe)


def _load_clip_values(arrays: list[LazyArray], recipe: Recipe) -> np.ndarray:
    """Load and validate a clip's float16 features, from one array or from one array per part of `recipe`."""
    widths = [recipe.width] if len(arrays) == 1 else [part.width for part in recipe.parts]
    if len(widths) != len(arrays):
        raise ValueError(f"is in {len(arrays)} directories, and the recipe has {len(widths)} backbones")

    def find_part_index(array: LazyArray) -> int:
        return next((index for index, width in enumerate(widths) if array.shape[1:] == (width,)), 0)

    arrays = sorted(arrays, key=find_part_index)
    for array, width in zip(arrays, widths):
        if array.shape[1:] != (width,) or array.dtype_kind not in "fiu" or not array.shape[0]:
            raise ValueError(f"the recipe needs numbers of shape (rows, {width}), and this has shape {array.shape}")
        if math.prod(array.shape) > limits.IMPORTED_VALUES:
            raise ValueError(f"has more than the limit of {limits.IMPORTED_VALUES:,} values")
    min_rows = min(array.shape[0] for array in arrays)
    max_rows = max(array.shape[0] for array in arrays)
    if max_rows - min_rows > _MAX_ROW_COUNT_DIFFERENCE:
        raise ValueError(f"has {min_rows} rows in one directory and {max_rows} in another; their steps must be equal")
    with np.errstate(over="ignore"):
        blocks = [np.ascontiguousarray(array.load()[:min_rows], dtype=np.float16) for array in arrays]
    values = np.hstack(blocks) if len(blocks) > 1 else blocks[0]
    if not is_finite(values):
        raise ValueError("holds NaN, infinity, or a value too large for float16")
    return values


def _compute_step_and_duration(
    row_count: int, recipe: Recipe, duration: float | None, duration_hint: str
) -> tuple[float, float]:
    """Compute a clip's seconds per row and its duration. The given `duration` is used if it ends in the last row."""
    step = recipe.step
    if row_count == recipe.max_rows:
        if not duration:
            message = f"was resampled to {row_count} rows, so their times need the clip's duration"
            raise ValueError(f"{message}; {duration_hint}")
        step = duration / row_count
    if duration and (row_count - 1) * step < duration <= row_count * step:
        return step, float(duration)
    return step, row_count * step


def _load_explicit_times(array: LazyArray, uniform_times: np.ndarray) -> tuple[tuple[float, float], ...]:
    """Load and validate the row times of `array`. Return () if it has none, or if they equal `uniform_times`."""
    times = array.load_times().astype(float).round(6)[: len(uniform_times)] if array.load_times else uniform_times
    if not (np.isfinite(times).all() and times.min() >= 0 and times.max() <= limits.SECONDS):
        raise ValueError(f"its times must be seconds from 0 to {limits.SECONDS:,}")
    if (times[:, 1] < times[:, 0]).any() or (np.diff(times[:, 0]) < 0).any():
        raise ValueError("its times must be each row's start and end, in the order of the starts")
    if np.allclose(times, uniform_times, rtol=0, atol=1e-3):
        return ()
    return tuple(map(tuple, times.tolist()))


def _resolve_clip_recipe(array: LazyArray, requested_recipe: Recipe | None, modality: Modality) -> Recipe:
    """Return `requested_recipe`, or else the recipe embedded in `array`, or else one derived from its width."""
    embedded_recipe = Recipe.model_validate_json(array.recipe) if array.recipe else None
    if embedded_recipe and requested_recipe and embedded_recipe.step != requested_recipe.step:
        raise ValueError(
            f"says that a row covers {embedded_recipe.step:g} s, and the recipe says {requested_recipe.step:g} s"
        )
    recipe = requested_recipe or embedded_recipe
    if recipe:
        return recipe
    width = array.shape[-1] or 1
    return Recipe(parts=(Part(key=hash_values("timed", modality, width), label=f"imported {modality}", width=width),))


def _load_verified_catalog(store: FeatureStore) -> Catalog:
    """Drop corrupt imported segments, and return the catalog without them. The caller must hold the import lease."""
    # A `gc` that started before the lease may be about to remove the segments of an interrupted import.
    with store.backend.lock("gc"):
        catalog = store.load_catalog()
    corrupt_segments = store.find_corrupt_segments(segment for segment in catalog if segment.precision == IMPORTED)
    store.drop(corrupt_segments)
    catalog.exclude(corrupt_segments)
    return catalog


def _validate_dense_modality(modality: Modality) -> None:
    if not is_dense(modality):
        raise InputError(f"{modality} is text, and is read from the dataset's tables", "--modality")
    try:
        validate_modality_name(modality)
    except ValueError as error:
        raise InputError(str(error), "--modality") from None


def import_features(
    store: FeatureStore,
    path: Path,
    recipe: Recipe | None,
    durations: Mapping[str, float] | None = None,
    *,
    extra_paths: Sequence[Path] = (),
    needed: Collection[str] | None = None,
    modality: Modality = "video",
) -> Index:
    """Import the clips at `path` into `store`. They become visible atomically with their index, if all are valid.

    `extra_paths` lists directories with other backbones' columns for the same clips. `needed` lists the clips of a
    dataset that declares `path`: then only those must be valid, and error messages refer to that dataset's files.
    """
    _validate_dense_modality(modality)
    paths = list_feature_paths([path, *extra_paths])
    durations = durations or {}
    signature = compute_import_signature(paths, recipe)
    index = Index(str(path.resolve()), "imported", recipe=recipe, stamp=signature, modality=modality)
    if needed is None:
        index.durations = ""
        recipe_hint = "give --recipe, or npz files with `times` of (rows, 2)"
        duration_hint = "give --durations"
    else:
        index.durations = hash_values(durations)
        recipe_hint = "set feature_recipe in the dataset's dataset.toml"
        duration_hint = "list its clip and duration in the dataset's durations.csv"
    problems: list[Problem] = []

    def iter_new_pieces(catalog: Catalog) -> Iterator[Piece]:
        """Yield the pieces that `catalog` lacks, while filling in `index` and `problems`."""
        for arrays in iter_clip_arrays(paths):
            first_array = arrays[0]
            clip = first_array.clip
            if not (recipe or first_array.recipe or first_array.load_times):
                raise InputError(f"has no embedded recipe; {recipe_hint}", path)
            try:
                if len(arrays) < len(paths):
                    raise ValueError(f"is missing from one of {' and '.join(map(str, paths))}")
                clip_recipe = _resolve_clip_recipe(first_array, recipe, modality)
                index.recipe = index.recipe or clip_recipe
                if clip_recipe != index.recipe or not all(part.key.isalnum() for part in clip_recipe.parts):
                    raise ValueError(f"was made by another recipe ({clip_recipe}) than the other clips")
                values = _load_clip_values(arrays, clip_recipe)
                given_duration = durations.get(clip, first_array.duration)
                step, duration = _compute_step_and_duration(len(values), clip_recipe, given_duration, duration_hint)
                times = _load_explicit_times(first_array, compute_window_times(0, len(values), step, duration))
            except (ValueError, OSError, zipfile.BadZipFile, zlib.error) as error:
                if needed is None or clip in needed:
                    problems.append(Problem(str(path), None, f"{clip}: {error}"))
                index.skipped.append(clip)
                continue

            duration = max((end for _, end in times), default=duration)
            source = hash_values(hash_bytes(values.data), step, duration, *times)
            index.clips[clip] = Entry(source)
            part_boundaries = np.cumsum([part.width for part in clip_recipe.parts])[:-1]
            for part, part_values in zip(clip_recipe.parts, np.split(values, part_boundaries, axis=1)):
                if problems or is_complete(catalog.get_chain(source, part.key)):
                    continue
                segment, rows = create_next_piece(
                    (),
                    part_values,
                    source=source,
                    part=part,
                    clip=clip,
                    precision=IMPORTED,
                    duration=duration,
                    step=step,
                )
                yield replace(segment, times=times), rows

    with lease_sources(store.backend, [IMPORTED]):
        store.commit(iter_new_pieces(_load_verified_catalog(store)))
        raise_errors(problems)
        if not index.clips:
            raise InputError("holds no clip", path)
        write_index(store.backend, index)
    return index
