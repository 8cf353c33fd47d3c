"""The files that commands read, which `--overwrite` must not replace."""

from collections.abc import Iterator
from pathlib import Path

from phmr.corpus.formats.dataset_reader import list_text_files
from phmr.corpus.formats.layout import find_media, list_videos
from phmr.stages.workspace import Workspace
from phmr.store.index import read_indexes
from phmr.store.ownership import STORE_ENTRY_NAMES


def iter_dataset_inputs(directory: Path) -> Iterator[Path]:
    """Yield the tables, subtitles, videos and frame directories of the dataset in `directory`."""
    yield from list_text_files(directory)
    yield from find_media(directory, []).values()


def iter_workspace_inputs(workspace: Workspace) -> Iterator[Path]:
    """Yield the workspace's models and store, and the sources of its stored features."""
    models_directory = workspace.registry.root
    for name in ("history.json", "latest", *workspace.registry.list_model_names()):
        yield models_directory / name
    backend = workspace.open_store().backend
    for name in ("format.json", "text", *STORE_ENTRY_NAMES):
        yield Path(backend.get_path(name))
    for index in read_indexes(backend):
        if index.kind == "weights":
            yield from map(Path, index.clips)
        elif index.kind == "imported":
            yield Path(index.origin)
        elif index.kind == "dataset":
            yield from iter_dataset_inputs(Path(index.origin))
        else:
            yield from (path for path in list_videos(Path(index.origin)) if path.stem in index.clips)
