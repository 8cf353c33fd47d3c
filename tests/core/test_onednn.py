import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from phmr.core.devices import select_inference_dtype
from phmr.core.onednn import can_pack_convolution, can_pack_linear
from phmr.models import text_encoders
from phmr.models.backbones import build_backbone
from phmr.models.backbones.base import create_probe_pixels
from phmr.models.backbones.optimization import optimize_backbone

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[2]
OPERATIONS = ["_reorder_convolution_weight", "_convolution_pointwise", "_convolution_pointwise_"]
OPERATIONS += ["_reorder_linear_weight", "_linear_pointwise"]


def test_only_onednn_module_uses_private_torch_api():
    private_api_pattern = re.compile(r'(?<!")\btorch(\.\w+)*(\.ops\b|\._[^_])|from torch\S* import .*\b(_[^_]|ops\b)')
    files = [file for directory in (ROOT / "src/phmr").iterdir() for file in directory.rglob("*.py")]
    assert [file.name for file in files if private_api_pattern.search(file.read_text())] == ["onednn.py"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_installed_torch_supports_packed_operations():
    dtype = select_inference_dtype(CPU)
    assert can_pack_convolution(torch.channels_last, dtype) and can_pack_convolution(torch.channels_last_3d, dtype)
    assert can_pack_linear(dtype)


@pytest.fixture(params=["missing", "other arguments", "other results"])
def incompatible_torch(request, monkeypatch):
    def wrap_operation(operation):
        def call_operation(*arguments):
            return operation(*arguments, 0, 0) if request.param == "other arguments" else -operation(*arguments)

        call_operation.binary = call_operation
        return call_operation

    names = [] if request.param == "missing" else OPERATIONS
    mock_ops = SimpleNamespace(**{name: wrap_operation(getattr(torch.ops.mkldnn, name, None)) for name in names})
    if request.param == "other results":
        mock_ops._reorder_convolution_weight = mock_ops._reorder_linear_weight = lambda weight, *rest: weight
    monkeypatch.setattr(torch.ops, "mkldnn", mock_ops)


@pytest.fixture(scope="module", params=["resnet18.a1_in1k", "slowfast_tiny"])
def backbone(request):
    return build_backbone(request.param, "untrained")


@torch.no_grad()
def test_backbone_output_is_unchanged_without_private_api(backbone, incompatible_torch):
    pixels = create_probe_pixels(1, len(backbone.frames), 64)
    optimized = optimize_backbone(backbone, CPU, torch.float32)
    assert optimized is not backbone
    torch.testing.assert_close(optimized(pixels), backbone(pixels), atol=1e-4, rtol=1e-3)


def test_text_encoder_output_is_unchanged_without_private_api(incompatible_torch, text_models, monkeypatch):
    def encode_text(dtype):
        monkeypatch.setattr(text_encoders, "select_inference_dtype", lambda device: dtype)
        return text_encoders.SentenceEncoder(text_models["text_encoder"], CPU).encode(["Ann sits"])["Ann sits"].means

    np.testing.assert_allclose(encode_text(torch.bfloat16), encode_text(torch.float32), atol=0.1)


def test_cpu_uses_float32_if_the_bfloat16_query_fails(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda device: True, raising=False)
    assert select_inference_dtype(CPU) == torch.float32
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert select_inference_dtype(CPU) == torch.float32
