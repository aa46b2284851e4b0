"""Adversarial training."""

from typing import Annotated

from pydantic import Field

from quintain.core.campaign import OneOrMore
from quintain.core.spec import Number
from quintain.tasks.text.attack import Attack
from quintain.tasks.text.defense import Defense, Undefended
from quintain.tasks.text.scheduling import PAIRS, training_pairs
from quintain.tasks.text.setting import Setting
from quintain.tasks.text.victims.victim import Deployed, Hardening


class AdversarialTraining(Defense, name="adv-train"):
    """Train the victim afresh on L(x, y) + λ·L(x_adv, y).

    Equation 7 of the DiffuAdv paper. The adversarial texts are crafted once, against the undefended victim.
    """

    in_gradient = True  # The defense is the weights.

    attacks: Annotated[tuple[Attack, ...], OneOrMore] = ()
    """What crafts them. By default the attacks that DiffuAdv learns from."""
    pairs: int = Field(PAIRS, ge=1)
    """Training texts to attack."""
    weight: Number = Field(1, ge=0)
    """λ."""

    def deploy(self, setting: Setting) -> tuple[Deployed, Defense]:
        hardening = Hardening(shards=training_pairs(setting, self.attacks, self.pairs), weight=self.weight)
        return setting.victim.harden(setting.planning, hardening), Undefended()
