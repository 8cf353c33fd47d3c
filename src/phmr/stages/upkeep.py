"""`phmr features`: verification, garbage collection and export of a workspace's feature store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from phmr.core.errors import NO_SPACE_ERRNOS, InputError
from phmr.core.filesystem import require_new_directory, require_new_file
from phmr.core.settings import FrozenModel
from phmr.corpus.formats.dataset_reader import find_settings_file
from phmr.corpus.modalities import Modality
from phmr.features.exchange.export import export_hdf5, export_hero, export_npz
from phmr.features.extractors import EXTRACTABLE
from phmr.features.plan import ExtractionPlan
from phmr.features.settings import VideoSettings
from phmr.features.source import resolve_video_source
from phmr.features.video_summaries import open_thumbnail_store
from phmr.stages.protected_inputs import iter_workspace_inputs
from phmr.stages.workspace import Workspace
from phmr.store.feature_sets import FeatureSet
from phmr.store.features import FeatureStore
from phmr.store.index import Index, lease_sources, read_indexes
from phmr.store.maintenance import Garbage, find_garbage, remove_garbage, verify_features
from phmr.store.orphans import OrphanedFile, find_orphaned_files, record_output_directory
from phmr.store.text_cache import open_text_store

Layout = Literal["hdf5", "npz", "hero"]
_WRITERS = {"hdf5": export_hdf5, "npz": export_npz, "hero": export_hero}


class ExportSummary(FrozenModel):
    """The result of an export.

    `step` is the number of seconds per row. `left_out` lists indexed clips whose features are incomplete.
    """

    out: str
    recipe: str
    step: float
    clips: int
    left_out: list[str]


def verify(workspace: Workspace) -> list[str]:
    """Verify the checksums of all features and results, and return a message for each corrupt item."""
    store = workspace.open_store()
    return [
        *verify_features(store),
        *verify_features(open_text_store(store)),
        *workspace.results.find_corrupt_results().values(),
    ]


@dataclass(frozen=True)
class GarbagePlan:
    """What `phmr features gc` would remove. `forget` lists the origins whose indexes are dropped."""

    store: FeatureStore
    forget: list[str]
    garbage: Garbage
    orphaned_files: list[OrphanedFile]

    @property
    def names(self) -> list[str]:
        """A display name for each item to remove."""
        clips = sorted({f"{segment.clip} ({segment.label})" for segment in self.garbage.segments})
        return [*clips, *self.garbage.documents, *(file.location for file in self.orphaned_files)]

    @property
    def size(self) -> int:
        """The number of bytes that would be freed."""
        return self.garbage.size + sum(file.size for file in self.orphaned_files)

    def remove(self) -> int:
        """Remove the items that are still unreferenced, and return the number of bytes freed."""
        for file in self.orphaned_files:
            file.remove()
        removed_garbage = remove_garbage(self.store, self.garbage, self.forget)
        return replace(self, garbage=removed_garbage).size


def find_unused(workspace: Workspace, forget: Sequence[Path] = (), include_orphans: bool = False) -> GarbagePlan:
    """Find the stored data that no running job and no indexed source outside `forget` references."""
    store = workspace.open_store()
    forgotten_origins = _resolve_origins(workspace, forget)
    backends = [store.backend, open_text_store(store).backend, open_thumbnail_store(workspace).backend]
    orphaned_files = find_orphaned_files(workspace.results, backends)
    garbage = find_garbage(store, forgotten_origins, include_orphans)
    return GarbagePlan(store, forgotten_origins, garbage, orphaned_files)


def _resolve_origins(workspace: Workspace, paths: Sequence[Path]) -> list[str]:
    """Resolve datasets, video directories or imported files to their origins in the store. They need not exist."""
    known_origins = {index.origin for index in _read_source_indexes(workspace.open_store())}
    for path in paths:
        if str(path.resolve()) not in known_origins:
            known_list = ", ".join(sorted(known_origins)) or "none"
            raise InputError(f"the store has no features from this path; its sources: {known_list}", path)
    return [str(path.resolve()) for path in paths]


def _read_source_indexes(store: FeatureStore) -> list[Index]:
    """Read the indexes of videos and imported features, without the index of weights files."""
    return [index for index in read_indexes(store.backend) if index.kind != "weights"]


def export(
    workspace: Workspace,
    kind: Layout,
    out: Path,
    source: Path | None = None,
    overwrite: bool = False,
    modality: Modality = "video",
) -> ExportSummary:
    """Export the features of `modality` to `out` in the layout `kind`, from `source` or from all sources.

    Video features are those of the last extraction, unless the settings name other backbones.
    """
    if kind == "hdf5":
        require_new_file(out, overwrite, iter_workspace_inputs(workspace))
    else:
        require_new_directory(out)
    store = workspace.open_store()
    features, incomplete_clips = _collect_export_features(workspace, store, source, modality)
    record_output_directory(workspace.results, out)
    with lease_sources(store.backend, {clip.source for clip in features.clips.values()}):
        try:
            _WRITERS[kind](store, features, out)
        except OSError as error:
            # The error of a failed write has no file name, or only that of the temporary file.
            if error.errno in NO_SPACE_ERRNOS:
                error.filename = str(out)
            raise
    return ExportSummary(
        out=str(out),
        recipe=str(features.recipe),
        step=features.recipe.step,
        clips=len(features.clips),
        left_out=sorted(incomplete_clips),
    )


def _collect_export_features(
    workspace: Workspace, store: FeatureStore, source: Path | None, modality: Modality
) -> tuple[FeatureSet, set[str]]:
    """Merge the complete features of `source`, or of all sources. Also return the clips with incomplete features."""
    indexes = _read_source_indexes(store)
    catalog = store.load_catalog()
    all_origins = sorted({index.origin for index in indexes})
    origins = all_origins
    if source:
        # The features that a dataset declares in dataset.toml are indexed under their path, not the dataset's.
        if modality == "video" and find_settings_file(source):
            source = resolve_video_source([source]).features or source
        origins = _resolve_origins(workspace, [source])

    merged: FeatureSet | None = None
    indexed_clips: set[str] = set()
    for index in indexes:
        plan = _build_export_plan(workspace, index, modality) if index.origin in origins else None
        if plan is None:
            continue
        indexed_clips.update(plan.sources)
        features = plan.collect_features(catalog)
        if not merged:
            merged = features
        elif features:
            if not _can_merge(merged, features):
                message = "the store's sources differ in recipe, or share clip names"
                raise InputError(f"{message}; give --from one of {', '.join(all_origins)}")
            merged.clips.update(features.clips)
    if not merged:
        raise InputError("no complete features to export; `phmr features list` shows the store", store.backend.url)
    return merged, indexed_clips - merged.clips.keys()


def _build_export_plan(workspace: Workspace, index: Index, modality: Modality) -> ExtractionPlan | None:
    """Build a plan that selects the features of `modality` for `index`. Return None if it can have none."""
    is_imported = index.kind == "imported"
    if index.recipe and index.modality == modality and (is_imported or workspace.settings.video == VideoSettings()):
        plan = ExtractionPlan([(part.key, part.label) for part in index.recipe.parts], index.recipe)
    elif not is_imported and modality in EXTRACTABLE:
        plan = ExtractionPlan(EXTRACTABLE[modality].identities(workspace, False))
    else:
        return None
    plan.sources = {clip: entry.source for clip, entry in index.clips.items()}
    return plan


def _can_merge(first: FeatureSet, second: FeatureSet) -> bool:
    """Return whether two feature sets have the same recipe, and the same values for every clip name they share."""
    shared_clips = first.clips.keys() & second.clips.keys()
    has_conflict = any(first.clips[clip].checksums != second.clips[clip].checksums for clip in shared_clips)
    return first.recipe == second.recipe and not has_conflict
