"""Natural evolution strategies."""

import numpy as np
from pydantic import Field

from quintain.core.spec import Number
from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.sample import Sample


class Nes(ScoreAttack, name="nes"):
    """Projected descent on a gradient estimated from antithetic Gaussian probes.

    Ilyas, Engstrom, Athalye and Lin, "Black-box adversarial attacks with limited queries and information",
    ICML 2018, algorithm 1. Probes are clipped to the pixel range, and the step size is fixed.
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

    def search(self, sample: Sample) -> Search:
        image, threat = sample.image, sample.threat
        x, velocity = image[None], np.zeros_like(image)
        while True:
            noise = sample.rng.standard_normal((self.pairs, *image.shape), np.float32)
            offsets = self.sigma * noise
            answer = yield np.clip(np.concatenate([x + offsets, x - offsets]), 0, 1)
            slopes = answer.loss[: self.pairs] - answer.loss[self.pairs :]
            # The slopes' scale is dropped, since SAT shrinks it below what float32 holds.
            slopes = (slopes / max(np.abs(slopes).max(), 1e-300)).astype(np.float32)
            velocity = self.momentum * velocity + np.tensordot(slopes, noise, 1)
            direction = (
                np.sign(velocity) if threat.norm == "linf" else velocity / max(float(np.linalg.norm(velocity)), 1e-12)
            )
            x = threat.project(x - self.step * threat.eps * direction, image)
            yield x
