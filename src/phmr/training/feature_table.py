"""Loads a dense modality's features for training. A large table is memory-mapped, so it may exceed the RAM."""

import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from phmr.core.devices import get_gpu_memory
from phmr.store.feature_sets import FeatureSet, iter_blocks
from phmr.store.features import FeatureStore

# A table stays in RAM if it takes less than this fraction of the available memory, counted up to the cap.
_MAX_RAM_FRACTION = 0.2
_AVAILABLE_RAM_CAP_BYTES = 8 << 30
# A fraction of the total GPU memory. A study's workers load their tables concurrently, so free memory is no guide.
_MAX_GPU_FRACTION = 1 / 16
_WRITE_CHUNK_BYTES = 1 << 24


def load_table(store: FeatureStore, features: FeatureSet, device: torch.device, scratch_directory: Path) -> Tensor:
    """Load `features` as a float16 tensor of shape (1 + rows, width), whose row 0 is padding.

    Backbones differ in scale, so each backbone's columns are layer-normalized separately.
    """
    shape = (1 + features.rows, features.recipe.width)
    byte_count = 2 * shape[0] * shape[1]
    if byte_count < _MAX_RAM_FRACTION * min(psutil.virtual_memory().available, _AVAILABLE_RAM_CAP_BYTES):
        table = torch.zeros(shape, dtype=torch.float16)
    else:
        table = _allocate_mapped_table(shape, byte_count, scratch_directory)
    clip_offsets = features.compute_offsets()
    for clip, rows, columns, values in iter_blocks(store, features):
        normalized = torch.layer_norm(torch.from_numpy(values.copy()).float(), values.shape[1:], eps=1e-12)
        table[clip_offsets[clip] :][rows, columns] = normalized
    return table.to(device) if byte_count < _MAX_GPU_FRACTION * get_gpu_memory(device) else table


def _allocate_mapped_table(shape: tuple[int, int], byte_count: int, directory: Path) -> Tensor:
    """Return a zero float16 tensor that is backed by an unlinked temporary file in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        # Writing every byte now makes a full disk raise an error here, and not crash on a later page fault.
        for start in range(0, byte_count, _WRITE_CHUNK_BYTES):
            file.write(bytes(min(_WRITE_CHUNK_BYTES, byte_count - start)))
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float16, "r+", shape=shape))
