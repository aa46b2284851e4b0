"""Auto-PGD."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from quintain.tasks.blackbox.attacks.gradient.attack import Protocol
from quintain.tasks.blackbox.attacks.gradient.loop import Descent, Loop, Runs, rival_margin
from quintain.tasks.blackbox.harness.losses import loss_of
from quintain.tasks.nn.norms import per_image, project, steepest

_NEW_STEP = 0.75
"""α, the weight of a new step against the last."""
_RISING = 0.75
"""ρ, the share of steps that must improve the loss for the step size to stay."""


class Apgd(Protocol):
    objective: ClassVar[Literal["cross-entropy", "dlr", "targeted-dlr"]]

    steps: int = Field(100, ge=1)
    """Steps in each run."""

    @property
    def passes(self) -> int:
        return (self.steps + 1) * self.eot

    def descent(self, runs: Runs) -> Descent:
        return _Steps(self, runs)

    def descend(self, loop: Loop) -> None:
        self.runner(loop)(self.descent, self.name)


class ApgdCe(Apgd, name="apgd-ce"):
    """Descent on the cross-entropy, with momentum and a step that halves when progress stalls.

    Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse parameter-free
    attacks", ICML 2020, algorithm 1. The loss is computed in float64, and an image is left once it is broken.
    """

    objective = "cross-entropy"


class ApgdDlr(Apgd, name="apgd-dlr"):
    """`apgd-ce` on the difference of logits ratio, which no scaling of the logits changes.

    Croce and Hein, ICML 2020, equation 6. With two classes the ratio is undefined, and the margin serves.
    """

    objective = "dlr"
    can_target = False


class ApgdT(Apgd, name="apgd-t"):
    """`apgd-ce` on the targeted difference of logits ratio, once towards each of the nearest classes.

    Croce and Hein, ICML 2020, equation 7. An image's runs advance together. With fewer than four classes the ratio
    is undefined, and the margin serves.
    """

    objective = "targeted-dlr"
    can_target = False

    classes: int = Field(9, ge=1)
    """How many classes to try, in the order of their clean logits."""

    @property
    def passes(self) -> int:
        return self.eot + self.classes * super().passes

    def descend(self, loop: Loop) -> None:
        self.runner(loop, self.classes, free=False)(self.descent, self.name)


def checkpoints(steps: int) -> dict[int, int]:
    """The steps at which progress is checked, each with the number since the last."""
    found, at, period = {}, 0, max(int(0.22 * steps), 1)
    while (at := at + period) <= steps:
        found[at] = period
        period = max(period - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
    return found


class _Steps(Descent):
    def __init__(self, attack: Apgd, runs: Runs) -> None:
        super().__init__(runs, attack.steps + 1)
        self.objective, self.checkpoints = attack.objective, checkpoints(attack.steps)
        self.x = self.before = self.project(self.noise(0).add_(self.images))
        self.size = self.x.new_full((len(self.x), 1, 1, 1), 2 * self.threat.eps)
        self.improved = torch.zeros_like(self.size)
        self.halved = torch.ones_like(self.size, dtype=torch.bool)

    def loss(self, logits: Tensor, aims: Tensor, margin: Tensor) -> Tensor:
        if self.objective == "cross-entropy":
            return loss_of("cross-entropy", logits.log_softmax(1), aims[:, 0], self.threat.target is not None)
        places = 3 if self.objective == "dlr" else 4
        lead = rival_margin(logits, aims, margin)
        if logits.shape[1] < places:
            return lead
        top = logits.topk(places).values
        return lead / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)

    def differentiates(self, step: int) -> bool:
        return step < self.passes - 1

    def project(self, x: Tensor) -> Tensor:
        """Under L2 the paper scales before it clips."""
        return super().project(x) if self.threat.norm == "linf" else project(x, self.images, self.threat.eps, "l2")

    def advance(self, step: int, loss: Tensor, margin: Tensor, gradient: Tensor) -> None:
        if not self.differentiates(step):
            return
        x, direction, loss = self.x, steepest(gradient, self.threat.norm), per_image(loss)
        if step == 0:
            self.best, self.best_direction = x, direction
            self.lowest = self.lowest_checked = self.previous = loss
        else:
            better = loss < self.lowest
            self.best = torch.where(better, x, self.best)
            self.best_direction = torch.where(better, direction, self.best_direction)
            self.improved += loss < self.previous
            self.lowest, self.previous = torch.minimum(loss, self.lowest), loss
        if step in self.checkpoints:
            stalled = ~self.halved & (self.lowest >= self.lowest_checked)
            self.halved = stalled | (self.improved <= _RISING * self.checkpoints[step])
            self.size = torch.where(self.halved, self.size / 2, self.size)
            x = torch.where(self.halved, self.best, x)
            direction = torch.where(self.halved, self.best_direction, direction)
            self.lowest_checked, self.improved = self.lowest, torch.zeros_like(self.size)
        ahead = self.project(x.addcmul(direction, self.size, value=-1))
        if step:
            ahead = self.project(ahead.lerp_(x.lerp(self.before, -1), 1 - _NEW_STEP))
        self.x, self.before = ahead, x
