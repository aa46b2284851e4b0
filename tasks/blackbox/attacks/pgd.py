"""Projected gradient descent."""

import functools
from typing import Literal

from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.tasks.blackbox.attacks.gradient.attack import GradientAttack
from quintain.tasks.blackbox.attacks.gradient.loop import Descent, Loop, Runs
from quintain.tasks.blackbox.harness.losses import loss_of
from quintain.tasks.nn import streams
from quintain.tasks.nn.norms import steepest


class Pgd(GradientAttack, name="pgd"):
    """White-box descent from a random start: the reference that black-box results are held against.

    Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards deep learning models resistant to adversarial
    attacks", ICLR 2018; BPDA and EOT from Athalye, Carlini and Wagner, "Obfuscated gradients give a false
    sense of security", ICML 2018. An image is left alone once the defended model confirms a success, unless
    that model's label is random.
    """

    steps: int = Field(40, ge=1)
    """Steps from each start, or as many as the budget allows."""
    step: Number = Field(0.25, gt=0)
    """The step size, as a share of eps."""
    restarts: int = Field(1, ge=1)
    """Random starts."""
    objective: Literal["cross-entropy", "margin"] = "cross-entropy"
    """The loss on the logits."""

    def descend(self, loop: Loop) -> None:
        run = self.runner(loop)
        for restart in range(self.restarts):
            run(functools.partial(_Steps, self), f"start {restart + 1}")


class _Steps(Descent):
    keeps_last = True

    def __init__(self, attack: Pgd, runs: Runs) -> None:
        super().__init__(runs, attack.steps)
        self.attack = attack
        noise = self.noise(0)
        if self.threat.norm == "l2":
            noise *= streams.uniform(self.streams, 1, 1, 1, 1)
        self.x = self.project(noise.add_(self.images))

    def loss(self, logits: Tensor, aims: Tensor, margin: Tensor) -> Tensor:
        if self.attack.objective == "margin":
            return margin
        return loss_of("cross-entropy", logits.log_softmax(1), aims[:, 0], self.threat.target is not None)

    def advance(self, step: int, loss: Tensor, margin: Tensor, gradient: Tensor) -> None:
        size = self.attack.step * self.threat.eps
        self.x = self.project(self.x.sub(steepest(gradient, self.threat.norm), alpha=size))
