"""Random self-ensemble."""

import math

import torch
from pydantic import Field
from torch import Tensor

from quintain.core import seeds
from quintain.core.spec import Number
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.defense import RandomDefense
from quintain.tasks.images.defense import Differentiable, TensorScorer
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
    def victim_calls(self) -> int:
        return self.passes

    @property
    def hardening(self) -> tuple[Hardening, ...]:
        return (LayerNoise(first=self.first, inner=self.inner),)

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        def defended(x: Tensor, row_seeds: Array) -> Tensor:
            return _averaged([victim(x, seeds.mix(row_seeds, index)) for index in range(self.passes)])

        return defended

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        return lambda x: _averaged([victim(x) for _ in range(self.passes)])


def _averaged(logits: list[Tensor]) -> Tensor:
    return torch.stack(logits).log_softmax(2).logsumexp(0) - math.log(len(logits))
