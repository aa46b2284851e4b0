"""The fast minimum-norm attack."""

import functools
import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attacks.gradient.attack import GradientAttack
from quintain.tasks.blackbox.attacks.gradient.loop import Descent, Loop, Runs, length, rival_margin
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import per_image, project, steepest


class Fmn(GradientAttack, name="fmn"):
    """Finds each image's smallest perturbation, and so the curve of robust accuracy against the radius.

    Pintor, Roli, Brendel and Biggio, "Fast minimum-norm adversarial attacks through adaptive norm constraints",
    NeurIPS 2021, algorithm 1. Beside the paper's run there is one against each of the nearest `classes`, since the
    highest rival is not always the nearest. A step is clipped before it is projected, or it could stall short of the
    boundary. The search goes beyond the threat's radius, which decides only what
    counts as a success.
    """

    minimises = True

    steps: int = Field(100, ge=1)
    """Steps in each run, or as many as the budget allows."""
    step: Number | None = Field(None, gt=0)
    """α, the L2 length of the first step. By default 1 under L2 and 10 under L∞."""
    shrink: Number = Field(0.05, gt=0, lt=1)
    """γ, the share by which the radius first changes at each step."""
    classes: int = Field(4, ge=0)
    """Further runs, against this many classes in the order of their clean logits. 0 is the paper's attack."""

    @property
    def effort(self) -> int:
        return ((1 + self.classes) * self.steps + 1) * self.eot + 1

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        # The last query has the meter measure the example, so fewer runs and then fewer steps make room for it.
        passes = (meter.threat.budget - 1) // self.eot
        classes = 0 if meter.threat.target is not None else min(self.classes, max(0, (passes - 1) // self.steps - 1))
        loop = Loop(meter)
        self.runner(loop, classes)(functools.partial(_Steps, self, min(self.steps, passes)), self.name)
        owners = np.flatnonzero(np.isfinite(loop.merits) & (meter.remaining() > 0))
        if len(owners):
            denied = ~meter.query(owners, loop.points[to_device(owners, meter.device)]).fooled
            meter.doubts.update(dict.fromkeys(owners[denied].tolist(), "the defended model denied the nearest example"))
        if meter.random:
            meter.doubts.update(dict.fromkeys(range(len(loop.merits)), "a random model has no one boundary to measure"))
        return [meter.seen.get(owner) for owner in range(len(loop.merits))]


class _Steps(Descent):
    def __init__(self, attack: Fmn, steps: int, runs: Runs) -> None:
        super().__init__(runs, steps)
        self.first_step, self.first_shrink = attack.step or (1 if self.threat.norm == "l2" else 10), attack.shrink
        self.least = self.radius = self.x.new_full((len(self.x), 1, 1, 1), torch.inf)

    def loss(self, logits: Tensor, aims: Tensor, margin: Tensor) -> Tensor:
        return rival_margin(logits, aims, margin)

    def merit(self, margin: Tensor) -> Tensor:
        self.distance = length(self.x - self.images, self.threat.norm)
        return torch.where(margin < 0, self.distance.flatten().double(), margin + torch.inf)

    def advance(self, step: int, loss: Tensor, margin: Tensor, gradient: Tensor) -> None:
        cooling = (1 + math.cos(math.pi * step / self.passes)) / 2
        size = self.first_step * (0.01 + 0.99 * cooling)
        shrink = 0.001 + (self.first_shrink - 0.001) * cooling
        fooled = per_image(margin < 0)
        self.least = torch.where(fooled, torch.minimum(self.least, self.distance), self.least)

        dual = length(gradient, "l2") if self.threat.norm == "l2" else gradient.abs().sum((1, 2, 3), keepdim=True)
        # The clearance is added, or the estimate would close in on the boundary and never cross it.
        ahead = per_image(loss.abs() + 2 * (margin - loss).clamp(min=0)).to(dual.dtype)
        wider = torch.where(self.least.isfinite(), self.radius * (1 + shrink), self.distance + ahead / dual)
        radius = torch.where(fooled, torch.minimum(self.radius * (1 - shrink), self.least), wider)
        self.radius = radius.nan_to_num(0).clamp_(max=1 if self.threat.norm == "linf" else self.x[0].numel() ** 0.5)

        moved = self.x.sub(steepest(gradient, "l2"), alpha=size).clamp_(0, 1)
        self.x = project(moved, self.images, self.radius.flatten(), self.threat.norm)
