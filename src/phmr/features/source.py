"""Locates the videos to extract: those of a dataset directory, or standalone files."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from phmr.core.errors import InputError, Problem
from phmr.corpus.formats.dataset_reader import list_text_files, read_valid_dataset
from phmr.corpus.formats.layout import find_media, index_by_clip, list_entries, list_videos
from phmr.corpus.problems import raise_errors
from phmr.corpus.records import Dataset
from phmr.features.video.probe import list_frame_files
from phmr.store.index import Index


@dataclass(frozen=True)
class VideoSource:
    """The videos of a dataset, or standalone ones (`kind="loose"`). `clips` may include clips that `media` lacks."""

    path: Path
    kind: Literal["dataset", "loose"]
    media: dict[str, Path]
    clips: Collection[str]
    frame_rate: float = 3
    features: Path | None = None
    feature_recipe: str | None = None
    dataset: Dataset | None = field(default=None, repr=False, compare=False)

    @property
    def index(self) -> Index:
        """An empty index for this source, which determines its document name in the store."""
        return Index(str(self.path), self.kind)

    @classmethod
    def from_dataset(cls, directory: Path, dataset: Dataset) -> VideoSource:
        """Find the videos of `dataset` in `directory`. A video added since `dataset` was read awaits the next run."""
        media = {clip: path for clip, path in find_media(directory, []).items() if clip in dataset.clips}
        directory = directory.resolve()
        settings = dataset.settings
        features_path = directory / settings.features if settings.features else None
        recipe = settings.feature_recipe
        if recipe and recipe.endswith(".toml"):
            recipe = str(directory / recipe)
        return cls(directory, "dataset", media, dataset.clips, settings.frame_rate, features_path, recipe, dataset)


def resolve_video_source(paths: Sequence[Path]) -> VideoSource:
    """Resolve `paths`: one dataset directory, or any number of videos, video directories and frame directories."""
    if not paths:
        raise InputError("give a dataset directory, or videos")
    problems = [Problem(str(path), None, "no such file or directory") for path in paths if not path.exists()]
    if problems:
        raise InputError(problems)
    dataset_paths = [path for path in paths if _is_dataset_directory(path)]
    if dataset_paths and len(paths) > 1:
        raise InputError("is a dataset, which must be given alone", dataset_paths[0])
    if dataset_paths:
        return VideoSource.from_dataset(paths[0], read_valid_dataset(paths[0]).dataset)

    media_paths: list[Path] = []
    for path in paths:
        media_paths += _list_media_paths(Path(os.path.abspath(path)))
    media = index_by_clip(media_paths, problems)
    raise_errors(problems)
    common_directory = Path(os.path.commonpath([path.parent for path in media_paths])).resolve()
    return VideoSource(common_directory, "loose", media, media)


def _is_dataset_directory(path: Path) -> bool:
    return bool(list_text_files(path)) or (path / "videos").is_dir() or (path / "frames").is_dir()


def _list_media_paths(path: Path) -> list[Path]:
    """List the videos in `path`, or else its frame directories, or else `path` itself if it is one clip."""
    children = list_videos(path) or [
        entry for entry in list_entries(path) if entry.is_dir() and list_frame_files(entry)
    ]
    if children:
        return children
    if path.is_dir() and not list_frame_files(path):
        raise InputError("holds no dataset, video or frames", path)
    return [path]
