"""The Zarr feature store.

A commit writes a *pack*, which is an immutable Zarr group with a unique name, and then a *manifest* that lists the
*segments* (row ranges) in it. A pack without a manifest is never read, so writers may run concurrently or be killed.

A clip's features for one backbone are a *chain* of segments, from row 0 to the segment that has the clip's duration.
Each segment stores the chain's running CRC-32C, which detects corruption per clip and is independent of commit
boundaries.
"""

import functools
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import batched

import google_crc32c
import numpy as np
from pydantic import TypeAdapter

from phmr.store.backend import Backend
from phmr.store.recipe import WINDOW, Part, compute_window_times

PACK_BYTES = 16 << 20
# The `precision` of all-zero rows, such as the audio features of a clip without an audio stream.
BLANK = "blank"
_BYTES_PER_VALUE = 2  # float16
_READER_THREAD_COUNT = 2
_PREFETCH_ARRAY_COUNT = 4 * _READER_THREAD_COUNT


@dataclass(frozen=True, slots=True)
class Segment:
    """A contiguous range of one clip's feature rows from one backbone. The fields are stored in manifests.

    Attributes:
        source: The content hash of the input.
        backbone: The `Part.key` of the backbone, whose display name is `label`.
        clip: The clip's name when it was written, for messages.
        first: The index in the clip of the first of the `rows` rows, each with `width` values.
        before: The chain's running CRC-32C before this segment. `after` includes this segment.
        step: The seconds per row. Rows with irregular timing have their (start, end) in `times`.
        duration: The clip's duration in seconds if this is its last segment, else None.
        precision: The dtype in which the rows were computed, or a marker such as `BLANK`.
        array: The Zarr array, as `<pack>/<backbone>`, in which the rows start at row `offset`.
        sidecar: The CRC-32C of the array's Zarr metadata and row times.
        decoder: The latest version of the video decoder that is verified to reproduce these rows.
    """

    source: str
    backbone: str
    label: str
    clip: str
    first: int
    rows: int
    width: int
    before: int
    after: int
    step: float
    duration: float | None
    precision: str
    array: str = ""
    offset: int = 0
    sidecar: int = 0
    decoder: int = field(default=0, compare=False)
    times: tuple[tuple[float, float], ...] = field(default=(), compare=False)

    @property
    def pack(self) -> str:
        """The name of the pack that contains the segment."""
        return self.array.partition("/")[0]

    @property
    def size(self) -> int:
        """The size of the values in bytes."""
        return self.rows * self.width * _BYTES_PER_VALUE


Chain = tuple[Segment, ...]
# A segment and its float16 values of shape (rows, width).
Piece = tuple[Segment, np.ndarray]
_MANIFEST_ADAPTER = TypeAdapter(list[Segment])


def is_complete(chain: Chain) -> bool:
    """Return whether `chain` reaches the end of its clip."""
    return bool(chain) and chain[-1].duration is not None


def count_rows(chain: Chain) -> int:
    """Count the rows in `chain`."""
    return chain[-1].first + chain[-1].rows if chain else 0


def is_finite(values: np.ndarray) -> bool:
    """Return whether all float16 `values` are finite. Testing the exponent bits is much faster than `np.isfinite`."""
    return not (values.view(np.uint16) & 0x7C00 == 0x7C00).any()


def create_next_piece(
    chain: Chain,
    values: np.ndarray,
    *,
    source: str,
    part: Part,
    clip: str,
    precision: str,
    duration: float | None,
    step: float = WINDOW,
) -> Piece:
    """Create the piece that appends `values` to `chain`. `duration` is None, except for the clip's last piece."""
    values = np.ascontiguousarray(values, dtype="<f2")
    previous_crc = chain[-1].after if chain else 0
    segment = Segment(
        source=source,
        backbone=part.key,
        label=part.label,
        clip=clip,
        first=count_rows(chain),
        rows=len(values),
        width=part.width,
        before=previous_crc,
        after=google_crc32c.extend(previous_crc, values),
        step=step,
        duration=duration,
        precision=precision,
    )
    return segment, values


@dataclass
class Catalog:
    """A snapshot of a store's manifests.

    `segments` is keyed by (source, backbone). `damaged_manifests` maps each corrupt manifest's name to its error.
    """

    segments: dict[tuple[str, str], list[Segment]] = field(default_factory=lambda: defaultdict(list))
    damaged_manifests: dict[str, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Segment]:
        return (segment for segments in self.segments.values() for segment in segments)

    def get_chain(self, source: str, backbone: str) -> Chain:
        """Return the oldest complete chain for `source` and `backbone`, or else the longest incomplete one."""
        # Keyed by (row count, running CRC), which the next segment's (`first`, `before`) must match.
        chains_by_end: dict[tuple[int, int], Chain] = {(0, 0): ()}
        for segment in sorted(self.segments.get((source, backbone), ()), key=lambda segment: segment.first):
            prefix = chains_by_end.get((segment.first, segment.before))
            if prefix is None:
                continue
            if segment.duration is not None:
                return (*prefix, segment)
            chains_by_end.setdefault((segment.first + segment.rows, segment.after), (*prefix, segment))
        return max(chains_by_end.values(), key=count_rows)

    def exclude(self, segments: Iterable[Segment]) -> None:
        """Remove `segments` from this catalog, without modifying the store."""
        for segment in segments:
            self.segments[segment.source, segment.backbone].remove(segment)


class FeatureStore:
    """The packs and manifests at the local path or fsspec URL `url`."""

    def __init__(self, url: str) -> None:
        self.backend = Backend(url)

    def load_catalog(self) -> Catalog:
        """Read all manifests into a `Catalog`."""
        manifests, errors = self.backend.read_documents("manifests")
        catalog = Catalog(damaged_manifests=errors)
        for body in manifests.values():
            for segment in _MANIFEST_ADAPTER.validate_json(body):
                catalog.segments[segment.source, segment.backbone].append(segment)
        return catalog

    def commit(self, pieces: Iterable[Piece]) -> None:
        """Write `pieces` in packs of about `PACK_BYTES`. Each pack is committed atomically."""
        batch = []
        batch_bytes = 0
        for segment, values in pieces:
            batch.append((segment, values))
            batch_bytes += segment.size
            if batch_bytes >= PACK_BYTES:
                self._write_pack(batch)
                batch = []
                batch_bytes = 0
        if batch:
            self._write_pack(batch)

    def _write_pack(self, pieces: Sequence[Piece]) -> None:
        pack = f"{time.time_ns():x}-{uuid.uuid4().hex[:12]}"
        with self.backend.track_write(f"packs/{pack}"):
            try:
                self._write_manifest(pack, self._write_arrays(pack, pieces))
            except OSError:
                self._remove_pack(pack)
                raise

    def _write_manifest(self, pack: str, segments: list[Segment]) -> None:
        self.backend.put(_get_manifest_name(pack), _MANIFEST_ADAPTER.dump_json(segments))

    def _write_arrays(self, pack: str, pieces: Sequence[Piece]) -> list[Segment]:
        """Write a values array and a times array per backbone, and return the segments with their locations set."""
        import zarr

        pieces_by_backbone = defaultdict[str, list[Piece]](list)
        for segment, values in pieces:
            pieces_by_backbone[segment.backbone].append((segment, values))
        written_segments = []
        group = zarr.create_group(f"{self.backend.url}/packs/{pack}")
        for backbone, backbone_pieces in pieces_by_backbone.items():
            rows = np.concatenate([values for _, values in backbone_pieces])
            times = np.concatenate([_get_segment_times(segment) for segment, _ in backbone_pieces])
            for name, data in ((backbone, rows), (f"{backbone}-times", times)):
                layout = {"chunks": data.shape, "compressors": None, "config": {"write_empty_chunks": True}}
                group.create_array(name, shape=data.shape, dtype=data.dtype, fill_value=np.nan, **layout)[:] = data
            array_path = f"{pack}/{backbone}"
            sidecar_checksum = self._compute_sidecar_checksum(array_path)
            offset = 0
            for segment, _ in backbone_pieces:
                written_segments.append(replace(segment, array=array_path, offset=offset, sidecar=sidecar_checksum))
                offset += segment.rows
        self.backend.sync(f"packs/{pack}")
        return written_segments

    def _remove_pack(self, pack: str) -> None:
        self.backend.remove(_get_manifest_name(pack))
        self.backend.remove(f"packs/{pack}")

    def read(self, segments: Iterable[Segment]) -> Iterator[tuple[Segment, np.ndarray | None]]:
        """Yield each of `segments` with its values, or with None if they are corrupt, in pack order."""
        segments_by_array = defaultdict[str, list[Segment]](list)
        for segment in segments:
            segments_by_array[segment.array].append(segment)
        with ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
            for batch in batched(sorted(segments_by_array.items()), _PREFETCH_ARRAY_COUNT, strict=False):
                for pieces in pool.map(lambda item: self._read_array(*item), batch):
                    yield from pieces

    def _read_array(self, array_path: str, segments: list[Segment]) -> list[tuple[Segment, np.ndarray | None]]:
        # An array is one uncompressed chunk, so the file's bytes are the rows. Zarr's reader takes twice as long.
        try:
            chunk = memoryview(self.backend.fs.cat_file(self.backend.get_path(f"packs/{array_path}/c/0/0")))
        except FileNotFoundError:
            chunk = memoryview(b"")
        pieces = []
        for segment in segments:
            start = segment.offset * segment.width * _BYTES_PER_VALUE
            data = np.frombuffer(chunk[start : start + segment.size], np.uint8)
            is_valid = len(data) == segment.size and google_crc32c.extend(segment.before, data) == segment.after
            values = data.view("<f2").reshape(segment.rows, segment.width) if is_valid else None
            pieces.append((segment, values))
        return pieces

    def _compute_sidecar_checksum(self, array_path: str) -> int:
        """Compute the CRC-32C of an array's Zarr metadata and row times, or return -1 if a file is missing."""
        pack = array_path.partition("/")[0]
        names = (
            f"{pack}/zarr.json",
            f"{array_path}/zarr.json",
            f"{array_path}-times/zarr.json",
            f"{array_path}-times/c/0/0",
        )
        try:
            contents = [self.backend.fs.cat_file(self.backend.get_path(f"packs/{name}")) for name in names]
        except FileNotFoundError:
            return -1
        return google_crc32c.value(b"".join(contents))

    def find_corrupt_segments(self, segments: Iterable[Segment]) -> list[Segment]:
        """Return the `segments` whose values, times or Zarr metadata don't match their checksums."""
        get_sidecar_checksum = functools.cache(self._compute_sidecar_checksum)
        return [
            segment
            for segment, values in self.read(segments)
            if values is None or get_sidecar_checksum(segment.array) != segment.sidecar
        ]

    def mark_verified(self, segments: Collection[Segment], decoder: int) -> None:
        """Record in the manifests that version `decoder` of the video decoder reproduces `segments`."""
        verified_segments = set(segments)
        with self.backend.lock("gc"):
            manifests, _ = self.backend.read_documents("manifests")
            for pack in {segment.pack for segment in verified_segments}:
                body = manifests.get(_get_manifest_name(pack))
                if body is None:
                    continue
                updated_segments = [
                    replace(segment, decoder=decoder) if segment in verified_segments else segment
                    for segment in _MANIFEST_ADAPTER.validate_json(body)
                ]
                self._write_manifest(pack, updated_segments)

    def drop(self, segments: Collection[Segment]) -> None:
        """Remove `segments` from their manifests, and delete each pack that becomes empty."""
        dropped_segments = set(segments)
        if not dropped_segments:
            return
        manifests, _ = self.backend.read_documents("manifests")
        for pack in {segment.pack for segment in dropped_segments}:
            pack_segments = _MANIFEST_ADAPTER.validate_json(manifests.get(_get_manifest_name(pack), b"[]"))
            remaining_segments = [segment for segment in pack_segments if segment not in dropped_segments]
            if remaining_segments:
                self._write_manifest(pack, remaining_segments)
            else:
                self._remove_pack(pack)


def _get_manifest_name(pack: str) -> str:
    return f"manifests/{pack}.json"


def _get_segment_times(segment: Segment) -> np.ndarray:
    if segment.times:
        return np.asarray(segment.times)
    return compute_window_times(segment.first, segment.rows, segment.step, segment.duration)
