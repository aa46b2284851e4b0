"""Defenses in black-box campaigns: a base for those that add noise, and how any has its victim made."""

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.victims.ensemble import ensemble_of
from quintain.tasks.images.victims.training import Trainable
from quintain.tasks.images.victims.victim import Deployed, Victim


class RandomDefense(Defense):
    """A defense whose noise can change the label. It is countered by averaging over the noise."""

    @property
    def randomises_labels(self) -> bool:
        return True


def deploy(defense: Defense, victim: Victim, planner: Planner, data: ImageData, seed: int) -> Deployed:
    """The victim, as this defense would have it made."""
    made = []
    for index, member in enumerate((victim, *defense.companions(victim))):
        own = seeds.derive(seed, "companion", index) if index else seed
        if isinstance(member, Trainable) and member.checkpoint is None:
            made.append(member.deploy(planner, data, own, defense.hardening))
        elif defense.needs_training:
            raise QuintainError(
                f"The defense {defense.title} trains its victim, but {member.title} comes with its weights. "
                "Use a trainable victim, such as resnet18 with `data.train`, or leave this defense out."
            )
        else:
            made.append(member.deploy(planner, data, own))
    return ensemble_of(made) if len(made) > 1 else made[0]
