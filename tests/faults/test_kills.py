"""Crash consistency: jobs receive SIGKILL at random times, and are then rerun."""

import multiprocessing
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from joblib import cpu_count

from phmr.stages.upkeep import find_unused, verify

import kill_jobs

# Preloading keeps import time out of the jobs.
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    [
        *(f"phmr.experiments.{name}" for name in ("reasoning", "personality")),
        *("phmr.stages.upkeep", "phmr.features.video.extractor", "timm", "zarr", "h5py", "torch._dynamo"),
    ]
)
# Each job, and the setup job that prepares its workspace.
SETUP_BY_JOB = {
    kill_jobs.run_extraction: None,
    kill_jobs.run_training: kill_jobs.run_extraction,
    kill_jobs.run_import: kill_jobs.write_import_file,
    kill_jobs.run_export: kill_jobs.run_extraction,
    kill_jobs.run_promotions: None,
}


def run_in_subprocess(job, root, show, timeout=None):
    """Return the result of `job` and its duration in seconds, or None if it was killed after `timeout` seconds."""
    parent_connection, child_connection = FORKSERVER.Pipe()
    process = FORKSERVER.Process(target=kill_jobs.run_and_send_result, args=(job, root, show, child_connection))
    process.start()
    child_connection.close()
    parent_connection.recv()
    start_time = time.monotonic()
    outcome = None
    if parent_connection.poll(timeout):
        outcome = (parent_connection.recv(), time.monotonic() - start_time)
    process.kill()
    process.join()
    return outcome


def list_orphaned_files(root):
    packs = [pack for pack in root.glob("store/packs/*") if not (root / f"store/manifests/{pack.name}.json").exists()]
    return [*root.rglob(".draft-*"), *root.glob("checkpoints/*"), *root.glob("store/leases/*"), *packs]


@pytest.mark.parametrize("job", SETUP_BY_JOB)
def test_a_rerun_after_sigkill_matches_an_uninterrupted_run(job, small_show, tmp_path, request, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # One job runs per core.
    monkeypatch.chdir(tmp_path)
    initial_root = tmp_path / "initial"
    initial_root.mkdir()
    if SETUP_BY_JOB[job]:
        run_in_subprocess(SETUP_BY_JOB[job], initial_root, small_show)
    expected, duration = run_in_subprocess(job, shutil.copytree(initial_root, tmp_path / "uninterrupted"), small_show)

    def kill_and_rerun(kill_index):
        generator = random.Random(f"{job.__name__} {kill_index}")
        root = tmp_path / f"kill-{kill_index}"
        # Retry until the kill arrives before the job completes.
        while run_in_subprocess(job, shutil.copytree(initial_root, root), small_show, generator.uniform(0, duration)):
            shutil.rmtree(root)
        workspace = kill_jobs.open_workspace(root)
        assert verify(workspace) == []
        assert workspace.registry.get_newest_champion() in (None, "a", "b")
        assert not (root / "out/features.h5").exists() or kill_jobs.read_exported_features(root) == expected
        # Half of the reruns start from a copy made before garbage collection, so they resume.
        rerun_root = shutil.copytree(root, tmp_path / f"copy-{kill_index}") if generator.random() < 0.5 else root
        find_unused(workspace).remove()
        assert list_orphaned_files(root) == []
        assert run_in_subprocess(job, rerun_root, small_show)[0] == expected
        for directory in {root, rerun_root}:
            shutil.rmtree(directory)

    # Kills are assigned to the jobs round-robin, so that they total `--kills`.
    kill_indices = range(list(SETUP_BY_JOB).index(job), request.config.getoption("--kills"), len(SETUP_BY_JOB))
    pool = ThreadPoolExecutor(cpu_count())
    try:
        list(pool.map(kill_and_rerun, kill_indices))
    finally:
        pool.shutdown(cancel_futures=True)
