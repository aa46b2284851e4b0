"""What an attack or a defense may ask for while a campaign is planned."""

import dataclasses
import functools
from dataclasses import dataclass

from quintain.core.steps import Ref
from quintain.tasks.text.chinese.lexicon import LexiconFiles
from quintain.tasks.text.threat import Threat
from quintain.tasks.text.victims.victim import Deployed, PlanContext, Victim


@dataclass(frozen=True)
class Setting:
    planning: PlanContext
    files: LexiconFiles
    lexicon: Ref
    threat: Threat
    victim: Victim
    shard: int | None = None

    @functools.cached_property
    def plain(self) -> Deployed:
        """The victim without any defense."""
        return self.victim.deploy(self.planning)

    @property
    def gradients(self) -> bool:
        """Whether an attack can have the victim's gradients."""
        return self.victim.differentiable and self.threat.access == "gradients"

    def of_own(self, victim: Victim) -> "Setting":
        """The setting in which the attacker works on a model of its own."""
        return dataclasses.replace(self, victim=victim, threat=self.threat.replace(access="gradients"))
