"""An ensemble of models."""

from typing import Annotated

from quintain.core.campaign import OneOrMore
from quintain.core.errors import QuintainError
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.victims.alexnet import AlexNet
from quintain.tasks.images.victims.training import Trainable
from quintain.tasks.images.victims.vgg import Vgg19
from quintain.tasks.images.victims.victim import Victim

_INHERITED = ("epochs", "batch", "augment", "threads", "width")


class Ensemble(Defense, name="ensemble"):
    """Averages the probabilities of the victim and other models.

    The baseline of the SAT paper, §4.1, which joins the outputs of ResNet-50, AlexNet and VGG-19 in training and
    at inference. Here each member is trained by itself, so the victim is the one that the other defenses have.
    """

    stage = "model"

    members: Annotated[tuple[Victim, ...], OneOrMore] = ()
    """The models beside the victim. By default AlexNet and VGG-19, with the victim's width and training settings."""

    def companions(self, victim: Victim) -> tuple[Victim, ...]:
        if self.members:
            return self.members
        if not isinstance(victim, Trainable) or victim.checkpoint:
            raise QuintainError(f"{victim.title} comes with its weights, so give the ensemble its other `members`.")
        settings = {key: value for key, value in vars(victim).items() if key in _INHERITED}
        return AlexNet(**settings), Vgg19(**settings)

    def countered_by(self, attack: Attack) -> bool:
        return attack.access == "gradients"  # It descends the average, and so every member.
