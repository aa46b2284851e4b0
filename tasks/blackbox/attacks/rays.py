"""RayS."""

import functools

import numpy as np
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import QueryAttack, Search
from quintain.tasks.blackbox.sample import Sample


class Rays(QueryAttack, name="rays"):
    """Flips ever smaller blocks of a sign vector, keeping those that bring the decision boundary closer.

    Chen and Gu, "RayS: a ray searching method for hard-label adversarial attack", KDD 2020, algorithms 1
    and 3. Once blocks are single values, it starts again from the largest.
    """

    can_target = False

    tolerance: Number = Field(1e-3, gt=0)
    """Where bisection stops, as an L2 distance."""

    @property
    def paced(self) -> bool:
        return False

    def search(self, sample: Sample) -> Search:
        image = sample.image[None]

        def along(direction: Array, radius: float) -> Array:
            x: Array = image + radius * direction.reshape(image.shape)
            return x.clip(0, 1, out=x)

        # At an L∞ radius of 1 every pixel is saturated, so no boundary lies further out.
        best, radius, found = np.ones(image.size, np.float32), 1.0, False
        tolerance = self.tolerance / image.size**0.5
        while True:
            for stage in range((image.size - 1).bit_length() + 1):
                size = -(-image.size // 2**stage)
                for start in range(0, image.size, size):
                    direction = best.copy()
                    direction[start : start + size] *= -1
                    if (yield along(direction, radius)).fooled[0]:
                        nearer = yield from probes.bisect(functools.partial(along, direction), radius, tolerance)
                        if nearer < radius or not found:
                            best, radius, found = direction, nearer, True
