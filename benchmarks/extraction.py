"""Feature extraction time, from decoding to the commit in the store. Building the networks is not timed."""

import multiprocessing
import os
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from phmr.features.extraction import extract_batch
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import resolve_video_source
from phmr.stages.workspace import Workspace

from .synthetic_data import UNTRAINED_OPTIONS, create_distinct_copies, create_video, loop_video, run_ffmpeg
from .timing import PHMR, time_command


def _time_hero(paths: list[Path], directory: Path) -> tuple[float, str]:
    """Return the HERO baseline's seconds with the fastest settings for this machine, and those settings."""
    import torch

    from phmr.core.devices import CORE_COUNT, resolve_devices
    from phmr.models.backbones import build_backbone

    from .hero_baseline import Extractor2d, Extractor3d

    warnings.simplefilter("ignore", UserWarning)  # DataLoader warns if it has more workers than cores.
    multiprocessing.set_start_method("fork", force=True)
    device = resolve_devices("auto")[0]
    backbone_2d = build_backbone("resnet152.tv_in1k", "untrained").to(device)
    backbone_3d = build_backbone("slowfast_r50", "untrained").to(device)
    torch.backends.cudnn.benchmark = True
    if device.type == "cpu":
        short_video = create_video(directory / "short.mp4", 3)
        tuning_videos = create_distinct_copies(short_video, list("abcd"), directory / "short")
    else:
        tuning_videos = paths[:CORE_COUNT]
    extractors = [
        extractor.tune_settings(paths[0], tuning_videos, CORE_COUNT, directory)
        for extractor in (Extractor2d(backbone_2d.network, device), Extractor3d(backbone_3d.stages, device))
    ]
    start_time = time.perf_counter()
    for extractor in extractors:
        extractor.extract_features(paths, directory)
    return time.perf_counter() - start_time, f"2D with {extractors[0]}, 3D with {extractors[1]}"


def _time_openvino(paths: list[Path], directory: Path) -> tuple[float, float]:
    from . import openvino_baseline

    return openvino_baseline.time_extraction(paths, directory)


def _time_extraction(paths: list[Path], directory: Path, *overrides: str) -> float:
    untrained_overrides = [option.removeprefix("--set=") for option in UNTRAINED_OPTIONS]
    workspace = Workspace.open(directory, overrides=[*untrained_overrides, *overrides])
    start_time = time.perf_counter()
    plan = apply_plan(workspace, plan_extraction(workspace, resolve_video_source(paths)))
    result = extract_batch(workspace, plan)
    assert not result.failures
    return time.perf_counter() - start_time


def _warm_up_backbones(directory: Path, *overrides: str) -> None:
    _time_extraction([create_video(directory.with_suffix(".mp4"), 0.1)], directory, *overrides)


def _time_phmr(paths: list[Path], directory: Path, *overrides: str) -> float:
    _warm_up_backbones(directory, *overrides)
    return _time_extraction(paths, directory, *overrides)


def _profile_phmr_on_gpu(paths: list[Path], directory: Path) -> tuple[float, float, float]:
    """Return the seconds, the GPU's idle percentage, and the CPU utilization in percent of all cores."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    _warm_up_backbones(directory)
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as monitor:
        psutil.cpu_percent()
        seconds = _time_extraction(paths, directory)
        cpu_percent = psutil.cpu_percent()
        monitor.terminate()
        gpu_percentages = [int(line) for line in monitor.communicate()[0].split()]
    return seconds, 100 - sum(gpu_percentages) / len(gpu_percentages), cpu_percent


def _call_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function` in a spawned process, whose libraries read the current environment variables."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare_with_hero(directory: Path, clip_count: int = 4) -> Iterator[str]:
    video = loop_video(create_video(directory / "segment.mp4", 6), 5, directory / "looped.mp4")
    paths = create_distinct_copies(video, [f"clip{index}" for index in range(clip_count)], directory / "videos")
    phmr_seconds = _call_in_subprocess(_time_phmr, paths, directory / "phmr")
    hero_seconds, hero_settings = _call_in_subprocess(_time_hero, paths, directory)
    yield (
        f"{30 * clip_count} s of 720p H.264: HERO's recipe {hero_seconds:.1f} s ({hero_settings}), "
        f"phmr {phmr_seconds:.1f} s, {hero_seconds / phmr_seconds:.2f}x"
    )
    openvino_seconds, compute_bound_seconds = _call_in_subprocess(_time_openvino, paths, directory)
    yield f"OpenVINO {openvino_seconds:.1f} s, {openvino_seconds / phmr_seconds:.2f}x"
    yield f"phmr, including decoding, reaches {compute_bound_seconds / phmr_seconds:.0%} of peak matmul throughput"
    seconds = time_command(PHMR, "extract", *paths, *UNTRAINED_OPTIONS, "--workspace", directory / "command")
    yield f"`phmr extract` in a new workspace, including Prefect's startup and building the networks: {seconds:.1f} s"


def time_gpu_extraction(directory: Path) -> Iterator[str]:
    """Time one hour of video, as clips of about TVQA's length and as one file."""
    segment = create_video(directory / "segment.mp4", 6)
    clip = loop_video(segment, 12, directory / "clip.mp4")
    clips = create_distinct_copies(clip, [str(index) for index in range(50)], directory / "videos")
    single_file = loop_video(segment, 600, directory / "hour.mp4")
    seconds_by_input = {}
    for name, videos in {"50 clips": clips, "one file": [single_file]}.items():
        seconds, gpu_idle_percent, cpu_percent = _call_in_subprocess(_profile_phmr_on_gpu, videos, directory / name)
        seconds_by_input[name] = seconds
        utilization = f"GPU idle {gpu_idle_percent:.0f}%, cores busy {cpu_percent:.0f}%"
        yield f"an hour of 720p H.264 in {name}: {seconds:.1f} s; {utilization}"
    hero_seconds, hero_settings = _call_in_subprocess(_time_hero, clips, directory)
    speedup = hero_seconds / seconds_by_input["50 clips"]
    yield f"HERO's recipe on the 50 clips: {hero_seconds:.1f} s ({hero_settings}), {speedup:.2f}x"


def compare_with_hero_on_avx2(directory: Path) -> Iterator[str]:
    """Compare with oneDNN limited to AVX2, which has no bfloat16 instructions."""
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    try:
        yield next(compare_with_hero(directory, clip_count=2))
    finally:
        del os.environ["ONEDNN_MAX_CPU_ISA"]


def time_input_formats(directory: Path) -> Iterator[str]:
    hevc_segment = create_video(directory / "segment.mp4", 3, "1920x1080", "libx265")
    hevc_video = loop_video(hevc_segment, 20, directory / "hevc.mp4")
    yield f"60 s of 1080p HEVC: {_call_in_subprocess(_time_phmr, [hevc_video], directory / 'a'):.1f} s"

    small_video = create_video(directory / "small.mp4", 2, "640x360")
    frame_directory = directory / "frames"
    frame_directory.mkdir()
    run_ffmpeg("-i", loop_video(small_video, 30, directory / "looped.mp4"), "-r", 3, frame_directory / "%05d.jpg")
    seconds = _call_in_subprocess(_time_phmr, [frame_directory], directory / "b")
    yield f"60 s as a directory of frames at 3 fps: {seconds:.1f} s"

    clips = create_distinct_copies(small_video, [str(index) for index in range(30)], directory / "short")
    yield f"30 clips of 2 s: {_call_in_subprocess(_time_phmr, clips, directory / 'c'):.1f} s"


def time_short_clips(directory: Path) -> Iterator[str]:
    """Time the overhead per clip, using the demo's tiny 2D backbone."""
    video = create_video(directory / "small.mp4", 2, "640x360")
    clips = create_distinct_copies(video, [str(index) for index in range(200)], directory / "short")
    overrides = ["video.backbone_2d=test_resnet.r160_in1k", "video.backbone_3d=none"]
    phmr_seconds = _call_in_subprocess(_time_phmr, clips, directory / "phmr", *overrides)
    decode_seconds = sum(time_command("ffmpeg", "-nostdin", "-i", clip, "-f", "null", "-") for clip in clips)
    yield (
        f"200 clips of 2 s: phmr {phmr_seconds:.1f} s, `ffmpeg -f null` on each {decode_seconds:.1f} s, "
        f"{phmr_seconds / decode_seconds:.2f}x"
    )
