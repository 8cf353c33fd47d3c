"""All uses of PyTorch's private oneDNN API. Any release may change it, so each call is tested before use."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional

# A convolution's padding, stride, dilation and groups.
Geometry = tuple[list[int], list[int], list[int], int]


def has_cpu_bfloat16() -> bool:
    """Return whether this CPU has native bfloat16 instructions."""
    with suppress(AttributeError, TypeError):
        return torch.cpu._is_avx512_bf16_supported() is True
    return False


class PackedConvolution:
    """`relu(conv(x) + shortcut)` as one oneDNN call, on prepacked weights and channels-last tensors.

    Check `can_pack_convolution` before use.
    """

    def __init__(self, weight: Tensor, bias: Tensor, geometry: Geometry, *, relu: bool) -> None:
        self.weight = weight
        self.bias = bias
        self.geometry = geometry
        self.activation = "relu" if relu else "none"
        self.packed: dict[torch.Size, Tensor] = {}

    def __call__(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Convolve `x` of shape (B, C, [T,] H, W). `shortcut` has the output's shape, and is overwritten."""
        ops = torch.ops.mkldnn
        # The optimal layout depends on the input shape. Only the latest one is cached, to bound memory use.
        weight = self.packed.get(x.shape)
        if weight is None:
            weight = ops._reorder_convolution_weight(self.weight, *self.geometry, list(x.shape))
            self.packed = {x.shape: weight}
        arguments = (x, weight, self.bias, *self.geometry)
        if shortcut is None:
            return ops._convolution_pointwise(*arguments, self.activation, [], "")
        return ops._convolution_pointwise_.binary(shortcut, *arguments, "add", 1.0, self.activation, [], "")


class PackedLinear(nn.Module):
    """A linear layer whose weight is packed for oneDNN once, not per call. Check `can_pack_linear` before use."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), None)
        self.bias = bias
        self.dtype = weight.dtype

    @property
    def weight(self) -> Tensor:
        """A dense copy of the weight, for networks that access it directly, such as Mamba."""
        return self.packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` of shape (..., in_features) to (..., out_features)."""
        return torch.ops.mkldnn._linear_pointwise(x.to(self.dtype).contiguous(), self.packed, self.bias, "none", [], "")


def pack_linear_layers(network: nn.Module, dtype: torch.dtype) -> None:
    """Replace each CPU `nn.Linear` in `network` with a `PackedLinear`, if `dtype` is bfloat16, where it is faster."""
    if dtype != torch.bfloat16 or not can_pack_linear(dtype):
        return
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and layer.weight.is_cpu:
                bias = None if layer.bias is None else layer.bias.to(dtype)
                setattr(parent, name, PackedLinear(layer.weight.to(dtype), bias))


def can_pack_convolution(layout: torch.memory_format, dtype: torch.dtype) -> bool:
    """Return whether `PackedConvolution` matches PyTorch's public convolution for `layout` and `dtype`."""
    axis_count = 2 if layout == torch.channels_last else 3
    convolve = functional.conv2d if axis_count == 2 else functional.conv3d
    x, weight, bias = _create_test_tensors(dtype, (1, 2, *[9] * axis_count), (4, 2, *[2] * axis_count), (4,))
    x = x.contiguous(memory_format=layout)
    weight = weight.contiguous(memory_format=layout)
    expected = convolve(x, weight, bias, padding=1, stride=2, dilation=3).contiguous(memory_format=layout)
    geometry = ([1] * axis_count, [2] * axis_count, [3] * axis_count, 1)
    without_relu = PackedConvolution(weight, bias, geometry, relu=False)
    with_relu = PackedConvolution(weight, bias, geometry, relu=True)
    return (
        _is_result_equal(lambda: without_relu(x), expected)
        and _is_result_equal(lambda: with_relu(x), expected.relu())
        and _is_result_equal(lambda: with_relu(x, torch.ones_like(expected)), (expected + 1).relu())
    )


def can_pack_linear(dtype: torch.dtype) -> bool:
    """Return whether `PackedLinear` matches `functional.linear` for `dtype`."""
    x, weight, bias = _create_test_tensors(dtype, (1, 3, 4), (5, 4), (5,))
    expected = functional.linear(x, weight, bias)
    is_output_equal = _is_result_equal(lambda: PackedLinear(weight, bias)(x), expected)
    return is_output_equal and _is_result_equal(lambda: PackedLinear(weight, bias).weight, weight)


def _create_test_tensors(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Create a tensor of small integers for each of `shapes`, so that sums are exact in any dtype and order."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-2, 3, shape, generator=generator).to(dtype) for shape in shapes]


def _is_result_equal(call: Callable[[], Tensor], expected: Tensor) -> bool:
    with suppress(Exception):  # A private API doesn't guarantee its exception types.
        return torch.equal(call(), expected)
    return False
