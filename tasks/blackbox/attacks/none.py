"""No attack."""

from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.threat import Access


class NoAttack(Attack, name="none"):
    """Attacks nothing. Its cells hold what each defense costs: accuracy, time, and the distance between classes."""

    norms = ("linf", "l2", "l0")

    @property
    def access(self) -> Access:
        return "label"

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        return [None] * len(meter.samples)
