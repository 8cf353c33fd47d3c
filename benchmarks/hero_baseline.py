"""The extraction baseline, following HERO's recipe: one pass per backbone, each of which decodes entire videos."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ffmpeg
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

_SLOW_FRAME_INDICES = [0, 4, 8, 13, 17, 22, 26, 31]
# On a CPU, throughput only falls beyond the best batch size, so the search stops at this slowdown.
_MAX_SLOWDOWN = 1.2


class _VideoDataset(Dataset):
    def __init__(self, paths: list[Path], frame_rate: str, crop: bool) -> None:
        self.paths = paths
        self.frame_rate = frame_rate
        self.crop = crop

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        stream = ffmpeg.probe(self.paths[index], select_streams="v")["streams"][0]
        width = round(224 * stream["width"] / stream["height"])
        graph = ffmpeg.input(self.paths[index]).filter("fps", self.frame_rate).filter("scale", width, 224)
        if self.crop:
            graph = graph.crop((width - 224) // 2, 0, 224, 224)
            width = 224
        pixels, _ = graph.output("pipe:", format="rawvideo", pix_fmt="rgb24").run(capture_stdout=True, quiet=True)
        return torch.from_numpy(np.frombuffer(pixels, np.uint8).reshape(-1, 224, width, 3).copy())


@dataclass(frozen=True)
class Extractor:
    """One backbone's pass over the videos. The default `batch_size` and `workers` are HERO's, which suit a GPU."""

    network: Any
    device: torch.device
    batch_size: int
    workers: int = 4

    def create_dataset(self, paths: list[Path]) -> _VideoDataset:
        raise NotImplementedError

    def index_windows(self, frame_count: int) -> Tensor:
        """Return the frame indices of each window, for a video of `frame_count` frames."""
        raise NotImplementedError

    def encode_windows(self, pixels: Tensor) -> Tensor:
        """Encode uint8 `pixels` of shape (B, [T,] H, W, 3) as (B, width) features."""
        raise NotImplementedError

    @torch.no_grad()
    def extract_features(self, paths: list[Path], output_directory: Path) -> None:
        loader = DataLoader(self.create_dataset(paths), batch_size=None, num_workers=self.workers)
        for path, frames in zip(paths, loader):
            batches = self.index_windows(len(frames)).split(self.batch_size)
            features = torch.cat([self.encode_windows(frames[batch].to(self.device)) for batch in batches])
            np.savez(output_directory / f"{path.stem}-{type(self).__name__}", features=features.half().cpu().numpy())

    @torch.no_grad()
    def tune_settings(self, video: Path, short_videos: list[Path], core_count: int, output_directory: Path) -> Self:
        """Return a copy with the fastest `batch_size` on `video`, and then the fastest `workers` on `short_videos`."""
        frames = self.create_dataset([video])[0]
        windows = self.index_windows(len(frames))

        def encode_batch(size: int) -> Tensor:
            return self.encode_windows(frames[windows[:size]].to(self.device)).cpu()

        # A batch never spans two videos.
        sizes = sorted({min(size, len(windows)) for size in (1, 2, 4, 8, 16, 32, self.batch_size)})
        seconds_per_window: dict[int, float] = {}
        for size in sizes:
            # Timed twice, since the first call at each size includes kernel selection.
            seconds_per_window[size] = min(_time_call(encode_batch, size) for _ in range(2)) / size
            if self.device.type == "cpu" and seconds_per_window[size] > _MAX_SLOWDOWN * min(
                seconds_per_window.values()
            ):
                break
        best = replace(self, batch_size=min(seconds_per_window, key=seconds_per_window.__getitem__))
        worker_counts = {min(count, len(short_videos)) for count in (0, self.workers, core_count // 2, core_count)}
        candidates = [replace(best, workers=count) for count in sorted(worker_counts)]
        return min(
            candidates, key=lambda candidate: _time_call(candidate.extract_features, short_videos, output_directory)
        )

    def __str__(self) -> str:
        return f"batches of {self.batch_size} and {self.workers} workers"


@dataclass(frozen=True)
class Extractor2d(Extractor):
    batch_size: int = 64

    def create_dataset(self, paths: list[Path]) -> _VideoDataset:
        return _VideoDataset(paths, "2/3", crop=False)

    def index_windows(self, frame_count: int) -> Tensor:
        return torch.arange(frame_count)

    def encode_windows(self, pixels: Tensor) -> Tensor:
        config = self.network.pretrained_cfg
        mean = torch.tensor(config["mean"], device=self.device)[:, None, None]
        std = torch.tensor(config["std"], device=self.device)[:, None, None]
        images = (pixels.permute(0, 3, 1, 2).contiguous() / 255 - mean) / std
        return torch.nn.functional.normalize(self.network.forward_features(images).mean((2, 3)))


@dataclass(frozen=True)
class Extractor3d(Extractor):
    batch_size: int = 45

    def create_dataset(self, paths: list[Path]) -> _VideoDataset:
        return _VideoDataset(paths, "30", crop=True)

    def index_windows(self, frame_count: int) -> Tensor:
        starts = torch.arange(0, frame_count, 45)
        offsets = torch.linspace(0, 44, 32).long()
        return (starts[:, None] + offsets).clamp(max=frame_count - 1)

    def encode_windows(self, pixels: Tensor) -> Tensor:
        fast = (pixels.permute(0, 4, 1, 2, 3).contiguous() / 255 - 0.45) / 0.225
        pathways = [fast[:, :, _SLOW_FRAME_INDICES], fast]
        for block in self.network:
            pathways = block(pathways)
        return torch.cat([pathway.mean((2, 3, 4)) for pathway in pathways], 1)


def _time_call(function: Callable[..., object], *arguments: object) -> float:
    """Return the seconds that `function` takes, or infinity if it runs out of GPU memory."""
    start_time = time.perf_counter()
    try:
        function(*arguments)
    except torch.OutOfMemoryError:
        return math.inf
    return time.perf_counter() - start_time
