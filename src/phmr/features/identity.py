"""Content hashes of videos and backbones. A file is hashed again only if its stat signature has changed."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from phmr.core.errors import InputError
from phmr.core.hashing import hash_file, hash_files, hash_stats, hash_values, list_files
from phmr.core.plugins import PluginReference
from phmr.core.progress import map_clips_in_threads
from phmr.features.runtime import Runtime
from phmr.features.settings import BackboneChoice
from phmr.features.verification import verify_model_once
from phmr.features.video.probe import list_frame_files
from phmr.models.backbones import FAMILIES, IMAGE_TEXT_BACKBONES, build_backbone
from phmr.store.index import Entry, Index, read_indexes, write_index

# Part of the video features' key. Increment it when decoding or a backbone's preprocessing changes.
_RECIPE_VERSION = 1
# A video that changed within `_RECENT_SECONDS` may still be growing, so it is checked again after `_WATCH_SECONDS`.
_RECENT_SECONDS = 60
_WATCH_SECONDS = 2
_HASH_THREAD_COUNT = 4

# A process may plan several times, so these are cached by absolute path, and valid while the stat signature matches.
_hashed_entries: dict[Path, Entry] = {}
# The latest stat signature of each watched video, and the monotonic time at which it was first observed.
_observations: dict[Path, tuple[str, float]] = {}


def compute_stat_signature(path: Path, frame_rate: float) -> str | None:
    """Hash the size and timestamps of a video or a frame directory. Return None if `path` cannot be accessed."""
    try:
        if not path.is_dir():
            return hash_stats(path.stat())
        stats = [path.stat(), *(frame.stat() for frame in list_frame_files(path))]
        return hash_values(hash_stats(*stats), frame_rate)[:16]
    except OSError:
        return None


def hash_video(path: Path, frame_rate: float) -> str:
    """Hash the content of a video, or of a frame directory together with `frame_rate`."""
    if path.is_dir():
        return hash_values([hash_file(frame) for frame in list_frame_files(path)], frame_rate)
    return hash_file(path)


def identify_videos(
    media: Mapping[str, Path], frame_rate: float, cached_entries: Mapping[str, Entry]
) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return the index entries of the clips in `media`, and an error message for each clip that has none.

    A clip whose file is unchanged or missing keeps its entry from `cached_entries`. A process hashes each version of
    a file at most once.
    """
    entries = {}
    failures = {}
    changed_signatures = {}
    for clip, path in media.items():
        signature = compute_stat_signature(path, frame_rate)
        if clip in cached_entries and signature in (cached_entries[clip].stamp, None):
            entries[clip] = cached_entries[clip]
        elif signature is None:
            failures[clip] = f"{path}: no such file"
        else:
            changed_signatures[clip] = signature

    def identify_clip(clip: str) -> Entry:
        path = media[clip].absolute()
        entry = _hashed_entries.get(path)
        if entry is None or entry.stamp != changed_signatures[clip]:
            entry = Entry(hash_video(path, frame_rate), changed_signatures[clip])
            _hashed_entries[path] = entry
        return entry

    with map_clips_in_threads("Hashing videos", identify_clip, changed_signatures, _HASH_THREAD_COUNT) as futures:
        for clip, future in futures:
            try:
                entries[clip] = future.result()
            except OSError as error:
                failures[clip] = f"{media[clip]}: {error.strerror}"
    return entries, failures


def find_incomplete_videos(
    media: Mapping[str, Path], frame_rate: float, cached_entries: Mapping[str, Entry]
) -> set[str]:
    """Find the new or modified videos in `media` that are still changing, or that a process has open for writing."""
    changed_signatures = {}
    for clip, path in media.items():
        signature = compute_stat_signature(path, frame_rate)
        if signature and (clip not in cached_entries or cached_entries[clip].stamp != signature):
            changed_signatures[clip] = signature
    if not changed_signatures:
        return set()
    time.sleep(max(_compute_watch_seconds(media[clip], signature) for clip, signature in changed_signatures.items()))
    open_paths = _list_files_open_for_writing()
    return {
        clip
        for clip, signature in changed_signatures.items()
        if compute_stat_signature(media[clip], frame_rate) != signature or str(media[clip].resolve()) in open_paths
    }


def _compute_watch_seconds(path: Path, signature: str) -> float:
    """Return how much longer `path` must keep `signature`, counting from when this process first observed it."""
    if time.time() - path.stat().st_ctime >= _RECENT_SECONDS:
        return 0
    path = path.absolute()
    if path not in _observations or _observations[path][0] != signature:
        _observations[path] = (signature, time.monotonic())
    _, first_observed_time = _observations[path]
    return max(0, first_observed_time + _WATCH_SECONDS - time.monotonic())


def _list_files_open_for_writing() -> set[str]:
    """List the paths that any process has open for writing. On macOS psutil reports no mode, so any open counts."""
    paths = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            paths |= {file.path for file in process.open_files() if getattr(file, "mode", "w") != "r"}
    return paths


def identify_backbones(runtime: Runtime, persist: bool = False) -> list[tuple[str, str]]:
    """Return each video backbone's key and label. A weights file that was indexed before need not exist.

    With `persist`, the hashes of weights files are stored, and a Hugging Face directory is loaded once to verify it.
    """
    weights_entries = _identify_weights_files(runtime, persist)
    choices = runtime.settings.video.list_backbones()
    return [_identify_backbone(runtime, choice, weights_entries, persist) for choice in choices]


def _identify_weights_files(runtime: Runtime, persist: bool) -> dict[str, Entry]:
    """Return the index entry of each backbone's weights file, by absolute path. With `persist`, store new entries."""
    paths = [Path(choice.weights) for choice in runtime.settings.video.list_backbones() if choice.is_file]
    if not paths:
        return {}
    backend = runtime.open_store().backend
    weights_indexes = (index for index in read_indexes(backend) if index.kind == "weights")
    weights_index = next(weights_indexes, Index("", "weights"))
    cached_entries = weights_index.clips
    paths_by_name = {str(path.absolute()): path for path in paths}
    entries = {}
    for name, path in paths_by_name.items():
        files = list_files(path)
        signature = hash_stats(*map(Path.stat, files)) if path.exists() else None
        if name in cached_entries and signature in (cached_entries[name].stamp, None):
            entries[name] = cached_entries[name]
        elif signature is None:
            raise InputError("no such weights file; give a file, `pretrained` or `untrained`", path)
        else:
            entries[name] = Entry(hash_files(files), signature)
    if persist and not entries.items() <= cached_entries.items():
        weights_index.clips |= entries
        with suppress(OSError):
            write_index(backend, weights_index)
    return entries


def _identify_backbone(
    runtime: Runtime, choice: BackboneChoice, weights_entries: Mapping[str, Entry], persist: bool
) -> tuple[str, str]:
    """Return the key and label of `choice`. A plugin's key also depends on its source code and its settings."""
    name = choice.name
    plugin_identity = []
    code_label = ""
    reference = PluginReference.parse(name)
    if reference:
        plugin = reference.load()
        name = reference.class_name
        plugin_identity = [plugin.code_hash, plugin.parse_settings(runtime.settings.video.own)]
        code_label = f"code {hash_values(*plugin_identity)[:8]}, "
    elif name not in FAMILIES and "." not in name:
        from phmr.models.backbones.timm_image import pin_timm_name

        name = pin_timm_name(name)

    weights_key = choice.weights
    weights_label = choice.weights
    if choice.is_file:
        weights_path = Path(choice.weights)
        weights_key = weights_entries[str(weights_path.absolute())].source
        weights_label = f"weights {weights_key[:8]}"
        if persist and name in IMAGE_TEXT_BACKBONES and weights_path.exists():
            verify_model_once(runtime, (name, weights_key), lambda: build_backbone(name, choice.weights))
    key = hash_values("backbone", _RECIPE_VERSION, name, weights_key, *plugin_identity)
    return key, f"{name} ({code_label}{weights_label})"
