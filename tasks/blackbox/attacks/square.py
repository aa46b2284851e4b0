"""Square Attack."""

import bisect
import functools
import itertools
import math

import numpy as np
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of 10,000 queries
_BULK = 256


class Square(ScoreAttack, name="square"):
    """Random search that redraws one square of the perturbation at each query, staying on the edge of the ball.

    Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a query-efficient black-box adversarial
    attack via random search", ECCV 2020, algorithms 1 to 3. Under L∞, a square that would change nothing is
    redrawn, so no query is wasted on it.
    """

    norms = ("linf", "l2")

    p_init: Number = Field(0.3, gt=0, le=1)
    """The share of pixels in the first squares. It halves on the paper's schedule."""
    horizon: int | None = Field(None, ge=1)
    """The queries that the schedule is scaled to. By default the budget; the paper's is 10,000."""

    @property
    def paced(self) -> bool:
        return not self.horizon

    def side(self, spent: float, height: int, width: int) -> int:
        """The square's side once a share `spent` of the horizon is gone."""
        return _side(self.p_init, bisect.bisect_left(_HALVINGS, int(spent * 10_000)), height, width)

    def edits_locally(self, threat: Threat) -> bool:
        return threat.norm == "linf" and self.repeats == 1

    def search(self, sample: Sample) -> Search:
        return self.in_cube(sample) if sample.threat.norm == "linf" else self.on_sphere(sample)

    def in_cube(self, sample: Sample) -> Search:
        """L∞: each channel of the square moves to a corner of the ball."""
        rng, eps, budget = sample.rng, sample.threat.eps, sample.threat.budget
        channels, height, width = sample.image.shape
        corners = np.clip([sample.image - eps, sample.image + eps], 0, 1)  # (2, C, H, W)
        # One image for each choice of a corner per channel, so that a patch is a slice.
        choices = [corners[signs, range(channels)] for signs in itertools.product((0, 1), repeat=channels)]
        horizon, repeats = self.horizon or budget, self.repeats

        x = np.where(rng.random((channels, 1, width)) < 0.5, *corners)[None]  # vertical stripes
        answer = yield x
        lowest = answer.loss[0]
        while (corners[0] != corners[1]).any():  # Otherwise eps is below float32's resolution, and nothing can move.
            places, signs = rng.random((_BULK, 2)).tolist(), rng.integers(2, size=(_BULK, channels))
            for (down, across), choice in zip(places, (signs @ 2 ** np.arange(channels)[::-1]).tolist(), strict=True):
                side = self.side((budget - answer.left * repeats) / horizon, height, width)
                top, left = int(down * (height - side + 1)), int(across * (width - side + 1))
                window = x[0, :, top : top + side, left : left + side]
                patch, before = choices[choice][:, top : top + side, left : left + side], window.copy()
                if patch.tobytes() == before.tobytes():
                    continue
                window[...] = patch  # The driver copies what it is given, so `x` can change in place.
                answer = yield x
                if answer.loss[0] < lowest:
                    lowest = answer.loss[0]
                else:
                    window[...] = before
        return None

    def on_sphere(self, sample: Sample) -> Search:
        """L2: the mass of one square moves to another, as two bumps of opposite sign."""
        rng, image, eps, budget = sample.rng, sample.image, sample.threat.eps, sample.threat.budget
        channels, height, width = image.shape

        def place(delta: Array) -> Array:
            x: Array = delta * (eps / max(math.sqrt(np.vdot(delta, delta)), 1e-12))
            x += image
            return x.clip(0, 1, out=x)[None]

        side = max(1, min(height, width) // 5)
        tiles = np.zeros_like(image)
        for top in range(height % side // 2, height - side + 1, side):
            for left in range(width % side // 2, width - side + 1, side):
                bump = bumps(side)[rng.integers(2)]
                tiles[:, top : top + side, left : left + side] = bump * probes.signs(rng, channels, 1, 1)
        candidate = place(tiles)
        answer = yield candidate
        lowest = np.inf
        while True:
            places, signs = rng.random((_BULK, 5)).tolist(), probes.signs(rng, _BULK, channels, 1)
            for (down, across, down2, across2, turn), sign in zip(places, signs, strict=True):
                if answer.loss[0] < lowest:
                    lowest, current = answer.loss[0], candidate[0] - image
                    spare = max(eps**2 - float(np.vdot(current, current)), 0) / channels  # What clipping cut off.
                spent = (budget - answer.left * self.repeats) / (self.horizon or budget)
                side = min(max(3, self.side(spent, height, width) | 1), height, width)
                top, left = int(down * (height - side + 1)), int(across * (width - side + 1))
                top2, left2 = int(down2 * (height - side + 1)), int(across2 * (width - side + 1))
                delta = current.copy()
                gains, gives = (
                    delta[:, top : top + side, left : left + side],
                    delta[:, top2 : top2 + side, left2 : left2 + side],
                )
                old = gains.reshape(channels, -1)
                held = _mass(old)
                new = sign * bumps(side)[int(turn < 0.5)].ravel() + old / np.sqrt(held + 1e-24)
                gains[:] = 0  # First, so that an overlap counts once.
                free = held + _mass(gives.reshape(channels, -1)) + spare
                gives[:] = 0
                gains[:] = (new * np.sqrt(free / (_mass(new) + 1e-24))).reshape(gains.shape)
                candidate = place(delta)
                answer = yield candidate


@functools.cache
def _side(p_init: float, halvings: int, height: int, width: int) -> int:
    return int(max(1, min(round((p_init / 2**halvings * height * width) ** 0.5), height - 1, width - 1)))


def _mass(rows: Array) -> Array:
    return np.vecdot(rows, rows)[:, None]  # type: ignore[no-any-return]


@functools.cache
def bumps(side: int) -> Array:
    """The paper's η and its transpose, (2, side, side): two peaks of opposite sign, with an L2 norm of 1."""

    def peak(rows: int) -> Array:
        ring = np.maximum(np.abs(np.arange(rows) - rows // 2)[:, None], np.abs(np.arange(side) - side // 2))
        heights = np.cumsum(1 / np.arange(side // 2 + 1, 0, -1) ** 2)[::-1][ring]
        return heights / np.linalg.norm(heights)

    eta = np.concatenate([peak(side // 2), -peak(side - side // 2)])
    return (np.stack([eta, eta.T]) / np.linalg.norm(eta)).astype(np.float32)  # type: ignore[no-any-return]
