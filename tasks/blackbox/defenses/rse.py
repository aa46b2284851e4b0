"""Random self-ensemble."""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quintain.core import seeds
from quintain.core.spec import Number
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.defense import RandomDefense
from quintain.tasks.blackbox.harness.losses import log_softmax
from quintain.tasks.images.defense import Differentiable, Scorer
from quintain.tasks.images.victims.hardening import Hardening
from quintain.tasks.images.victims.noise import LayerNoise


class Rse(RandomDefense, name="rse"):
    """Gaussian noise before every convolution, in training and at inference, where several passes are averaged.

    Liu, Cheng, Zhang and Hsieh, "Towards robust neural networks via random self-ensemble", ECCV 2018.
    """

    stage = "model"

    first: Number = Field(0.2, gt=0)
    """The noise's standard deviation before the first convolution, for pixels in [0, 1]."""
    inner: Number = Field(0.1, ge=0)
    """Its standard deviation before the others."""
    passes: int = Field(10, ge=1)
    """Noisy passes whose probabilities are averaged to answer one query."""

    @property
    def hardening(self) -> tuple[Hardening, ...]:
        return (LayerNoise(first=self.first, inner=self.inner),)

    def wrap(self, victim: Scorer, context: Context) -> Scorer:
        def defended(x: Array, row_seeds: Array) -> Array:
            passes = [log_softmax(victim(x, seeds.mix(row_seeds, index))) for index in range(self.passes)]
            return np.asarray(np.logaddexp.reduce(passes) - math.log(self.passes))

        return defended

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        def defended(x: Tensor) -> Tensor:
            passes = [victim(x).log_softmax(1) for _ in range(self.passes)]
            return torch.stack(passes).logsumexp(0) - math.log(self.passes)

        return defended
