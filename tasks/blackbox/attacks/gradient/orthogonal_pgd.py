"""Orthogonal projected gradient descent."""

import functools

from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.tasks.blackbox.attacks.gradient.attack import GradientAttack
from quintain.tasks.blackbox.attacks.gradient.loop import Descent, Loop, Runs, rival_margin
from quintain.tasks.blackbox.harness.evading import EvadingMeter, orthogonal, rejection_of
from quintain.tasks.blackbox.harness.gradients import GradientMeter
from quintain.tasks.nn.norms import steepest


class OrthogonalPgd(GradientAttack, name="orthogonal-pgd"):
    """Descends the classifier until it is fooled and then the detector, each at right angles to the other's gradient.

    Bryniarski, Hingun, Pachuca, Wang and Carlini, "Evading adversarial example detection defenses with orthogonal
    projected gradient descent", ICLR 2022. The paper's attack is targeted, on the cross-entropy. Here the loss is the
    margin, an untargeted attack aims at each of the nearest `classes`, and it ends at the detector's threshold.
    """

    steps: int = Field(100, ge=1)
    """Steps in each run."""
    step: Number = Field(0.1, gt=0)
    """The step size, as a share of eps."""
    classes: int = Field(3, ge=1)
    """How many classes to try, in the order of their clean logits."""

    @property
    def evades_detectors(self) -> bool:
        return True

    def steered(self, gradients: GradientMeter) -> GradientMeter:
        return EvadingMeter.of(gradients, rejection_of(gradients.meter.system), orthogonal)

    def descend(self, loop: Loop) -> None:
        targeted = loop.meter.threat.target is not None
        self.runner(loop, 0 if targeted else self.classes, free=targeted)(functools.partial(_Steps, self), self.name)


class _Steps(Descent):
    def __init__(self, attack: OrthogonalPgd, runs: Runs) -> None:
        super().__init__(runs, attack.steps)
        self.size = attack.step * self.threat.eps

    def loss(self, logits: Tensor, aims: Tensor, margin: Tensor) -> Tensor:
        return rival_margin(logits, aims, margin)

    def advance(self, step: int, loss: Tensor, margin: Tensor, gradient: Tensor) -> None:
        self.x = self.project(self.x.sub(steepest(gradient, self.threat.norm), alpha=self.size))
