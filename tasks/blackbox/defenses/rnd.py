"""Random noise defense."""

import torch
from pydantic import Field

from quintain.core import seeds
from quintain.core.spec import Number
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.defense import RandomDefense
from quintain.tasks.images.defense import Differentiable, Scorer
from quintain.tasks.images.victims.noise import RowNoise


class Rnd(RandomDefense, name="rnd"):
    """Adds fresh Gaussian noise to every query.

    Qin, Fan, Zha and Wu, "Random noise defense against query-based black-box attacks", NeurIPS 2021, without
    their optional fine-tuning on noisy images. The noisy image is clipped to the pixel range.
    """

    sigma: Number = Field(0.02, gt=0, lt=1)
    """The noise's standard deviation, for pixels in [0, 1]."""

    def wrap(self, victim: Scorer, context: Context) -> Scorer:
        def defended(x: Array, row_seeds: Array) -> Array:
            noisy = torch.tensor(x)
            noisy.add_(RowNoise(seeds.mix(row_seeds, 0)).like(noisy), alpha=self.sigma)
            return victim(noisy.clamp_(0, 1).numpy(), row_seeds)

        return defended

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        return lambda x: victim((x + self.sigma * torch.randn_like(x)).clamp(0, 1))
