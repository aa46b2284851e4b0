"""AutoAttack."""

from typing import Literal

import numpy as np

from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attacks.gradient.apgd import ApgdCe, ApgdDlr, ApgdT
from quintain.tasks.blackbox.attacks.gradient.attack import Protocol
from quintain.tasks.blackbox.attacks.gradient.fab import FabT
from quintain.tasks.blackbox.attacks.gradient.loop import Loop
from quintain.tasks.blackbox.attacks.square import Square
from quintain.tasks.blackbox.harness.meter import Meter

_SQUARE_QUERIES = 5000
_RANDOM_DRAWS = 20


class AutoAttack(Protocol, name="autoattack"):
    """RobustBench's protocol: `apgd-ce`, `apgd-t`, `fab-t` and `square`, each on the images still standing.

    Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse parameter-free
    attacks", ICML 2020. The version for random defenses is `apgd-ce` and `apgd-dlr` with 20 draws a gradient; its
    examples are judged by a majority of draws, like any others, and not by one. It counters no masked gradient:
    `auto` does.
    """

    can_target = False

    bpda: bool = True
    """Descend through the defense's differentiable stand-in, not the bare victim."""
    version: Literal["standard", "rand"] | None = None
    """By default `rand` if one input can get two labels, and otherwise `standard`."""

    def gradient_members(self, random: bool) -> list[Protocol]:
        if random:
            return [kind(bpda=self.bpda, eot=max(self.eot, _RANDOM_DRAWS)) for kind in (ApgdCe, ApgdDlr)]
        return [kind(bpda=self.bpda, eot=self.eot) for kind in (ApgdCe, ApgdT, FabT)]

    @property
    def passes(self) -> int:
        standard, random = (sum(member.passes for member in self.gradient_members(each)) for each in (False, True))
        standard += _SQUARE_QUERIES
        return {"standard": standard, "rand": random, None: max(standard, random)}[self.version]

    def descend(self, loop: Loop) -> None:
        for member in self.gradient_members(self._random(loop.meter)):
            member.descend(loop)

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        examples = super().craft(meter, context)
        owners = np.array([owner for owner in range(len(examples)) if owner not in meter.seen], int)
        if self._random(meter) or not len(owners):
            return examples
        with meter.stage(owners, _SQUARE_QUERIES, "scores", "square") as part:
            Square(p_init=0.8, horizon=10_000, loss="margin").craft(part, context)
            part.stages.update(dict.fromkeys(part.seen, "square"))
        return [meter.seen.get(owner, example) for owner, example in enumerate(examples)]

    def _random(self, meter: Meter) -> bool:
        return meter.random if self.version is None else self.version == "rand"
