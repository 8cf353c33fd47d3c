"""Listing, verification and garbage collection of the feature store."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from phmr.store.features import Catalog, Chain, FeatureStore, Segment, count_rows, is_complete
from phmr.store.index import IMPORTED, Index, list_leased_sources, read_indexes


@dataclass(frozen=True)
class FeatureListing:
    """One row of `features list`: a clip's features from one backbone."""

    clip: str
    backbone: str
    rows: int
    width: int
    step: float
    duration: float | None
    precision: str
    complete: bool
    in_use: bool
    source: str


def list_features(store: FeatureStore) -> list[FeatureListing]:
    """List the features in `store`, sorted by clip and backbone."""
    catalog = store.load_catalog()
    names_by_source = defaultdict[str, set[str]](set)
    for index in read_indexes(store.backend):
        for name, entry in index.clips.items():
            names_by_source[entry.source].add(name)
    listings = []
    for source, backbone in catalog.segments:
        chain = catalog.get_chain(source, backbone)
        if not chain:
            continue
        last_segment = chain[-1]
        for name in names_by_source.get(source) or [last_segment.clip]:
            listing = FeatureListing(
                clip=name,
                backbone=last_segment.label,
                rows=count_rows(chain),
                width=last_segment.width,
                step=last_segment.step,
                duration=last_segment.duration,
                precision=last_segment.precision,
                complete=is_complete(chain),
                in_use=source in names_by_source,
                source=source,
            )
            listings.append(listing)
    return sorted(listings, key=lambda listing: (listing.clip, listing.backbone))


def verify_features(store: FeatureStore) -> list[str]:
    """Return an error message for each corrupt manifest, index and segment in `store`."""
    catalog = store.load_catalog()
    _, index_errors = store.backend.read_documents("index")
    errors = [*catalog.damaged_manifests.values(), *index_errors.values()]
    for segment in store.find_corrupt_segments(catalog):
        location = f"{store.backend.url}/packs/{segment.array}"
        errors.append(f"{segment.clip} ({segment.label}) is corrupt or missing in {location}")
    return errors


@dataclass(frozen=True)
class Garbage:
    """The data that `features gc` would remove from a store.

    `segments` are in no index, or duplicate a chain. `documents` are the indexes to delete. `retained_clips` have
    complete features that no index lists, and that are not removed. `is_blocked` means that a corrupt index or
    manifest hides what is in use.
    """

    segments: list[Segment]
    documents: list[str]
    retained_clips: tuple[str, ...] = ()
    is_blocked: bool = False

    @property
    def size(self) -> int:
        """The total size of `segments` in bytes."""
        return sum(segment.size for segment in self.segments)


def _is_last_copy(chain: Chain, catalog: Catalog, indexes: list[Index]) -> bool:
    """Return whether `chain` is complete, and not superseded by features of a new video under the same clip name."""
    if not is_complete(chain):
        return False
    segment = chain[-1]
    if segment.precision == IMPORTED:
        return True
    sources = (index.clips[segment.clip].source for index in indexes if segment.clip in index.clips)
    return not any(is_complete(catalog.get_chain(source, segment.backbone)) for source in sources)


def find_garbage(store: FeatureStore, forget: Collection[str] = (), include_orphans: bool = False) -> Garbage:
    """Find a store's garbage. `forget` names origins whose clips are to be removed.

    An orphan is a complete clip that no index lists. Its video or imported file may be gone, so it is garbage only if
    it is superseded, or with `include_orphans`.
    """
    # A job takes its lease, commits, writes its index and releases the lease. This read order misses no feature in use.
    catalog = store.load_catalog()
    leased_sources = list_leased_sources(store.backend)
    indexes = read_indexes(store.backend)
    _, index_errors = store.backend.read_documents("index")
    if catalog.damaged_manifests or index_errors:
        return Garbage([], [], is_blocked=True)
    remaining_indexes = [index for index in indexes if index.origin not in forget]
    forgotten_indexes = [index for index in indexes if index.origin in forget]
    indexed_sources = _collect_sources(remaining_indexes)
    forgotten_sources = _collect_sources(forgotten_indexes)
    leased_packs = {segment.pack for segment in catalog if _is_leased(segment, leased_sources)}
    retained_clips = set()
    unused_segments = []
    for (source, backbone), segments in catalog.segments.items():
        chain = catalog.get_chain(source, backbone)
        if source in indexed_sources:
            retained_segments = chain if is_complete(chain) else segments
        elif include_orphans or source in forgotten_sources or not _is_last_copy(chain, catalog, remaining_indexes):
            retained_segments = ()
        else:
            retained_segments = chain
            retained_clips.add(chain[-1].clip)
        for segment in segments:
            if segment not in retained_segments and segment.pack not in leased_packs:
                unused_segments.append(segment)
    documents = [index.document for index in forgotten_indexes]
    return Garbage(unused_segments, documents, tuple(sorted(retained_clips)))


def _collect_sources(indexes: list[Index]) -> set[str]:
    return {entry.source for index in indexes for entry in index.clips.values()}


def _is_leased(segment: Segment, leased_sources: set[str]) -> bool:
    return segment.source in leased_sources or (segment.precision == IMPORTED and IMPORTED in leased_sources)


def remove_garbage(store: FeatureStore, confirmed: Garbage, forget: Collection[str] = ()) -> Garbage:
    """Remove and return the part of `confirmed` that is still garbage. Other segments in its packs are repacked."""
    with store.backend.lock("gc"):
        current = find_garbage(store, forget, include_orphans=True)
        documents = [name for name in confirmed.documents if name in current.documents]
        for name in documents:
            store.backend.remove(name)
        unused_segments = set(confirmed.segments) & set(current.segments)
        affected_packs = {segment.pack for segment in unused_segments}
        live_segments = [
            segment
            for segment in store.load_catalog()
            if segment.pack in affected_packs and segment not in unused_segments
        ]
        mixed_packs = {segment.pack for segment in live_segments}
        # Fully unused packs are deleted first, since repacking may need their disk space.
        store.drop([segment for segment in unused_segments if segment.pack not in mixed_packs])
        store.commit((segment, values) for segment, values in store.read(live_segments) if values is not None)
        store.drop([segment for segment in (*unused_segments, *live_segments) if segment.pack in mixed_packs])
    return Garbage(list(unused_segments), documents)
