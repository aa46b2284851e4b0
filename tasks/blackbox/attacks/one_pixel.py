"""The one-pixel attack."""

import functools

import numpy as np
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat


class OnePixel(ScoreAttack, name="one-pixel"):
    """Differential evolution over the places and colours of eps pixels.

    Su, Vargas and Sakurai, "One pixel attack for fooling deep neural networks", IEEE Transactions on
    Evolutionary Computation, 2019, §III-B. The paper's population of 400 needs tens of thousands of queries,
    so by default it shrinks with the budget. Colours are clipped, and places wrap around the image.
    """

    norms = ("l0",)

    population: int | None = Field(None, ge=4)
    """Candidates per generation. By default a hundredth of the budget, from 10 to 400."""
    scale: Number = Field(0.5, gt=0)
    """F, the weight of the difference between two parents."""

    @property
    def paced(self) -> bool:
        return not self.population

    def edits_locally(self, threat: Threat) -> bool:
        return threat.eps == 1 and self.repeats == 1

    def search(self, sample: Sample) -> Search:
        rng, image, threat = sample.rng, sample.image, sample.threat
        size = self.population or min(400, max(10, threat.budget // self.repeats // 100))
        pixels = min(int(threat.eps), image[0].size)
        # (size, pixels, 2 + C): a place in [0, 1)², then a colour.
        colours = rng.normal(0.5, 0.5, (size, pixels, len(image))).clip(0, 1)
        parents = np.concatenate([rng.random((size, pixels, 2)), colours], axis=2)
        fitness = yield from probes.losses(size, image, functools.partial(paint, image, parents))
        while True:
            first, second, third = parents[rng.random((size, size)).argpartition(3, axis=0)[:3]]
            children = first + self.scale * (second - third)
            children[..., :2] %= 1
            children = children.clip(0, 1)
            loss = yield from probes.losses(size, image, functools.partial(paint, image, children))
            better = loss <= fitness
            parents[better], fitness[better] = children[better], loss[better]


def paint(image: Array, genes: Array, rows: slice) -> Array:
    """A copy of the image for each of some individuals, with its pixels set."""
    genes, sides = genes[rows], np.array(image.shape[1:])
    places = np.minimum((genes[..., :2] * sides).astype(int), sides - 1)
    block = image[None].repeat(len(genes), axis=0)
    block[np.arange(len(genes))[:, None], :, places[..., 0], places[..., 1]] = genes[..., 2:]
    return block
