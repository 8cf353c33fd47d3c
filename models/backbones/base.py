"""The backbone interface, and helpers that load or initialize backbone weights."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from phmr.core.devices import limit_threads
from phmr.core.errors import InputError, get_first_line
from phmr.models.checkpoint_formats import UnsafeCheckpointError, read_checkpoint

# The side of a square input frame in pixels, and the number of frames in a window.
SIDE = 224
FRAMES = 32
_SEED_LOCK = threading.Lock()


class Backbone(nn.Module):
    """A network that encodes a window of video as one feature vector.

    Attributes:
        width: The number of output features.
        frames: The indices of the frames to read, among a window's 32.
        crop: Whether the input is the central square instead of the whole frame.
        fixed_size: Whether the network accepts only frames of `SIDE` x `SIDE` pixels.
        cpu_batch: Windows per batch on a CPU.
        gpu_batch: Windows per batch on a GPU.
        dtype: The precision of matrix products and convolutions.
    """

    width: int
    frames: tuple[int, ...]
    crop: bool
    fixed_size: bool = False
    cpu_batch: int = 1
    gpu_batch: int = 32
    dtype: torch.dtype = torch.float32
    mean: Tensor
    std: Tensor

    def __init__(self, *, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean) * 255, persistent=False)
        self.register_buffer("std", torch.tensor(std) * 255, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode uint8 RGB `pixels` (B, T, H, W, 3) as float32 features (B, width).

        B is the number of windows, T is `len(frames)`, and H and W are the frame's height and width.
        """
        raise NotImplementedError

    def scaled(self, pixels: Tensor) -> Tensor:
        """Standardize uint8 `pixels` (..., W, 3 * n) with `mean` and `std`, and return float32 of the same shape."""
        # Operate on whole image rows: broadcasting over an axis of size 3 isn't vectorized.
        columns = pixels.shape[-2] * pixels.shape[-1] // 3
        rows = pixels.flatten(-2).float().sub_(self.mean.repeat(columns)).div_(self.std.repeat(columns))
        return rows.view(pixels.shape)

    def optimize_for_inference(self, dtype: torch.dtype, keep_stem_float32: bool) -> None:
        """Rewrite the network in place, on its device, to compute the same features faster in `dtype`.

        With `keep_stem_float32`, more of the first layers, which are the most sensitive to rounding, stay in float32.
        The default implementation changes nothing.
        """

    def use_autocast(self) -> torch.autocast:
        """Return a context manager that autocasts to `self.dtype`."""
        return torch.autocast(self.mean.device.type, self.dtype, enabled=self.dtype != torch.float32)


class SharedSpaceBackbone(Backbone):
    """A backbone with a joint video-text embedding space, which allows zero-shot comparison with texts."""

    def load_text_encoder(self, dtype: torch.dtype) -> None:
        """Load what `embed_texts` needs, in `dtype` or a higher precision."""
        raise NotImplementedError

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return L2-normalized embeddings (texts, width) in the space of the video features."""
        raise NotImplementedError


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator with `seed` inside the block, and restore its state afterwards."""
    with _SEED_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def create_probe_pixels(window_count: int, frame_count: int, side: int = SIDE) -> Tensor:
    """Create deterministic uint8 test frames (window_count, frame_count, side, side, 3).

    They show multi-scale noise that pans by one pixel per frame.
    """
    generator = torch.Generator().manual_seed(0)
    canvas = torch.zeros(window_count, 3, side, side + frame_count)
    for grid_size in (1, 3, 7, 20, 60):
        noise = torch.randn(window_count, 3, grid_size, grid_size, generator=generator)
        noise = noise[:, :1] + 0.5 * noise
        canvas += functional.interpolate(noise, canvas.shape[-2:], mode="bilinear") / grid_size**0.25
    frames = torch.stack([canvas[..., offset : offset + side] for offset in range(frame_count)], dim=1)
    return (frames * 45 + 118).clamp(0, 255).byte().permute(0, 1, 3, 4, 2).contiguous()


@torch.no_grad()
def calibrate_batch_norms(backbone: Backbone) -> None:
    """Initialize an untrained backbone's batch norms so that every layer affects the output."""
    norms = [module for module in backbone.modules() if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d)]
    for norm in norms:
        # A zero scale marks the end of a residual branch. A small scale there keeps a deep network stable.
        norm.weight.uniform_(*((0.5, 1.0) if norm.weight.any() else (0.05, 0.15)))
        norm.bias.uniform_(0, 0.3)
        norm.momentum = 1.0
    backbone.eval()
    for norm in norms:
        norm.train()
    # Summation order depends on the thread count, and the weights must not.
    with limit_threads(1):
        backbone(create_probe_pixels(4, len(backbone.frames), side=96))


def load_weights(network: nn.Module, file: str, name: str) -> None:
    """Load safetensors, or a PyTorch checkpoint of plain tensors, into `network`. Every key must match."""
    try:
        state = read_checkpoint(Path(file))
        state = state.get("model_state") or state.get("state_dict") or state
        network.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})
    except UnsafeCheckpointError as error:
        raise InputError(f"{error}, and phmr loads nothing that could run code", file) from None
    except Exception as error:  # What a corrupt file raises depends on where it is corrupt.
        raise InputError(f"not weights for {name}: {' '.join(str(error).split())[:300]}", file) from None


def create_unavailable_error(name: str, setting: str, error: Exception) -> InputError:
    """Create the error for a failed download of the weights of `name`. `setting` takes a local file instead."""
    reason = get_first_line(error)
    return InputError(
        f"could not get the pretrained weights of {name} ({reason}). Download them on another machine and give "
        f"--set {setting}=FILE, or choose another backbone. {setting}=untrained is only for smoke tests."
    )
