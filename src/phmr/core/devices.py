"""Device selection, thread limits, and the fastest dtype on each device."""

import functools
import multiprocessing
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from phmr.core.errors import InputError
from phmr.core.onednn import has_cpu_bfloat16

# PyTorch's thread count respects OMP_NUM_THREADS, which Ray and job schedulers set.
CORE_COUNT = torch.get_num_threads()
# The first CUDA compute capabilities with native instructions for each dtype: Volta and Ampere.
_MIN_FLOAT16_CAPABILITY = (7, 0)
_MIN_BFLOAT16_CAPABILITY = (8, 0)
_MPS_LOCK = threading.Lock()


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Set PyTorch's intra-op thread count to `count`, or at least 1, within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(max(1, count))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Use IEEE float32 on CUDA within the block. cuDNN defaults to TF32, which has float16's 10-bit mantissa."""
    backends: Any = torch.backends
    operations = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    previous_precisions = [operation.fp32_precision for operation in operations]
    for operation in operations:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation, precision in zip(operations, previous_precisions):
            operation.fp32_precision = precision


def get_device_lock(device: torch.device) -> AbstractContextManager[object]:
    """Return the lock to hold while computing on `device`. Only MPS needs one: its backend is not thread-safe."""
    return _MPS_LOCK if device.type == "mps" else nullcontext()


def resolve_devices(setting: str) -> list[torch.device]:
    """Resolve the `device` setting to a list of devices.

    `auto` and `cuda` select every CUDA GPU that PyTorch supports. If there is none, `auto` selects the CPU.
    """
    if setting == "mps" and not torch.backends.mps.is_available():
        raise InputError("device=mps, but PyTorch finds no Apple GPU; use device=auto")
    if setting in ("cpu", "mps"):
        return [torch.device(setting)]
    # The first CUDA query emits a long warning if the driver or the GPU is too old.
    with warnings.catch_warnings(action="ignore"):
        gpu_count = torch.cuda.device_count()
        requested_indices = [int(setting.partition(":")[2])] if ":" in setting else range(gpu_count)
        if setting != "auto" and max(requested_indices, default=0) >= gpu_count:
            raise InputError(f"device={setting}, but PyTorch finds {gpu_count} CUDA devices")
        errors_by_index = {index: _check_gpu(index) for index in requested_indices}
    usable_gpus = [torch.device("cuda", index) for index, error in errors_by_index.items() if not error]
    unique_errors = dict.fromkeys(error for error in errors_by_index.values() if error)
    if unique_errors:
        reason = "; ".join(unique_errors)
        if not usable_gpus and setting != "auto":
            raise InputError(f"device={setting}, but {reason}. Or use device=cpu")
        device_names = ", ".join(map(str, usable_gpus)) or "the CPU"
        _warn_once(f"Using {device_names}, since {reason}.")
    return usable_gpus or [torch.device("cpu")]


def _check_gpu(index: int) -> str | None:
    """Return why PyTorch can't use GPU `index`, or None. No kernel is launched, since that allocates GPU memory."""
    try:
        if not torch.cuda.is_available():
            torch.cuda.init()  # Raises an error with the reason.
        major, minor = torch.cuda.get_device_capability(index)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        first_sentence = re.split(r"\. |\n", str(error).strip())[0]
        return f"CUDA initialization failed ({first_sentence}): update the driver, or install a PyTorch built for it"
    if _has_kernels(major, minor):
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for GPU {index}, of compute capability {major}.{minor}: "
        "install a compatible build from pytorch.org"
    )


def _has_kernels(major: int, minor: int) -> bool:
    """Return whether this PyTorch build supports compute capability `major`.`minor`.

    Machine code (`sm_`) runs on later GPUs of the same major version, and PTX (`compute_`) on any later GPU.
    """
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # A ROCm build lists neither prefix.
        return True
    for prefix, build_major, build_minor in architectures:
        is_old_enough = (int(build_major), int(build_minor)) <= (major, minor)
        if is_old_enough and (prefix == "compute" or int(build_major) == major):
            return True
    return False


@functools.cache
def _warn_once(message: str) -> None:
    # Each worker process of a study would repeat the main process's warning.
    if multiprocessing.current_process().name == "MainProcess":
        print(message, file=sys.stderr, flush=True)


def get_gpu_memory(device: torch.device) -> int:
    """Return the dedicated memory of `device` in bytes, which is 0 for the CPU and for MPS."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def select_inference_dtype(device: torch.device) -> torch.dtype:
    """Select half precision if `device` supports it natively, else float32, which is faster than emulation."""
    if device.type == "cuda":
        has_float16 = torch.cuda.get_device_capability(device) >= _MIN_FLOAT16_CAPABILITY
        return torch.float16 if has_float16 else torch.float32
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT"
    isa_allows_bfloat16 = re.search("BF16|FP16|AMX|AVX10|ALL|DEFAULT", max_isa.upper())
    return torch.bfloat16 if device.type == "cpu" and isa_allows_bfloat16 and has_cpu_bfloat16() else torch.float32


def select_training_dtype(device: torch.device) -> torch.dtype:
    """Select bfloat16 if `device` supports it natively, else float32. float16 would need loss scaling."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= _MIN_BFLOAT16_CAPABILITY
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return select_inference_dtype(device)
