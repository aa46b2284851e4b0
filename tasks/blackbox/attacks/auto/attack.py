"""The attack of a campaign that names none."""

from pydantic import Field

from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.attacks.auto.black_box import attack_with_queries
from quintain.tasks.blackbox.attacks.auto.white_box import WhiteBox
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.threat import Access, Threat


class Auto(Attack, name="auto"):
    """The strongest result that the threat's access allows, for the least work. It adapts to a defense by itself.

    Cheap stages go first, each on the images still standing, and effort goes to those near to breaking. It measures
    each image for hidden, rough or random gradients and for noisy or misleading scores, counters what it finds, and
    raises a doubt where it cannot. The rows say which `stage` broke an image, and what was found in `note`.
    """

    norms = ("linf", "l2", "l0")
    adapts_itself = True

    sees: Access = Field("gradients", repr=False)

    @property
    def access(self) -> Access:
        return self.sees

    @property
    def batched(self) -> bool:
        return True

    @property
    def reads_exemplars(self) -> bool:
        return True

    @property
    def effort(self) -> int:
        return 100_000 if self.sees == "gradients" else 10_000

    def usual_queries(self, budget: int) -> float:
        return min(budget / 2, 200) if self.sees == "gradients" else budget / 2

    def members(self, threat: Threat) -> list[Attack]:
        threat = self.own_threat(threat)
        sees = threat.access or "gradients"
        if threat.norm == "l0":  # The one attack on single pixels reads scores.
            sees = "scores"
        return [self.replace(sees=sees)]

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        if meter.access == "gradients" and meter.threat.norm != "l0":
            return WhiteBox(meter, context).run()
        return attack_with_queries(meter, context)
