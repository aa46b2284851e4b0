"""Suites: a name that stands for several attacks."""

from quintain.core.errors import QuintainError
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.attacks.auto.attack import Auto
from quintain.tasks.blackbox.attacks.hopskipjump import HopSkipJump
from quintain.tasks.blackbox.attacks.nes import Nes
from quintain.tasks.blackbox.attacks.one_pixel import OnePixel
from quintain.tasks.blackbox.attacks.pgd import Pgd
from quintain.tasks.blackbox.attacks.rays import Rays
from quintain.tasks.blackbox.attacks.simba import Simba
from quintain.tasks.blackbox.attacks.square import Square
from quintain.tasks.blackbox.threat import Threat


class Standard(Attack, name="standard"):
    """A suite: `auto`, and the best-known attacks that the threat allows, plain and adaptive, led by their worst case.

    With scores, `square` and `nes` under L∞, `square` and `simba` under L2, and `one-pixel` under L0; with only
    the top k, `square` and `nes`; with labels, `rays`, or `hopskipjump` where `rays` cannot run; with gradients,
    `pgd`. Set `threat.access` to `scores` for a worst case over black-box attacks alone.
    """

    def members(self, threat: Threat) -> list[Attack]:
        threat = self.own_threat(threat)
        label_only = HopSkipJump() if Rays().objection(threat) else Rays()
        partial = threat.access == "top-k"
        second = Simba() if threat.norm == "l2" and not partial else Nes(partial=partial)
        allowed = [
            a for a in (Square(partial=partial), second, OnePixel(), label_only, Pgd()) if not a.objection(threat)
        ]
        if not allowed:
            raise QuintainError(f"No attack of the suite works under {threat.norm} with {threat.access} access.")
        auto = Auto(label=f"{self.title}/auto", threat=self.threat).members(threat)
        return auto + [
            attack.replace(label=f"{self.title}/{attack.name}{suffix}", adaptive=bool(suffix), threat=self.threat)
            for attack in allowed
            for suffix in ("", "-adaptive")
        ]
