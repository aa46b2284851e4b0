"""Natural evolution strategies."""

from collections.abc import Generator

import numpy as np
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.attacks.descent import steepest
from quintain.tasks.blackbox.harness.driver import Answer
from quintain.tasks.blackbox.harness.losses import loss_of
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Access

_BACKTRACKS = 4


class Nes(ScoreAttack, name="nes"):
    """Projected descent on a gradient estimated from antithetic Gaussian probes.

    Ilyas, Engstrom, Athalye and Lin, "Black-box adversarial attacks with limited queries and information",
    ICML 2018, algorithm 1, and algorithm 2 with `partial`. Probes are clipped to the pixel range, and the step
    size is fixed. Algorithm 2 is targeted and starts from a test image of the target class, whose radius is
    first bisected. Untargeted, `partial` is algorithm 1 on the true class's score, which shows until it falls.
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
    partial: bool = False
    """See only the threat's `top_k` scores. The loss is then `cross-entropy` unless at least three show."""

    @property
    def access(self) -> Access:
        return "top-k" if self.partial else "scores"

    @property
    def paced(self) -> bool:
        return False

    def measure(self, scores: Array, goals: Array, targeted: bool) -> Array | None:
        if not self.partial:
            return super().measure(scores, goals, targeted)
        shown = np.isfinite(scores)
        kind = self.loss if self.loss and shown.sum(axis=1).min() >= 3 else "cross-entropy"
        # A hidden class has no more than the lowest score shown.
        ceiling = np.where(shown, scores, np.inf).min(axis=1, keepdims=True)
        return loss_of(kind, np.where(shown, scores, ceiling), goals, targeted)

    def search(self, sample: Sample) -> Search:
        if self.partial and sample.target is not None:
            return (yield from self.close_in(sample))
        image, threat = sample.image, sample.threat
        x, velocity = image[None], np.zeros_like(image[None])
        while True:
            velocity = self.momentum * velocity + (yield from self.estimate(sample, x))
            x = threat.project(x - self.step * threat.eps * steepest(velocity, threat.norm), image)
            yield x

    def estimate(self, sample: Sample, x: Array) -> Generator[Array, Answer, Array]:
        """The gradient at `x`, up to a positive factor."""
        total, largest = np.zeros(x.size), 1e-300
        for rows in probes.blocks(self.pairs, x):
            noise = sample.rng.standard_normal((rows.stop - rows.start, *sample.image.shape), np.float32)
            offsets = self.sigma * noise
            block = np.concatenate([x + offsets, x - offsets])
            answer = yield block.clip(0, 1, out=block)
            slopes = np.subtract(*answer.loss.reshape(2, -1))
            if self.partial:
                # Where the goal shows on one side only, that side is the way to more of it.
                above, below = np.isfinite(answer.scores[:, sample.goal]).reshape(2, -1).astype(int)
                edge = (above - below) * (1 if sample.target is None else -1)
                slopes = np.where(above & below, slopes, edge * max(np.abs(slopes).max(), 1e-300))
            # The slopes' scale is kept apart, since SAT shrinks it below what float32 holds.
            scale = max(np.abs(slopes).max(), 1e-300)
            total += scale * ((slopes / scale).astype(np.float32) @ noise.reshape(len(noise), -1))
            largest = max(largest, scale)
        return (total / largest).astype(np.float32).reshape(x.shape)

    def close_in(self, sample: Sample) -> Search:
        """Shrink the ball around the image for as long as the target stays among the classes shown."""
        image, threat = sample.image, sample.threat
        start = yield from probes.fooling_start(sample)
        far = float(threat.distance(start, image)[0])
        radius = yield from probes.bisect(lambda r: threat.project(start, image, r), far, threat.eps / 2)
        x, velocity, shrink = threat.project(start, image, radius), np.zeros_like(start), threat.eps / 2
        while True:
            velocity = self.momentum * velocity + (yield from self.estimate(sample, x))
            step = self.step * threat.eps * steepest(velocity, threat.norm)
            for backtrack in range(_BACKTRACKS):
                smaller = max(threat.eps, radius - (shrink if backtrack < _BACKTRACKS - 1 else 0))
                candidate = threat.project(x - step, image, smaller)
                if np.isfinite((yield candidate).scores[0, sample.goal]):
                    x, radius, shrink = candidate, smaller, min(1.5 * shrink, far)
                    break
                step, shrink = step / 2, max(shrink / 2, threat.eps / 100)
