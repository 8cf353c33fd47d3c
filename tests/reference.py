"""A float32 reference implementation of docs/features.md that shares no code with the extractor."""

import json
import math
import subprocess

import numpy as np
import torch

from fixtures import get_frame_passthrough_options

WINDOW_SECONDS = 1.5
SLOTS_PER_WINDOW = 32
SLOT_MICROSECONDS = 46875


def _decode_frames(path):
    """Return all frames, resized to a short side of 224, their timestamps, and the duration."""
    entries = "stream=width,height,sample_aspect_ratio:frame=best_effort_timestamp_time,pkt_duration_time,duration_time"
    command = ["ffprobe", "-v", "error", "-select_streams", "v:0", "-show_entries", entries, "-of", "json", path]
    probe = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    timestamps = np.array([float(frame["best_effort_timestamp_time"]) for frame in probe["frames"]])
    timestamps -= timestamps[0]
    last_frame = probe["frames"][-1]
    duration = timestamps[-1] + float(last_frame.get("duration_time") or last_frame["pkt_duration_time"])

    stream = probe["streams"][0]
    pixel_width, pixel_height = map(int, stream.get("sample_aspect_ratio", "1:1").split(":"))
    display_size = np.array([stream["width"] * pixel_width / pixel_height, stream["height"]])
    width, height = np.round(display_size * 224 / display_size.min()).astype(int)
    command = ["ffmpeg", "-v", "error", "-i", path, "-map", "0:v:0", "-vf", f"scale={width}:{height}"]
    command += [*get_frame_passthrough_options(), "-pix_fmt", "rgb24", "-f", "rawvideo", "-"]
    pixels = subprocess.run(command, capture_output=True, check=True).stdout
    return np.frombuffer(pixels, np.uint8).reshape(-1, height, width, 3), timestamps, duration


def _iter_windows(path):
    """Yield each window as (32, height, width, 3) in [0, 1]. An empty slot repeats the preceding frame."""
    frames, timestamps, duration = _decode_frames(path)
    frame_slots = np.floor(np.round(timestamps * 1e6) / SLOT_MICROSECONDS)
    for window_index in range(math.ceil((duration - 1e-3) / WINDOW_SECONDS)):
        first_slot = SLOTS_PER_WINDOW * window_index
        window_frame_indices = np.flatnonzero(frame_slots // SLOTS_PER_WINDOW == window_index)
        if len(window_frame_indices):
            frame_index = window_frame_indices[0]
        else:
            frame_index = np.flatnonzero(frame_slots < first_slot)[-1]
        sampled_indices = []
        for slot in range(first_slot, first_slot + SLOTS_PER_WINDOW):
            frame_index = next(iter(np.flatnonzero(frame_slots == slot)), frame_index)
            sampled_indices.append(frame_index)
        yield torch.from_numpy(frames[sampled_indices]).float() / 255


@torch.no_grad()
def compute_reference_features(path, image_network, slowfast_blocks):
    """Return features of shapes (windows, 2D width) and (windows, 3D width), from timm and pytorchvideo modules."""
    features_2d = []
    features_3d = []
    mean = torch.tensor(image_network.pretrained_cfg["mean"])
    std = torch.tensor(image_network.pretrained_cfg["std"])
    for frames in _iter_windows(str(path)):
        middle_frame = ((frames[16] - mean) / std).permute(2, 0, 1)[None]
        pooled = image_network.forward_features(middle_frame).mean((2, 3))[0]
        features_2d.append(pooled / pooled.norm())

        top = (frames.shape[1] - 224) // 2
        left = (frames.shape[2] - 224) // 2
        fast_input = ((frames[:, top : top + 224, left : left + 224] - 0.45) / 0.225).permute(3, 0, 1, 2)[None]
        pathways = [fast_input[:, :, [0, 4, 8, 13, 17, 22, 26, 31]], fast_input]
        for block in slowfast_blocks:
            pathways = block(pathways)
        features_3d.append(torch.cat([pathway.mean((2, 3, 4))[0] for pathway in pathways]))
    return torch.stack(features_2d).numpy(), torch.stack(features_3d).numpy()


def compute_cosine_similarities(first, second):
    """Return the cosine similarity of corresponding rows of `first` and `second`, in float64."""
    first = first.astype(np.float64)
    second = second.astype(np.float64)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
