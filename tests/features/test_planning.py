"""Which stored features a dataset uses, which clips are extracted, and that only `apply_plan` writes."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from phmr.core.errors import InputError, WorkError
from phmr.features.exchange.importing import import_features, parse_recipe
from phmr.features.extraction import extract_batch, extract_in_process
from phmr.features.plan import StoreChanges
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import resolve_video_source
from phmr.features.video.extractor import VideoExtractor
from phmr.stages.demo import make_show
from phmr.stages.workspace import Workspace
from phmr.store.backend import Backend
from phmr.store.feature_sets import iter_clip_features
from phmr.store.index import read_indexes, update_index

from fixtures import flip_bit, read_rows, write_rows


def open_workspace(tmp_path, *overrides):
    return Workspace.open(tmp_path / "workspace", "demo", overrides=["video.backbone_3d=none", *overrides])


def plan_paths(workspace, *paths, **options):
    return plan_extraction(workspace, resolve_video_source(paths), **options)


def run_extraction(workspace, *paths):
    return extract_in_process(workspace, [apply_plan(workspace, plan_paths(workspace, *paths))])


def collect_features(workspace, show, *, dry_run=False, cached_only=False):
    plan = plan_paths(workspace, show, cached_only=cached_only)
    if not dry_run:
        plan = apply_plan(workspace, plan)
    return plan.collect_features(workspace.open_store().load_catalog())


def count_clips(workspace, show, **options):
    """Count the clips of `show` that have features."""
    features = collect_features(workspace, show, **options)
    return len(features.clips) if features else 0


def remove_samples(workspace):
    backend = workspace.open_store().backend
    for index in read_indexes(backend):
        update_index(backend, index.document, texts=None)


def read_files(workspace):
    """Read every file of `workspace`, which includes its store."""
    return {path: path.read_bytes() for path in workspace.root.rglob("*") if path.is_file()}


def plan_and_apply(workspace, path):
    """Assert that planning `path` writes nothing and that applying does. Return the plan before and after."""
    files_before = read_files(workspace)
    plan = plan_paths(workspace, path)
    assert read_files(workspace) == files_before
    applied_plan = apply_plan(workspace, plan)
    assert read_files(workspace) != files_before
    assert applied_plan.changes == StoreChanges()
    return plan, applied_plan


@pytest.fixture
def workspace(trained, show, tmp_path):
    """A workspace that has the features of `show`."""
    assert run_extraction(open_workspace(tmp_path), show).counts.cached == 8
    return open_workspace(tmp_path)


@pytest.fixture
def other_show(tmp_path):
    """A text-only dataset with the same clip names as `show`."""
    make_show(tmp_path / "other", episodes=8, video=False, seed=1)
    return tmp_path / "other"


@pytest.fixture
def features_file(tmp_path):
    """A file with `hero-2d` features of the clip `ep00`."""
    np.savez(tmp_path / "ep00.npz", features=np.ones((6, 2048)))
    return tmp_path / "ep00.npz"


@pytest.fixture
def corrupt_workspace(small_show, tmp_path):
    """A workspace with corrupt features of the video `ep00`, and a corrupt manifest for `ep01`."""
    workspace = open_workspace(tmp_path)
    for clip in ("ep00", "ep01"):
        run_extraction(workspace, small_show / f"videos/{clip}.mp4")
    segments = {segment.clip: segment for segment in workspace.open_store().load_catalog()}
    flip_bit(workspace.root / f"store/packs/{segments['ep00'].array}/c/0/0")
    flip_bit(workspace.root / f"store/manifests/{segments['ep01'].pack}.json")
    return workspace


def test_the_index_is_written_only_by_apply_plan(small_show, tmp_path):
    workspace = open_workspace(tmp_path)
    plan_and_apply(workspace, small_show)
    [index] = read_indexes(workspace.open_store().backend)
    assert len(index.clips) == 8

    files_before = read_files(workspace)
    apply_plan(workspace, plan_paths(workspace, small_show))
    assert read_files(workspace) == files_before


def test_a_weights_file_is_indexed_only_by_apply_plan(small_show, tmp_path):
    (tmp_path / "weights.pt").write_bytes(b"weights")
    workspace = open_workspace(tmp_path, f"video.weights_2d={tmp_path / 'weights.pt'}")
    plan_and_apply(workspace, small_show)
    assert {index.kind for index in read_indexes(workspace.open_store().backend)} == {"dataset", "weights"}


def test_an_import_is_bound_to_a_dataset_only_by_apply_plan(text_show, features_file, tmp_path):
    workspace = open_workspace(tmp_path)
    import_features(workspace.open_store(), features_file, parse_recipe("hero-2d"))
    plan_and_apply(workspace, text_show)
    assert read_indexes(workspace.open_store().backend)[0].texts


def test_a_declared_file_is_imported_only_by_apply_plan(text_show, features_file, tmp_path):
    settings_path = text_show / "dataset.toml"
    settings = settings_path.read_text() if settings_path.exists() else ""
    settings_path.write_text(f'features = "{features_file}"\nfeature_recipe = "hero-2d"\n{settings}')
    plan, applied_plan = plan_and_apply(open_workspace(tmp_path), text_show)
    assert (len(plan.pending), plan.cached_count, plan.imported_now) == (8, 0, False)
    assert (applied_plan.pending, applied_plan.cached_count, applied_plan.imported_now) == ([], 1, True)


def test_corrupt_data_is_ignored_by_the_plan_and_dropped_only_by_apply_plan(corrupt_workspace, small_show):
    video = small_show / "videos/ep00.mp4"
    store = corrupt_workspace.open_store()
    catalog = store.load_catalog()
    files_before = read_files(corrupt_workspace)
    with pytest.raises(WorkError, match="ep00: its stored features are corrupt"):
        plan_paths(corrupt_workspace, video, cached_only=True)
    assert read_files(corrupt_workspace) == files_before

    plan, _ = plan_and_apply(corrupt_workspace, video)
    assert plan.collect_features(catalog) is None
    assert (len(list(catalog)), len(catalog.damaged_manifests)) == (1, 1)
    assert (list(store.load_catalog()), store.load_catalog().damaged_manifests) == ([], {})


def test_a_plan_can_be_applied_to_a_read_only_store(corrupt_workspace, small_show, monkeypatch):
    def deny_write(*_):
        raise PermissionError

    monkeypatch.setattr(Backend, "put", deny_write)
    monkeypatch.setattr(Backend, "remove", deny_write)
    plan = apply_plan(corrupt_workspace, plan_paths(corrupt_workspace, small_show))
    assert len(plan.pending) == 8


@pytest.mark.parametrize("options", [{}, {"cached_only": True}, {"dry_run": True}], ids=str)
def test_another_show_gets_no_features_at_any_path(workspace, show, other_show, tmp_path, options):
    assert count_clips(workspace, other_show, **options) == 0
    shutil.rmtree(show / "videos")
    backup = show.rename(tmp_path / "backup")
    assert count_clips(workspace, other_show.rename(show), **options) == 0
    shutil.rmtree(show)
    assert count_clips(workspace, backup.rename(show), **options) == 8


def test_another_show_with_one_video_gets_only_that_videos_features(workspace, show, other_show):
    (other_show / "videos").mkdir()
    shutil.copy(show / "videos/ep01.mp4", other_show / "videos")
    shutil.rmtree(show)
    assert count_clips(workspace, other_show.rename(show)) == 1


@pytest.mark.parametrize("has_sample", [True, False])
def test_a_dataset_keeps_its_features_after_videos_are_deleted_and_tables_edited(workspace, show, has_sample):
    if not has_sample:
        remove_samples(workspace)
    shutil.rmtree(show / "videos")
    write_rows(show / "dialogue.jsonl", [row | {"text": "New words."} for row in read_rows(show / "dialogue.jsonl")])
    write_rows(show / "questions.jsonl", read_rows(show / "questions.jsonl")[::3])
    assert count_clips(workspace, show) == 8


def test_without_a_sample_newer_tables_get_features_only_with_cached_only(workspace, show, other_show):
    remove_samples(workspace)
    shutil.rmtree(show)
    shutil.copytree(other_show, show)
    assert "--cached-only" in plan_paths(workspace, show).notes[0]
    assert count_clips(workspace, show) == 0
    assert count_clips(workspace, show, cached_only=True) == 8


def test_without_a_sample_the_last_runs_snapshot_distinguishes_shows(phmr, other_show, workspace, show):
    phmr("run", show)
    remove_samples(workspace)
    shutil.rmtree(show)
    plan_and_apply(workspace, other_show.rename(show))
    assert count_clips(workspace, show) == 0
    shutil.rmtree(workspace.root / "runs")
    assert "another show's tables" in plan_paths(workspace, show).notes[0]


def test_standalone_videos_require_cached_only_and_bind_to_one_show(small_show, text_show, other_show, tmp_path):
    workspace = open_workspace(tmp_path)
    run_extraction(workspace, small_show / "videos/ep00.mp4")
    assert count_clips(workspace, other_show) == 0
    assert count_clips(workspace, text_show, cached_only=True) == 1
    assert count_clips(workspace, other_show, cached_only=True) == 0


def test_an_import_is_bound_to_one_show_until_it_is_imported_again(text_show, other_show, features_file, tmp_path):
    workspace = open_workspace(tmp_path)
    for first_show, second_show in ((text_show, other_show), (other_show, text_show)):
        import_features(workspace.open_store(), features_file, parse_recipe("hero-2d"))
        assert count_clips(workspace, first_show) == 1
        assert count_clips(workspace, second_show) == 0


def test_forced_extraction_replaces_features_only_where_it_succeeds(workspace, show, tmp_path, monkeypatch):
    original_run = VideoExtractor.run

    def load_values():
        return dict(iter_clip_features(workspace.open_store(), collect_features(workspace, show)))

    def run_with_constant_output(extractor, jobs):
        for row in original_run(extractor, jobs):
            row.values[:] = np.nan if row.job.path.stem == "ep01" else 7
            yield row

    old_values = load_values()
    forced_workspace = open_workspace(tmp_path, "force=features")
    monkeypatch.setattr(VideoExtractor, "run", run_with_constant_output)
    (show / "videos/ep00.mp4").unlink()
    assert [clip.reason for clip in plan_paths(forced_workspace, show).pending] == ["forced"] * 7
    np.testing.assert_equal(load_values(), old_values)

    assert dict(run_extraction(forced_workspace, show).counts) == {"computed": 6, "cached": 1, "failed": 1}
    expected_values = {clip: np.full_like(values, 7) for clip, values in old_values.items()}
    expected_values |= {clip: old_values[clip] for clip in ("ep00", "ep01")}
    np.testing.assert_equal(load_values(), expected_values)
    with pytest.raises(InputError, match='"force": "features"'):
        plan_paths(forced_workspace, show, cached_only=True)


def test_concurrent_extractions_compute_shared_clips_once(small_show, tmp_path, monkeypatch):
    workspace = open_workspace(tmp_path)
    videos = sorted((small_show / "videos").iterdir())
    plans = [apply_plan(workspace, plan_paths(workspace, *paths)) for paths in (videos[:3], videos[1:4])]
    start_barrier = threading.Barrier(2, timeout=60)
    extractor_lock = threading.Lock()
    original_run = VideoExtractor.run
    extracted_paths = []

    def run_after_barrier(extractor, jobs):
        extracted_paths.extend(job.path for job in jobs)
        start_barrier.wait()
        with extractor_lock:
            yield from original_run(extractor, jobs)

    monkeypatch.setattr(VideoExtractor, "run", run_after_barrier)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda plan: extract_batch(workspace, plan), plans))
    assert sorted(extracted_paths) == videos[:4]
    assert sum(result.computed for result in results) == 4
    catalog = workspace.open_store().load_catalog()
    assert [len(plan.collect_features(catalog).clips) for plan in plans] == [3, 3]
