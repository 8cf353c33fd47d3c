"""Plans feature extraction without writing anything, and applies a plan's changes to the store."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from phmr.core.errors import InputError, WorkError
from phmr.corpus.modalities import MODALITIES, Modalities, Modality, is_dense, sort_modalities
from phmr.features.dataset_matching import bind_to_dataset, can_serve, sample_tables
from phmr.features.exchange.importing import import_features
from phmr.features.extractors import EXTRACTABLE
from phmr.features.identity import compute_stat_signature, find_incomplete_videos, identify_videos
from phmr.features.import_planning import MAX_LISTED_CLIPS, plan_from_declared_file, plan_from_imports
from phmr.features.migrations import check_old_segments
from phmr.features.plan import FORCED, ExtractionPlan, PendingClip, StoreChanges, find_missing_features
from phmr.features.runtime import Runtime
from phmr.features.source import VideoSource
from phmr.features.video.decode import DECODER
from phmr.store.features import Catalog, Segment
from phmr.store.index import Entry, Index, read_indexes, update_index, write_index
from phmr.store.recipe import Recipe


def plan_extraction(
    runtime: Runtime,
    videos: VideoSource,
    modality: Modality = "video",
    *,
    cached_only: bool = False,
    skip_incomplete: bool = False,
    prefer: Recipe | None = None,
) -> ExtractionPlan:
    """Verify the stored `modality` features of `videos`, and plan the missing ones. Nothing is written.

    For video, the clips' files take precedence. Without any, clips are matched by name to imported features, and then
    to videos that were extracted elsewhere, but never to another show's. For other modalities, imports come first.

    Args:
        cached_only: Raise `WorkError` if any clip needs extraction, and never schedule stored data to be dropped.
        skip_incomplete: Skip videos that are still being copied.
        prefer: The recipe to use if features were imported with several.
    """
    planner = _Planner(runtime, videos, modality, cached_only=cached_only, skip_incomplete=skip_incomplete)
    return planner.build_plan(prefer)


def plan_modalities(
    runtime: Runtime,
    videos: VideoSource,
    modalities: Modalities,
    *,
    cached_only: bool = False,
    skip_incomplete: bool = False,
) -> list[ExtractionPlan]:
    """Call `plan_extraction` for each dense modality in `modalities`."""
    return [
        plan_extraction(runtime, videos, modality, cached_only=cached_only, skip_incomplete=skip_incomplete)
        for modality in sort_modalities(modalities)
        if is_dense(modality)
    ]


def apply_plan(runtime: Runtime, plan: ExtractionPlan) -> ExtractionPlan:
    """Perform `plan.changes`, and return the plan to extract from, which has no changes left.

    After an import, that is the plan of the imported features. Only an import requires a writable store.
    """
    store = runtime.open_store()
    changes = plan.changes
    if changes.pending_import:
        file = changes.pending_import
        index = import_features(store, file.path, file.recipe, file.durations, needed=file.videos.clips)
        imported_plan = plan_from_imports(store, file.videos, [index])
        return apply_plan(runtime, replace(imported_plan, imported_now=True))

    # Samples come first, since `changes.index` supersedes a sample for the same document.
    for document, sample in changes.samples.items():
        update_index(store.backend, document, texts=sample)
    if changes.index:
        with suppress(OSError):
            write_index(store.backend, changes.index)
    if changes.verified_segments:
        with suppress(OSError):
            store.mark_verified(changes.verified_segments, DECODER)
    # Before any deletion, so that a model that fails to load leaves the stored features in place.
    if changes.verify_backbones:
        EXTRACTABLE[plan.modality].identities(runtime, True)
    with suppress(OSError):
        store.drop(changes.segments_to_drop)
        for name in changes.manifests_to_drop:
            store.backend.remove(name)
    return replace(plan, changes=StoreChanges())


def prepare_for_model(
    runtime: Runtime, videos: VideoSource, modality: Modality, recipe: Recipe, clips: Collection[str]
) -> ExtractionPlan:
    """Return an applied plan for the `clips` that a saved model scores. Raise unless it yields the model's `recipe`."""
    # The plan is applied first, since a declared features file has no backbones until it is imported.
    plan = apply_plan(runtime, plan_extraction(runtime, videos, modality, prefer=recipe))
    planned_keys = [key for key, _ in plan.backbones]
    expected_keys = [part.key for part in recipe.parts]
    if planned_keys and (planned_keys != expected_keys or plan.recipe not in (None, recipe)):
        message = f"the model was trained on features of {recipe}, and these would be of {plan.describe_backbones()}"
        raise InputError(message, videos.path)
    return plan.select_clips(clips)


class _Planner:
    """The state of one `plan_extraction` call. `video_index` is the stored index of `videos`, or an empty one."""

    def __init__(
        self, runtime: Runtime, videos: VideoSource, modality: Modality, *, cached_only: bool, skip_incomplete: bool
    ) -> None:
        self.runtime = runtime
        self.videos = videos
        self.modality: Modality = modality
        self.cached_only = cached_only
        self.skip_incomplete = skip_incomplete
        self.is_forced = "features" in runtime.settings.force
        if self.is_forced and cached_only:
            raise InputError("--cached-only extracts nothing, so it can't be combined with --force features")
        self.store = runtime.open_store()
        self.indexes = read_indexes(self.store.backend)
        document = videos.index.document
        self.video_index = next((index for index in self.indexes if index.document == document), videos.index)
        self.plan = ExtractionPlan(
            frame_rate=videos.frame_rate, modality=modality, index=document if modality == "video" else None
        )

    def build_plan(self, prefer: Recipe | None) -> ExtractionPlan:
        """Choose between imported and extracted features, and return the plan for them."""
        videos = self.videos
        plan = self.plan
        if self.modality == "video" and videos.features:
            return plan_from_declared_file(self.store, videos, self.indexes, is_forced=self.is_forced)

        known_entries = self._find_known_entries()
        other_indexes = [
            index
            for index in self.indexes
            if index is not self.video_index and any(clip in index.clips for clip in videos.clips)
        ]
        imports = [index for index in other_indexes if index.kind == "imported" and index.modality == self.modality]
        has_preferred_import = any(index.recipe == prefer for index in imports)
        if self.modality == "video":
            imports_come_first = not videos.media and (has_preferred_import or not known_entries)
        else:
            imports_come_first = has_preferred_import or not prefer or self.modality not in EXTRACTABLE
        if imports_come_first:
            imported_plan = self._plan_matching_imports(imports, prefer)
            if imported_plan:
                return imported_plan
        self._require_extractable_modality()

        if not videos.media and not known_entries:
            known_entries = self._match_clips_by_name(other_indexes)
            if not known_entries:
                self._require_text_only_dataset()
                return plan
        plan.backbones = EXTRACTABLE[self.modality].identities(self.runtime, False)
        plan.changes.verify_backbones = True
        self._plan_clips(known_entries)

        if self.cached_only and (plan.pending or plan.failures):
            imported_plan = None if plan.cached_count else self._plan_matching_imports(imports, prefer)
            if imported_plan:
                return imported_plan
            raise WorkError(_describe_cache_misses(plan))
        return plan

    def _can_use_index(self, index: Index) -> bool:
        return can_serve(self.runtime, self.videos, index, self.plan, cached_only=self.cached_only)

    def _find_known_entries(self) -> dict[str, Entry]:
        """Return the clips' entries in `video_index`. If it is another show's, omit clips without video."""
        media = self.videos.media
        entries = {clip: entry for clip, entry in self.video_index.clips.items() if clip in self.videos.clips}
        entries_with_video = {clip: entry for clip, entry in entries.items() if clip in media and media[clip].exists()}
        if len(entries_with_video) == len(entries):
            return entries
        has_unchanged_video = any(
            compute_stat_signature(media[clip], self.videos.frame_rate) == entry.stamp
            for clip, entry in entries_with_video.items()
        )
        return entries if has_unchanged_video or self._can_use_index(self.video_index) else entries_with_video

    def _plan_matching_imports(self, imports: list[Index], prefer: Recipe | None) -> ExtractionPlan | None:
        """Return the plan for those of `imports` that match the dataset, or None if none does."""
        matching_imports = [index for index in imports if self._can_use_index(index)]
        if not matching_imports:
            return None
        return plan_from_imports(self.store, self.videos, matching_imports, prefer, self.plan.changes)

    def _require_extractable_modality(self) -> None:
        if self.modality in EXTRACTABLE:
            return
        built_in_names = ", ".join(sort_modalities([*MODALITIES, *EXTRACTABLE]))
        message = (
            f"has no modality called {self.modality}; choose among {built_in_names}, "
            f"or import its features with `phmr features import FILE --modality {self.modality}`"
        )
        raise InputError(". ".join([message, *self.plan.notes]), self.videos.path)

    def _match_clips_by_name(self, indexes: list[Index]) -> dict[str, Entry]:
        """Return the entries of videos in `indexes` that have the clips' names, and bind standalone ones."""
        # A copy of a dataset without its videos may be meant as text-only, so it matches only under --cached-only.
        kinds = ("loose", "dataset") if self.cached_only else ("loose",)
        matching_indexes = [index for index in indexes if index.kind in kinds and self._can_use_index(index)]
        entries: dict[str, Entry] = {}
        for index in matching_indexes:
            self.plan.notes.append(f"Features are matched by clip name to the videos of {index.origin}.")
            for clip in self.videos.clips:
                if clip not in index.clips:
                    continue
                first_entry = entries.setdefault(clip, index.clips[clip])
                if first_entry.source != index.clips[clip].source:
                    origins = " and ".join(other.origin for other in matching_indexes if clip in other.clips)
                    message = f"clip {clip!r} has no video file, and its name matches different videos in {origins}"
                    raise InputError(f"{message}; restore its video")
        standalone_indexes = [index for index in matching_indexes if index.kind == "loose"]
        bind_to_dataset(self.videos, standalone_indexes, self.plan.changes)
        return entries

    def _require_text_only_dataset(self) -> None:
        """Raise `WorkError` if a dataset with neither videos nor features appears to have had videos."""
        path = self.videos.path
        _, index_errors = self.store.backend.read_documents("index")
        index_error = index_errors.get(self.video_index.document)
        if index_error:
            raise WorkError(f"{index_error}, and the videos needed to rebuild it are missing")
        if self.cached_only and any((path / name).is_dir() for name in ("videos", "frames")):
            raise WorkError(f"--cached-only, but the store has no features of {path}, and its videos are missing")

    def _plan_clips(self, known_entries: dict[str, Entry]) -> None:
        """Set the plan's `sources`, `pending` and `failures`, and schedule the index update and segment deletions."""
        plan = self.plan
        media = self._select_complete_videos(known_entries)
        current_entries, plan.failures = identify_videos(media, self.videos.frame_rate, known_entries)
        entries = {
            clip: entry for clip, entry in (known_entries | current_entries).items() if clip not in plan.failures
        }
        plan.sources = {clip: entry.source for clip, entry in entries.items()}
        self._schedule_index_update(entries)

        catalog = self.store.load_catalog()
        paths_by_clip = {clip: path for clip, path in media.items() if clip in entries and os.path.exists(path)}
        paths_by_source = {entries[clip].source: path for clip, path in paths_by_clip.items()}
        misdecoded_segments = {} if self.is_forced else self._exclude_misdecoded_segments(catalog, paths_by_source)
        recomputable_sources = () if self.cached_only else paths_by_source
        missing_reasons = find_missing_features(self.store, catalog, plan, recomputable_sources)
        forced_reasons = dict.fromkeys(entries, FORCED) if self.is_forced else {}

        for clip, reason in (forced_reasons | missing_reasons).items():
            entry = entries[clip]
            if entry.source in misdecoded_segments:
                reason = "an earlier release decoded its video incorrectly"
            if clip not in paths_by_clip:
                if clip in missing_reasons:
                    plan.failures[clip] = f"{clip}: {reason}, and its video is missing"
                continue
            if clip in known_entries and known_entries[clip].source != entry.source:
                reason = "the video changed"
            replaced_packs = {segment.pack for segment in misdecoded_segments.get(entry.source, ())}
            if self.is_forced:
                for key, _ in plan.backbones:
                    replaced_packs.update(segment.pack for segment in catalog.segments.get((entry.source, key), ()))
            path = str(paths_by_clip[clip].absolute())
            plan.pending.append(PendingClip(clip, path, entry, reason, tuple(sorted(replaced_packs))))

    def _select_complete_videos(self, known_entries: Mapping[str, Entry]) -> dict[str, Path]:
        """Return the video paths by clip. With `skip_incomplete`, omit and note those that are still being copied."""
        media = self.videos.media
        if not self.skip_incomplete:
            return media
        incomplete_clips = find_incomplete_videos(media, self.videos.frame_rate, known_entries)
        for clip in sorted(incomplete_clips):
            self.plan.notes.append(f"{media[clip]} is still being copied, and is skipped until the next run.")
        return {clip: path for clip, path in media.items() if clip not in incomplete_clips}

    def _schedule_index_update(self, entries: dict[str, Entry]) -> None:
        """Schedule a write of `video_index` if `entries` or the dataset's table sample differ from the stored ones."""
        index = self.video_index
        dataset = self.videos.dataset
        # Standalone videos share one index per directory, so those that this call doesn't name are kept.
        if self.videos.kind == "loose":
            entries = index.clips | entries
        sample = sample_tables(dataset, entries) if dataset else None
        if entries != index.clips or (sample and sample != index.texts):
            self.plan.changes.index = replace(index, clips=entries, texts=sample)

    def _exclude_misdecoded_segments(
        self, catalog: Catalog, paths_by_source: Mapping[str, Path]
    ) -> dict[str, list[Segment]]:
        """Exclude from `catalog` the segments that an older decoder misdecoded, and return them by content key."""
        plan = self.plan
        misdecoded_segments, verified_segments = check_old_segments(catalog, paths_by_source, self.videos.frame_rate)
        plan.changes.verified_segments = verified_segments
        for segments in misdecoded_segments.values():
            catalog.exclude(segments)
            plan.invalid_segments += segments
            if not self.cached_only:
                plan.changes.segments_to_drop += segments
        return misdecoded_segments


def _describe_cache_misses(plan: ExtractionPlan) -> str:
    """Return the `--cached-only` error message, which lists the pending and failed clips of `plan`."""
    messages = [f"{clip.clip}: {clip.reason}" for clip in plan.pending]
    messages += plan.failures.values()
    header = f"--cached-only, but {len(messages)} clips lack complete features of {plan.describe_backbones()}:"
    return "\n".join([header, *messages[:MAX_LISTED_CLIPS]])
