"""POBA-GA."""

from collections.abc import Generator

import numpy as np
import scipy.special
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.harness.driver import Answer
from quintain.tasks.blackbox.sample import Sample


def visibility(deltas: Array) -> Array:
    """Z, the paper's perceptual size of each perturbation: a sigmoid of every change, with pm1 = 10, pm2 = 5.8."""
    seen = scipy.special.expit(10 * np.abs(deltas) - 5.8) - scipy.special.expit(-5.8)
    return seen.sum(axis=(1, 2, 3))  # type: ignore[no-any-return]


class PobaGa(ScoreAttack, name="poba-ga"):
    """A genetic search with roulette selection, uniform crossover and multi-point mutation.

    Chen, Su, Shen, Xiong and Zheng, "POBA-GA: perturbation optimized black-box adversarial attacks via
    genetic algorithm", Computers & Security, 2019. Genes are corners of the L∞ ball, so a mutation flips a
    sign instead of scaling a value. The margin is of log-probabilities. The threat's radius bounds the
    perturbation and the search ends at its first success, so the perceptual penalty is off by default.
    """

    pairs: int = Field(10, ge=1)
    """Pairs of parents per generation: half the population."""
    crossover: Number = Field(1, ge=0, le=1)
    """The chance that a pair exchanges genes."""
    mutation: Number = Field(0.02, gt=0, le=1)
    """The share of a child's genes that mutate."""
    alpha: Number = Field(0, ge=0)
    """The weight of the perceptual penalty, relative to its largest value in the first generation."""

    @property
    def paced(self) -> bool:
        return False

    def search(self, sample: Sample) -> Search:
        rng, image, size = sample.rng, sample.image, 2 * self.pairs
        low, high = sample.threat.box(image)
        penalties: list[Array] = []

        def make(genes: Array) -> Array:
            x: Array = np.minimum(np.maximum(image + genes * np.float32(sample.threat.eps), low), high)
            penalties.append(visibility(x - image) if self.alpha else np.zeros(len(x)))
            return x

        def assess(genes: Array) -> Generator[Array, Answer, tuple[Array, Array]]:
            penalties.clear()
            loss = yield from probes.losses(size, image, lambda rows: make(genes[rows]))
            return loss, np.concatenate(penalties)

        parents = np.stack([self.noise(sample, index) for index in range(size)])  # int8 signs
        loss, penalty = yield from assess(parents)
        weight = self.alpha / max(float(penalty.max()), 1e-12)
        fitness = -loss - weight * penalty
        while True:
            wheel = fitness - fitness.min() + 1e-300
            first, second = parents[rng.choice(size, (2, self.pairs), p=wheel / wheel.sum())]
            swap = (probes.signs(rng, *first.shape) > 0) & (rng.random((self.pairs, 1, 1, 1)) < self.crossover)
            change = (second - first) * swap
            children = np.concatenate([first + change, second - change])
            children.reshape(-1)[rng.integers(children.size, size=max(1, int(self.mutation * children.size)))] *= -1
            loss, penalty = yield from assess(children)
            # Parents and children compete for the next generation's places.
            merged = np.concatenate([fitness, -loss - weight * penalty])
            kept = np.argsort(-merged, kind="stable")[:size]
            parents, fitness = np.concatenate([parents, children])[kept], merged[kept]

    @staticmethod
    def noise(sample: Sample, index: int) -> Array:
        """A first individual. Their noise points differ in size, for diversity."""
        channels, height, width = sample.image.shape
        grain = max(1, min(height, width) // 32) * 2 ** (index % 3)
        coarse = probes.signs(sample.rng, channels, -(-height // grain), -(-width // grain)).astype(np.int8)
        return coarse.repeat(grain, axis=1).repeat(grain, axis=2)[:, :height, :width]
