"""Frozen convolutions and linear layers that keep their weights in oneDNN's own layout.

On a CPU, torch lays a convolution's weights out again at every call. It also gives linear layers and most 1×1
convolutions to MKL, which uses half of an AMD processor's vector width.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Apply = Callable[[Tensor], Tensor]

_ONEDNN = torch.ops.mkldnn
_LEAST_PRODUCTS = 2**22
"""For less work, setting oneDNN up for a new shape costs more than it saves."""
_THIN_CHANNELS = 16
_PLAIN: tuple[Any, ...] = ("none", [], "")


def pack(module: nn.Module) -> None:
    """Change the plain layers of `module` in place. Their weights must never change afterwards."""
    if not _can_pack():
        return
    for part in module.modules():
        if type(part) is nn.Linear:
            part.__class__ = PackedLinear
        elif type(part) is nn.Conv2d and part.padding_mode == "zeros" and not isinstance(part.padding, str):
            part.__class__ = PackedConv2d


@functools.cache
def _can_pack() -> bool:
    """Whether this torch has oneDNN, and private operators for it that take and compute what they are expected to."""
    with torch.random.fork_rng([]):
        x = torch.rand(2, 4, 5, 5).contiguous(memory_format=torch.channels_last)
        linear, convolution = PackedLinear(5, 3).requires_grad_(False), PackedConv2d(4, 4, 3).requires_grad_(False)
    try:
        pairs = (linear._multiply(x), nn.Linear.forward(linear, x)), (convolution(x), nn.Conv2d.forward(convolution, x))
        return all(torch.allclose(packed, plain, atol=1e-5) for packed, plain in pairs)
    except (AttributeError, RuntimeError):
        return False


class _Affine(torch.autograd.Function):
    """A map whose gradient is its transpose, so that no activation has to be kept."""

    @staticmethod
    def forward(context: Any, x: Tensor, apply: Apply, transpose: Apply) -> Tensor:
        context.transpose = transpose
        return apply(x).detach()  # Autograd would forbid changing a view in place.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transpose(gradient), None, None


def _suits(x: Tensor, weight: Tensor) -> bool:
    single = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and single and not weight.requires_grad and x.numel() > 0


class _Layouts:
    """A weight in each of the few layouts that oneDNN picks by the input's shape and the number of threads.

    Given another layout, it converts the weight at every call, which can take several times as long as the call.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._by_call: dict[tuple[Any, ...], Tensor] = {}
        self._by_layout: dict[bytes, Tensor] = {}

    def multiply(self, x: Tensor, bias: Tensor | None) -> Any:
        rows = 1 if x.shape[:-1].numel() == 1 else 64  # Only a single row has a layout of its own.
        return _ONEDNN._linear_pointwise(x, self._for(_ONEDNN._reorder_linear_weight, rows), bias, *_PLAIN)

    def convolve(self, x: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
        """`geometry` is the padding, stride, dilation and groups."""
        weight = self._for(_ONEDNN._reorder_convolution_weight, *geometry, x.shape)
        return _ONEDNN._convolution_pointwise(x, weight, bias, *geometry, *_PLAIN)

    def _for(self, reorder: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if (call := (torch.get_num_threads(), *arguments)) not in self._by_call:
            packed = reorder(self._weight, *arguments)
            layout = _ONEDNN._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._by_call[call] = self._by_layout.setdefault(layout, packed)
        return self._by_call[call]


class PackedLinear(nn.Linear):
    @functools.cached_property
    def _packed(self) -> _Layouts:
        return _Layouts(self.weight)

    @functools.cached_property
    def _transposed(self) -> _Layouts:
        return _Layouts(self.weight.T)

    def forward(self, input: Tensor) -> Any:
        if not _suits(input, self.weight) or input.ndim < 2 or input.numel() * self.out_features < _LEAST_PRODUCTS:
            return super().forward(input)
        return _Affine.apply(input, self._multiply, self._transpose) if input.requires_grad else self._multiply(input)

    def _multiply(self, x: Tensor) -> Any:
        return self._packed.multiply(x, self.bias)

    def _transpose(self, x: Tensor) -> Any:
        return self._transposed.multiply(x, None)


class PackedConv2d(nn.Conv2d):
    """It takes over only for channels-last input, so that its output has the layout that torch's would have."""

    padding: tuple[int, int]

    @functools.cached_property
    def _packed(self) -> _Layouts:
        return _Layouts(self.weight)

    @functools.cached_property
    def _transposed(self) -> _Layouts:
        """With a stride, one unstrided convolution gives each phase of it as channels of its own."""
        stride, (down, across) = self.stride[0], self._taps
        rest = (0, across * stride - self.kernel_size[1], 0, down * stride - self.kernel_size[0])
        phases = functional.pad(self.weight, rest).unflatten(3, (across, stride)).unflatten(2, (down, stride))
        return _Layouts(phases.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2).contiguous())

    @property
    def _taps(self) -> list[int]:
        """The sides of the transposed kernel."""
        return [-(-side // self.stride[0]) for side in self.kernel_size]

    def forward(self, input: Tensor) -> Any:
        if not input.requires_grad:
            return self.convolve(input, self.padding)
        if self._takes(input) and self.stride == (1, 1) and self.groups == 1 and min(self._rim) >= 0:
            return _Affine.apply(input, lambda x: self.convolve(x, self.padding), self._transpose)
        if self._takes(input) and self._thin:
            spread = functools.partial(self._transpose_strided, input.shape[2:])
            return _Affine.apply(input, lambda x: self.convolve(x, self.padding), spread)
        return super().forward(input)

    def convolve(self, x: Tensor, padding: tuple[int, int]) -> Any:
        if not self._takes(x) or self.in_channels == 1:  # For one channel, torch's own is the faster.
            return torch.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
        return self._packed.convolve(x, self.bias, padding, self.stride, self.dilation, self.groups)

    def _takes(self, x: Tensor) -> bool:
        return _suits(x, self.weight) and x.ndim == 4 and x.stride(1) == 1

    @property
    def _rim(self) -> tuple[int, ...]:
        """The padding of the transposed convolution."""
        return tuple(d * (k - 1) - p for d, k, p in zip(self.dilation, self.kernel_size, self.padding, strict=True))

    def _transpose(self, x: Tensor) -> Any:
        return self._transposed.convolve(x, None, self._rim, self.stride, self.dilation, 1)

    @property
    def _thin(self) -> bool:
        """Whether it is strided and has so few input channels that torch's backward pass leaves most lanes empty."""
        plain = self.groups == 1 and self.dilation == (1, 1) and 1 < self.stride[0] == self.stride[1]
        return plain and self.in_channels <= _THIN_CHANNELS and min(self.kernel_size) >= self.stride[0]

    def _transpose_strided(self, size: torch.Size, x: Tensor) -> Tensor:
        """The phases of the stride, woven together."""
        stride, (down, across) = self.stride[0], self._taps
        x = x.contiguous(memory_format=torch.channels_last)
        phases = self._transposed.convolve(x, None, (down - 1, across - 1), (1, 1), (1, 1), 1).permute(0, 2, 3, 1)
        rows, height, width, _ = phases.shape
        woven = phases.unflatten(3, (stride, -1)).transpose(2, 3).reshape(rows, height * stride, width * stride, -1)
        top, left = self.padding
        edges = (0, 0, -left, size[1] + left - width * stride, -top, size[0] + top - height * stride)
        return functional.pad(woven, edges).permute(0, 3, 1, 2)
