"""Zeroth-order optimisation."""

import functools

import numpy as np
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.attacks.adam import Adam
from quintain.tasks.blackbox.attacks.decoders import stretch
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat


class Zoo(ScoreAttack, name="zoo"):
    """Coordinate-wise Adam on symmetric differences.

    Chen, Zhang, Sharma, Yi and Hsieh, "ZOO: zeroth order optimization based black-box attacks to deep neural
    networks without training substitute models", AISec 2017, algorithm 2. Projection onto the threat's ball
    replaces the search for the constant c. The attack space keeps one size, and coordinates are drawn
    without replacement, with no importance sampling.
    """

    norms = ("linf", "l2")

    coordinates: int = Field(128, ge=1)
    """Coordinates per step, at two queries each."""
    h: Number = Field(1e-4, gt=0)
    """The step of the difference quotient; at least one of `threat.levels`."""
    rate: Number = Field(1, gt=0)
    """Adam's learning rate, as a share of eps spread evenly over the coordinates that the budget reaches."""
    penalty: Number = Field(0, ge=0)
    """1/c, the weight of the squared L2 distortion in the objective."""
    side: int = Field(32, ge=1)
    """The largest side of the attack space. Larger images are reached by bilinear resizing."""

    def edits_locally(self, threat: Threat) -> bool:
        return self.repeats == 1

    def search(self, sample: Sample) -> Search:
        image, threat = sample.image, sample.threat
        down, across = (stretch(min(self.side, size), size) for size in image.shape[1:])
        z = np.zeros((len(image), down.shape[1], across.shape[1]), np.float32)
        step = max(self.h, threat.level)
        reached = min(z.size, max(1, threat.budget // self.repeats // 2))
        reach = threat.eps if threat.norm == "linf" else threat.eps / (reached * image.size / z.size) ** 0.5

        def pairs(x: Array, chosen: Array, rows: slice) -> Array:
            """x + h·e and x − h·e for each chosen coordinate e, in turn."""
            index = np.arange(rows.start, rows.stop)
            plane, row, column = np.unravel_index(chosen[index // 2], z.shape)
            h = np.where(index % 2, -step, step).astype(np.float32)[:, None, None]
            block = x.repeat(len(index), axis=0)
            moved = x[0, plane] + h * down.T[row, :, None] * across.T[column, None, :]
            block[index - rows.start, plane] = moved.clip(0, 1)
            return block

        x, adam, flat = image[None], Adam(z.size), z.reshape(-1)
        left = threat.budget // self.repeats
        while True:
            order = sample.rng.permutation(z.size)
            for start in range(0, z.size, self.coordinates):
                # The last step is cut short, so that its result can still be asked about.
                chosen = order[start : start + min(self.coordinates, max(1, (left - 1) // 2))]
                loss = yield from probes.losses(2 * len(chosen), image, functools.partial(pairs, x, chosen))
                gradient = (loss[::2] - loss[1::2]) / (2 * step) + 2 * self.penalty * flat[chosen]
                flat[chosen] -= self.rate * reach * adam.step(gradient, chosen)
                if threat.norm == "linf":
                    z.clip(-threat.eps, threat.eps, out=z)
                x = threat.project((image + down @ z @ across.T)[None], image)
                left = (yield x).left
