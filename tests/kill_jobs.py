"""Jobs for tests/faults/test_kills.py. They run without Prefect, so that SIGKILL interrupts phmr's code."""

import hashlib
import os
import signal

import h5py
import numpy as np

from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.experiments.folds import FoldData
from phmr.experiments.jobs import ReasonerJob, TokenizerJob
from phmr.features import extraction
from phmr.features.exchange.importing import import_features, parse_recipe
from phmr.features.extraction import extract_in_process, lease_features
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import VideoSource, resolve_video_source
from phmr.stages import upkeep
from phmr.stages.workspace import Workspace
from phmr.store import features
from phmr.store.feature_sets import iter_clip_features
from phmr.store.registry import Decision
from phmr.store.snapshots import save_snapshot
from phmr.training.settings import View


def open_workspace(root):
    return Workspace.open(root, "demo", overrides=["video.backbone_3d=none", "train.epochs=8"])


def run_extraction(root, show):
    extraction.COMMIT_SECONDS = 0.02
    workspace = open_workspace(root)
    source = resolve_video_source([show])
    plan = apply_plan(workspace, plan_extraction(workspace, source))
    with lease_features(workspace, [plan]):
        return extract_in_process(workspace, [plan]).features


def run_training(root, show):
    workspace = open_workspace(root)
    settings = workspace.settings
    data = save_snapshot(workspace.results, read_valid_dataset(show).dataset).replace(cached=False)
    feature_refs = run_extraction(root, show)
    fold = FoldData(
        data=data, trait_free_key=data.key, split=settings.split, features=feature_refs, vocabulary_size=300
    )
    TokenizerJob(fold=fold).run(workspace)
    job = ReasonerJob(fold=fold, model=settings.model, train=settings.train, view=View(modalities=settings.modalities))
    job.run(workspace)
    return hashlib.sha256(job.get_weights_path(workspace).read_bytes()).hexdigest()


def run_export(root, show):
    """Export 10 times, because a single export is too short to interrupt reliably."""
    for _ in range(10):
        upkeep.export(open_workspace(root), "hdf5", root / "out/features.h5", overwrite=True)
    return read_exported_features(root)


def read_exported_features(root):
    with h5py.File(root / "out/features.h5") as file:
        return {clip: file[clip][:].tobytes() for clip in file}


def write_import_file(root, show):
    with h5py.File(root / "import.h5", "w") as file:
        for index in range(8):
            file[f"ep0{index}"] = np.random.default_rng(index).random((6, 2048), np.float32)


def run_import(root, show):
    """Import with one commit per clip."""
    features.PACK_BYTES = 1
    workspace = open_workspace(root)
    index = import_features(workspace.open_store(), root / "import.h5", parse_recipe("hero-2d"))
    plan = apply_plan(workspace, plan_extraction(workspace, VideoSource(root, "dataset", {}, index.clips)))
    feature_set = plan.collect_features(workspace.open_store().load_catalog())
    return {clip: values.tobytes() for clip, values in iter_clip_features(workspace.open_store(), feature_set)}


def run_promotions(root, show):
    registry = open_workspace(root).registry
    for index in range(40):
        with registry.results.lock("registry"):
            registry.record(Decision(action="promote", model="ab"[index % 2], reason=""))
    return registry.get_newest_champion()


def run_and_send_result(job, root, show, connection):
    """Send None through `connection` to signal the start, and then the result of `job`."""
    connection.send(None)
    connection.send(job(root, show))


def kill_inside_context(context_manager, *arguments):
    """Fork a child that enters `context_manager(*arguments)` and receives SIGKILL inside it."""
    child_pid = os.fork()
    if child_pid == 0:
        try:
            with context_manager(*arguments):
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == -signal.SIGKILL
