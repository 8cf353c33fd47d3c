"""Decides whether stored features belong to a dataset whose videos are absent.

Clip names are not enough, since every show has an `ep1`. So an index stores checksums of sampled table rows from the
dataset that used its features, and a dataset that still contains at least half of them counts as the same show.
"""

import heapq
import json
import zlib
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from phmr.core.hashing import hash_values
from phmr.corpus.formats.dataset_reader import list_text_files
from phmr.corpus.records import Dataset
from phmr.corpus.settings import SplitSettings
from phmr.features.plan import ExtractionPlan, StoreChanges
from phmr.features.runtime import Runtime
from phmr.features.source import VideoSource
from phmr.store.index import Index, Sample
from phmr.store.results import Ref
from phmr.store.snapshots import load_snapshot

# Per clip and table. The longest rows are sampled, since they are the least likely to recur in another show.
_SAMPLED_ROW_COUNT = 2
_TIMED_TABLES = ("questions", "dialogue", "behaviors")

# A row's start time and text.
_Row = tuple[float, str]


def _group_rows_by_clip(dataset: Dataset, table: str) -> dict[str, list[_Row]]:
    """Group the rows of `table` by clip, omitting clips that have none."""
    rows_by_clip = defaultdict[str, list[_Row]](list)
    if table == "questions":
        for question in dataset.questions:
            rows_by_clip[question.clip].append((question.start, " ".join(sorted(question.options))))
    else:
        for name, clip in dataset.clips.items():
            lines = getattr(clip, table)
            if lines:
                rows_by_clip[name] = [(line.start, line.text) for line in lines]
    return rows_by_clip


def _compute_checksum(row: _Row) -> int:
    start, text = row
    return zlib.crc32(f"{start:.1f} {text}".encode())


def sample_tables(dataset: Dataset, clips: Collection[str]) -> Sample:
    """Compute the checksums of the longest rows of `clips` in `dataset`, by table and clip."""
    sample = {}
    for table in _TIMED_TABLES:
        sample[table] = {}
        for clip, rows in _group_rows_by_clip(dataset, table).items():
            if clip in clips:
                longest_rows = heapq.nlargest(_SAMPLED_ROW_COUNT, rows, key=lambda row: len(row[1]))
                sample[table][clip] = [_compute_checksum(row) for row in longest_rows]
    return sample


def is_same_show(sample: Sample | None, dataset: Dataset) -> bool | None:
    """Return whether `dataset` contains at least half of the rows in `sample` for any one table.

    Return None if they have no clip with rows in common.
    """
    is_comparable = False
    for table, checksums_by_clip in (sample or {}).items():
        rows_by_clip = _group_rows_by_clip(dataset, table)
        matches: list[bool] = []
        for clip in checksums_by_clip.keys() & rows_by_clip.keys():
            current_checksums = set(map(_compute_checksum, rows_by_clip[clip]))
            matches += [checksum in current_checksums for checksum in checksums_by_clip[clip]]
        if matches:
            if 2 * sum(matches) >= len(matches):
                return True
            is_comparable = True
    return False if is_comparable else None


def sample_from_last_run(runtime: Runtime, index: Index) -> Sample | None:
    """Sample the dataset snapshot of the last run that used the features of `index`, if it still exists.

    This is the fallback for an index that was written without a sample.
    """
    record_path = runtime.root / "runs" / f"{hash_values(index.origin)}.json"
    with suppress(OSError, ValueError, KeyError):
        steps = json.loads(record_path.read_bytes())
        audit_dependencies = steps.get("audit") or steps["the audit"]
        used_features = any(step.get("the features") not in (None, hash_values(None)) for step in steps.values())
        if record_path.stat().st_mtime >= index.written and used_features:
            for snapshot_directory in runtime.root.glob("results/read/[!.]*"):
                key = snapshot_directory.name
                if hash_values(key) == audit_dependencies["the tables"]:
                    dataset = load_snapshot(runtime.root, Ref(stage="read", key=key), SplitSettings())
                    return sample_tables(dataset, index.clips)
    return None


def is_older_than_index(directory: Path, index: Index) -> bool:
    """Return whether any timed table or subtitle file in `directory` is unchanged since `index` was written."""
    for path in list_text_files(directory):
        is_timed = path.parent != directory or path.stem.lower() in _TIMED_TABLES
        if is_timed and path.exists() and path.stat().st_ctime <= index.written:
            return True
    return False


def can_serve(runtime: Runtime, videos: VideoSource, index: Index, plan: ExtractionPlan, *, cached_only: bool) -> bool:
    """Return whether the features of `index` may be used for clips without video. If not, add why to `plan.notes`."""
    if not videos.dataset:
        return True
    sample = index.texts
    if sample is None:
        sample = sample_from_last_run(runtime, index)
        if sample:
            # The next run overwrites the record that this sample was derived from.
            plan.changes.samples[index.document] = sample

    note_prefix = f"The stored features of {index.origin} aren't used"
    is_match = is_same_show(sample, videos.dataset)
    if is_match is not None:
        if not is_match:
            plan.notes.append(f"{note_prefix}: they belong to another show's tables.")
        return is_match
    if index.kind == "imported" or cached_only:
        return True
    if Path(index.origin).is_relative_to(videos.path) and (sample or is_older_than_index(videos.path, index)):
        return True
    plan.notes.append(f"{note_prefix}: only their clip names match this dataset. `phmr run --cached-only` uses them.")
    return False


def bind_to_dataset(videos: VideoSource, indexes: list[Index], changes: StoreChanges) -> None:
    """Add to `changes` a dataset sample for each of `indexes`, so that no other show matches them until a re-import."""
    if not videos.dataset:
        return
    for index in indexes:
        old_sample = index.texts or {}
        current_sample = sample_tables(videos.dataset, index.clips)
        merged_sample = {table: old_sample.get(table, {}) | checksums for table, checksums in current_sample.items()}
        if merged_sample != old_sample:
            changes.samples[index.document] = merged_sample
