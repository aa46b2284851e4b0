"""What one cell is run against, as the planner knows it."""

from dataclasses import dataclass

from quintain.core.campaign import Planner
from quintain.core.steps import Ref
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.victims.victim import Deployed


@dataclass(frozen=True)
class Setting:
    planner: Planner
    data: ImageData
    seed: int
    victim: Deployed
    check: Ref
    """The step that holds the victim's `Findings`."""
    defense: Defense
    threat: Threat
    test: Split
    rows: list[int]

    @property
    def seconds(self) -> float:
        """A rough time per query on one CPU core."""
        return self.victim.seconds + self.defense.seconds(self.victim.frame)
