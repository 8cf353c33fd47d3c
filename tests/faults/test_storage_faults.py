"""Corrupt files, full and read-only disks, concurrent runs, and resource limits."""

import errno
import json
import os
import resource
import subprocess
import time

import h5py
import pytest

from phmr.store.backend import Backend
from phmr.store.features import FeatureStore
from phmr.training import trainer

from fixtures import FAST_OPTIONS, PHMR_EXECUTABLE, flip_bit

pytestmark = pytest.mark.usefixtures("figure_stub")


def find_feature_chunk(workspace):
    return next(path for path in workspace.glob("store/packs/*/*/c/0/0") if "-times" not in str(path))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def run_with_resource_limit(arguments, resource_id, limit):
    """Run phmr in a subprocess whose soft and hard limits for `resource_id` are `limit`."""
    return subprocess.run(
        [PHMR_EXECUTABLE, *arguments],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource_id, (limit, limit)),
    )


@pytest.mark.parametrize(
    ("corrupt_workspace", "affected_clip_count"),
    [
        (lambda workspace: flip_bit(find_feature_chunk(workspace), 5), 1),
        (lambda workspace: find_feature_chunk(workspace).unlink(), 8),
        (lambda workspace: truncate_file(next(workspace.glob("store/manifests/*"))), 8),
    ],
    ids=["flipped bit", "missing chunk", "truncated manifest"],
)
def test_corrupt_features_are_reported_and_only_they_are_recomputed(
    phmr, trained, small_show, tmp_path, corrupt_workspace, affected_clip_count
):
    corrupt_workspace(tmp_path / "workspace")
    assert phmr("features", "verify", status=1).json["damaged"]
    assert "ep0" in phmr("run", small_show, "--cached-only", status=1).err
    assert phmr("run", small_show).get_computed_counts() == {"features": affected_clip_count}
    phmr("features", "verify")


@pytest.mark.parametrize(
    ("pattern", "expected_counts"),
    [("results/train/*/weights.*", {"train": 1}), ("models/*/given.*", {"bundle": 1}), ("store/index/*", {})],
)
def test_a_corrupt_result_is_reported_and_recomputed(phmr, trained, small_show, tmp_path, pattern, expected_counts):
    path = next((tmp_path / "workspace").glob(pattern))
    flip_bit(path)
    assert str(path) in phmr("features", "verify", status=1).json["damaged"][0]
    assert phmr("run", small_show).get_computed_counts() == expected_counts
    phmr("features", "verify")


def test_a_truncated_checkpoint_is_reported_and_skipped(phmr, trained, small_show, tmp_path, monkeypatch):
    result_directory = next((tmp_path / "workspace/results/train").iterdir())
    expected_weights = (result_directory / "weights.safetensors").read_bytes()
    (result_directory / "manifest.json").unlink()
    save_checkpoint = trainer.save_checkpoint

    def save_checkpoint_and_fail(*arguments):
        save_checkpoint(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "save_checkpoint", save_checkpoint_and_fail)
        phmr("run", small_show, status=1)
    truncate_file(next((tmp_path / "workspace").glob("checkpoints/*/*/state.safetensors")))
    assert "state.safetensors is corrupt" in phmr("features", "verify", status=1).out
    assert phmr("run", small_show).get_computed_counts() == {"train": 1}
    assert (result_directory / "weights.safetensors").read_bytes() == expected_weights
    phmr("features", "verify")


def test_a_full_disk_gives_no_traceback_and_preserves_committed_features(phmr, small_show, tmp_path):
    phmr("extract", small_show / "videos/ep00.mp4")
    arguments = ["extract", small_show, "--workspace", tmp_path / "workspace", *FAST_OPTIONS]
    process = run_with_resource_limit(arguments, resource.RLIMIT_FSIZE, 6000)
    assert process.returncode == 1, process.stderr
    assert "File too large" in process.stderr
    assert "Traceback" not in process.stderr
    phmr("features", "verify")
    assert phmr("extract", small_show).json["stages"]["features"] == {"computed": 7, "cached": 1, "failed": 0}


def test_a_read_only_store_allows_training_and_rejects_extraction(phmr, trained, show, monkeypatch):
    def raise_read_only_error(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Backend, "_write", raise_read_only_error)
    monkeypatch.setattr(Backend, "remove", raise_read_only_error)
    monkeypatch.setattr(FeatureStore, "_write_pack", raise_read_only_error)
    assert phmr("run", show, "--set=train.epochs=1").get_computed_counts()["train"] == 4
    assert "Read-only" in phmr("extract", show, "--set=video.backbone_2d=test_vit", status=1).err


def test_four_concurrent_runs_share_their_jobs_during_garbage_collection(
    phmr, finished_run, small_show, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Rounding depends on the thread count, which is 1 in `finished_run`.
    command = [PHMR_EXECUTABLE, "run", small_show, "--workspace", tmp_path / "workspace", *FAST_OPTIONS, "--json"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    while any(process.poll() is None for process in processes):
        phmr("features", "gc", "--yes")
        time.sleep(0.3)
    summaries = [json.loads(process.communicate()[0]) for process in processes]
    assert {summary["model"] for summary in summaries} == {finished_run[1].json["model"]}
    assert sum(summary["stages"]["train"]["computed"] for summary in summaries) == 4
    phmr("features", "verify")


def test_a_nan_loss_saves_no_model(phmr, text_show):
    assert "NaN" in phmr("run", text_show, "--set=train.learning_rate=1e30", status=1).err
    assert phmr("models", "list").json["models"] == []


def test_an_oversized_array_is_rejected_within_a_memory_limit(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("huge", (10**8, 2048), "f4", chunks=(1, 2048))
    arguments = ["features", "import", tmp_path / "huge.h5", "--recipe", "hero-2d", "--workspace", tmp_path / "w"]
    process = run_with_resource_limit(arguments, resource.RLIMIT_DATA, 1 << 30)
    assert process.returncode == 2, process.stderr
    assert "huge: has more than the limit" in process.stderr
