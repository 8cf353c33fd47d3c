"""Large datasets: a fully cached run, feature loading, and scaling to ten times the data."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from phmr.features.plan import ExtractionPlan
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import resolve_video_source
from phmr.features.video.decode import DECODER
from phmr.stages.workspace import Workspace
from phmr.store.feature_sets import iter_blocks
from phmr.store.features import Segment, create_next_piece
from phmr.store.recipe import Part

from .synthetic_data import (
    FEATURE_WIDTHS,
    WINDOW_COUNT,
    create_clip_names,
    create_distinct_copies,
    create_video,
    iter_random_features,
    write_feature_file,
    write_tvqa_files,
)
from .timing import PHMR, time_command

_CLIP_COUNT = 4000
_EMPTY_FLOW = "from prefect import flow\n@flow\ndef do_nothing(): pass\ndo_nothing()"


def _iter_random_segments(plan: ExtractionPlan) -> Iterator[tuple[Segment, np.ndarray]]:
    """Yield random features under the real video and backbone keys of `plan`, which saves hours of extraction."""
    parts = [Part(key=key, label=label, width=width) for (key, label), width in zip(plan.backbones, FEATURE_WIDTHS)]
    duration = 1.5 * WINDOW_COUNT
    for clip, rows in iter_random_features(_CLIP_COUNT):
        for part, part_rows in zip(parts, np.split(rows, FEATURE_WIDTHS[:1], axis=1)):
            segment, values = create_next_piece(
                (), part_rows, source=plan.sources[clip], part=part, clip=clip, precision="random", duration=duration
            )
            yield replace(segment, decoder=DECODER), values


def _time_empty_flow(prefect_home: Path) -> float:
    environment = os.environ | {
        "DO_NOT_TRACK": "1",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_HOME": str(prefect_home),
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120",
    }
    return min(time_command(sys.executable, "-c", _EMPTY_FLOW, env=environment) for _ in range(3))


def time_cached_run_and_loading(directory: Path) -> Iterator[str]:
    dataset_directory = directory / "dataset"
    video_directory = directory / "videos"
    workspace = Workspace.open(directory / ".phmr")
    video = create_video(directory / "a.mp4", 0.1, "64x48")
    create_distinct_copies(video, create_clip_names(_CLIP_COUNT), video_directory)
    tvqa_arguments = write_tvqa_files(directory, _CLIP_COUNT)
    time_command(PHMR, "import", "tvqa", *tvqa_arguments, "--videos", video_directory, "--out", dataset_directory)
    plan = apply_plan(workspace, plan_extraction(workspace, resolve_video_source([dataset_directory])))
    store = workspace.open_store()
    store.commit(_iter_random_segments(plan))

    command = [PHMR, "run", dataset_directory, "--set=train.epochs=1"]
    time_command(*command, cwd=directory)
    flow_seconds = _time_empty_flow(directory / "empty")
    run_seconds = min(time_command(*command, cwd=directory) for _ in range(2))
    yield f"{_CLIP_COUNT:,} clips, fully cached: an empty Prefect flow {flow_seconds:.1f} s, phmr {run_seconds:.1f} s"

    features = plan.collect_features(store.load_catalog())
    assert features
    hdf5_path = write_feature_file(directory / "features.h5", _CLIP_COUNT)

    def load_hdf5() -> list[np.ndarray]:
        with h5py.File(hdf5_path) as file:
            return [file[name][:] for name in file]

    results = []
    for name, load_features in {"one HDF5 file": load_hdf5, "phmr": lambda: list(iter_blocks(store, features))}.items():
        durations = []
        for _ in range(3):
            start_time = time.perf_counter()
            load_features()
            durations.append(time.perf_counter() - start_time)
        results.append(f"{name} {min(durations):.2f} s")
    yield f"loading their features: {', '.join(results)}"


def measure_tenfold_scaling(directory: Path) -> Iterator[str]:
    small_count = _CLIP_COUNT // 5
    large_count = 10 * small_count
    seconds_by_command = defaultdict[str, list[float]](list)
    for clip_count in (small_count, large_count):
        run_directory = directory / str(clip_count)
        tvqa_arguments = write_tvqa_files(run_directory, clip_count)
        feature_path = write_feature_file(run_directory / "features.h5", clip_count)
        commands = {
            "import": ["import", "tvqa", *tvqa_arguments, "--features", feature_path, "--recipe=hero", "--out=dataset"],
            "check": ["check", "dataset"],
            "run": ["run", "dataset", "--set=train.epochs=1"],
            "export": ["features", "export", "--format=hdf5", "--out=out.h5"],
        }
        for name, arguments in commands.items():
            seconds_by_command[name].append(time_command(PHMR, *arguments, cwd=run_directory))
    for name, (small_seconds, large_seconds) in seconds_by_command.items():
        yield (
            f"{name}, {small_count:,} and {large_count:,} clips: {small_seconds:.1f} s and {large_seconds:.1f} s, "
            f"{large_seconds / small_seconds:.1f}x"
        )
