"""A workspace or a store in a directory that also holds the user's files."""

import numpy as np
import pytest

from phmr.core.errors import InputError
from phmr.features.exchange.importing import import_features, parse_recipe
from phmr.features.plan import ExtractionPlan, find_missing_features
from phmr.features.planning import apply_plan
from phmr.stages.upkeep import export, find_unused, verify
from phmr.stages.workspace import Workspace
from phmr.store.checksums import is_valid_directory
from phmr.store.features import FeatureStore, create_next_piece
from phmr.store.index import Entry, Index, write_index
from phmr.store.recipe import Part
from phmr.store.results import Ref, ResultStore
from phmr.store.text_cache import get_or_compute, open_text_store

from fixtures import flip_bit

MD5 = "0123456789abcdef" * 2
USER_FILES = f"""
    checkpoints/run1/epoch-00003/model.pt checkpoints/last.ckpt checkpoints/{MD5}/epoch-00001/model.pt
    models/bert/config.json models/.draft-ideas/a.txt reports/q3/report.html results/exp/one/score.txt
    outputs/2024-01-01/log.txt outputs/notes.txt outputs/{MD5} runs/.draft-1 .draft-of-my-novel format.json
    packs/2024-01/a.png packs/sounds/a.wav manifests/app.json manifests/k8s/app.yaml index/docs.json index/{MD5}.json
    leases/flat.pdf leases/{MD5}.json text/manifests/train.json
""".split()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workspace.open(tmp_path, overrides=[f"store={tmp_path}"])


def commit_clip(store, source, clip):
    part = Part(key="net", label="a net", width=4)
    store.commit(
        [create_next_piece((), np.ones((2, 4)), source=source, part=part, clip=clip, precision="", duration=1)]
    )


def import_clip(workspace, clip):
    directory = workspace.root / "features"
    directory.mkdir(exist_ok=True)
    for path in directory.iterdir():
        path.unlink()
    np.savez(directory / f"{clip}.npz", features=np.full((3, 2048), len(clip)))
    return import_features(workspace.open_store(), directory, parse_recipe("hero-2d"))


def get_stored_clips(workspace):
    return {segment.clip for segment in workspace.open_store().load_catalog()}


def test_maintenance_ignores_the_users_files(workspace, tmp_path):
    for name in USER_FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"mine": 1}')
    import_clip(workspace, "ep1")
    store = workspace.open_store()
    get_or_compute(open_text_store(store), ("net", "a net"), ["a"], lambda _: iter([np.ones((1, 4))]))
    plan = ExtractionPlan()
    find_missing_features(store, store.load_catalog(), plan, recomputable={"any"})
    apply_plan(workspace, plan)
    unused = find_unused(workspace)
    unused.remove()
    assert unused.names == []
    assert [error for error in verify(workspace) if MD5 not in error] == []
    assert [name for name in USER_FILES if (tmp_path / name).read_text() != '{"mine": 1}'] == []


@pytest.mark.parametrize("file_name", ["report.html", "notes.txt", None])
def test_a_replaced_directory_is_backed_up_if_the_user_changed_it(tmp_path, file_name):
    results = ResultStore(tmp_path, forced=frozenset({"report"}))
    directory = tmp_path / "reports" / MD5[:12]

    def write_report():
        results.ensure(Ref(stage="report", key=MD5), lambda path: (path / "report.html").write_text("a"), directory)

    write_report()
    if file_name:
        (directory / file_name).write_text("mine")
    write_report()
    assert is_valid_directory(directory)
    assert results.find_corrupt_results() == {}
    if file_name:
        assert [path.read_text() for path in tmp_path.glob(f"reports/backups/*/{file_name}")] == ["mine"]
    else:
        assert list(directory.parent.iterdir()) == [directory]


def test_gc_retains_the_last_copy_of_features_unless_orphans_are_included(workspace, tmp_path):
    store = workspace.open_store()
    import_clip(workspace, "first")
    import_clip(workspace, "second")  # From the same path, so the index no longer lists the first.
    for source, clip in (("gone", "ep1"), ("replaced", "ep2"), ("current", "ep2")):
        commit_clip(store, source, clip)
    write_index(store.backend, Index("show", "dataset", {"ep2": Entry("current")}))
    assert find_unused(workspace).names == ["ep2 (a net)"]
    find_unused(workspace, [tmp_path / "features"]).remove()
    assert get_stored_clips(workspace) == {"first", "ep1", "ep2"}
    find_unused(workspace, include_orphans=True).remove()
    assert get_stored_clips(workspace) == {"ep2"}


def test_a_corrupt_index_protects_its_features_after_another_datasets_run(workspace, tmp_path):
    index = import_clip(workspace, "ep1")
    flip_bit(tmp_path / index.document)
    store = workspace.open_store()
    plan = ExtractionPlan()
    find_missing_features(store, store.load_catalog(), plan, recomputable={"any"})
    apply_plan(workspace, plan)
    find_unused(workspace, include_orphans=True).remove()
    assert get_stored_clips(workspace) == {"ep1"}


def test_an_export_doesnt_overwrite_an_imported_file(workspace, tmp_path):
    import_clip(workspace, "ep1")
    with pytest.raises(InputError, match="inputs"):
        export(workspace, "hdf5", tmp_path / "features/ep1.npz", overwrite=True)


@pytest.mark.parametrize("scheme", ["file", "local"])
def test_a_store_at_a_file_url_is_a_local_store(tmp_path, scheme):
    commit_clip(FeatureStore(f"{scheme}://{tmp_path}/new/store"), "source", "ep1")
    assert [segment.clip for segment in FeatureStore(f"{tmp_path}/new/store").load_catalog()] == ["ep1"]
