"""The contracts of a gradient attack, and of one whose effort a published protocol fixes."""

import functools
from collections.abc import Callable

import numpy as np
from pydantic import Field

from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.attacks.gradient.loop import ANY, Descent, Loop, Runs, logits_at, nearest_rivals
from quintain.tasks.blackbox.harness.gradients import GradientMeter
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.threat import Access, Threat
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.seeding import seeded


class GradientAttack(Attack):
    norms = ("linf", "l2")

    bpda: bool = False
    """Descend through the defense's differentiable stand-in, not the bare victim."""
    eot: int = Field(1, ge=1)
    """Gradients averaged in each step, against randomness. Each counts as a query."""

    @property
    def access(self) -> Access:
        return "gradients"

    @property
    def batched(self) -> bool:
        return True

    def descend(self, loop: Loop) -> None:
        raise NotImplementedError

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        loop = Loop(meter)
        self.descend(loop)
        return loop.examples()

    def steered(self, gradients: GradientMeter) -> GradientMeter:
        """What its descents follow."""
        return gradients

    def runner(
        self, loop: Loop, classes: int = 0, free: bool = True
    ) -> Callable[[Callable[[Runs], Descent], str], Array]:
        """Runs a descent on every image left: once with no fixed rival if `free`, and against its nearest `classes`."""
        meter = loop.meter
        gradients = GradientMeter(meter, meter.system.differentiable(self.bpda), min(self.eot, meter.threat.budget))
        owners = np.flatnonzero(loop.standing() & (meter.remaining() >= gradients.draws))
        rivals = np.full((len(owners), int(free)), ANY)
        if classes and len(owners):
            with seeded(0):
                logits = logits_at(gradients, owners, meter.images[to_device(owners, meter.device)])
            rivals = np.hstack([rivals, nearest_rivals(logits, meter.goals[owners], classes)])
        return functools.partial(
            loop.run, self.steered(gradients), owners=owners.repeat(rivals.shape[1]), rivals=rivals.ravel()
        )


class Protocol(GradientAttack):
    """Its name stands for a fixed effort, so it takes the budget that it needs and refuses a smaller one."""

    @property
    def passes(self) -> int:
        """The most queries that it asks of an image."""
        raise NotImplementedError

    @property
    def effort(self) -> int:
        return 2 * self.passes  # Any pass may be followed by a query that confirms it.

    def objection(self, threat: Threat) -> str | None:
        if threat.budget < self.passes:
            return (
                f"{self.name} takes up to {self.passes} queries an image, and a budget of {threat.budget} would cut it "
                f"short. Leave `budget` out, or give it `threat: {{budget: {self.effort}}}`."
            )
        return super().objection(threat)

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        loop = Loop(meter)
        self.descend(loop)
        meter.doubts.update(dict.fromkeys(loop.cut_short, "the budget cut the protocol short"))
        return loop.examples()
