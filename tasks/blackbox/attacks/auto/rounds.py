"""Rounds of ever longer descents, each on the (image, class) pairs that are nearest to breaking."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from quintain.core.steps import Array
from quintain.tasks.blackbox.attacks.auto.descents import CornerSearch, MarginDescent, Recipe
from quintain.tasks.blackbox.attacks.gradient.apgd import ApgdT
from quintain.tasks.blackbox.attacks.gradient.loop import ANY, Loop, nearest_rivals
from quintain.tasks.blackbox.harness.gradients import GradientMeter

_RIVALS = 14
_MOST_LIFT = 3
_NOISY_SLACK = 3


@dataclass(frozen=True)
class Round:
    """A pair takes part if its margin left is below (`slack` + `per_lift` · its image's lift) · its margin gained."""

    name: str
    recipe: Recipe
    pairs: int
    """The most of one image."""
    slack: float = np.inf
    per_lift: float = 0
    starts: int = 1


SCREENING = Round("every class", Recipe(3), _RIVALS + 1)
ROUNDS = (
    Round("softened", Recipe(14, softness=0.4), 1),
    Round("softened again", Recipe(20, softness=0.6, random_start=True), 9, 0.15, 2.5),
    Round("annealed", Recipe(30, noise=2, random_start=True), 3, 0.05, 0.5, starts=2),
    Round("softened slowly", Recipe(60, 0.7, softness=1, noise=1, random_start=True), 3, -0.02, 0.3),
    Round("annealed slowly", Recipe(100, 0.8, noise=1.5, random_start=True), 3, 0.02, 0.1, starts=2),
)
ACROSS_JUMPS = Round("across jumps", Recipe(100), 9)
"""Where logits may jump, as behind k-winners-take-all, the margin left says little of what is near to breaking."""
CORNERS = Round("corners", Recipe(300), 1, 0, 0.1)


class Pairs:
    """How far each image has been brought towards each rival class. Nothing here compares one image with another."""

    def __init__(self, loop: Loop, gradients: GradientMeter, owners: Array, logits: Array) -> None:
        """`logits` are those of the clean images."""
        self.loop, self.gradients, self.owners = loop, gradients, owners
        meter, rows = loop.meter, np.arange(len(owners))[:, None]
        goals = meter.goals[owners]
        rivals = nearest_rivals(logits, goals, _RIVALS)
        leads = logits[rows, goals[:, None]] - logits[rows, rivals]
        free = np.full((len(owners), 1), ANY)
        if meter.threat.target is not None:
            rivals, leads = free, -leads[:, :1]
        elif meter.random or meter.classes > _RIVALS + 1:  # Several classes may share the draws, or a far one win.
            rivals, leads = np.hstack([free, rivals]), np.hstack([leads[:, :1], leads])
        self.rivals, self.clean = rivals, leads
        self.left = leads.copy()
        self.screened = np.zeros_like(leads)
        """What a few plain steps gained."""

    @property
    def gained(self) -> Array:
        with np.errstate(invalid="ignore"):  # A masked class leads by infinity.
            return np.nan_to_num(self.clean - self.left, posinf=0)  # type: ignore[no-any-return]

    @property
    def lift(self) -> Array:
        """The share by which longer runs outdid the few plain steps: how far from linear the model is there."""
        more: Array = ((self.gained - self.screened) / np.maximum(self.screened, 1e-300).clip(self.gained / 10)).max(1)
        return more.clip(0, _MOST_LIFT)

    def screen(self) -> None:
        self.descend(SCREENING)
        self.screened = self.gained

    def descend(self, round_: Round) -> None:
        meter, cost = self.loop.meter, self.gradients.draws
        recipe = dataclasses.replace(
            round_.recipe, steps=min(round_.recipe.steps, max(1, meter.threat.budget // cost // 4))
        )
        rows, columns = self._chosen(round_, (recipe.steps + 1) * cost)
        make = functools.partial(MarginDescent, recipe)
        found = self.loop.run(self.gradients, make, round_.name, self.owners[rows], self.rivals[rows, columns])
        np.fmin.at(self.left, (rows, columns), found)

    def cross_jumps(self) -> None:
        """A margin's descent settles within one piece of the model. The ratio that APGD-T descends keeps it moving."""
        steps = ACROSS_JUMPS.recipe.steps
        rows, columns = self._chosen(ACROSS_JUMPS, steps + 1)
        owners, rivals = self.owners[rows], self.rivals[rows, columns]
        self.loop.run(self.gradients, ApgdT(steps=steps).descent, ACROSS_JUMPS.name, owners, rivals)

    def search_corners(self) -> None:
        owners = self.owners[self._chosen(CORNERS, CORNERS.recipe.steps)[0]]
        make = functools.partial(CornerSearch, CORNERS.recipe.steps, self.loop.points)
        self.loop.run(self.gradients, make, CORNERS.name, owners, np.full(len(owners), ANY))

    def _chosen(self, round_: Round, cost: int) -> tuple[Array, Array]:
        """Rows and columns, each image's most hopeful first, and no more than its budget can finish."""
        scale = np.maximum(self.gained, self.gained.mean(1, keepdims=True))
        with np.errstate(over="ignore"):
            ratios = np.nan_to_num(self.left / np.maximum(scale, 1e-300))
        slack = round_.slack * (_NOISY_SLACK if self.gradients.draws > 1 else 1) + round_.per_lift * self.lift
        order = np.lexsort([self.left, ratios])[:, : round_.pairs].repeat(round_.starts, axis=1)
        affordable = np.maximum(self.loop.meter.remaining()[self.owners] // cost, 1)
        hopeful = np.take_along_axis(ratios, order, 1) < slack[:, None]
        rows, places = np.nonzero(hopeful & (np.arange(order.shape[1]) < affordable[:, None]))
        return rows, order[rows, places]
