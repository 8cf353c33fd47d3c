"""Extracts video features from many clips, with decoder threads that feed inference threads."""

import math
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch

from phmr.core.devices import CORE_COUNT, disable_tf32, limit_threads, resolve_devices, select_inference_dtype
from phmr.features.extractor_protocol import ClipFailure, ClipJob, FeatureRow
from phmr.features.settings import VideoSettings
from phmr.features.video.decoder_process import DecoderProcess, create_decoder_pool
from phmr.features.video.frame_source import read_windows
from phmr.features.video.probe import STALL_SECONDS, ToolError, VideoError
from phmr.models.backbones import build_backbone
from phmr.models.backbones.base import SIDE, Backbone
from phmr.models.backbones.optimization import optimize_backbone
from phmr.store.recipe import count_windows

# PyTorch's MPS backend is not thread-safe.
_WORKERS_PER_DEVICE = {"cpu": min(CORE_COUNT, 4), "cuda": 2, "mps": 1}
_MAX_THREADS_PER_DECODER = 16
# A partial batch is flushed after this time, so that a rare frame size doesn't delay the storing of its clip.
_BATCH_TIMEOUT_SECONDS = 10.0
_THREAD_CUDA_STREAMS = threading.local()

# A backbone index and an input shape. Only rows with equal keys can share a batch.
type _BatchKey = tuple[int, tuple[int, ...]]


class VideoExtractor:
    """An `Extractor` for the backbones at `backbone_indices` of `settings.list_backbones()`.

    Each worker thread computes whole batches. On a CPU that is faster than spreading one batch over all cores.
    """

    def __init__(self, settings: VideoSettings, backbone_indices: Collection[int], device: str) -> None:
        self.devices = resolve_devices(device)
        # MPS shares host memory, so like a CPU it gets small batches, no pinned memory and no streams.
        self.is_cuda = self.devices[0].type == "cuda"
        self.worker_count = len(self.devices) * _WORKERS_PER_DEVICE[self.devices[0].type]
        self.replicas: dict[int, list[Backbone]] = {}
        self.backbones: dict[int, Backbone] = {}
        self.batch_sizes: dict[int, int] = {}
        for index in backbone_indices:
            self.replicas[index] = [_build_replica(settings, index, target) for target in self.devices]
            backbone = self.replicas[index][0]
            self.backbones[index] = backbone
            self.batch_sizes[index] = backbone.gpu_batch if self.is_cuda else backbone.cpu_batch

    def get_precision(self, backbone_index: int) -> str:
        """Return the name of the dtype that the backbone at `backbone_index` computes in."""
        return str(self.backbones[backbone_index].dtype).removeprefix("torch.")

    def run(self, jobs: Sequence[ClipJob]) -> Generator[FeatureRow | ClipFailure]:
        """Yield the requested rows of each job, or its failure. Bounded queues limit memory for any clip length."""
        pool = ThreadPoolExecutor(self.worker_count)
        futures = deque[Future[list[FeatureRow]]]()
        max_pending_batches = (1 if self.is_cuda else 4) * self.worker_count
        device_indices = cycle(range(len(self.devices)))
        try:
            # A layer left in float32, by the settings or by `optimize_backbone`, is too sensitive for TF32.
            with (
                disable_tf32(),
                limit_threads(CORE_COUNT // self.worker_count),
                closing(self._iter_batches(jobs)) as batches,
            ):
                for batch in batches:
                    if isinstance(batch, ClipFailure):
                        yield batch
                    elif batch:
                        futures.append(pool.submit(self._compute_features, batch, next(device_indices)))
                    while futures and (futures[0].done() or len(futures) > max_pending_batches):
                        yield from futures.popleft().result()
                while futures:
                    yield from futures.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _iter_batches(self, jobs: Sequence[ClipJob]) -> Generator[list[FeatureRow] | ClipFailure]:
        """Batch rows of pixels across clips. An empty batch is a heartbeat, on which the caller collects results."""
        partial_batches = defaultdict[_BatchKey, list[FeatureRow]](list)
        start_times: dict[_BatchKey, float] = {}
        with (
            create_decoder_pool(STALL_SECONDS) as get_process,
            closing(self._decode_in_threads(jobs, get_process)) as items,
        ):
            for item in items:
                if isinstance(item, FeatureRow):
                    key = (item.backbone, item.values.shape)
                    if key not in partial_batches:
                        start_times[key] = time.monotonic()
                    partial_batches[key].append(item)
                    if len(partial_batches[key]) >= self.batch_sizes[item.backbone]:
                        yield partial_batches.pop(key)
                else:
                    yield item or []
                now = time.monotonic()
                expired_keys = [key for key in partial_batches if now - start_times[key] > _BATCH_TIMEOUT_SECONDS]
                for key in expired_keys:
                    yield partial_batches.pop(key)
        yield from partial_batches.values()

    def _decode_in_threads(
        self, jobs: Sequence[ClipJob], get_process: Callable[[], DecoderProcess]
    ) -> Generator[FeatureRow | ClipFailure | None]:
        """Decode `jobs` concurrently. Yield rows of pixels and failures, and None while nothing is ready."""
        output_queue = queue.Queue[FeatureRow | ClipFailure](maxsize=64 if self.is_cuda else 8)
        stop_event = threading.Event()
        max_decoder_count = CORE_COUNT if self.is_cuda else max(2, CORE_COUNT // 4)
        decoder_count = min(max_decoder_count, max(1, len(jobs)))
        # With fewer clips than cores each decoder gets several threads, so that one long video uses all cores.
        max_thread_count = _MAX_THREADS_PER_DECODER if self.is_cuda else 2
        threads_per_decoder = min(math.ceil(CORE_COUNT / decoder_count), max_thread_count)

        def try_enqueue(item: FeatureRow | ClipFailure) -> bool:
            while not stop_event.is_set():
                with suppress(queue.Full):
                    output_queue.put(item, timeout=0.1)
                    return True
            return False

        def decode_to_queue(job: ClipJob) -> None:
            with closing(self._decode_clip(job, threads_per_decoder, get_process())) as items:
                for item in items:
                    if not try_enqueue(item):
                        return

        pool = ThreadPoolExecutor(decoder_count)
        futures = deque(pool.submit(decode_to_queue, job) for job in jobs)
        try:
            while futures or not output_queue.empty():
                while futures and futures[0].done():
                    futures.popleft().result()
                try:
                    yield output_queue.get(timeout=0.05)
                except queue.Empty:
                    yield None
        finally:
            stop_event.set()
            pool.shutdown(cancel_futures=True)

    def _decode_clip(
        self, job: ClipJob, thread_count: int, process: DecoderProcess
    ) -> Generator[FeatureRow | ClipFailure]:
        """Yield a row of input pixels for each requested window and backbone of `job`."""
        start_window = min(job.requested.values())
        slots = set[int]()
        for backbone_index in job.requested:
            slots.update(self.backbones[backbone_index].frames)
        try:
            with closing(read_windows(job, start_window, slots, thread_count, process)) as windows:
                for window_index, (duration, window) in enumerate(windows, start_window):
                    for backbone_index, first_missing_window in job.requested.items():
                        if window_index >= first_missing_window:
                            pixels = select_frames(window, self.backbones[backbone_index])
                            window_count = count_windows(duration)
                            yield FeatureRow(job, backbone_index, window_index, window_count, duration, pixels)
        except (VideoError, OSError) as error:
            yield ClipFailure(job, str(error), is_retryable=isinstance(error, ToolError | OSError))

    def _compute_features(self, batch: list[FeatureRow], device_index: int) -> list[FeatureRow]:
        """Replace the pixels of `batch` with features. If memory runs out, halve the batch size and retry."""
        backbone_index = batch[0].backbone
        backbone = self.replicas[backbone_index][device_index]
        device = self.devices[device_index]
        # Short batches are padded, because oneDNN and cuDNN spend time and memory on a plan for each new shape.
        padded_size = max(len(batch), self.batch_sizes[backbone_index])
        try:
            pixels = torch.empty(padded_size, *batch[0].values.shape, dtype=torch.uint8, pin_memory=self.is_cuda)
            np.stack([row.values for row in batch], out=pixels[: len(batch)].numpy())
            # With one CUDA stream per thread, one worker copies to the GPU while the other computes.
            stream_context = torch.cuda.stream(_get_thread_stream(device)) if self.is_cuda else nullcontext()
            with torch.inference_mode(), stream_context:
                features = backbone(pixels.to(device, non_blocking=self.is_cuda)).half().cpu().numpy()
        except torch.OutOfMemoryError:
            if padded_size == 1:
                raise
        else:
            return [replace(row, values=values) for row, values in zip(batch, features)]

        # The retry is outside the `except` block, whose traceback keeps the failed batch's tensors alive.
        reduced_size = min(padded_size // 2, self.batch_sizes[backbone_index])
        self.batch_sizes[backbone_index] = reduced_size
        rows = []
        for start in range(0, len(batch), reduced_size):
            rows += self._compute_features(batch[start : start + reduced_size], device_index)
        return rows


def _build_replica(settings: VideoSettings, backbone_index: int, device: torch.device) -> Backbone:
    """Build the backbone at `backbone_index`, optimized for inference on `device`."""
    choice = settings.list_backbones()[backbone_index]
    backbone = build_backbone(choice.name, choice.weights, settings.own)
    dtype = select_inference_dtype(device) if settings.precision == "auto" else torch.float32
    return optimize_backbone(backbone, device, dtype)


def _get_thread_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the calling thread's CUDA stream on `device`, creating it on first use."""
    streams = vars(_THREAD_CUDA_STREAMS)
    if str(device) not in streams:
        streams[str(device)] = torch.cuda.Stream(device)
    return streams[str(device)]


def select_frames(window: dict[int, np.ndarray], backbone: Backbone) -> np.ndarray:
    """Stack the frames of `window` that `backbone` takes as (T, H, W, 3), center-cropped if `backbone.crop`."""
    height, width, _ = window[backbone.frames[0]].shape
    top = (height - SIDE) // 2
    left = (width - SIDE) // 2
    region = np.s_[top : top + SIDE, left : left + SIDE] if backbone.crop else np.s_[:, :]
    return np.stack([window[slot][region] for slot in backbone.frames])
