"""The fast adaptive boundary attack."""

import functools

import torch
from pydantic import Field
from torch import Tensor

from quintain.tasks.blackbox.attacks.gradient.attack import Protocol
from quintain.tasks.blackbox.attacks.gradient.loop import Descent, Loop, Runs, length, rival_margin
from quintain.tasks.nn.norms import per_image

_MOST_BIAS, _OVERSHOOT, _BACK = 0.1, 1.05, 0.9  # α_max, η and β
_NEWTON_STEPS = {"linf": 8, "l2": 20}
"""At most. Under L2, a gradient that sits on a few pixels drives them to their ends one after another."""
_TOLERANCE = 1e-4


class FabT(Protocol, name="fab-t"):
    """Projects again and again onto the linearised boundary to each of the nearest classes, biased towards the image.

    Croce and Hein, "Minimally distorted adversarial examples with a fast adaptive boundary attack", ICML 2020,
    algorithm 1, targeted as in AutoAttack. An image's runs advance together, and end at the first example inside the
    radius. The projections are solved by Newton's method, not by sorting.
    """

    can_target = False

    steps: int = Field(100, ge=1)
    """Iterations towards each class. Each takes a gradient and a query."""
    classes: int = Field(9, ge=1)
    """How many classes to try, in the order of their clean logits."""

    @property
    def passes(self) -> int:
        return (1 + 2 * self.steps * self.classes) * self.eot

    def descend(self, loop: Loop) -> None:
        self.runner(loop, self.classes, free=False)(functools.partial(_Steps, self.steps), self.name)


def to_hyperplane(x: Tensor, normal: Tensor, offset: Tensor, norm: str) -> Tensor:
    """The least δ with ⟨normal, δ⟩ = −offset that keeps x + δ in [0, 1], or the nearest to that. All are (N, D).

    Each pixel moves min(λ·rate, its room). The sum is concave in λ, so Newton's steps rise to the root.
    """
    downhill = (normal * -offset.sign()).sign_()
    room = downhill.clamp(min=0).sub_(x).mul_(downhill)
    weight = normal.abs()
    rate = weight if norm == "l2" else weight.new_ones(1, 1)
    pull = weight * weight if norm == "l2" else weight
    wanted = offset.abs()
    # Where the plane is out of reach, as it is from a flat region, every pixel that helps at all goes to its end.
    reachable = wanted < torch.linalg.vecdot(weight, room)[:, None]
    scale, left, moved = torch.zeros_like(offset), wanted * reachable, torch.zeros_like(x)
    for _ in range(_NEWTON_STEPS[norm]):
        slope = torch.linalg.vecdot(pull, (room - moved).sign_())[:, None]
        scale = scale + (left / slope).nan_to_num_(0, 0, 0)
        moved = torch.minimum(scale * rate, room)
        left = wanted - torch.linalg.vecdot(weight, moved)[:, None]
        left *= reachable & (left > _TOLERANCE * wanted)
        if x.is_cpu and not left.any():  # On a GPU, asking costs more than the steps that it saves.
            break
    moved = torch.where(reachable, moved, room)
    return moved.mul_(downhill)


class _Steps(Descent):
    """Even passes project, and odd ones see whether that crossed the boundary."""

    def __init__(self, steps: int, runs: Runs) -> None:
        super().__init__(runs, 2 * steps)
        self.projected = False

    def loss(self, logits: Tensor, aims: Tensor, margin: Tensor) -> Tensor:
        """A projection often crosses by less than a success must, and stays there unless that counts as crossing."""
        return margin if self.projected else rival_margin(logits, aims, margin)

    def differentiates(self, step: int) -> bool:
        return step % 2 == 0

    def merit(self, margin: Tensor) -> Tensor:
        outside = length(self.x - self.images, self.threat.norm).flatten() > self.threat.eps
        return margin.masked_fill(outside, torch.inf)

    def advance(self, step: int, loss: Tensor, margin: Tensor, gradient: Tensor) -> None:
        self.projected = self.differentiates(step)
        if not self.projected:
            back = (1 - _BACK) * per_image(loss < 0).to(self.x.dtype)
            self.x = self.x.lerp(self.images, back).clamp_(0, 1)
            return
        norm, x, images, normal = self.threat.norm, self.x.flatten(1), self.images.flatten(1), gradient.flatten(1)
        here = loss[:, None].to(x.dtype).nan_to_num(0, 0, 0)
        there = here + torch.linalg.vecdot(normal, images - x)[:, None]
        own = to_hyperplane(x, normal, here, norm).view_as(self.x)
        clean = to_hyperplane(images, normal, there, norm).view_as(self.x)
        near, far = length(own, norm).clamp_(min=1e-8), length(clean, norm).clamp_(min=1e-8)
        bias = (near / (near + far)).clamp_(max=_MOST_BIAS)
        self.x = self.x.add(own, alpha=_OVERSHOOT).lerp_(self.images.add(clean, alpha=_OVERSHOOT), bias).clamp_(0, 1)
