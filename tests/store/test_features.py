import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

from phmr.core.errors import InputError
from phmr.core.hashing import hash_values
from phmr.features.exchange.importing import import_features, parse_recipe
from phmr.store.features import FeatureStore, create_next_piece, is_complete
from phmr.store.index import Entry, Index, lease_sources, write_index
from phmr.store.maintenance import find_garbage, remove_garbage, verify_features
from phmr.store.recipe import Part, count_windows

from fixtures import flip_bit

PART = Part(key="net", label="a net", width=4)
ROWS = np.arange(24, dtype=np.float16).reshape(6, 4)


def make_piece(source, rows=ROWS, chain=(), duration=8.0):
    return create_next_piece(chain, rows, source=source, part=PART, clip=source, precision="float32", duration=duration)


@pytest.fixture
def store(tmp_path):
    return FeatureStore(str(tmp_path / "store"))


def read_rows(store, source):
    return np.concatenate([rows for _, rows in store.read(store.load_catalog().get_chain(source, "net"))])


def test_hash_values_is_stable_and_ignores_key_order():
    assert (
        hash_values({"b": 1, "a": [2]}, "x")
        == hash_values({"a": [2], "b": 1}, "x")
        == "0601910f4de0d3e2da71e4fe551c9bef"
    )


@pytest.mark.parametrize(("duration", "expected_count"), [(0.04, 1), (1.5, 1), (3.0004, 2), (3.01, 3)])
def test_count_windows_ignores_a_submillisecond_remainder(duration, expected_count):
    assert count_windows(duration) == expected_count


def test_clip_checksum_is_independent_of_commit_boundaries(store):
    store.commit([make_piece("whole"), make_piece("parts", ROWS[:2], duration=None)])
    partial_chain = store.load_catalog().get_chain("parts", "net")
    assert not is_complete(partial_chain)
    store.commit([make_piece("parts", ROWS[2:], partial_chain)])
    catalog = store.load_catalog()
    assert catalog.get_chain("whole", "net")[-1].after == catalog.get_chain("parts", "net")[-1].after
    assert (read_rows(store, "parts") == ROWS).all()


def test_pack_is_readable_with_zarr(store):
    store.commit([make_piece("a")])
    group = zarr.open_group(f"{store.backend.url}/packs/{next(iter(store.load_catalog())).pack}", mode="r")
    assert (group["net"][:] == ROWS).all()
    assert group["net-times"][-2:].tolist() == [[6, 7.5], [7.5, 8]]


def test_flipped_bit_in_any_file_is_detected(store, tmp_path):
    store.commit([make_piece("a")])
    files = [path for path in (tmp_path / "store").rglob("*") if path.is_file() and path.name != "format.json"]
    assert len(files) == 6
    for file in files:
        flip_bit(file)
        assert verify_features(store), file
        flip_bit(file)
        assert not verify_features(store)


def test_pack_without_a_manifest_is_ignored(store, tmp_path):
    store.commit([make_piece("a")])
    shutil.rmtree(tmp_path / "store" / "manifests")
    assert not list(store.load_catalog())


def test_gc_retains_indexed_and_leased_sources(store):
    store.commit([make_piece("known"), make_piece("stray", ROWS + 1)])
    store.commit([make_piece("leased", ROWS + 2)])
    write_index(store.backend, Index("somewhere", "dataset", {"clip": Entry("known")}))
    with lease_sources(store.backend, {"leased"}):
        remove_garbage(store, find_garbage(store, include_orphans=True))
    assert {segment.source for segment in store.load_catalog()} == {"known", "leased"}
    assert (read_rows(store, "known") == ROWS).all()


def test_newer_store_format_is_rejected(tmp_path):
    (tmp_path / "format.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="format version 2"):
        FeatureStore(str(tmp_path))


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        (np.full((2, 2048), np.nan), "NaN"),
        (np.full((2, 2048), 1e6), "too large"),
        (np.zeros((2, 2047)), r"shape \(2, 2047\)"),
        (np.zeros((300, 2048)), "duration"),
    ],
)
def test_invalid_imported_features_are_rejected_with_the_clip_name(store, tmp_path, values, expected_error):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["good"] = np.ones((2, 2048))
        file["odd"] = values
    with pytest.raises(InputError, match=f"odd: .*{expected_error}"):
        import_features(store, tmp_path / "f.h5", parse_recipe("tvqa"))
    assert not store.backend.list_names("index")


def test_resampled_rows_get_their_times_from_the_duration(store, tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["long"] = np.ones((300, 2048))
    import_features(store, tmp_path / "f.h5", parse_recipe("tvqa"), {"long": 150})
    assert next(iter(store.load_catalog())).step == 0.5


def test_an_imported_file_can_neither_run_code_nor_read_other_files(store, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    np.savez(tmp_path / "a.npz", features=np.array([[PicklePayload()] * 2048]))
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["clip"] = np.ones((2, 2048))
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["clip"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "clip")
    for name in ("a.npz", "link.h5"):
        with pytest.raises(InputError):
            import_features(store, tmp_path / name, parse_recipe("hero-2d"))
    assert not (tmp_path / "ran").exists()
