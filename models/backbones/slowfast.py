"""SlowFast 8x8 from pytorchvideo: R50 for Kinetics-400, and a tiny variant for the demo."""

from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from phmr.core.errors import InputError
from phmr.models.backbones.base import (
    FRAMES,
    Backbone,
    calibrate_batch_norms,
    create_unavailable_error,
    load_weights,
    use_seed,
)
from phmr.models.backbones.convolutions import FusedBlock, FusedConv, fold_batch_norms, pack_time_into_channels
from phmr.models.backbones.downloads import load_from_url
from phmr.models.checkpoint_formats import read_checkpoint

# pytorchvideo imports fvcore, which compiles unused losses with TorchScript. PyTorch has removed TorchScript.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    from pytorchvideo.models.hub import slowfast as hub

SLOW_FRAMES = [0, 4, 8, 13, 17, 22, 26, 31]
# `pretrained` is part of the feature key, so it must always mean this file. pytorchvideo publishes no checksum:
# this is the one that several independent projects record for SLOWFAST_8x8_R50.pyth.
PRETRAINED_SHA256 = "454f39e1c1f985df2bee2aa27887ed53ff56e74ed8b8cca11203a1a1264d7cc2"
# The number of channels that fills a SIMD register.
_SIMD_CHANNELS = 16
_MAX_PACKED_FRAMES = 4


class SlowFast(Backbone):
    """SlowFast without its classifier."""

    frames = tuple(range(FRAMES))
    crop = True
    # The number of consecutive frames in the channel axis of the fast pathway's input.
    pack = 1

    def __init__(self, *, network: Any) -> None:
        super().__init__(mean=[0.45] * 3, std=[0.225] * 3)
        # The remaining blocks are a fixed-size pooling layer and the classifier.
        self.stages: Any = network.blocks[:5]
        last_pathways = self.stages[-1].multipathway_blocks
        self.width = sum(pathway.res_blocks[-1].branch2.conv_c.out_channels for pathway in last_pathways)

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode `pixels` (B, 32, H, W, 3) as (B, width): the mean-pooled slow pathway, then the fast pathway."""
        # Packing uint8 frames moves a quarter of the memory that float32 would.
        packed = _repack_frames(pixels.permute(0, 4, 1, 2, 3), self.pack).permute(0, 2, 3, 4, 1)
        pathways = [self.scaled(frames).permute(0, 4, 1, 2, 3) for frames in (pixels[:, SLOW_FRAMES], packed)]
        for stage in self.stages:
            pathways = stage(pathways)
        slow = pathways[0]
        fast = _repack_frames(pathways[1], 1)
        return torch.cat([pathway.mean((2, 3, 4), dtype=torch.float32) for pathway in (slow, fast)], dim=1)

    def optimize_for_inference(self, dtype: torch.dtype, keep_stem_float32: bool) -> None:
        """Fold the batch norms, fuse the layers, and pack the fast pathway's frames into channels."""
        self.dtype = dtype
        fold_batch_norms(self.stages)
        stem_dtype = torch.float32 if keep_stem_float32 else dtype
        stage_dtypes = [stem_dtype] * 2 + [dtype] * 3
        self.stages = nn.ModuleList(map(_FusedStage, self.stages, stage_dtypes))
        self.pack = self.stages[0].pack


def _repack_frames(x: Tensor, pack_size: int) -> Tensor:
    """Repack the fast pathway `x` (B, C * n, 32 / n, H, W), for any n, as (B, C * pack_size, 32 / pack_size, H, W)."""
    batch_size, channel_count, step_count, height, width = x.shape
    input_pack_size = FRAMES // step_count
    if input_pack_size == pack_size:
        return x
    channels_last = x.permute(0, 2, 3, 4, 1)
    if input_pack_size > pack_size:
        repacked = channels_last.unflatten(4, (input_pack_size // pack_size, -1)).permute(0, 1, 4, 2, 3, 5)
    else:
        # Stacking single channels is five times faster than a permutation with such a short last axis.
        merged_step_count = pack_size // input_pack_size
        planes: list[Tensor] = []
        for offset in range(merged_step_count):
            planes.extend(channels_last[:, offset::merged_step_count].unbind(4))
        repacked = torch.stack(planes, 4)
    output_channel_count = channel_count * pack_size // input_pack_size
    return repacked.reshape(batch_size, FRAMES // pack_size, height, width, output_channel_count).permute(0, 4, 1, 2, 3)


class _SpatialPool(nn.Module):
    """The stem's max pooling, applied per frame: PyTorch's 2D kernel is several times faster than its 3D one."""

    def forward(self, x: Tensor) -> Tensor:
        """Pool `x` (B, C, T, H, W) to (B, C, T, H / 2, W / 2)."""
        frames = x.transpose(1, 2).flatten(0, 1)
        return nn.functional.max_pool2d(frames, 3, 2, 1).unflatten(0, (len(x), -1)).transpose(1, 2)


class _FusedStage(nn.Module):
    """One fused stage of both pathways. The narrow fast pathway packs `pack` frames to fill a SIMD register."""

    def __init__(self, stage: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        slow, fast = stage.multipathway_blocks
        narrowest_conv = fast.conv if hasattr(fast, "conv") else fast.res_blocks[0].branch2.conv_a
        self.pack = min(_MAX_PACKED_FRAMES, max(1, _SIMD_CHANNELS // narrowest_conv.out_channels))
        self.slow = self._fuse_pathway(slow, 1)
        self.fast = self._fuse_pathway(fast, self.pack)
        lateral = getattr(stage.multipathway_fusion, "conv_fast_to_slow", None)
        self.lateral = FusedConv(pack_time_into_channels(lateral, self.pack, 1), dtype) if lateral else None

    def _fuse_pathway(self, pathway: Any, pack_size: int) -> nn.Module:
        def pack_conv(conv: nn.Conv3d) -> nn.Conv3d:
            return pack_time_into_channels(conv, pack_size, pack_size) if pack_size > 1 else conv

        if hasattr(pathway, "conv"):  # The stem.
            return nn.Sequential(FusedConv(pack_conv(pathway.conv), self.dtype), _SpatialPool())
        blocks = []
        for block in pathway.res_blocks:
            convs = (block.branch2.conv_a, block.branch2.conv_b, block.branch2.conv_c)
            branch = [pack_conv(conv) for conv in convs]
            projection = pack_conv(block.branch1_conv) if block.branch1_conv else None
            blocks.append(FusedBlock(branch, projection, self.dtype))
        return nn.Sequential(*blocks)

    def forward(self, pathways: list[Tensor]) -> list[Tensor]:
        """Apply the stage to `pathways`: slow (B, C, 8, H, W) and fast (B, c * n, 32 / n, H, W), for any pack size n.

        Return slow (B, C', 8, H', W') and fast (B, c' * pack, 32 / pack, H', W').
        """
        slow = self.slow(pathways[0])
        fast = self.fast(_repack_frames(pathways[1].to(self.dtype), self.pack))
        if self.lateral:
            slow = torch.cat([slow, self.lateral(fast)], dim=1)
        return [slow, fast]


def create_stock_network(name: str) -> Any:
    """Create pytorchvideo's network `name`, with random weights."""
    if name == "slowfast_r50":
        return hub.slowfast_r50()
    stem_widths: Any = (8, 1)
    network: Any = hub.create_slowfast(stem_dim_outs=stem_widths)
    for stage in network.blocks[1:5]:
        for pathway in stage.multipathway_blocks:
            pathway.res_blocks = pathway.res_blocks[:1]
    return network


def build(name: str, weights: str) -> Backbone:
    """Create the SlowFast variant `name` with `weights`: `pretrained`, `untrained` or a checkpoint file."""
    with use_seed(0):
        network = create_stock_network(name)
        backbone = SlowFast(network=network)
        if weights == "untrained":
            calibrate_batch_norms(backbone)
            return backbone
    if weights != "pretrained":
        load_weights(network, weights, name)
    elif name not in hub.checkpoint_paths:
        raise InputError(f"{name} has no pretrained weights; set video.weights_3d to a file or to untrained")
    else:
        url = hub.checkpoint_paths[name]
        try:
            checkpoint = load_from_url(url, PRETRAINED_SHA256, read_checkpoint)
            network.load_state_dict(checkpoint["model_state"])
        except Exception as error:  # A connection error and a checksum mismatch have the same fix.
            raise create_unavailable_error(f"{name} from {url}", "video.weights_3d", error) from None
    return backbone
