"""A model in the memory of the program that calls `evaluate`."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quintain.core.live import LiveObject
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, out_of_memory
from quintain.core.steps import Array, Context
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Mean, Std
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.victim import Deployed, Network, Victim, count_weights
from quintain.tasks.nn.borrowing import Borrowed


class Live(Victim, name="live"):
    """The module or function that was given to `evaluate`. A campaign file cannot name one."""

    model: LiveObject
    """Its id, which is drawn afresh for each call, so that no result is taken from the cache."""
    mean: Mean = None
    """What the model expects to have been subtracted from pixels in [0, 1]."""
    std: Std = None
    """What it expects them to have been divided by after that."""
    output: Literal["auto", "logits", "probabilities"] = "auto"
    """What the model returns."""

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        module = self.model.get()
        return Deployed(
            network=LiveNetwork(victim=self, optimize=self.optimize),
            frame=data.frame(planner, "test"),
            classes=data.listed_classes(planner),
            weights=module.weights if isinstance(module, Adapter) else count_weights(module),
            output=self.output,
            own_scaling=True,
        )


class LiveNetwork(Network, name="live"):
    victim: Live

    def build(self, context: Context) -> nn.Module:
        return normalised(self.victim.model.get(), self.victim.mean, self.victim.std)


class Adapter(nn.Module):
    """Calls a function with images as it takes them. Whatever it holds stays on its own device."""

    def __init__(self, function: Callable[[Any], Any], like: Tensor, layout: str, arrays: bool) -> None:
        super().__init__()
        self.held = function, like  # In a tuple, neither becomes a part of this module.
        self.layout, self.arrays = layout, arrays
        self.weights = 0

    def forward(self, x: Tensor) -> Any:
        function, like = self.held
        shown = {"NCHW": x, "NHWC": x.movedim(1, 3), "NHW": x[:, 0]}[self.layout].to(like).contiguous()
        answer = function(shown.numpy(force=True) if self.arrays else shown)
        if (isinstance(answer, list) and not isinstance(answer[0], Tensor)) or (
            hasattr(answer, "__array__") and not isinstance(answer, Tensor)
        ):
            answer = torch.tensor(np.asarray(answer))
        return tree_map_only(Tensor, lambda scores: scores.to(x.device), answer)


def as_module(
    model: Any, pixels: Array, layout: str, device: torch.device, borrowed: Borrowed
) -> tuple[nn.Module, torch.device]:
    """The model as a module of (N, C, H, W) floats, and its device. Each module that it calls is borrowed.

    It is tried on `pixels`, as a tensor and then as an array, each also in the `layout` of the user's images.
    """
    if not callable(model) or isinstance(model, type):
        raise QuintainError(f"The model must be an nn.Module or a function, not {model!r:.60}.")
    known = len(borrowed.modules)
    borrowed.add(model)
    failures = []
    for arrays, shown in itertools.product((False, True), dict.fromkeys(("NCHW", layout))):
        for _ in range(2):  # A first call may reveal modules, and with them the device and the precision.
            modules = list(borrowed.modules.values())[known:] or (
                [*model.modules()] if isinstance(model, nn.Module) else []
            )
            weights = [each for module in modules for each in module.parameters(False) if each.is_floating_point()]
            like = weights[0].new_empty(0).detach() if weights else torch.empty(0, dtype=torch.float32, device=device)
            adapter = Adapter(model, like, shown, arrays)
            try:
                with borrowed.adding_called(), torch.no_grad():
                    answer = adapter(torch.tensor(pixels))
            except Exception as error:
                if out_of_memory(error):
                    raise
                failures.append(error)
                continue
            if isinstance(answer, Tensor) and not answer.is_floating_point():
                raise QuintainError("The model returns whole numbers. It must return a score for each class.")
            adapter.weights = sum(each.numel() for each in weights)
            usual = like.is_cpu or (like.is_cuda and like.device.index == 0)
            alike = usual and all(each.device == like.device for each in weights)
            plain = isinstance(model, nn.Module) and alike and (shown, arrays) == ("NCHW", False)
            return (model if plain else adapter), like.device
    raise QuintainError(f"On images of shape {pixels.shape} the model raised {failures[1]!r}.") from failures[1]
