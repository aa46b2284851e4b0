"""The contract of a defense."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from quintain.core.campaign import Planner
from quintain.core.spec import Entry
from quintain.core.steps import Array, Context
from quintain.tasks.images.data import ImageData
from quintain.tasks.victims.victim import Deployed, Victim

if TYPE_CHECKING:
    from quintain.tasks.blackbox.attack import Attack

Scorer = Callable[[Array, Array], Array]
"""Images (N, C, H, W) and a uint64 seed per row, to float64 logits (N, classes)."""
Differentiable = Callable[[Tensor], Tensor]


class Defense(Entry):
    """Changes how the victim is made, what it is shown, what it answers, or all three."""

    kind = "defense"

    @property
    def randomises_labels(self) -> bool:
        """Whether one input can get two labels. If so, the judge takes a majority of fresh draws."""
        return False

    def deploy(self, victim: Victim, planner: Planner, data: ImageData, seed: int) -> Deployed:
        """The victim, as this defense would have it made."""
        return victim.deploy(planner, data, seed)

    def wrap(self, victim: Scorer, context: Context) -> Scorer:
        """The defended scorer. It leaves its input unchanged, and a row's randomness comes from its seed alone."""
        return victim

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        """What an adaptive gradient attack descends. It may draw from torch's global generator."""
        return victim

    def adapt(self, attack: "Attack") -> "Attack":
        """The attack as someone who knows this defense would set it. `adaptive: true` asks for this."""
        return attack

    def countered_by(self, attack: "Attack") -> bool:
        """Whether the attack's settings take this defense into account, which marks a cell adaptive."""
        return False
