"""Defenses in black-box campaigns: a base for those that add noise, and how any has its victim made."""

from collections.abc import Callable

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
        if member.reject != victim.reject:
            raise QuintainError("The members of an ensemble must have the same `reject`.")
        if isinstance(member, Trainable) and member.checkpoint is None:
            if member.reject is not None:
                raise QuintainError("A victim that is trained here has no output to `reject` with.")
            made.append(member.deploy(planner, data, own, defense.hardening))
        elif defense.needs_training:
            raise QuintainError(
                f"The defense {defense.title} trains its victim, but {member.title} comes with its weights. "
                "Use a trainable victim, such as resnet18 with `data.train`, or leave this defense out."
            )
        else:
            made.append(member.deploy(planner, _WithReject.of(data, member), own).replace(reject=member.reject))
    return ensemble_of(made) if len(made) > 1 else made[0]


class _WithReject(ImageData):
    """The data, for a victim one of whose outputs is no class."""

    reject: int

    @classmethod
    def of(cls, data: ImageData, victim: Victim) -> ImageData:
        return data if victim.reject is None else cls(**vars(data), reject=victim.reject)

    def classes_of(
        self, planner: Planner, own: tuple[str, ...] | None, outputs: Callable[[], int]
    ) -> tuple[str, ...] | None:
        names = own and tuple(name for place, name in enumerate(own) if place != self.reject % len(own))
        return super().classes_of(planner, names, lambda: outputs() - 1)
