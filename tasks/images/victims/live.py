"""A model in the memory of the program that calls `evaluate`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.core.live import LiveObject
from quintain.core.steps import Context
from quintain.tasks.images.data.in_memory import LabelledImages
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Mean, Std
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.selection import OutputKey, Selected, choose_output, outputs_of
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
    output_key: OutputKey = None
    """Where the scores are if it returns several tensors: a place in a tuple, a key or an attribute."""
    threads: int = Field(1, ge=1)
    """CPU threads for a large model. In the calling process, as many as torch has there."""

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        network, frame = LiveNetwork(victim=self, optimize=self.optimize), data.frame(planner, "test")
        module = network.module()
        outputs = outputs_of(module, data.split(planner, "test", frame, None, [0]).load(planner, [0, 0])[0])
        path = choose_output(module, outputs, self.output_key, planner, data, frame)
        count, own = max(2, outputs[path].shape[1]), self.model.get()
        return Deployed(
            network=Selected(network=network, path=path, optimize=self.optimize) if path else network,
            frame=frame,
            classes=data.classes_of(planner, None, lambda: count),
            outputs=count,
            weights=own.weights if isinstance(own, Adapter) else count_weights(module),
            output=self.output,
            threads=self.threads,
            own_scaling=True,
        )


class LiveNetwork(Network, name="live"):
    victim: Live

    def build(self, context: Context) -> nn.Module:
        return self.module()

    def module(self) -> nn.Module:
        return normalised(self.victim.model.get(), self.victim.mean, self.victim.std)


class Adapter(nn.Module):
    """Calls a function with images as it takes them. Whatever it holds stays on its own device."""

    def __init__(
        self, function: Callable[[Any], Any], modules: list[nn.Module], device: torch.device, layout: str, arrays: bool
    ) -> None:
        """Its input takes after the first weight of `modules`, or else is float32 on `device`."""
        super().__init__()
        weight = next(_weights(modules), torch.empty(0, dtype=torch.float32, device=device))
        self.held = function, weight.detach().new_empty(0)  # In a tuple, neither becomes a part of this module.
        self.device, self.layout, self.arrays = weight.device, layout, arrays
        self.weights = 0
        self.detaches = False
        """Whether the function refuses a tensor that asks for a gradient."""

    def forward(self, x: Tensor) -> Any:
        function, like = self.held
        shown = {"NCHW": x, "NHWC": x.movedim(1, 3), "NHW": x[:, 0]}[self.layout].to(like).contiguous()
        shown = shown.detach() if self.detaches else shown
        answer = function(shown.numpy(force=True) if self.arrays else shown)
        if (self.arrays and isinstance(answer, list)) or (
            not isinstance(answer, Tensor) and hasattr(answer, "__array__")
        ):
            answer = torch.tensor(np.asarray(answer))
        return tree_map_only(Tensor, lambda scores: scores.to(x.device), answer)


def _weights(modules: list[nn.Module]) -> Iterator[Tensor]:
    return (each for module in modules for each in module.parameters(recurse=False) if each.is_floating_point())


def as_module(model: Any, images: LabelledImages, borrowed: Borrowed) -> tuple[nn.Module, torch.device]:
    """The model as a module of (N, C, H, W) floats, and its device. Each module that it calls is borrowed.

    It is tried on two images, as a tensor and then as an array, each also in the layout in which they were given.
    """
    pixels, errors = torch.tensor(images.pixels[[0, -1]]), []
    modules = borrowed.add(model)
    for arrays, layout in itertools.product((False, True), dict.fromkeys(("NCHW", images.form.layout))):
        for _ in range(2):  # A first call may reveal modules, and with them the device and the precision.
            adapter = Adapter(model, modules, images.device, layout, arrays)
            try:
                with borrowed.adding_called(modules), torch.no_grad():
                    answer = adapter(pixels.clone())
            except Exception as error:
                errors.append(error)
                continue
            if isinstance(answer, Tensor) and not answer.is_floating_point():
                raise QuintainError("The model returns whole numbers. It must return a score for each class.")
            adapter.weights = sum(weight.numel() for weight in _weights(modules))
            if not _needs(adapter, model):
                return model, adapter.device
            try:
                with torch.enable_grad():
                    adapter(pixels.clone().requires_grad_().clone())
            except Exception:
                adapter.detaches = True
            return adapter, adapter.device
    raise QuintainError(f"On images of shape {tuple(pixels.shape)} the model raised {errors[1]!r}.") from errors[1]


def _needs(adapter: Adapter, model: Any) -> bool:
    """Whether a host could not take the model as it is, or would have to move it."""
    if not isinstance(model, nn.Module) or adapter.arrays or adapter.layout != "NCHW":
        return True
    devices = {adapter.device, *(weight.device for weight in model.parameters())}
    return devices not in ({torch.device("cpu")}, {torch.device("cuda", 0)})
