from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from phmr.core.errors import WorkError
from phmr.core.filesystem import create_staging_path, replace_atomically
from phmr.features.exchange import importing
from phmr.stages.upkeep import find_unused
from phmr.stages.workspace import Workspace
from phmr.store.backend import Backend
from phmr.store.checksums import write_checksummed_directory
from phmr.store.features import create_next_piece
from phmr.store.index import lease_sources
from phmr.store.orphans import record_output_directory
from phmr.store.recipe import Part
from phmr.store.text_cache import get_or_compute, open_text_store

from kill_jobs import kill_inside_context

KEY = "ab" * 16


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workspace.open(tmp_path / "workspace")


def make_piece(source, values):
    part = Part(key="net", label="a net", width=values.shape[1])
    return create_next_piece((), values, source=source, part=part, clip=source, precision="", duration=1)


@contextmanager
def simulate_running_job(workspace, out):
    """Hold every kind of lease, lock and staging directory that a running job can have."""
    root = workspace.root
    store = workspace.open_store()
    record_output_directory(workspace.results, out)
    with ExitStack() as stack:
        stack.enter_context(lease_sources(store.backend, {"source"}))
        stack.enter_context(workspace.results.lock(KEY))
        with write_checksummed_directory(workspace.results.get_checkpoint_directory(KEY) / "epoch-00001") as directory:
            (directory / "state.safetensors").write_bytes(bytes(1000))
        for directory in (root / "results/train/key", root / "models/key", root / "reports/key"):
            stack.enter_context(write_checksummed_directory(directory))
        for file in (root / "store/index/one.json", root / "store/text/manifests/one.json", out):
            stack.enter_context(replace_atomically(file)).touch()
        stack.enter_context(create_staging_path(root.parent / "dataset"))
        stack.enter_context(store.backend.track_write(f"packs/{2**63:x}-{KEY[:12]}"))
        (root / f"store/packs/{2**63:x}-{KEY[:12]}").mkdir()
        yield


def test_gc_lists_and_removes_the_files_of_a_killed_job(phmr, workspace, tmp_path):
    kill_inside_context(simulate_running_job, workspace, tmp_path / "far/away/out.h5")
    (tmp_path / ".draft-of-my-novel").write_text("Once")
    orphans = {*tmp_path.rglob(".draft-*"), *tmp_path.glob("*/checkpoints/*"), *tmp_path.glob("*/store/leases/*")}
    orphans = orphans - {tmp_path / ".draft-of-my-novel"} | {*tmp_path.glob("*/store/packs/*")}
    assert len(orphans) == 11
    assert set(phmr("features", "gc", "--yes").json["unused"]) == set(map(str, orphans))
    assert not any(path.exists() for path in orphans)
    assert (tmp_path / ".draft-of-my-novel").exists()


def test_gc_retains_the_files_of_a_running_job(workspace, tmp_path):
    with simulate_running_job(workspace, tmp_path / "far/away/out.h5"):
        assert find_unused(workspace).names == []


def test_gc_retains_a_checkpoint_that_is_locked_after_listing(workspace):
    workspace.results.get_checkpoint_directory(KEY).mkdir(parents=True)
    unused = find_unused(workspace)
    assert len(unused.names) == 1
    with workspace.results.lock(KEY):
        unused.remove()
    assert workspace.results.get_checkpoint_directory(KEY).exists()


def test_gc_retains_a_pack_before_its_manifest_is_written(workspace, monkeypatch):
    put = Backend.put

    def collect_garbage_first(*arguments):
        find_unused(workspace).remove()
        put(*arguments)

    monkeypatch.setattr(Backend, "put", collect_garbage_first)
    store = workspace.open_store()
    store.commit([make_piece("a", np.ones((2, 4)))])
    assert len(list(store.load_catalog())) == 1
    assert store.find_corrupt_segments(store.load_catalog()) == []


def test_gc_retains_an_import_before_its_index_is_written(phmr, workspace, tmp_path, monkeypatch):
    write_index = importing.write_index

    def collect_garbage_first(*arguments):
        find_unused(workspace).remove()
        write_index(*arguments)

    monkeypatch.setattr(importing, "write_index", collect_garbage_first)
    np.savez(tmp_path / "ep1.npz", features=np.ones((3, 2048)))
    phmr("features", "import", tmp_path / "ep1.npz", "--recipe=hero-2d")
    assert [(row["clip"], row["rows"]) for row in phmr("features", "list").json["features"]] == [("ep1", 3)]


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e6])
def test_nonfinite_text_feature_is_rejected_and_valid_ones_are_stored(workspace, value):
    store = open_text_store(workspace.open_store())
    with pytest.raises(WorkError, match="a net gave NaN"):
        get_or_compute(
            store, ("net", "a net"), ["a", "b"], lambda indices: iter([np.ones((1, 4)), np.full((1, 4), value)])
        )
    assert [segment.source for segment in store.load_catalog()] == ["a"]


def test_cached_nan_text_feature_is_recomputed(workspace):
    store = open_text_store(workspace.open_store())
    store.commit([make_piece("a", np.ones((1, 4))), make_piece("b", np.full((1, 4), np.nan))])
    for compute in (lambda indices: (np.full((1, 4), 2) for _ in indices), None):
        assert [rows[0, 0] for rows in get_or_compute(store, ("net", "a net"), ["a", "b"], compute)] == [1, 2]
