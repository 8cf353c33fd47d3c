"""Peak memory of `phmr extract`, including Prefect's server and ffmpeg, and training on features larger than RAM."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from .synthetic_data import UNTRAINED_OPTIONS, create_feature_dataset, create_video, loop_video
from .timing import PHMR, profile_command, time_command

_LONG_VIDEO_MINUTES = int(os.environ.get("MINUTES", "120"))
_FREE_BYTES = 3 << 30


def measure_extraction_memory(directory: Path) -> Iterator[str]:
    segment = create_video(directory / "segment.mp4", 6, "640x360")
    for minutes in (2, _LONG_VIDEO_MINUTES):
        video = loop_video(segment, 10 * minutes, directory / "a.mp4")
        workspace = directory / str(minutes)
        seconds, peak_gigabytes = profile_command(PHMR, "extract", video, *UNTRAINED_OPTIONS, "--workspace", workspace)
        yield f"{minutes} minutes of 360p: {peak_gigabytes:.2f} GB, in {seconds:.0f} s"


def time_out_of_core_training(directory: Path) -> Iterator[str]:
    """Time one epoch after allocating all memory but `_FREE_BYTES`. Run nothing else at the same time."""
    dataset_directory = create_feature_dataset(directory, clip_count=1600, window_count=400)
    reserved_memory = np.ones(max(0, psutil.virtual_memory().available - _FREE_BYTES), np.uint8)
    free_gigabytes = psutil.virtual_memory().available / 1e9
    feature_gigabytes = (directory / "features.h5").stat().st_size / 1e9
    seconds = time_command(PHMR, "run", dataset_directory, "--set=train.epochs=1", cwd=directory)
    del reserved_memory
    yield (
        f"`run` with one epoch on {feature_gigabytes:.1f} GB of features, with {free_gigabytes:.1f} GB free: "
        f"{seconds:.0f} s"
    )
