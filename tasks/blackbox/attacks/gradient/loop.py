"""The loop of every gradient attack. Its state stays on the device, and a step waits for it once."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.gradients import GradientMeter
from quintain.tasks.blackbox.harness.losses import loss_of
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.norms import lengths, per_image, steepest
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.querying.faults import NOT_FINITE

ANY = -1
"""As a rival: whichever other class is highest at each step."""
_CLEARANCE = 2e-5
"""The share of the largest logit by which a success must clear the boundary, so that the judge's last bits agree."""
_BATCHES_ON_A_GPU = 4
_TINY = 1e-37


@dataclass(frozen=True)
class Runs:
    """Descents that advance together. An image may have several, each against its own rival class."""

    meter: Meter
    owners: Array
    rivals: Array
    streams: Tensor
    """For each image of the meter, a random stream that no other stage has."""


class Descent:
    """The state of some runs, and the rule that moves them. Every tensor attribute has one row for each run."""

    keeps_last: ClassVar[bool] = False
    """Whether a run that fails offers the judge its last point, and not its best."""

    def __init__(self, runs: Runs, passes: int) -> None:
        meter = runs.meter
        self.threat, self.passes = meter.threat, passes
        index = to_device(runs.owners, meter.device)
        self.aims = to_device(np.stack([meter.goals[runs.owners], runs.rivals], 1), meter.device)
        self.images = self.x = meter.images[index]
        self.streams = runs.streams[index] ^ to_device(_places(runs.owners) << 32, meter.device)
        if self.threat.norm == "linf":
            self.low = (self.images - self.threat.eps).clamp_(min=0)
            self.high = (self.images + self.threat.eps).clamp_(max=1)

    def loss(self, logits: Tensor, aims: Tensor, margin: Tensor) -> Tensor:
        """What to drive down. `margin` is below zero where the model is fooled."""
        return margin

    def differentiates(self, step: int) -> bool:
        return True

    def setting(self, step: int) -> contextlib.AbstractContextManager[object]:
        """What the model runs inside."""
        return contextlib.nullcontext()

    def merit(self, margin: Tensor) -> Tensor:
        """By which the best point is kept: the lowest. Below zero, the meter is asked to confirm a success."""
        return margin

    def advance(self, step: int, loss: Tensor, margin: Tensor, gradient: Tensor) -> None:
        """Set `x` to a new tensor of next points. `gradient` is empty after a pass that does not differentiate."""
        raise NotImplementedError

    def project(self, x: Tensor) -> Tensor:
        """Bring `x` into the ball and the pixel range. It may be overwritten."""
        if self.threat.norm == "linf":
            return x.clamp_(self.low, self.high)
        delta = x.clamp_(0, 1).sub_(self.images)
        return self.images.addcmul(delta, (self.threat.eps / length(delta, "l2")).clamp_(max=1)).clamp_(0, 1)

    def noise(self, counter: int) -> Tensor:
        """Uniform in the L∞ ball, or on the L2 sphere."""
        shape = self.x.shape[1:]
        if self.threat.norm == "linf":
            return streams.uniform(self.streams, counter, *shape).sub_(0.5).mul_(2 * self.threat.eps)
        return steepest(streams.normal(self.streams, counter, *shape), "l2").mul_(self.threat.eps)

    def keep(self, index: Tensor) -> None:
        vars(self).update({name: value[index] for name, value in vars(self).items() if isinstance(value, Tensor)})


class Loop:
    """Runs descents, confirms their successes with the meter, and keeps each image's best point."""

    def __init__(self, meter: Meter, strict: bool = True) -> None:
        """With `strict`, a gradient that is not finite is its image's error. Otherwise it counts as zero."""
        self.meter, self.strict = meter, strict
        self._streams = meter.streams("descents")
        self.points = meter.images.clone()
        self.merits = np.full(len(meter.samples), np.inf)
        self.settled = np.zeros(len(meter.samples), bool)
        """On a random system, the images whose best point needs no improving."""
        self.cut_short: set[int] = set()
        """The images that the budget took a run from."""

    def standing(self) -> Array:
        """Whether each image is still to be attacked. One answer of a random system breaks none."""
        standing = ~self.settled
        standing[[*self.meter.errors, *(() if self.meter.random else self.meter.seen)]] = False
        return standing

    def examples(self) -> list[Array | None]:
        """Each image's success, or else its best point."""
        points, standing = self.points.cpu().numpy(), (self.standing() | self.settled) & np.isfinite(self.merits)
        return [points[owner] if standing[owner] else self.meter.seen.get(owner) for owner in range(len(points))]

    @sized_by("shard")
    def run(
        self, gradients: GradientMeter, make: Callable[[Runs], Descent], name: str, owners: Array, rivals: Array
    ) -> Array:
        """Each run's lowest loss or, on a random system, its last. `owners` ascend."""
        lowest = np.full(len(owners), np.inf)
        going = np.flatnonzero(self.standing()[owners])
        for block in self._blocks(owners[going]):
            rows = going[block]
            # A model that draws from the global generators gets the same numbers for the same runs.
            with seeded(seeds.derive(self.meter.seed, name, self.meter.samples[owners[rows[0]]].row)):
                descent = make(Runs(self.meter, owners[rows], rivals[rows], self._streams ^ seeds.derive(0, name)))
                lowest[rows] = self._descend(gradients, descent, name, owners[rows])
        return lowest

    def _blocks(self, owners: Array) -> Iterator[slice]:
        """Whole images, so that none depends on where a block ends. A GPU's batches stay full as runs end."""
        size = self.meter.batch_size * (1 if self.points.is_cpu else _BATCHES_ON_A_GPU)
        start = 0
        while start < len(owners):
            stop = len(owners) if start + size >= len(owners) else int(np.searchsorted(owners, owners[start + size]))
            stop = max(stop, int(np.searchsorted(owners, owners[start], "right")))
            yield slice(start, stop)
            start = stop

    def _descend(self, gradients: GradientMeter, descent: Descent, name: str, owners: Array) -> Array:
        meter, targeted = self.meter, self.meter.threat.target is not None
        lowest, rows = np.full(len(owners), np.inf), np.arange(len(owners))
        last = descent.keeps_last or meter.random
        best, merits = descent.x.clone(), np.full(len(owners), np.inf)

        def objective(logits: Tensor, aims: Tensor) -> Tensor:
            margin = loss_of("margin", logits, aims[:, 0], targeted)
            clear = margin.detach() + _CLEARANCE * logits.detach().nan_to_num(0, 0, 0).abs().amax(1)
            return torch.stack([descent.loss(logits, aims, margin), clear], 1)

        for step in range(descent.passes):
            differentiate = descent.differentiates(step)
            going = self._going(owners, gradients.cost(differentiate))
            if not going.all():
                self._merge(name, owners, descent.x if descent.keeps_last else best, merits, ~going)
                if not going.any():
                    return lowest
                index = to_device(np.flatnonzero(going), meter.device)
                descent.keep(index)
                owners, rows, best, merits = owners[going], rows[going], best[index], merits[going]

            x = descent.x
            with descent.setting(step):
                values, gradient = gradients.evaluate(owners, x, descent.aims, objective, differentiate)
            loss, margin = values.unbind(1)
            size = torch.ones_like(loss) if gradient is None else lengths(gradient, "linf")
            loss_seen, merit, size_seen = torch.stack([loss, descent.merit(margin), size.double()]).cpu().numpy()
            if gradient is not None and not np.isfinite(size_seen).all():
                gradient.nan_to_num_(0, 0, 0)
            self._check(owners, merit, size_seen, gradient)

            lowest[rows] = loss_seen if meter.random else np.fmin(lowest[rows], loss_seen)
            better = np.ones(len(x), bool) if last else merit < merits
            merits = np.where(better, merit, merits)
            best = x if better.all() else torch.where(per_image(to_device(better, x.device)), x, best)
            self._confirm(name, owners, x, merit)
            descent.advance(step, loss, margin, x.new_empty(0) if gradient is None else gradient)
        self._merge(name, owners, descent.x if descent.keeps_last else best, merits, np.ones(len(owners), bool))
        return lowest

    def _going(self, owners: Array, cost: int) -> Array:
        """Which runs go on. The budget serves an image's first runs first."""
        standing, affordable = self.standing()[owners], _places(owners) * cost <= self.meter.remaining()[owners]
        self.cut_short.update(owners[standing & ~affordable].tolist())
        going: Array = standing & affordable
        return going

    def _check(self, owners: Array, merit: Array, size: Array, gradient: Tensor | None) -> None:
        for owner in owners[np.isnan(merit)].tolist():
            self.meter.errors.setdefault(owner, NOT_FINITE)
        if not self.strict or gradient is None:
            return
        for owner in owners[~np.isfinite(size)].tolist():
            self.meter.errors.setdefault(owner, "the model's gradient is not finite")
        self.meter.flat.update(owners[size == 0].tolist())

    def _confirm(self, name: str, owners: Array, x: Tensor, merit: Array) -> None:
        """Only the meter, which asks the defended model, can end an image's runs."""
        meter = self.meter
        rows = np.flatnonzero(merit < 0)
        if meter.random or meter.system.full_strength or not len(rows):
            return
        rows = rows[np.lexsort([merit[rows], owners[rows]])]
        rows = rows[np.unique(owners[rows], return_index=True)[1]]
        rows = rows[meter.remaining()[owners[rows]] > 0]
        if len(rows):
            hits = meter.query(owners[rows], x[to_device(rows, x.device)]).hits
            meter.stages.update(dict.fromkeys(owners[rows][hits].tolist(), name))

    def _merge(self, name: str, owners: Array, points: Tensor, merits: Array, ended: Array) -> None:
        rows = np.flatnonzero(ended & (merits < self.merits[owners]) & self.standing()[owners])
        rows = rows[np.lexsort([merits[rows], owners[rows]])]
        chosen, first = np.unique(owners[rows], return_index=True)
        self.merits[chosen] = merits[rows[first]]
        self.points[to_device(chosen, points.device)] = points[to_device(rows[first], points.device)]
        self.meter.stages.update(dict.fromkeys(chosen.tolist(), name))  # The judge may yet call it a success.


def _places(owners: Array) -> Array:
    """Each run's number among its image's, from 1."""
    return np.arange(1, len(owners) + 1) - np.searchsorted(owners, owners)


def length(x: Tensor, norm: str) -> Tensor:
    """Each row's norm as a divisor: (N, 1, 1, 1), and never zero."""
    return per_image(lengths(x, norm).clamp_(min=_TINY))


def rival_margin(logits: Tensor, aims: Tensor, margin: Tensor) -> Tensor:
    """The true class's lead over each row's rival, or `margin` where that is `ANY`."""
    own, rival = logits.gather(1, aims.clamp(min=0)).unbind(1)
    return torch.where(aims[:, 1] == ANY, margin, own - rival)


def logits_at(gradients: GradientMeter, owners: Array, x: Tensor) -> Array:
    aims = x.new_empty((len(x), 0))
    return gradients.evaluate(owners, x, aims, lambda logits, _: logits, differentiate=False)[0].cpu().numpy()


def nearest_rivals(logits: Array, goals: Array, count: int) -> Array:
    """(N, at most `count`): the other classes, from the highest logit down."""
    order = np.argsort(-logits, axis=1, kind="stable")
    others: Array = order[order != goals[:, None]].reshape(len(logits), logits.shape[1] - 1)
    return others[:, :count]
