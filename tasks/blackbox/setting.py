"""What one cell is run against, as the planner knows it."""

from dataclasses import dataclass

from quintain.core.campaign import Planner
from quintain.core.errors import SettingError
from quintain.core.steps import Ref
from quintain.tasks.blackbox.threat import ACCESS, Access, Threat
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

    def possible(self, threat: Threat) -> Threat:
        """The threat, less what the victim cannot show or be sent."""
        victim = self.victim
        if ACCESS.index(victim.access) < ACCESS.index(threat.access or "gradients"):
            threat = threat.replace(access=victim.access, top_k=victim.top_k or threat.top_k)
        if victim.top_k:
            threat = threat.replace(top_k=min(threat.top_k, victim.top_k))
        if victim.levels:
            if (victim.levels - 1) % ((threat.levels or victim.levels) - 1):
                raise SettingError("threat.levels", f"cannot be sent to a victim that takes {victim.levels} levels.")
            if threat.norm != "l0" and threat.radius < 1 / (victim.levels - 1):
                raise SettingError("threat.eps", f"is less than one of the victim's {victim.levels} levels.")
            threat = threat.replace(levels=threat.levels or victim.levels)
        return threat

    def objection(self, access: Access) -> str | None:
        """Why an attack cannot have some access to the victim, if it cannot."""
        if ACCESS.index(access) <= ACCESS.index(self.victim.access):
            return None
        return f"the victim gives no {access}, only {self.victim.access}. Choose another attack, or use `surrogate`."
