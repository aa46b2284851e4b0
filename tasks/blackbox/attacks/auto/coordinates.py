"""`auto` with scores and several queries for each value: a search against each class in turn, one value at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quintain.core import seeds
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import ScoreAttack
from quintain.tasks.blackbox.attacks.gradient.loop import nearest_rivals
from quintain.tasks.blackbox.harness.losses import above_floor, filled
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.threat import Access
from quintain.tasks.nn.devices import to_device

_RIVALS = 9
_TRIAL, _FLAT = 12, 3
"""If so many of the first values change nothing, the scores are too coarse for slopes."""
_LINEAR = 0.15
"""The least share of its predicted gain that a corner must bring for the slopes to be believed."""
_TURNS_PER_SWEEP = 4
_NOVELTY = 0.4
"""A class that has had no turn counts as nearer by this share of the gain. Each turn halves that."""
_WAIT = 0.6
"""A value that has been flipped goes back by this share of the queue."""


@dataclass(frozen=True)
class Coordinates:
    """Under L∞. One query for each value gives every class's slope, and so the best corner of the ball for each.

    Then the classes take turns, the nearest most often, at flipping the values whose slopes are least sure.
    A search on the margin alone stays with whichever class is second at first, and that is often not the one that wins.
    """

    like: ScoreAttack
    """The search whose access and loss it shares."""
    name = "every class"

    @property
    def access(self) -> Access:
        return self.like.access

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        return _Search(meter, self.like).run()


class _Search:
    def __init__(self, meter: Meter, like: ScoreAttack) -> None:
        self.meter, self.like, self.targeted = meter, like, meter.threat.target is not None
        self.images, self.goals = meter.images.flatten(1), to_device(meter.goals, meter.device)
        self.low, self.high = (self.images.add(side * meter.threat.eps).clamp_(0, 1) for side in (-1, 1))
        count, values = self.images.shape
        shown = min(meter.classes, meter.threat.top_k) if meter.access == "top-k" else meter.classes
        classes = 1 if self.targeted else min(_RIVALS, shown - 1)
        self.hopeful = meter.remaining() > values + classes
        self.rivals = self.goals.new_zeros((count, classes))
        self.slopes = self.images.new_zeros((count, classes, values))
        self.raised = torch.zeros_like(self.slopes, dtype=torch.bool)
        """Each class's best corner so far."""
        self.flips = torch.zeros_like(self.slopes, dtype=torch.int16)
        self.clean, self.leads, self.losses = self.images.new_full((3, count, classes), torch.inf, dtype=torch.float64)
        self.turns = torch.zeros_like(self.leads)

    def run(self) -> list[Array | None]:
        self._measure_slopes()
        self._try_corners()
        while len((going := self._going())[0]):
            self._take_turn(*going)
        lowest, best = self.losses.min(1)
        self.meter.lowest = lowest.cpu().numpy()
        rows = torch.arange(len(best), device=best.device)
        points = self._corners(rows, best).view_as(self.meter.images).cpu().numpy()
        return [x if np.isfinite(loss) else None for x, loss in zip(points, self.meter.lowest, strict=True)]

    def _open(self) -> Array:
        going: Array = self.hopeful & (self.meter.remaining() > 0)
        going[list(self.meter.seen)] = False
        return going

    def _going(self) -> tuple[Array, Tensor]:
        owners = np.flatnonzero(self._open())
        return owners, to_device(owners, self.meter.device)

    def _corners(self, rows: Tensor, columns: Tensor | int) -> Tensor:
        return torch.where(self.raised[rows, columns], self.high[rows], self.low[rows])

    def _scores(self, owners: Array, x: Tensor) -> Tensor:
        scores: Tensor = self.meter.query(owners, x.view(-1, *self.meter.images.shape[1:])).scores
        return scores

    def _leads(self, rows: Tensor, scores: Tensor) -> Tensor:
        """(N, classes): the true class's lead over each rival or, with a target, the loss."""
        if self.targeted:
            return self.like.measure(scores, self.goals[rows], True)[:, None]
        scores = filled(scores) if self.like.loss != "scale-free" else above_floor(scores).add_(1e-12).log_()
        return scores.gather(1, self.goals[rows, None]) - scores.gather(1, self.rivals[rows])

    def _measure_slopes(self) -> None:
        owners, rows = self._going()
        if not len(owners):
            return
        scores = self._scores(owners, self.images[rows])
        rivals = nearest_rivals(scores.cpu().numpy(), self.meter.goals[owners], self.rivals.shape[1])
        self.rivals[rows] = to_device(rivals, rows.device)
        self.clean[rows] = self._leads(rows, scores)
        far = torch.where(self.images > 0.5, self.low, self.high)
        order = seeds.stream(0, "values").permutation(far.shape[1]).tolist()
        for done, place in enumerate(order):
            if done == _TRIAL:
                self.hopeful &= (self.slopes[:, 0, order[:done]] == 0).sum(1).cpu().numpy() < _FLAT
            owners, rows = self._going()
            if len(owners):
                x = self.images[rows]
                x[:, place] = far[rows, place]
                change = self._leads(rows, self._scores(owners, x)) - self.clean[rows]
                self.slopes[rows, :, place] = change.float() / (far[rows, place] - self.images[rows, place])[:, None]
        self.raised = self.slopes < 0

    def _try_corners(self) -> None:
        """An image whose scores are too rough for slopes keeps its queries for other searches."""
        predicted = torch.zeros_like(self.leads)
        for column in range(self.leads.shape[1]):
            owners, rows = self._going()
            if len(owners):
                x = self._corners(rows, column)
                scores = self._scores(owners, x)
                self.leads[rows, column] = self._leads(rows, scores)[:, column]
                self.losses[rows, column] = self.like.measure(scores, self.goals[rows], self.targeted)
                predicted[rows, column] = torch.linalg.vecdot(self.images[rows] - x, self.slopes[rows, column]).double()
        self.gained = (self.clean - self.leads).amax(1, keepdim=True)
        self.hopeful &= ((self.clean - self.leads > _LINEAR * predicted) & (predicted > 0)).any(1).cpu().numpy()

    def _take_turn(self, owners: Array, rows: Tensor) -> None:
        columns = (self.leads[rows] - _NOVELTY * self.gained[rows] * 0.5 ** self.turns[rows]).argmin(1)
        self.turns[rows, columns] += 1
        values, x = self.images.shape[1], self._corners(rows, columns)
        sureness = self.slopes[rows, columns].abs() * (self.high[rows] - self.low[rows])
        queue = sureness.argsort(dim=1, stable=True).argsort(1) + _WAIT * values * self.flips[rows, columns]
        queue = queue.argsort(dim=1, stable=True)
        for step in range(-(-values // _TURNS_PER_SWEEP)):
            if not (going := self._open()[owners]).all():
                kept = to_device(np.flatnonzero(going), x.device)
                owners, rows, columns, x, queue = owners[going], rows[kept], columns[kept], x[kept], queue[kept]
            if not len(owners):
                return
            self._flip(owners, (rows, columns, queue[:, step]), x)

    def _flip(self, owners: Array, at: tuple[Tensor, Tensor, Tensor], x: Tensor) -> None:
        """Move one value of each row of `x` to its other end, and leave it there if that lowers its class's lead."""
        (rows, columns, places), raised = at, self.raised[at]
        before = x.gather(1, places[:, None])[:, 0]
        after = torch.where(raised, self.low[rows, places], self.high[rows, places])
        scores = self._scores(owners, x.scatter_(1, places[:, None], after[:, None]))
        lead, held = self._leads(rows, scores).gather(1, columns[:, None])[:, 0], self.leads[rows, columns]
        better = lead < held
        x.scatter_(1, places[:, None], torch.where(better, after, before)[:, None])
        loss = self.like.measure(scores, self.goals[rows], self.targeted)
        self.losses[rows, columns] = torch.where(better, loss, self.losses[rows, columns])
        self.leads[rows, columns] = torch.where(better, lead, held)
        self.slopes[at], self.raised[at] = (lead - held).float() / (after - before), raised ^ better
        self.flips[at] += 1
