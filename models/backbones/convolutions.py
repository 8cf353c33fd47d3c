"""Function-preserving rewrites that speed up inference in a trained convolutional network."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from phmr.core.onednn import PackedConvolution, can_pack_convolution

Convolution = nn.Conv2d | nn.Conv3d


def fold_batch_norms(network: nn.Module) -> None:
    """Fold each batch norm into the convolution that is declared just before it."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, Convolution) and isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


class FusedConv(nn.Module):
    """`relu(conv(x) + shortcut)` in channels-last layout. On a CPU it is one oneDNN call, if PyTorch supports that."""

    weight: Tensor
    bias: Tensor

    def __init__(self, conv: Convolution, dtype: torch.dtype, *, relu: bool = True) -> None:
        super().__init__()
        assert conv.bias is not None and not isinstance(conv.padding, str)
        self.relu = relu
        self.padding = [int(size) for size in conv.padding]
        self.stride = [int(size) for size in conv.stride]
        self.dilation = [int(size) for size in conv.dilation]
        self.groups = conv.groups
        self.layout = torch.channels_last if isinstance(conv, nn.Conv2d) else torch.channels_last_3d
        self.weight = conv.weight.detach().to(dtype).contiguous(memory_format=self.layout)
        self.bias = conv.bias.detach().to(dtype)
        self.packed = None
        if self.weight.is_cpu and can_pack_convolution(self.layout, dtype):
            geometry = (self.padding, self.stride, self.dilation, self.groups)
            self.packed = PackedConvolution(self.weight, self.bias, geometry, relu=relu)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Convolve `x` (B, C, [T,] H, W) to (B, C', [T',] H', W').

        `shortcut` has the output's shape, and may be overwritten.
        """
        x = x.to(self.bias.dtype).contiguous(memory_format=self.layout)
        if shortcut is not None:
            shortcut = shortcut.to(x.dtype).contiguous(memory_format=self.layout)
        if self.packed:
            return self.packed(x, shortcut)
        convolve = functional.conv2d if x.dim() == 4 else functional.conv3d
        y = convolve(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
        y = y if shortcut is None else y.add_(shortcut)
        return y.relu_() if self.relu else y


class FusedBlock(nn.Module):
    """A residual block: convolutions with ReLU between them, added to the input or its projection."""

    def __init__(self, branch: Sequence[Convolution], projection: Convolution | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.inner = nn.Sequential(*(FusedConv(conv, dtype) for conv in branch[:-1]))
        self.last = FusedConv(branch[-1], dtype)
        self.projection = FusedConv(projection, dtype, relu=False) if projection else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` (B, C, [T,] H, W) to (B, C', [T',] H', W'). `x` may be overwritten."""
        return self.last(self.inner(x), self.projection(x))


def pack_time_into_channels(conv: nn.Conv3d, frames_in: int, frames_out: int) -> nn.Conv3d:
    """Rewrite `conv` for tensors whose channel axis holds `frames_in` (input) or `frames_out` (output) frames.

    The weights become block-Toeplitz. That takes more arithmetic, but has enough channels to fill a SIMD register.
    """
    assert conv.bias is not None and not isinstance(conv.padding, str)
    out_channels, in_channels, tap_count, *spatial_kernel = conv.weight.shape
    taps = []
    for output_frame in range(frames_out):
        for tap in range(tap_count):
            step, input_frame = divmod(output_frame * conv.stride[0] + tap - conv.padding[0], frames_in)
            taps.append((output_frame, tap, step, input_frame))
    radius = max(abs(step) for _, _, step, _ in taps)
    weight = conv.weight.new_zeros(frames_out, out_channels, frames_in, in_channels, 2 * radius + 1, *spatial_kernel)
    for output_frame, tap, step, input_frame in taps:
        weight[output_frame, :, input_frame, :, step + radius] = conv.weight[:, :, tap]
    stride = (conv.stride[0] * frames_out // frames_in, conv.stride[1], conv.stride[2])
    packed = nn.Conv3d(1, 1, 1, stride, (radius, conv.padding[1], conv.padding[2]), device="meta")
    packed.weight = nn.Parameter(weight.flatten(2, 3).flatten(0, 1), requires_grad=False)
    packed.bias = nn.Parameter(conv.bias.repeat(frames_out), requires_grad=False)
    return packed
