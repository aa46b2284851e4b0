"""Consistency-preserving adversarial hashing."""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.spec import Number
from quintain.tasks.nn.objectives import TrainingObjective, frozen, likelihood, sign, similar
from quintain.tasks.retrieval.hashers.crossmodal import CrossModal, Paired, perceptron
from quintain.tasks.retrieval.hashers.training import Optimiser, TrainingData


class Cpah(CrossModal, name="cpah"):
    """Splits each modality's features into a common and a private part, and hashes the common one.

    Xie, Deng, Li, Liu and Tao, "Multi-task consistency-preserving adversarial hashing for cross-modal retrieval",
    IEEE TIP 2020, with the weights of the unofficial code that TA-DCH attacks.
    """

    hidden: int = Field(512, ge=2)
    """The width of each head."""
    epochs: int = Field(80, ge=1)
    """Passes over the training data."""
    optimiser: Optimiser = "adam"
    """`adamw` runs under a one-cycle schedule."""
    rate: Number = Field(1e-4, gt=0)
    """The learning rate of the heads."""

    def head(self, features: int) -> nn.Module:
        return Refiner(features, self.hidden, self.bits)

    def objective(self, data: TrainingData) -> TrainingObjective:
        return _Consistency(self, data)


class Refiner(nn.Module):
    def __init__(self, features: int, hidden: int, bits: int) -> None:
        super().__init__()
        self.embed = perceptron((features, hidden, hidden, 1), normalise=True)[:-1]
        self.mask, self.code = nn.Linear(hidden, hidden), nn.Linear(hidden, bits)

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The common and the private part."""
        embedded = self.embed(x)
        mask = self.mask(embedded).sigmoid()
        return mask * embedded, (1 - mask) * embedded

    def forward(self, x: Tensor) -> Any:
        return self.code(self.split(x)[0])


class _Consistency(Paired):
    codes: Tensor
    outputs: Tensor
    """The sum of both modalities' latest outputs."""

    def __init__(self, design: Cpah, data: TrainingData) -> None:
        super().__init__(data)
        self.critic = perceptron((design.hidden, design.hidden // 2, 1))
        self.kinds = nn.Linear(design.hidden, 3)
        self.classes = nn.ModuleList(nn.Linear(design.hidden, data.labels.shape[1]) for _ in range(2))
        self.register_buffer("outputs", torch.zeros(len(data.labels), design.bits))
        self.register_buffer("codes", torch.zeros_like(self.outputs))

    def begin(self, epoch: int) -> None:
        self.codes = sign(self.outputs)

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        labels = self.data.labels[rows]
        heads: Any = self.image[1], self.text
        inputs = self.image[0](x), self.data.texts[rows]
        common, private = zip(*(head.split(own) for head, own in zip(heads, inputs, strict=True)), strict=True)
        image, text = (head.code(part).tanh() for head, part in zip(heads, common, strict=True))
        yield self._telling(common[0].detach(), common[1].detach())

        with frozen(self.critic):
            fooling = self._telling(common[1], common[0])
        # Until an item has been seen it has no code to be drawn to.
        codes = self.codes[rows] * self.outputs[rows].any(1, keepdim=True)
        self.outputs[rows] = (image + text).detach()
        hashing = likelihood(image @ text.T / 2, similar(labels, labels)).sum()
        hashing += (codes.abs() * ((codes - image).square() + (codes - text).square())).sum()
        guesses = torch.cat([layer(part) for layer, part in zip(self.classes, common, strict=True)])
        tasks = functional.binary_cross_entropy_with_logits(guesses, labels.repeat(2, 1), reduction="sum")
        kinds = torch.arange(-1, 3, device=x.device).clamp_min(0).repeat_interleave(len(rows))  # 0, 0, 1 and 2
        tasks += functional.cross_entropy(self.kinds(torch.cat([*common, *private])), kinds, reduction="sum")
        yield hashing + 0.1 * tasks + 100 * fooling

    def _telling(self, images: Tensor, texts: Tensor) -> Tensor:
        return (functional.softplus(-self.critic(images)).mean() + functional.softplus(self.critic(texts)).mean()) / 2
