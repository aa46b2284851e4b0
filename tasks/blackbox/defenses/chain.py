"""Several defenses at once."""

from typing import Any

import numpy as np
from pydantic import Field, field_validator

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.steps import Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.defense import Defense, Differentiable, TensorScorer
from quintain.tasks.images.victims.hardening import Hardening
from quintain.tasks.images.victims.victim import Deployed, Victim


class Chain(Defense, name="chain"):
    """Several defenses at once. A list in place of a defense, such as `[rnd, sat]`, is short for it.

    Those that change the input act in the order given, and so do those that change the output.
    """

    of: tuple[Defense, ...] = Field(min_length=1)
    """The defenses."""

    @field_validator("of")
    @classmethod
    def _flatten(cls, members: tuple[Defense, ...]) -> tuple[Defense, ...]:
        return tuple(part for member in members for part in (member.of if isinstance(member, Chain) else (member,)))

    @property
    def title(self) -> str:
        return self.label or "+".join(member.title for member in self.of)

    @property
    def randomises_labels(self) -> bool:
        return any(member.randomises_labels for member in self.of)

    @property
    def keeps_inputs(self) -> bool:
        return all(member.keeps_inputs for member in self.of)

    @property
    def keeps_labels(self) -> bool:
        return all(member.keeps_labels for member in self.of)

    @property
    def seems_to_keep_labels(self) -> bool:
        return all(member.seems_to_keep_labels for member in self.of)

    @property
    def hardening(self) -> tuple[Hardening, ...]:
        # An adversarial example is made first, and then meets the input's defenses as it would at inference.
        return tuple(
            part
            for member in (*self._at("model"), *self._at("input"), *self._at("output"))
            for part in member.hardening
        )

    @property
    def needs_training(self) -> bool:
        return any(member.needs_training for member in self.of)

    def seconds(self, frame: Frame) -> float:
        return sum(member.seconds(frame) for member in self.of)

    def companions(self, victim: Victim) -> tuple[Victim, ...]:
        return tuple(other for member in self.of for other in member.companions(victim))

    def prepare(self, planner: Planner, data: ImageData, victim: Deployed, seed: int) -> "Chain":
        return self.replace(of=tuple(member.prepare(planner, data, victim, seed) for member in self.of))

    def _at(self, stage: str) -> list[Defense]:
        return [member for member in self.of if member.stage == stage]

    def _outwards(self) -> list[Defense]:
        return [*self._at("model"), *reversed(self._at("input")), *self._at("output")]

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        # Each member's seeds are the row's under a mask of its own. The first that can change a label has no
        # mask, so adding a member that keeps labels changes no label that an attack sees.
        random = 0
        for index, member in enumerate(self._outwards()):
            salt = random if member.randomises_labels else len(self.of) + index
            mask = seeds.mix(np.zeros(1, np.uint64), salt) if salt else np.uint64(0)
            victim = _masked(member.around(_masked(victim, mask), context), mask)
            random += member.randomises_labels
        return victim

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        for member in self._outwards():
            victim = member.differentiable(victim, context)
        return victim

    @property
    def has_stand_in(self) -> bool:
        return all(member.has_stand_in for member in self.of)

    def adapt(self, attack: Attack) -> Attack:
        for member in self._outwards():
            attack = member.adapt(attack)
        return attack

    def countered_by(self, attack: Attack) -> bool:
        # A member that is only weights gives a query attack nothing to take into account.
        active = [member for member in self.of if member.stage != "model" or member.randomises_labels]
        return all(member.countered_by(attack) for member in active or self.of)


def _masked(scorer: TensorScorer, mask: Any) -> TensorScorer:
    return lambda x, row_seeds: scorer(x, row_seeds ^ mask)
