"""The ways in which `auto` lowers the margin of one class over another."""

import contextlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quintain.tasks.blackbox.attacks.gradient.loop import Descent, Runs, rival_margin
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import per_image, steepest
from quintain.tasks.nn.softening import SoftenedRelu

_SOFT_SHARE, _NOISY_SHARE = 0.5, 0.8
"""Of the steps. The last ones follow the true gradient."""


@dataclass(frozen=True)
class Recipe:
    """Steps with momentum, whose size falls from 2·eps to nothing along a cosine."""

    steps: int
    momentum: float = 0.5
    softness: float = 0
    """How far ReLUs are softened at first."""
    noise: float = 0
    """How far from the iterate the gradient is taken at first, in units of eps. It anneals with the step."""
    random_start: bool = False


class MarginDescent(Descent):
    def __init__(self, recipe: Recipe, runs: Runs) -> None:
        super().__init__(runs, recipe.steps + 1)
        self.recipe = recipe
        if recipe.random_start:
            self.x = self.project(self.noise(0).add_(self.images))
        self.iterate = self.x

    def loss(self, logits: Tensor, aims: Tensor, margin: Tensor) -> Tensor:
        return rival_margin(logits, aims, margin)

    def differentiates(self, step: int) -> bool:
        return step < self.recipe.steps

    def setting(self, step: int) -> contextlib.AbstractContextManager[object]:
        softness = self.recipe.softness * (1 - step / (_SOFT_SHARE * self.recipe.steps))
        return SoftenedRelu(softness) if softness > 0 else contextlib.nullcontext()

    def advance(self, step: int, loss: Tensor, margin: Tensor, gradient: Tensor) -> None:
        if not self.differentiates(step):
            return
        recipe, norm = self.recipe, self.threat.norm
        if norm == "l2":  # Pushing a pixel out of its range would spend the step's length on nothing.
            gradient = gradient * torch.where(gradient > 0, self.iterate > 0, self.iterate < 1)
        gradient = steepest(gradient, "l2")
        self.velocity: Tensor = gradient.add_(self.velocity, alpha=recipe.momentum) if step else gradient
        size = 2 * self.threat.eps * self._cooling(step)
        self.x = self.iterate = self.project(self.iterate.sub(steepest(self.velocity, norm), alpha=size))
        if recipe.noise and step + 1 < _NOISY_SHARE * recipe.steps:
            self.x = self.project(self.iterate.add(self.noise(step + 1), alpha=recipe.noise * self._cooling(step + 1)))

    def _cooling(self, step: int) -> float:
        return (1 + math.cos(math.pi * step / self.recipe.steps)) / 2


class CornerSearch(Descent):
    """Square's L∞ moves, from the best point that gradients found. It reads no gradient."""

    def __init__(self, steps: int, points: Tensor, runs: Runs) -> None:
        super().__init__(runs, steps)
        self.x = self.kept = points[to_device(runs.owners, points.device)]
        self.lowest = self.x.new_full((len(self.x), 1, 1, 1), torch.inf, dtype=torch.float64)

    def differentiates(self, step: int) -> bool:
        return False

    def advance(self, step: int, loss: Tensor, margin: Tensor, gradient: Tensor) -> None:
        loss = per_image(loss)
        self.kept, self.lowest = torch.where(loss < self.lowest, self.x, self.kept), torch.minimum(loss, self.lowest)
        channels, height, width = self.x.shape[1:]
        side = max(1, round(min(height, width) / 4 * (1 - step / self.passes)))
        draws = streams.uniform(self.streams, step, 2 + channels, 1, 1)
        down = torch.arange(height, device=draws.device)[:, None] - (draws[:, :1] * (height - side + 1)).floor_()
        across = torch.arange(width, device=draws.device) - (draws[:, 1:2] * (width - side + 1)).floor_()
        window = ((down >= 0) & (down < side)) & ((across >= 0) & (across < side))
        self.x = torch.where(window, torch.where(draws[:, 2:] < 0.5, self.low, self.high), self.kept)
