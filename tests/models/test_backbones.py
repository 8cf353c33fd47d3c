import hashlib
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

from phmr.core.devices import select_inference_dtype
from phmr.core.errors import InputError
from phmr.models.backbones import FAMILIES, build_backbone, slowfast
from phmr.models.backbones.base import create_probe_pixels
from phmr.models.backbones.optimization import optimize_backbone
from phmr.models.backbones.slowfast import hub
from phmr.models.backbones.timm_image import pin_timm_name

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", [*FAMILIES, "resnet18.a1_in1k", "test_vit.r160_in1k", "test_efficientnet.r160_in1k"])
@torch.no_grad()
def test_every_backbone_has_its_declared_width_and_the_same_output_when_optimized(name):
    backbone = build_backbone(name, "untrained")
    pixels = create_probe_pixels(1, len(backbone.frames)).flip(2)
    expected = backbone(pixels)
    optimized = optimize_backbone(backbone, CPU, select_inference_dtype(CPU))
    assert expected.shape == (1, backbone.width)
    assert optimized is not backbone
    assert torch.cosine_similarity(optimized(pixels), expected).min() >= 0.999


def test_an_untagged_name_is_pinned_to_its_default_weight_tag():
    assert pin_timm_name("resnet152") != pin_timm_name("resnet152.tv_in1k") == "resnet152.tv_in1k"


def test_half_precision_is_chosen_by_capability(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert select_inference_dtype(CPU) == torch.float32


@pytest.mark.parametrize("is_zip", [True, False])
def test_slowfast_loads_a_torch_hub_checkpoint(tmp_path, monkeypatch, is_zip):
    state = hub.slowfast_r50().state_dict()
    file = tmp_path / "hub" / "checkpoints" / hub.checkpoint_paths["slowfast_r50"].rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save({"model_state": state, "epoch": 195}, file, _use_new_zipfile_serialization=is_zip)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(slowfast, "PRETRAINED_SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
    for weights in ("pretrained", str(file)):
        loaded = build_backbone("slowfast_r50", weights).stages.state_dict()
        assert all(torch.equal(value, state[f"blocks.{key}"]) for key, value in loaded.items())


@pytest.mark.parametrize("name", ["model.safetensors", "resnet152.pth"])
def test_resnet_loads_from_timms_and_torchvisions_formats(tmp_path, name):
    import torchvision

    if name.endswith(".safetensors"):
        state = timm.create_model("resnet152").state_dict()
        safetensors.torch.save_file(state, tmp_path / name)
    else:
        state = torchvision.models.resnet152().state_dict()
        torch.save(state, tmp_path / name)
    loaded = build_backbone("resnet152.tv_in1k", str(tmp_path / name)).network.state_dict()
    assert all(torch.equal(value, state[key]) for key, value in loaded.items())


def test_a_failed_download_names_the_weights_setting(tmp_path, monkeypatch):
    def raise_connection_error(*arguments, **keywords):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", raise_connection_error)
    with pytest.raises(InputError, match=r'"video\.weights_3d": "FILE"'):
        build_backbone("slowfast_r50", "pretrained")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_weights_file_cant_run_code(tmp_path, is_zip):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model_state": TouchOnUnpickle()}, tmp_path / "w.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError, match="could run code"):
        build_backbone("slowfast_tiny", str(tmp_path / "w.pth"))
    assert not (tmp_path / "ran").exists()
