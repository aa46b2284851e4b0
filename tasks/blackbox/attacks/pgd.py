"""Projected gradient descent."""

import functools
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.attacks.descent import logit_loss
from quintain.tasks.blackbox.harness.losses import loss_of
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Access
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.gradients import Ball, pgd


class Pgd(Attack, name="pgd"):
    """White-box descent from a random start: the reference that black-box results are held against.

    Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards deep learning models resistant to adversarial
    attacks", ICLR 2018; BPDA and EOT from Athalye, Carlini and Wagner, "Obfuscated gradients give a false
    sense of security", ICML 2018. An image is left alone once the defended model confirms a success, unless
    that model's label is random.
    """

    norms = ("linf", "l2")

    steps: int = Field(40, ge=1)
    """Steps from each start, or as many as the budget allows."""
    step: Number = Field(0.25, gt=0)
    """The step size, as a share of eps."""
    restarts: int = Field(1, ge=1)
    """Random starts."""
    objective: Literal["cross-entropy", "margin"] = "cross-entropy"
    """The loss on the logits."""
    bpda: bool = False
    """Descend through the defense's differentiable stand-in, not the bare victim."""
    eot: int = Field(1, ge=1)
    """Gradients averaged in each step, against randomness. Each counts as a query."""

    @property
    def access(self) -> Access:
        return "gradients"

    @sized_by("shard")
    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        examples: list[Array | None] = [None] * len(meter.samples)
        lowest = np.full(len(examples), np.inf)
        for _ in range(self.restarts):
            owners = np.array([owner for owner in range(len(examples)) if owner not in meter.seen], int)
            for rows in probes.blocks(len(owners), meter.samples[0].image):
                for owner, x, loss in zip(owners[rows], *self.descend(meter, owners[rows]), strict=True):
                    if loss < lowest[owner]:
                        examples[owner], lowest[owner] = x, loss
        return [meter.seen.get(owner, example) for owner, example in enumerate(examples)]

    def descend(self, meter: Meter, owners: Array) -> tuple[Array, Array]:
        """Each image's last point from one start, and the last loss seen on the way there."""
        threat, targeted = meter.threat, meter.threat.target is not None
        objective = functools.partial(logit_loss, self.objective, targeted)
        images = np.stack([meter.samples[owner].image for owner in owners])
        start = threat.project(images + np.stack([_start(meter.samples[owner]) for owner in owners]), images)
        last = np.full(len(owners), np.inf)
        draws = min(self.eot, threat.budget)

        def slope(x: Tensor, step: int) -> Tensor | None:
            rows = np.flatnonzero([owner not in meter.seen and meter.left(owner) >= draws for owner in owners])
            if not len(rows):
                return None
            going, index = owners[rows], to_device(rows, x.device)
            here = x[index]
            gradient, logits = meter.slope(going, here, objective, self.bpda)
            for _ in range(draws - 1):
                more = meter.slope(going, here, objective, self.bpda)
                gradient, logits = gradient + more[0], logits + more[1]
            last[rows] = loss_of(
                self.objective, torch.tensor(logits / draws).log_softmax(1), torch.tensor(meter.goals[going]), targeted
            ).numpy()
            promising = (logits.argmax(axis=1) == meter.goals[going]) == targeted
            promising &= [not meter.random and meter.left(owner) > 0 for owner in going]
            if promising.any():
                meter.ask(going[promising], here[to_device(np.flatnonzero(promising), x.device)].cpu().numpy())
            return torch.zeros_like(x).index_copy_(0, index, gradient)

        ball = Ball(to_device(images, meter.device), threat.eps, threat.norm)
        return pgd(slope, ball, to_device(start, meter.device), self.steps, self.step * threat.eps).cpu().numpy(), last


def _start(sample: Sample) -> Array:
    """Uniform in the L∞ ball, or a uniform direction and length in the L2 ball."""
    threat, rng = sample.threat, sample.rng
    if threat.norm == "linf":
        return threat.eps * (2 * rng.random(sample.image.shape, np.float32) - 1)
    direction = rng.standard_normal(sample.image.shape, np.float32)
    return direction * (threat.eps * rng.random() / float(np.linalg.norm(direction)))
