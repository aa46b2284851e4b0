"""Adversarial training."""

from pydantic import Field

from quintain.core.spec import Number
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.victims.adversarial import AdversarialExamples
from quintain.tasks.images.victims.hardening import Hardening


class AdvTrain(Defense, name="adv-train"):
    """Trains the victim on clean, FGSM and PGD examples together.

    The baseline of the SAT paper, §4.1, after Goodfellow, Shlens and Szegedy (ICLR 2015) and Madry et al.
    (ICLR 2018). The SAT paper adds examples to the training set and retrains; here each batch's examples are
    made against the weights of the moment, as in the two papers it builds on.
    """

    stage = "model"

    eps: Number = Field(8 / 255, gt=0, lt=1)
    """The examples' L∞ radius, for pixels in [0, 1]."""
    steps: int = Field(7, ge=1)
    """PGD's steps, each of 2.5·eps / steps, from a random start."""
    share: Number = Field(0.5, gt=0, le=1)
    """The adversarial share of each batch. Half of it is FGSM and half PGD."""

    @property
    def hardening(self) -> tuple[Hardening, ...]:
        return (AdversarialExamples(eps=self.eps, steps=self.steps, share=self.share),)

    def countered_by(self, attack: Attack) -> bool:
        return attack.access == "gradients"  # The defense is the weights, and it descends them.
