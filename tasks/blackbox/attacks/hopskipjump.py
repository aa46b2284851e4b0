"""HopSkipJump, first published as Boundary Attack++."""

import itertools
from collections.abc import Generator

import numpy as np
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import QueryAttack, Search
from quintain.tasks.blackbox.attacks.descent import steepest
from quintain.tasks.blackbox.harness.driver import Answer
from quintain.tasks.blackbox.sample import Sample

_HALVINGS = 12


class HopSkipJump(QueryAttack, name="hopskipjump"):
    """Bisects to the decision boundary, estimates its normal from labels alone, and steps along it.

    Chen, Jordan and Wainwright, "HopSkipJumpAttack: a query-efficient decision-based attack", IEEE S&P 2020,
    algorithms 1 and 2. Probes point to random corners of the cube, not anywhere on the sphere. They are
    longer than the paper's 1/d of the distance, which float32 cannot resolve on large images, and the
    bisection is coarser to match. A targeted search starts from a test image of the target class.
    """

    norms = ("linf", "l2")

    probes: int = Field(30, ge=2)
    """Probes in the first estimate. Iteration t takes √t times as many."""
    delta: Number = Field(0.05, gt=0, le=1)
    """A probe's length, as a share of the L2 distance to the image."""

    @property
    def paced(self) -> bool:
        return False

    def search(self, sample: Sample) -> Search:
        image, threat = sample.image, sample.threat
        x = yield from probes.fooling_start(sample)
        for t in itertools.count(1):
            x = yield from self.boundary(sample, x)
            normal = yield from self.normal(sample, x, int(self.probes * t**0.5))
            step = steepest(normal, threat.norm) * (float(threat.distance(x, image)[0]) / t**0.5)
            for halving in range(_HALVINGS):
                candidate = np.clip(x + step / 2**halving, 0, 1)
                if (yield candidate).fooled[0]:
                    x = candidate
                    break
        return None

    def boundary(self, sample: Sample, x: Array) -> Generator[Array, Answer, Array]:
        """The nearest projection of `x` towards the image that still fools the model."""
        image, offset = sample.image, x - sample.image
        largest = float(np.abs(offset).max())

        def path(share: float) -> Array:
            part = offset.clip(-share * largest, share * largest) if sample.threat.norm == "linf" else share * offset
            return np.clip(image + part, 0, 1)  # type: ignore[no-any-return]

        return path((yield from probes.bisect(path, 1, self.delta / image.size**0.5)))

    def normal(self, sample: Sample, x: Array, count: int) -> Generator[Array, Answer, Array]:
        """Σ (φ − mean φ)·u over probes u, where φ is +1 for those that fool the model (equation 16)."""
        size = self.delta * float(np.linalg.norm(x - sample.image)) / x.size**0.5
        weighted, plain, votes = np.zeros(x.size, np.float32), np.zeros(x.size, np.float32), 0.0
        for rows in probes.blocks(count, x):
            u = probes.signs(sample.rng, rows.stop - rows.start, *sample.image.shape)
            block = size * u
            block += x
            phi = np.where((yield block.clip(0, 1, out=block)).fooled, 1, -1).astype(np.float32)
            sums = np.stack([phi, np.ones_like(phi)]) @ u.reshape(len(u), -1)
            weighted, plain, votes = weighted + sums[0], plain + sums[1], votes + float(phi.sum())
        baseline = 0 if abs(votes) == count else votes / count
        return (weighted - baseline * plain).reshape(x.shape)
