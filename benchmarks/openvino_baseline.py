"""The fastest CPU baseline: OpenVINO on the unmodified networks, with phmr's decoder and one stream per core."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from phmr.core.devices import CORE_COUNT, select_inference_dtype
from phmr.core.onednn import pack_linear_layers
from phmr.features.extractor_protocol import ClipJob
from phmr.features.video.decoder_process import DecoderProcess
from phmr.features.video.extractor import select_frames
from phmr.features.video.frame_source import read_windows
from phmr.features.video.probe import STALL_SECONDS
from phmr.models.backbones import build_backbone
from phmr.models.backbones.base import FRAMES

_MATRIX_SIZE = 2048


def _iter_windows(path: Path, decoder: DecoderProcess) -> Any:
    return (window for _, window in read_windows(ClipJob(path.stem, path, 3, {}), 0, range(FRAMES), 1, decoder))


def _measure_matmul_flops() -> float:
    """Measure the FLOP/s of a large matmul with packed weights, in the dtype that extraction uses."""
    dtype = select_inference_dtype(torch.device("cpu"))
    durations = []
    layer = torch.nn.Sequential(torch.nn.Linear(_MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype))
    pack_linear_layers(layer, dtype)
    matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype)
    for _ in range(30):
        start_time = time.perf_counter()
        layer(matrix)
        durations.append(time.perf_counter() - start_time)
    return 2 * _MATRIX_SIZE**3 / min(durations)


@torch.no_grad()
def time_extraction(paths: list[Path], output_directory: Path) -> tuple[float, float]:
    """Return the extraction's seconds, and the seconds that its FLOPs would take at peak matmul throughput."""
    sys.modules["openvino_telemetry"] = None  # Disables the converter's telemetry.
    import openvino

    peak_flops = _measure_matmul_flops()
    backbones = [build_backbone(name, "untrained") for name in ("resnet152.tv_in1k", "slowfast_r50")]
    with closing(DecoderProcess(STALL_SECONDS)) as decoder, closing(_iter_windows(paths[0], decoder)) as windows:
        first_window = next(windows)
    networks = []
    counter = FlopCounterMode(display=False)
    for backbone in backbones:
        example = torch.from_numpy(select_frames(first_window, backbone)[None])
        with counter:
            backbone(example)
        converted = openvino.convert_model(torch.export.export(backbone, (example,)), input=[example.shape])
        compiled = openvino.Core().compile_model(converted, "CPU", {"NUM_STREAMS": CORE_COUNT})
        compiled(example.numpy())
        networks.append((backbone, compiled, counter.get_total_flops()))

    def extract_video(path: Path) -> int:
        requests = [(backbone, compiled.create_infer_request()) for backbone, compiled, _ in networks]
        rows = []
        with closing(DecoderProcess(STALL_SECONDS)) as decoder:
            for window in _iter_windows(path, decoder):
                outputs = [request.infer(select_frames(window, backbone)[None])[0][0] for backbone, request in requests]
                rows.append(np.hstack(outputs))
        np.savez(output_directory / f"{path.stem}-openvino", features=np.array(rows, np.float16))
        return len(rows)

    start_time = time.perf_counter()
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        window_count = sum(pool.map(extract_video, paths))
    flops_per_window = sum(flop_count for *_, flop_count in networks)
    return time.perf_counter() - start_time, window_count * flops_per_window / peak_flops
