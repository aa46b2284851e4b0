"""A ReLU whose derivative also counts the units that are nearly on."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_COPYING = {functional.relu, torch.relu, Tensor.relu, torch.ops.aten.relu.default}
_IN_PLACE = {torch.relu_, Tensor.relu_, torch.ops.aten.relu_.default}


class SoftenedRelu(TorchFunctionMode):
    """Inside it, a ReLU keeps its value and has the derivative sigmoid(x / (`softness` · the row's RMS)).

    That is about the gradient averaged over a neighbourhood, for the price of one. It shows the way out of the flat
    regions that adversarial training leaves. After Zhang et al., "Backpropagating smoothly improves transferability
    of adversarial examples", 2021, with a width that follows each layer's scale.
    """

    def __init__(self, softness: float) -> None:
        super().__init__()
        self.softness = softness

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in _COPYING or func in _IN_PLACE) and args and args[0].requires_grad and args[0].ndim > 1:
            result = _Relu.apply(args[0], self.softness)
            return args[0].copy_(result) if func in _IN_PLACE or kwargs.get("inplace") else result
        return func(*args, **kwargs)


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, softness: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)
        context.slope = (x * (x.shape[1:].numel() ** 0.5 / softness / (length + 1e-12))).sigmoid_()
        return x.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.slope, None
