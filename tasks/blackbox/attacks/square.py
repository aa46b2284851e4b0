"""Square Attack."""

import bisect

import numpy as np
from pydantic import Field

from quintain.core.spec import Number
from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.sample import Sample

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of 10,000 queries
_BULK = 256


class Square(ScoreAttack, name="square"):
    """Random search that moves one square of pixels to a corner of the L∞ ball at each query.

    Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a query-efficient black-box adversarial
    attack via random search", ECCV 2020, algorithms 1 and 2. A square that would change nothing is redrawn,
    so no query is wasted on it.
    """

    p_init: Number = Field(0.3, gt=0, le=1)
    """The share of pixels in the first squares. It halves on the paper's schedule, scaled to the budget."""

    def side(self, spent: float, height: int, width: int) -> int:
        """The square's side once a share `spent` of the budget is gone."""
        share = self.p_init / 2 ** bisect.bisect_left(_HALVINGS, int(spent * 10_000))
        return int(max(1, min(round((share * height * width) ** 0.5), height - 1, width - 1)))

    def search(self, sample: Sample) -> Search:
        rng, eps, budget = sample.rng, sample.threat.eps, sample.threat.budget
        channels, height, width = sample.image.shape
        corners = np.clip([sample.image - eps, sample.image + eps], 0, 1)  # (2, C, H, W)
        planes = np.arange(channels)

        best = np.where(rng.random((channels, 1, width)) < 0.5, *corners)[None]  # vertical stripes
        answer = yield best
        lowest = answer.loss[0]
        while True:
            places, signs = rng.random((_BULK, 2)).tolist(), rng.integers(2, size=(_BULK, channels))
            for (down, across), sign in zip(places, signs, strict=True):
                side = self.side(1 - answer.left * self.repeats / budget, height, width)
                top, left = int(down * (height - side + 1)), int(across * (width - side + 1))
                rows, columns = slice(top, top + side), slice(left, left + side)
                patch = corners[sign, planes, rows, columns]
                if patch.tobytes() == best[0, :, rows, columns].tobytes():
                    continue
                candidate = best.copy()
                candidate[0, :, rows, columns] = patch
                answer = yield candidate
                if answer.loss[0] < lowest:
                    best, lowest = candidate, answer.loss[0]
