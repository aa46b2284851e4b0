"""Random noise defense."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.defense import RandomDefense
from quintain.tasks.images.defense import Differentiable, TensorScorer
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device


class Rnd(RandomDefense, name="rnd"):
    """Adds fresh Gaussian noise to every query.

    Qin, Fan, Zha and Wu, "Random noise defense against query-based black-box attacks", NeurIPS 2021, without
    their optional fine-tuning on noisy images. The noisy image is clipped to the pixel range.
    """

    sigma: Number = Field(0.02, gt=0, lt=1)
    """The noise's standard deviation, for pixels in [0, 1]."""

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        def defended(x: Tensor, row_seeds: Array) -> Tensor:
            own = to_device(row_seeds.view(np.int64), x.device)
            noise = streams.normal(own, 0, *x.shape[1:])
            return victim(noise.mul_(self.sigma).add_(x).clamp_(0, 1), row_seeds)

        return defended

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        return lambda x: victim((x + self.sigma * torch.randn_like(x)).clamp(0, 1))
