"""`auto` against a detector: descents on the classifier and the detector together, for images that were caught."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from quintain.core.steps import Array
from quintain.tasks.blackbox.attacks.auto.descents import MarginDescent, Recipe
from quintain.tasks.blackbox.attacks.gradient.loop import ANY, Loop, logits_at, nearest_rivals
from quintain.tasks.blackbox.harness.evading import (
    EvadingMeter,
    Rule,
    orthogonal,
    rejection_of,
    replayed_rejection,
    summed,
)
from quintain.tasks.blackbox.harness.gradients import GradientMeter, NoGradient
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.images.defense import Differentiable
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import steepest
from quintain.tasks.nn.seeding import seeded

_RIVALS = 9
_ALIKE = 0.99

NO_DETECTOR_GRADIENT = "the classifier was fooled, but no usable gradient flows through the detector"
NO_ROOM = "the classifier was fooled, but the budget ran out before the detector was attacked in full"


class EvasionRound(NamedTuple):
    name: str
    rule: Rule
    recipe: Recipe
    pairs: int
    """How many of an image's classes take part, from the one that came nearest."""


FIRST_ROUNDS = (EvasionRound("orthogonal", orthogonal, Recipe(20, 0.9), 1),)
LATER_ROUNDS = (
    EvasionRound("both gradients", summed, Recipe(30), _RIVALS),
    EvasionRound("orthogonal, every class", orthogonal, Recipe(30, 0.9), _RIVALS),
    EvasionRound("both gradients again", summed, Recipe(100, 0.8, random_start=True), 2),
    EvasionRound("orthogonal again", orthogonal, Recipe(100, 0.8, random_start=True), 2),
)


class Evasion:
    def __init__(self, meter: Meter) -> None:
        self.meter, self.loop = meter, Loop(meter, strict=False)
        self.blind = np.zeros(len(meter.samples), bool)
        """The images at which the detector has no gradient to believe."""

    def run(self, gradients: GradientMeter, owners: Array, rounds: Sequence[EvasionRound]) -> None:
        """`gradients` are those that have fooled the classifier on these images."""
        meter = self.meter
        affordable = meter.remaining()[owners] > 4 * gradients.draws
        self.loop.cut_short.update(owners[~affordable].tolist())
        if not len(owners := owners[affordable]):
            return
        rejections, rivals = self._rejections(owners), self._rivals(gradients, owners)
        nearest = np.zeros(rivals.shape)
        for number, round_ in enumerate(rounds):
            columns = np.argsort(nearest, axis=1, kind="stable")[:, : round_.pairs]
            rows, columns = np.arange(len(owners)).repeat(columns.shape[1]), columns.ravel()
            steps = min(round_.recipe.steps, max(1, meter.threat.budget // gradients.draws // 8))
            make = functools.partial(MarginDescent, dataclasses.replace(round_.recipe, steps=steps))
            for rejection in rejections:
                evading = EvadingMeter.of(gradients, rejection, round_.rule)
                found = self.loop.run(evading, make, round_.name, owners[rows], rivals[rows, columns])
                nearest[rows, columns] = np.fmin(found, nearest[rows, columns]) if number else found

    def doubts(self) -> dict[int, str]:
        blind = dict.fromkeys(np.flatnonzero(self.blind).tolist(), NO_DETECTOR_GRADIENT)
        return dict.fromkeys(self.loop.cut_short, NO_ROOM) | blind

    def _rivals(self, gradients: GradientMeter, owners: Array) -> Array:
        meter = self.meter
        if meter.threat.target is not None:
            return np.full((len(owners), 1), ANY)
        with seeded(0):
            logits = logits_at(gradients, owners, meter.images[to_device(owners, meter.device)])
        return nearest_rivals(logits, meter.goals[owners], _RIVALS)

    def _rejections(self, owners: Array) -> list[Differentiable]:
        """The detector with its own gradient, with a straight-through one, or with each where the two differ."""
        meter = self.meter
        replayed, replay = replayed_rejection(meter.system)
        x = meter.images[to_device(owners, meter.device)]
        found: list[tuple[Differentiable, torch.Tensor]] = []
        for rejection in (rejection_of(meter.system), replayed):
            with contextlib.suppress(NoGradient), seeded(0):
                _, gradient = GradientMeter(meter, rejection).evaluate(owners, x, x, lambda excess, _: excess[:, None])
                assert gradient is not None
                found.append((rejection, steepest(gradient.nan_to_num(0, 0, 0), "l2").flatten(1)))
        self.blind[owners] = True
        for _, direction in found if not replay.left_torch else ():
            self.blind[owners] &= ~direction.any(1).cpu().numpy()
        if len(found) == 2 and functional.cosine_similarity(found[0][1], found[1][1]).median() > _ALIKE:
            del found[1]
        return [rejection for rejection, direction in found if direction.any()]
