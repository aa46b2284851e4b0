"""Layers that victims share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from quintain.core.errors import QuintainError

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""The mean and standard deviation that most pretrained models are normalised with."""


class Normalise(nn.Module):
    """Keeps a model's normalisation inside it, so that a threat is measured in pixels."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean.to(x.dtype)) / self.std.to(x.dtype)


def normalised(module: nn.Module, mean: Sequence[float] | None, std: Sequence[float] | None) -> nn.Module:
    """The module behind a normalisation, if there is any."""
    if not mean and not std:
        return module
    if {len(mean or (0,)), len(std or (1,))} - {1, 3}:
        raise QuintainError("`mean` and `std` need one value each, or three.")
    return nn.Sequential(Normalise(mean or (0,), std or (1,)), module)
