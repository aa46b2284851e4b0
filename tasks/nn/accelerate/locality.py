"""Which part of a traced network is local: the layers in which an edit to a few pixels changes only a few outputs."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from quintain.tasks.nn.accelerate.fusion import Halve
from quintain.tasks.nn.accelerate.packing import PackedConv2d

_POINTWISE_MODULES = (
    *(nn.BatchNorm2d, nn.Dropout, nn.Dropout2d, nn.ELU, nn.GELU, nn.Hardswish, nn.Identity, nn.LeakyReLU),
    *(nn.Mish, nn.PReLU, nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.SiLU, nn.Tanh),
)
_POINTWISE_CALLS = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, torch.add, torch.relu),
    *(functional.gelu, functional.leaky_relu, functional.relu, functional.silu),
)
_SPREAD = 0.8
"""A layer is no longer local once one pixel can reach this share of its side."""


@dataclass(frozen=True)
class Reach:
    """A sliding layer. Each of the first three fields has a value for the height and one for the width."""

    span: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    fill: float
    """What it pads with."""
    unpadded: Callable[[Tensor], Tensor]
    products: int = 0
    """The multiplications behind each output."""


@dataclass(frozen=True)
class Layer:
    shape: torch.Size
    """(C, H, W) of its output."""
    sources: tuple[fx.Node, ...]
    reach: Reach | None = None
    """None where each output depends on the same place alone."""

    @property
    def in_place(self) -> bool:
        """Whether it mixes channels at most, as a 1×1 convolution does."""
        return not self.reach or (self.reach.span == self.reach.stride == (1, 1) and not any(self.reach.padding))


def local_layers(network: fx.GraphModule, example: Tensor) -> dict[fx.Node, Layer]:
    """The input and every local node, in the order of the graph."""
    interpreter = fx.Interpreter(network, garbage_collect_values=False)
    interpreter.run(example[:1].clone())
    layers: dict[fx.Node, Layer] = {}
    spread: dict[fx.Node, int] = {}
    constant: set[fx.Node] = set()
    for node in network.graph.nodes:
        value, sources = interpreter.env[node], tuple(each for each in node.all_input_nodes if each not in constant)
        asks_type = node.target is getattr and node.args[1] in ("dtype", "device")
        if node.op != "placeholder" and (asks_type or not sources):
            if not isinstance(value, Tensor) or all(side == 1 for side in value.shape[-2:]):
                constant.add(node)
            continue
        if not (isinstance(value, Tensor) and value.ndim == 4 and all(each in layers for each in sources)):
            continue
        module = network.get_submodule(node.target) if node.op == "call_module" else None
        reach = _reach(module)
        pointwise = node.op == "placeholder" or _is_pointwise(node, module)
        if reach or (pointwise and all(layers[each].shape[1:] == value.shape[2:] for each in sources)):
            side = max((spread[each] for each in sources), default=1)
            side = (side + reach.span[0] - 2) // reach.stride[0] + 1 if reach else side
            if side < _SPREAD * value.shape[2]:
                layers[node], spread[node] = Layer(value.shape[1:], sources, reach), side
    return layers


def _is_pointwise(node: fx.Node, module: nn.Module | None) -> bool:
    if module is None:
        return node.op == "call_function" and node.target in _POINTWISE_CALLS
    return type(module) in _POINTWISE_MODULES and getattr(module, "track_running_stats", True)


def _pair(value: Any) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value, value)


def _reach(module: Any) -> Reach | None:
    if isinstance(module, Halve):
        return Reach((2, 2), (2, 2), (0, 0), -torch.inf, module)
    convolves = type(module) is PackedConv2d
    if not convolves and not (type(module) is nn.MaxPool2d and not module.return_indices):
        return None

    def unpadded(x: Tensor) -> Any:
        if convolves:
            return module.convolve(x, (0, 0))
        return functional.max_pool2d(x, module.kernel_size, module.stride, 0, module.dilation)

    span = tuple(d * (k - 1) + 1 for k, d in zip(_pair(module.kernel_size), _pair(module.dilation), strict=True))
    fill, products = (0, module.weight[0].numel()) if convolves else (-torch.inf, 0)
    return Reach(span, _pair(module.stride), _pair(module.padding), fill, unpadded, products)
