"""These tests run on mocks of `torch.cuda` and `torch.backends.mps`, never on a GPU."""

import warnings

import pytest
import torch

from phmr.core import devices
from phmr.core.devices import resolve_devices, select_inference_dtype, select_training_dtype
from phmr.core.errors import InputError

OLD_DRIVER_ERROR = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver.\nSee"
)
ARCHITECTURES = ("sm_75", "sm_80", "sm_90a", "sm_100", "compute_100")


@pytest.fixture
def mock_gpus(monkeypatch):
    def patch_cuda(*capabilities, architectures=ARCHITECTURES, driver_error=None):
        def is_available():
            if driver_error:
                warnings.warn(f"CUDA initialization: {driver_error}", stacklevel=1)
            return not driver_error

        def init_cuda():
            if driver_error:
                raise RuntimeError(driver_error)

        def get_device_capability(device):
            init_cuda()
            return capabilities[getattr(device, "index", device)]

        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "init", init_cuda)
        monkeypatch.setattr(torch.cuda, "get_device_capability", get_device_capability)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))
        devices._warn_once.cache_clear()

    return patch_cuda


@pytest.mark.parametrize(
    ("capability", "driver_error", "expected_message"),
    [((8, 6), OLD_DRIVER_ERROR, "too old (found version 11040)"), ((6, 1), None, "6.1"), ((7, 0), None, "7.0")],
)
def test_unusable_gpu_falls_back_to_cpu_with_one_warning_or_raises_if_requested(
    mock_gpus, capsys, recwarn, capability, driver_error, expected_message
):
    mock_gpus(capability, driver_error=driver_error)
    assert resolve_devices("auto") == resolve_devices("auto") == [torch.device("cpu")]
    (line,) = capsys.readouterr().err.splitlines()
    assert "Using the CPU" in line and expected_message in line and not recwarn
    for setting in ("cuda", "cuda:0"):
        with pytest.raises(InputError) as raised:
            resolve_devices(setting)
        assert expected_message in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("capability", "architectures"), [((8, 9), ARCHITECTURES), ((12, 0), ARCHITECTURES), ((9, 4), ["gfx942"])]
)
def test_supported_gpu_is_selected_without_a_warning(mock_gpus, capsys, capability, architectures):
    mock_gpus(capability, architectures=architectures)
    assert resolve_devices("auto") == resolve_devices("cuda") == [torch.device("cuda:0")]
    assert not capsys.readouterr().err


def test_unusable_gpus_are_excluded(mock_gpus, capsys):
    mock_gpus((5, 2), (9, 0))
    assert resolve_devices("auto") == [torch.device("cuda:1")]
    assert "GPU 0" in capsys.readouterr().err
    with pytest.raises(InputError, match="finds 2"):
        resolve_devices("cuda:2")


def test_auto_selects_cpu_without_a_warning_if_there_is_no_gpu(mock_gpus, capsys):
    mock_gpus()
    assert resolve_devices("auto") == [torch.device("cpu")] and not capsys.readouterr().err
    with pytest.raises(InputError, match="finds 0"):
        resolve_devices("cuda")


@pytest.mark.parametrize(
    ("capability", "inference_dtype", "training_dtype"),
    [((6, 1), "float32", "float32"), ((7, 5), "float16", "float32"), ((8, 0), "float16", "bfloat16")],
)
def test_gpu_dtypes_depend_on_compute_capability(mock_gpus, capability, inference_dtype, training_dtype):
    mock_gpus(capability)
    gpu = torch.device("cuda:0")
    assert select_inference_dtype(gpu) == getattr(torch, inference_dtype)
    assert select_training_dtype(gpu) == getattr(torch, training_dtype)


def test_mps_uses_float32_and_raises_if_unavailable(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    (device,) = resolve_devices("mps")
    assert device.type == "mps" and select_inference_dtype(device) == select_training_dtype(device) == torch.float32
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match="no Apple GPU"):
        resolve_devices("mps")
