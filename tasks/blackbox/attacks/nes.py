"""Natural evolution strategies."""

import itertools

import torch
from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.tasks.blackbox.attack import TopKAttack
from quintain.tasks.blackbox.attacks.boundary import bisect, fooling_start
from quintain.tasks.blackbox.attacks.directions import Directions
from quintain.tasks.blackbox.harness.batch import Batch, BatchSearch, Candidates, Rows
from quintain.tasks.nn.norms import lengths, per_image, project, steepest

_BACKTRACKS = 4


class Nes(TopKAttack, name="nes"):
    """Projected descent on a gradient estimated from antithetic Gaussian probes.

    Ilyas, Engstrom, Athalye and Lin, "Black-box adversarial attacks with limited queries and information",
    ICML 2018, algorithm 1, and algorithm 2 with `partial`. Probes are windows on one table of noise and are
    clipped to the pixel range, and the step size is fixed. Algorithm 2 is targeted and starts from a test image
    of the target class, whose radius is first bisected. Untargeted, `partial` is algorithm 1 on the scores shown.
    """

    norms = ("linf", "l2")

    pairs: int = Field(10, ge=1)
    """Antithetic pairs of probes per step."""
    sigma: Number = Field(0.01, gt=0)
    """The probes' standard deviation."""
    step: Number = Field(0.25, gt=0)
    """The step size, as a share of eps."""
    momentum: Number = Field(0.9, ge=0, lt=1)
    """The weight of earlier estimates."""

    @property
    def paced(self) -> bool:
        return False

    def search_batch(self, batch: Batch) -> BatchSearch:
        directions, threat = Directions("normal", batch), batch.threat
        batch.velocity = torch.zeros_like(batch.images)
        if self.partial and batch.targeted:
            return (yield from self.close_in(batch, directions))
        batch.x = batch.images
        for iteration in itertools.count():
            step = yield from self.descent(batch, directions, iteration)
            batch.x = project(step.add_(batch.x), batch.images, threat.eps, threat.norm)
            yield batch.x

    def descent(self, batch: Batch, directions: Directions, iteration: int) -> BatchSearch:
        """The next step from `batch.x`."""
        gradient = yield from self.estimate(batch, directions, iteration)
        batch.velocity = gradient.add_(batch.velocity, alpha=self.momentum)
        return steepest(batch.velocity, batch.threat.norm).mul_(-self.step * batch.threat.eps)

    def estimate(self, batch: Batch, directions: Directions, iteration: int) -> BatchSearch:
        """The gradient at `batch.x`, up to a positive factor."""
        batch.offsets = directions.draw(batch, iteration, self.pairs).repeat_interleave(2, dim=1)
        sides = self.sigma * (1 - 2 * (torch.arange(2 * self.pairs, device=batch.x.device) % 2))

        def probes(rows: Rows, columns: slice) -> Tensor:
            return directions.probes(batch.x[rows], batch.offsets[rows, columns], sides[None, columns])

        answers = yield Candidates(probes, 2 * self.pairs)
        slopes = answers.loss[:, ::2] - answers.loss[:, 1::2]
        if answers.shown is not None:
            # Where the goal shows on one side only, that side is the way to more of it.
            above, below = answers.shown[:, ::2], answers.shown[:, 1::2]
            edge = (above.double() - below.double()) * (-1 if batch.targeted else 1)
            slopes = torch.where(above & below, slopes, edge * _largest(slopes))
        # The slopes' scale is taken out first, since SAT shrinks it below what float32 holds.
        return directions.weighted_sum(batch.offsets[:, ::2], (slopes / _largest(slopes)).float())

    def close_in(self, batch: Batch, directions: Directions) -> BatchSearch:
        """Shrink the ball around the image for as long as the target stays among the classes shown."""
        eps, norm = batch.threat.eps, batch.threat.norm

        def within(rows: Rows, radius: Tensor) -> Tensor:
            return project(batch.x[rows], batch.images[rows], radius, norm)

        yield from fooling_start(batch)
        batch.far = batch.farthest = lengths(batch.x - batch.images, norm)
        yield from bisect(batch, within, eps / 2)
        batch.x, batch.radius, batch.shrink = within(slice(None), batch.far), batch.far, batch.full(eps / 2)
        for iteration in itertools.count():
            batch.step = yield from self.descent(batch, directions, iteration)
            batch.pending = batch.full(True)
            for backtrack in range(_BACKTRACKS):
                batch.smaller = (batch.radius - batch.shrink * (backtrack < _BACKTRACKS - 1)).clamp_min(eps)
                batch.trial = project(batch.x + batch.step / 2**backtrack, batch.images, batch.smaller, norm)
                shown = (yield Candidates(lambda rows, _: batch.trial[rows], where=batch.pending)).shown
                batch.x.lerp_(batch.trial, per_image(shown.float()))
                batch.radius = torch.where(shown, batch.smaller, batch.radius)
                batch.pending &= ~shown
                grown, halved = (
                    torch.minimum(1.5 * batch.shrink, batch.farthest),
                    (batch.shrink / 2).clamp_min(eps / 100),
                )
                batch.shrink = torch.where(shown, grown, torch.where(batch.pending, halved, batch.shrink))
                if not batch.pending.any():
                    break


def _largest(slopes: Tensor) -> Tensor:
    return slopes.abs().amax(1, keepdim=True).clamp_min(1e-300)
