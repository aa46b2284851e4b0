"""MILNN."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from quintain.core.steps import Array
from quintain.tasks.stego.networks import BagDetector, Views


class Milnn(BagDetector, name="milnn"):
    """One layer on each image, pooled over the bag.

    Pevný and Somol, "Using Neural Network Formalism to Solve Multiple-Instance Problems", 2017.
    """

    seconds = 2e-7

    variant: Literal["self", "git"] = "self"
    """`self`: ReLU, one pooling, hinge loss. `git`: sigmoid, both poolings, two tanh outputs, cross-entropy."""
    pooling: Literal["mean", "max"] = "mean"
    """That of `self`."""
    width: int = Field(64, ge=1, le=4096)

    def build(self, features: int) -> nn.Module:
        return _Network(self, features)

    def loss(self, views: Views, guilty: Tensor) -> Tensor:
        if self.variant == "git":
            return super().loss(views, guilty)
        return (1 - (2 * guilty - 1) * views["score"][:, 0]).relu().mean()

    def probabilities(self, scores: Array) -> Array | None:
        return super().probabilities(scores) if self.variant == "git" else None


class _Network(nn.Module):
    def __init__(self, spec: Milnn, features: int) -> None:
        super().__init__()
        self.spec = spec
        self.hidden = nn.Linear(features, spec.width)
        self.output = nn.Linear(2 * spec.width, 2) if spec.variant == "git" else nn.Linear(spec.width, 1)

    def forward(self, x: Tensor) -> Views:
        if self.spec.variant == "git":
            h = self.hidden(x).sigmoid()
            return {"score": self.output(torch.cat([h.mean(1), h.amax(1)], 1)).tanh().diff()}
        h = self.hidden(x).relu()
        return {"score": self.output(h.mean(1) if self.spec.pooling == "mean" else h.amax(1))}
