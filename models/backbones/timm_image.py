"""Any timm model, applied to a window's middle frame."""

import re
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torch.nn import functional

from phmr.core.errors import InputError
from phmr.models.backbones.base import (
    FRAMES,
    SIDE,
    Backbone,
    calibrate_batch_norms,
    create_unavailable_error,
    load_weights,
    use_seed,
)
from phmr.models.backbones.convolutions import FusedBlock, FusedConv, fold_batch_norms
from phmr.models.backbones.downloads import load_from_url
from phmr.models.checkpoint_formats import read_checkpoint
from phmr.models.hub_cache import pin_revision, verify_snapshot

_FUSIBLE_LAYERS = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, nn.Sequential, BasicBlock, Bottleneck)
# By torch.hub's convention, a checkpoint's file name ends in the start of its SHA-256.
_SHA256_IN_URL = re.compile(r"-([0-9a-f]{8,})\.pth$")


class TimmImage(Backbone):
    """A timm model without its classifier."""

    frames = (FRAMES // 2,)
    cpu_batch = 4
    gpu_batch = 128
    is_fused = False

    def __init__(self, *, network: Any) -> None:
        config = network.pretrained_cfg
        super().__init__(mean=config["mean"], std=config["std"])
        self.network = network
        self.width = getattr(network, "head_hidden_size", network.num_features)
        # Transformers with learned position embeddings accept only one input size, so they get a center crop.
        self.fixed_size = bool(config.get("fixed_input_size"))
        self.crop = self.fixed_size
        self.size = tuple(config["input_size"][1:])

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode `pixels` (B, 1, H, W, 3) as mean-pooled, L2-normalized features (B, width)."""
        images = self.scaled(pixels[:, 0]).permute(0, 3, 1, 2)
        if self.crop and self.size != (SIDE, SIDE):
            images = functional.interpolate(images, self.size, mode="bicubic", antialias=True)
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype != torch.float32 and not self.is_fused):
            feature_maps = self.network.forward_features(images)
        return functional.normalize(self.network.forward_head(feature_maps.float(), pre_logits=True), dim=1)

    def optimize_for_inference(self, dtype: torch.dtype, keep_stem_float32: bool) -> None:
        """Fuse the layers of a standard ResNet. Any other model only runs under autocast to `dtype`."""
        self.dtype = dtype
        network = self.network.to(memory_format=torch.channels_last)
        if not _is_fusible_resnet(network):
            return
        fold_batch_norms(network)
        network.add_module("conv1", FusedConv(network.conv1, torch.float32, relu=False))
        # With trained weights, nearly all of the bfloat16 error arises in the stem and the first block.
        last_float32_block = (1, 3) if keep_stem_float32 else (0, 0)
        for stage_index, stage in enumerate(_get_resnet_stages(network)):
            for block_index, block in enumerate(stage):
                block_dtype = torch.float32 if (stage_index, block_index) <= last_float32_block else dtype
                branch = [layer for layer in block.children() if isinstance(layer, nn.Conv2d)]
                projection = block.downsample[0] if block.downsample else None
                stage[block_index] = FusedBlock(branch, projection, block_dtype)
        self.is_fused = True


def _get_resnet_stages(network: Any) -> list[Any]:
    return [network.layer1, network.layer2, network.layer3, network.layer4]


def _is_fusible_resnet(network: Any) -> bool:
    """Return whether `network` is a ResNet with a single-convolution stem and only `_FUSIBLE_LAYERS` in its stages."""
    if type(network) is not ResNet or type(network.conv1) is not nn.Conv2d:
        return False
    return all(type(layer) in _FUSIBLE_LAYERS for stage in _get_resnet_stages(network) for layer in stage.modules())


def pin_timm_name(name: str) -> str:
    """Return `name` with its weight tag. The default tag of an untagged name differs between timm releases."""
    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError as error:
        raise InputError(f"video.backbone_2d: {error}") from None
    if config is None:
        raise InputError(f"video.backbone_2d: timm has no model called {name!r}")
    return f"{config.architecture}.{config.tag}" if config.tag else name


def _load_pretrained_network(name: str) -> Any:
    config: Any = timm.models.get_pretrained_cfg(name)

    def create_network(**source: Any) -> Any:
        # timm loads a few families non-strictly, as their checkpoints lack a head. The seed fixes its weights.
        with use_seed(0):
            return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source)

    def load_file(path: Path) -> Any:
        return create_network(state_dict=read_checkpoint(path))

    if config.hf_hub_id:
        pinned_repository = pin_revision(config.hf_hub_id)
        verify_snapshot(pinned_repository)
        return create_network(hf_hub_id=pinned_repository)
    if not config.url:
        raise ValueError(f"timm lists no pretrained weights for {name}")
    match = _SHA256_IN_URL.search(config.url)
    return load_from_url(config.url, match[1] if match else "", load_file)


def build(name: str, weights: str) -> Backbone:
    """Create the timm model `name` with `weights`: `pretrained`, `untrained` or a checkpoint file."""
    name = pin_timm_name(name)
    if weights == "pretrained":
        try:
            return TimmImage(network=_load_pretrained_network(name))
        except InputError:
            raise
        except Exception as error:  # The hub's client raises many exception types, which all have the same fix.
            raise create_unavailable_error(name, "video.weights_2d", error) from None
    with use_seed(0):
        backbone = TimmImage(network=timm.create_model(name))
        if weights != "untrained":
            load_weights(backbone.network, weights, name)
        elif not backbone.crop:
            calibrate_batch_norms(backbone)
    return backbone
