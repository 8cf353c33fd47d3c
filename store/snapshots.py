"""An immutable snapshot of a dataset's tables, which is the input of all later stages."""

from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from phmr.core.caching import cache_recent
from phmr.core.hashing import hash_bytes
from phmr.corpus.records import Dataset
from phmr.corpus.settings import SplitSettings
from phmr.corpus.splits import assign_splits
from phmr.store.results import Ref, ResultStore

_DATASET_ADAPTER = TypeAdapter(Dataset)


def serialize_snapshot(dataset: Dataset) -> tuple[Ref, bytes]:
    """Return the reference and JSON of `dataset`. The key depends on content only, not on file formats or paths."""
    body = _DATASET_ADAPTER.dump_json(dataset, exclude_defaults=True)
    return Ref(stage="read", key=hash_bytes(body)), body


def hash_without_traits(dataset: Dataset) -> str:
    """Hash what a job can read of `dataset` if it uses no personality traits. Splits are excluded."""
    characters = [replace(character, mbti=None, big_five=None) for character in dataset.characters]
    clips = {name: replace(clip, split=None) for name, clip in dataset.clips.items()}
    # The note lists the types that `types_from` predicted.
    settings = dataset.settings.replace(note=None)
    return serialize_snapshot(replace(dataset, settings=settings, characters=characters, clips=clips))[0].key


def save_snapshot(results: ResultStore, dataset: Dataset) -> Ref:
    """Store a snapshot of `dataset` in `results`."""
    ref, body = serialize_snapshot(dataset)
    return results.ensure_json(ref, lambda: body)


@cache_recent(1)
def _load_dataset(root: Path, key: str) -> Dataset:
    return _DATASET_ADAPTER.validate_json(ResultStore(root).load_json(Ref(stage="read", key=key)))


@cache_recent(2)
def load_snapshot(root: Path, data: Ref, split: SplitSettings) -> Dataset:
    """Load the snapshot `data` from the workspace at `root`, and assign its splits according to `split`."""
    return assign_splits(_load_dataset(root, data.key), split)
