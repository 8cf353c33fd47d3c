"""Reads safetensors files and both formats of `torch.save`, without running code from the file."""

import os
import pickle
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

_ZIP_SIGNATURE = b"PK\x03\x04"
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class UnsafeCheckpointError(pickle.UnpicklingError):
    """A checkpoint refers to a class or function that plain tensors don't need."""


def read_checkpoint(path: Path) -> Any:
    """Read the tensors and plain containers in `path` onto the CPU."""
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    with path.open("rb") as file:
        if not file.peek(len(_ZIP_SIGNATURE)).startswith(_ZIP_SIGNATURE):
            return _read_legacy_checkpoint(file)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnsafeCheckpointError("the checkpoint has objects other than tensors") from error


def _read_legacy_checkpoint(file: BufferedReader) -> Any:
    """Read the format of PyTorch before 1.6, which `torch.load` refuses under `weights_only=True`.

    It is five pickles (magic number, protocol version, system information, content, storage keys), followed by each
    storage as a little-endian int64 element count and its bytes.
    """
    storages: dict[str, Tensor] = {}

    def read_pickle() -> Any:
        return _TensorUnpickler(file, storages).load()

    if not file.peek(1).startswith(pickle.PROTO) or read_pickle() != torch.serialization.MAGIC_NUMBER:
        raise ValueError("not in the zip format or the pickle format of torch.save")
    _protocol_version, _system_information, content, storage_keys = (read_pickle() for _ in range(4))
    if set(storage_keys) != storages.keys():
        raise ValueError("the checkpoint's list of storages doesn't match its tensors")
    for key in storage_keys:
        storage = storages[key]
        element_count = int.from_bytes(file.read(8), "little")
        byte_count = file.readinto(storage.view(torch.uint8).numpy().data)
        if element_count != storage.numel() or byte_count != storage.nbytes:
            raise ValueError("the checkpoint is truncated")
    return content


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing. Its tensors are views of `storages`, which the caller fills afterwards."""

    def __init__(self, file: BufferedReader, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self._storages = storages
        self._remaining_bytes = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: torch.as_strided(storage, shape, strides, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        raise UnsafeCheckpointError(f"the checkpoint refers to {module}.{name}")

    def persistent_load(self, pid: Any) -> Tensor:
        _tag, dtype, key, _device, element_count, view = pid
        if key not in self._storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise ValueError("the checkpoint is truncated")
            self._storages[key] = torch.empty(element_count, dtype=dtype)
        if view is not None:
            raise ValueError("storage views, which PyTorch wrote before 0.4, are not supported")
        return self._storages[key]
