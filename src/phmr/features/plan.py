"""An extraction plan: the clips that have complete features of one modality, the pending ones, and store changes."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from phmr.corpus.modalities import Modality
from phmr.features.source import VideoSource
from phmr.store.feature_sets import ClipRows, FeatureSet
from phmr.store.features import Catalog, FeatureStore, Segment, is_complete
from phmr.store.index import Entry, Index, Sample
from phmr.store.recipe import Part, Recipe

# The `PendingClip.reason` under `--force features`.
FORCED = "forced"


@dataclass(frozen=True)
class PendingClip:
    """A clip to extract. Its segments in the packs `replaces` are dropped once its new features are complete."""

    clip: str
    path: str
    entry: Entry
    reason: str
    replaces: tuple[str, ...] = ()


@dataclass(frozen=True)
class PendingImport:
    """The features file that the `dataset.toml` of `videos` declares, with the arguments to import it."""

    videos: VideoSource
    path: Path
    recipe: Recipe | None
    durations: dict[str, float]


@dataclass
class StoreChanges:
    """The writes that a plan implies, which `apply_plan` performs.

    Attributes:
        samples: The table samples that bind indexes to a dataset, by index document.
        index: The updated index of the plan's videos, if the stored one is outdated.
        verified_segments: Segments from an older decoder to mark as valid for the current one.
        verify_backbones: Whether to index custom weights files, and load each unverified custom model once.
        segments_to_drop: Corrupt or misdecoded segments whose videos are available to extract again.
        manifests_to_drop: The names of corrupt manifests.
        pending_import: A declared features file to import.
    """

    samples: dict[str, Sample] = field(default_factory=dict)
    index: Index | None = None
    verified_segments: list[Segment] = field(default_factory=list)
    verify_backbones: bool = False
    segments_to_drop: list[Segment] = field(default_factory=list)
    manifests_to_drop: list[str] = field(default_factory=list)
    pending_import: PendingImport | None = None


@dataclass
class ExtractionPlan:
    """The state of some clips' features in the store. Pass it through `apply_plan` before extracting from it.

    Attributes:
        backbones: Each backbone's key and label.
        recipe: The recipe that imported features declare, or None for extracted features.
        sources: Each clip's content key.
        pending: The clips to extract or, while `changes.pending_import` is set, to import.
        failures: An error message for each clip that can't have features.
        imported_now: Whether `apply_plan` imported the features.
        index: The index document in which to record the recipe after extraction.
        invalid_segments: Corrupt or misdecoded segments, which are never used, even if they remain in the store.
        changes: The writes that have not been applied yet.
    """

    backbones: list[tuple[str, str]] = field(default_factory=list)
    recipe: Recipe | None = None
    frame_rate: float = 3
    sources: dict[str, str] = field(default_factory=dict)
    pending: list[PendingClip] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    imported_now: bool = False
    modality: Modality = "video"
    index: str | None = None
    invalid_segments: list[Segment] = field(default_factory=list)
    changes: StoreChanges = field(default_factory=StoreChanges)

    @property
    def cached_count(self) -> int:
        """The number of clips that are neither pending nor failed."""
        return len(self.sources.keys() - self.failures.keys() - {clip.clip for clip in self.pending})

    def describe_backbones(self) -> str:
        """Join the backbones' labels, for messages."""
        return " + ".join(label for _, label in self.backbones)

    def select_clips(self, clips: Collection[str]) -> ExtractionPlan:
        """Return this plan restricted to `clips`."""
        return replace(
            self,
            sources={clip: source for clip, source in self.sources.items() if clip in clips},
            pending=[clip for clip in self.pending if clip.clip in clips],
            failures={clip: message for clip, message in self.failures.items() if clip in clips},
        )

    def split_batches(self, size: int) -> list[ExtractionPlan]:
        """Split the pending clips into plans of at most `size` clips, which hold only what extraction needs."""
        template = replace(self, sources={}, failures={}, invalid_segments=[], changes=StoreChanges())
        starts = range(0, len(self.pending), size)
        return [replace(template, pending=self.pending[start : start + size]) for start in starts]

    def collect_features(self, catalog: Catalog) -> FeatureSet | None:
        """Collect the clips that have complete, valid features in `catalog`. Return None if there are none."""
        catalog = _filter_catalog(catalog, set(self.invalid_segments))
        chains_by_clip = {}
        for clip, source in sorted(self.sources.items()):
            chains = [catalog.get_chain(source, key) for key, _ in self.backbones]
            if clip not in self.failures and all(map(is_complete, chains)):
                chains_by_clip[clip] = chains
        if not chains_by_clip:
            return None
        first_chains = next(iter(chains_by_clip.values()))
        parts = tuple(
            Part(key=key, label=label, width=chain[0].width)
            for (key, label), chain in zip(self.backbones, first_chains)
        )
        rows_by_clip = {clip: ClipRows.from_chains(chains) for clip, chains in chains_by_clip.items()}
        return FeatureSet(self.recipe or Recipe(parts=parts), rows_by_clip)


def _filter_catalog(catalog: Catalog, excluded_segments: set[Segment]) -> Catalog:
    """Return the catalog without `excluded_segments`, leaving `catalog` unmodified."""
    if not excluded_segments:
        return catalog
    filtered_catalog = Catalog()
    for segment in catalog:
        if segment not in excluded_segments:
            filtered_catalog.segments[segment.source, segment.backbone].append(segment)
    return filtered_catalog


def find_missing_features(
    store: FeatureStore, catalog: Catalog, plan: ExtractionPlan, recomputable: Collection[str] = ()
) -> dict[str, str]:
    """Verify the checksums of the features of `plan`, and return a reason for each incomplete clip.

    Corrupt segments are excluded from `catalog` and recorded in `plan`. Only those whose content key is in
    `recomputable` are scheduled to be dropped.
    """
    segments = []
    for source in set(plan.sources.values()):
        for key in {key for key, _ in plan.backbones}:
            segments += catalog.segments.get((source, key), ())
    corrupt_segments = store.find_corrupt_segments(segments)
    catalog.exclude(corrupt_segments)
    plan.invalid_segments += corrupt_segments
    if recomputable:
        plan.changes.segments_to_drop += [segment for segment in corrupt_segments if segment.source in recomputable]
        # A corrupt index is kept until its origin rewrites it, since it stops `gc` from removing its features.
        plan.changes.manifests_to_drop += catalog.damaged_manifests

    corrupt_sources = {segment.source for segment in corrupt_segments}
    reasons = {}
    for clip, source in plan.sources.items():
        chains = [catalog.get_chain(source, key) for key, _ in plan.backbones]
        if all(map(is_complete, chains)):
            continue
        missing_labels = [label for (_, label), chain in zip(plan.backbones, chains) if not chain]
        if source in corrupt_sources:
            reasons[clip] = "its stored features are corrupt"
        elif missing_labels:
            reasons[clip] = f"no features of {' or '.join(missing_labels)}"
        else:
            reasons[clip] = "its extraction was interrupted"
    return reasons
