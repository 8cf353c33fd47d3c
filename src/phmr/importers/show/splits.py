"""Assign the episodes of an imported show to train, dev and test, so that a later import never moves one."""

import re
from contextlib import suppress
from pathlib import Path

import safetensors.numpy

from phmr.core.errors import InputError
from phmr.core.filesystem import write_atomically
from phmr.core.hashing import hash_bytes
from phmr.core.text import format_count
from phmr.corpus.clip_names import infer_episode
from phmr.corpus.fingerprint import find_matching_groups, hash_passages, hash_splits
from phmr.corpus.records import SPLITS, Dataset, Split
from phmr.corpus.splits import hash_to_split

_HISTORY_DIRECTORY = "imported-splits"


def assign_episode_splits(dataset: Dataset, workspace_root: Path, notes: Path | None) -> None:
    """Set the split of each clip of `dataset`. With `notes`, only episodes that have behaviors can give questions.

    An episode keeps the split that an earlier import in this workspace gave its content. Otherwise its name's hash
    decides, except that the first episodes fill the splits that are empty. So even in another workspace, adding later
    episodes moves none.
    """
    clips = dataset.clips.values()
    splits = _find_earlier_splits(dataset, workspace_root)
    episodes_with_behaviors = {infer_episode(clip.group) for clip in clips if clip.behaviors}
    if notes and len(episodes_with_behaviors) < len(SPLITS):
        count = format_count(len(episodes_with_behaviors), "episode")
        raise InputError(f"notes on {count}, but train, dev and test each need one", notes)
    episodes = sorted({infer_episode(clip.group) for clip in clips}, key=_get_natural_sort_key)
    if len(episodes_with_behaviors) >= len(SPLITS):
        # An episode without behaviors may yield no question, so it cannot fill an empty split.
        episodes = [episode for episode in episodes if episode in episodes_with_behaviors]
    empty_splits: list[Split] = [split for split in SPLITS if split not in map(splits.get, episodes)]
    for episode in episodes:
        if empty_splits and episode not in splits:
            splits[episode] = hash_to_split(episode) if hash_to_split(episode) in empty_splits else empty_splits[0]
            empty_splits.remove(splits[episode])
    for clip in clips:
        episode = infer_episode(clip.group)
        clip.split = splits.get(episode) or hash_to_split(episode)


def record_splits(dataset: Dataset, workspace_root: Path) -> None:
    """Record the content of each split of an imported `dataset` in the workspace, for later imports."""
    content = safetensors.numpy.save(hash_splits(dataset))
    with suppress(PermissionError):
        write_atomically(workspace_root / _HISTORY_DIRECTORY / f"{hash_bytes(content)}.safetensors", content)


def _find_earlier_splits(dataset: Dataset, workspace_root: Path) -> dict[str, Split]:
    """Find the split that each episode of `dataset` had in the latest import that included it."""
    records = sorted((workspace_root / _HISTORY_DIRECTORY).glob("*.safetensors"), key=lambda path: path.stat().st_mtime)
    passages = hash_passages(dataset) if records else {}
    splits: dict[str, Split] = {}
    for hashes in map(safetensors.numpy.load_file, records):
        for split in reversed(SPLITS):
            for group in find_matching_groups(dataset, passages, hashes[split]):
                splits[infer_episode(group)] = split
    return splits


def _get_natural_sort_key(name: str) -> list[str | int]:
    """Sort `ep2` before `ep10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [*(int(part) if index % 2 else part for index, part in enumerate(parts)), -1, name]
