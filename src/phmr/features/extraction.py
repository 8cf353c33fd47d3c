"""Executes an extraction plan: extracts batches of clips and commits their features to the store incrementally."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field

from phmr.core.caching import cache_recent
from phmr.core.errors import WorkError
from phmr.core.progress import show_progress
from phmr.core.settings import FrozenModel
from phmr.corpus.modalities import Modality
from phmr.features.extractor_protocol import ClipFailure, ClipJob, Extractor, FeatureRow
from phmr.features.extractors import EXTRACTABLE
from phmr.features.identity import compute_stat_signature
from phmr.features.plan import ExtractionPlan, PendingClip
from phmr.features.runtime import Runtime
from phmr.features.video.decode import DECODER
from phmr.features.video.probe import require_ffmpeg
from phmr.store.feature_sets import save_feature_set
from phmr.store.features import BLANK, PACK_BYTES, FeatureStore, Piece, count_rows, create_next_piece, is_complete
from phmr.store.index import lease_sources, update_index
from phmr.store.recipe import Part
from phmr.store.results import Counts, Ref
from phmr.store.work_locks import lock_work_items

# The maximum time between commits, which bounds the work that a killed process loses.
COMMIT_SECONDS = 20.0


class BatchResult(FrozenModel):
    """The number of clips that a batch `computed`, and an error message for each clip in `failures`."""

    computed: int = 0
    failures: dict[str, str] = Field(default_factory=dict)
    is_retryable: bool = False

    def __add__(self, other: BatchResult) -> BatchResult:
        return BatchResult(
            computed=self.computed + other.computed,
            failures=self.failures | other.failures,
            is_retryable=self.is_retryable or other.is_retryable,
        )


@cache_recent(1)
def _load_extractor(runtime: Runtime, modality: Modality, backbone_keys: tuple[tuple[int, str], ...]) -> Extractor:
    """Load the extractor for `backbone_keys`, which are (index, key) pairs, and cache it across batches.

    The keys are part of the cache key because a weights file can change.
    """
    extractable = EXTRACTABLE[modality]
    extractor = extractable.load(runtime, [index for index, _ in backbone_keys])
    # Without this check, the features of new weights could be stored under the key of the old ones.
    identities = extractable.identities(runtime, False)
    for index, planned_key in backbone_keys:
        current_key, label = identities[index]
        if current_key != planned_key:
            raise WorkError(f"the code or weights of {label} changed during the run; run this again")
    return extractor


def release_backbones() -> None:
    """Free the memory of the cached extractor."""
    _load_extractor.cache_clear()  # pyright: ignore[reportFunctionMemberAccess]


def extract_batch(runtime: Runtime, plan: ExtractionPlan, done_before: int = 0, total: int = 0) -> BatchResult:
    """Extract the pending clips of `plan`, skipping rows that another job or an earlier attempt has stored.

    If `plan` is part of a larger plan, `done_before` and `total` count the clips of that plan, for the progress bar.
    """
    pending_clips = plan.pending
    total = total or len(pending_clips)
    if pending_clips:
        require_ffmpeg()
    # The locks of a local store are inside it, since several workspaces may share it.
    backend = runtime.open_store().backend
    lock_directory = Path(backend.root if backend.is_local else runtime.root) / "locks"
    result = BatchResult()
    while pending_clips:
        lock_names = {}
        for clip in pending_clips:
            lock_names[clip.entry.source] = [f"{clip.entry.source} {key}" for key, _ in plan.backbones]
        with lock_work_items(lock_directory, lock_names) as locked_sources:
            locked_clips = [clip for clip in pending_clips if clip.entry.source in locked_sources]
            result += _BatchExtraction(runtime, plan, locked_clips).run(done_before, total)
        pending_clips = [clip for clip in pending_clips if clip.entry.source not in locked_sources]
        done_before += len(locked_clips)
    return result


class _BatchExtraction:
    """The extraction of `clips`, whose locks the caller holds. A source is the content hash of a clip's video."""

    def __init__(self, runtime: Runtime, plan: ExtractionPlan, clips: list[PendingClip]) -> None:
        self.runtime = runtime
        self.plan = plan
        self.clips = clips
        self.store: FeatureStore = runtime.open_store()
        # Clips with identical content are extracted once.
        self.clips_by_source = {clip.entry.source: clip for clip in clips}
        self.backbone_keys = [key for key, _ in plan.backbones]

        catalog = self.store.load_catalog()
        self.replaced_segments = []
        for source, clip in self.clips_by_source.items():
            for key in self.backbone_keys:
                segments = catalog.segments.get((source, key), ())
                self.replaced_segments += [segment for segment in segments if segment.pack in clip.replaces]
        catalog.exclude(self.replaced_segments)

        # `chains` and `buffered_rows` are keyed by (source, backbone index).
        self.chains = {
            (source, backbone_index): catalog.get_chain(source, key)
            for source in self.clips_by_source
            for backbone_index, key in enumerate(self.backbone_keys)
        }
        self.buffered_rows = defaultdict[tuple[str, int], list[FeatureRow]](list)
        self.errors_by_source: dict[str, str] = {}
        self.is_retryable = False

    def run(self, done_before: int, total: int) -> BatchResult:
        """Extract the missing rows, and then drop the segments that they replace."""
        try:
            return self._extract_missing_rows(done_before, total)
        finally:
            self._drop_replaced_segments()

    def _drop_replaced_segments(self) -> None:
        """Drop old segments only for sources whose new features are complete, so that a failure loses no data."""
        if not self.replaced_segments:
            return
        old_segments = set(self.replaced_segments)
        catalog = self.store.load_catalog()
        catalog.exclude([segment for segment in catalog if segment in old_segments])
        incomplete_sources = set()
        for source in self.clips_by_source:
            if not all(is_complete(catalog.get_chain(source, key)) for key in self.backbone_keys):
                incomplete_sources.add(source)
        self.store.drop([segment for segment in old_segments if segment.source not in incomplete_sources])

    def _extract_missing_rows(self, done_before: int, total: int) -> BatchResult:
        # The first missing row, by source and backbone index.
        start_rows = defaultdict[str, dict[int, int]](dict)
        for (source, backbone_index), chain in self.chains.items():
            if not is_complete(chain):
                start_rows[source][backbone_index] = count_rows(chain)
        if not start_rows:
            return BatchResult()
        jobs = [
            ClipJob(source, Path(self.clips_by_source[source].path), self.plan.frame_rate, requested)
            for source, requested in start_rows.items()
        ]
        self._run_jobs(jobs, done_before, total)

        failures = {}
        for clip in self.clips:
            if clip.entry.source in self.errors_by_source:
                failures[clip.clip] = f"{clip.path}: {self.errors_by_source[clip.entry.source]}"
        attempted_count = sum(clip.entry.source in start_rows for clip in self.clips)
        return BatchResult(computed=attempted_count - len(failures), failures=failures, is_retryable=self.is_retryable)

    def _run_jobs(self, jobs: list[ClipJob], done_before: int, total: int) -> None:
        """Run the extractor on `jobs`, committing after every `PACK_BYTES` of rows or `COMMIT_SECONDS`."""
        backbone_indices = sorted({index for job in jobs for index in job.requested})
        backbone_keys = tuple((index, self.backbone_keys[index]) for index in backbone_indices)
        extractor = _load_extractor(self.runtime, self.plan.modality, backbone_keys)
        last_commit_time = time.monotonic()
        buffered_bytes = 0
        completed_clips = float(done_before)
        with (
            show_progress(f"Extracting {self.plan.modality}", total, "clips") as progress,
            closing(extractor.run(jobs)) as rows,
        ):
            try:
                for row in rows:
                    if isinstance(row, ClipFailure):
                        self.errors_by_source[row.job.clip] = row.cause
                        self.is_retryable |= row.is_retryable
                        continue
                    self.buffered_rows[row.job.clip, row.backbone].append(row)
                    buffered_bytes += row.values.nbytes
                    requested_row_count = row.total - row.job.requested[row.backbone]
                    completed_clips += 1 / len(row.job.requested) / requested_row_count
                    progress.update(completed_clips, done_before)
                    if buffered_bytes > PACK_BYTES or time.monotonic() - last_commit_time > COMMIT_SECONDS:
                        self._commit_rows(extractor)
                        last_commit_time = time.monotonic()
                        buffered_bytes = 0
            finally:
                self._commit_rows(extractor)

    def _commit_rows(self, extractor: Extractor) -> None:
        """Commit the buffered rows, except those of sources that have failed or whose file has changed."""
        buffered_rows = self.buffered_rows
        self.buffered_rows = defaultdict(list)
        for source in {source for source, _ in buffered_rows}:
            clip = self.clips_by_source[source]
            if compute_stat_signature(Path(clip.path), self.plan.frame_rate) != clip.entry.stamp:
                self.errors_by_source[source] = "it changed while it was being read"
        pieces = [
            self._create_piece(extractor, source, backbone_index, rows)
            for (source, backbone_index), rows in buffered_rows.items()
            if source not in self.errors_by_source
        ]
        # Filtered again, since `_create_piece` records an error for non-finite values.
        self.store.commit(piece for piece in pieces if piece[0].source not in self.errors_by_source)

    def _create_piece(self, extractor: Extractor, source: str, backbone_index: int, rows: list[FeatureRow]) -> Piece:
        """Create the piece that appends `rows` to the chain of `source` and `backbone_index`."""
        key, label = self.plan.backbones[backbone_index]
        last_row = rows[-1]
        values = np.stack([row.values for row in rows])
        if not np.isfinite(values).all():
            self.errors_by_source[source] = f"{label} gave NaN, or values too large for float16"
        segment, values = create_next_piece(
            self.chains[source, backbone_index],
            values,
            source=source,
            part=Part(key=key, label=label, width=values.shape[1]),
            clip=self.clips_by_source[source].clip,
            precision=extractor.get_precision(backbone_index) if values.any() else BLANK,
            duration=last_row.duration if last_row.index == last_row.total - 1 else None,
        )
        assert segment.first == rows[0].index
        self.chains[source, backbone_index] = (segment,)
        return replace(segment, decoder=DECODER), values


class ExtractionResult(FrozenModel):
    """The result of the feature stage. `features` has each dense modality for which any clip has features."""

    features: dict[Modality, Ref]
    counts: Counts
    failures: dict[str, str]
    notes: tuple[str, ...]


def lease_features(runtime: Runtime, plans: Sequence[ExtractionPlan]) -> AbstractContextManager[None]:
    """Return a context manager that protects the features of `plans` from garbage collection."""
    return lease_sources(runtime.open_store().backend, {source for plan in plans for source in plan.sources.values()})


def assemble_result(
    runtime: Runtime, plans: Sequence[ExtractionPlan], batch_results: Sequence[BatchResult]
) -> ExtractionResult:
    """Save the feature set of each of `plans`, given its entry in `batch_results`. A clip counts once per modality."""
    release_backbones()
    store = runtime.open_store()
    feature_refs = {}
    counts = Counts()
    failures = {}
    for plan, batch_result in zip(plans, batch_results):
        plan_failures = plan.failures | batch_result.failures
        complete_count = len(plan.sources.keys() - plan_failures.keys())
        computed_count = complete_count if plan.imported_now else batch_result.computed
        counts.computed += computed_count
        counts.cached += complete_count - computed_count
        counts.failed += len(plan_failures)
        failures |= plan_failures
        features = replace(plan, failures=plan_failures).collect_features(store.load_catalog())
        if features:
            feature_refs[plan.modality] = save_feature_set(runtime.results, features)
            if plan.index:
                # With the recipe in the index, an export needs no settings.
                update_index(store.backend, plan.index, recipe=features.recipe)
    notes = tuple(dict.fromkeys(note for plan in plans for note in plan.notes))
    return ExtractionResult(features=feature_refs, counts=counts, failures=failures, notes=notes)


def extract_in_process(runtime: Runtime, plans: Sequence[ExtractionPlan]) -> ExtractionResult:
    """Execute `plans` in this process, without Prefect."""
    return assemble_result(runtime, plans, [extract_batch(runtime, plan) for plan in plans])


def describe_failures(failures: Mapping[str, str]) -> list[str]:
    """Return the report's note on the clips in `failures`, naming at most ten, or no note if it is empty."""
    if not failures:
        return []
    names = ", ".join(sorted(failures)[:10])
    return [f"{len(failures)} clips failed, and have no video here: {names}."]
