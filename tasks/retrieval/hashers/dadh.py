"""Deep adversarial discrete hashing."""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.spec import Number
from quintain.tasks.nn.objectives import TrainingObjective, cosines, frozen, sign
from quintain.tasks.retrieval.hashers.crossmodal import CrossModal, Paired, perceptron
from quintain.tasks.retrieval.hashers.training import Optimiser, TrainingData


class Dadh(CrossModal, name="dadh"):
    """Ranks the other modality by shared labels, fits discrete codes, and makes texts pass for images.

    Bai, Zeng, Ma, Zhang and Chen, "Deep adversarial discrete hashing for cross-modal retrieval", ICMR 2020, with the
    weights of its code. The discriminators learn with the model's own optimiser.
    """

    hidden: tuple[PositiveInt, ...] = Field((8192, 4096, 2048), min_length=1)
    """The widths of each head."""
    epochs: int = Field(300, ge=1)
    """Passes over the training data."""
    batch: int = Field(128, ge=2, le=512)
    """Items per update."""
    optimiser: Optimiser = "adam"
    """`adamw` runs under a one-cycle schedule."""
    rate: Number = Field(5e-5, gt=0)
    """The learning rate of the heads."""
    decay: Number = Field(5e-4, ge=0)
    """Weight decay."""

    def head(self, features: int) -> nn.Module:
        return perceptron((features, *self.hidden, self.bits), normalise=True)

    def objective(self, data: TrainingData) -> TrainingObjective:
        return _Discrete(self, data)


class _Discrete(Paired):
    codes: Tensor
    outputs: Tensor
    """The sum of both modalities' latest outputs."""

    def __init__(self, design: Dadh, data: TrainingData) -> None:
        super().__init__(data)
        self.critics = nn.ModuleList(
            perceptron((n, n // 2 + 1, n // 4 + 1, 1)) for n in (design.hidden[-1], design.bits)
        )
        self.register_buffer("codes", sign(torch.randn(len(data.labels), design.bits)))
        self.register_buffer("outputs", torch.zeros_like(self.codes))

    def begin(self, epoch: int) -> None:
        labels = self.data.labels
        gram = labels.T @ labels + torch.eye(labels.shape[1], device=labels.device)
        self.codes = sign(labels @ torch.linalg.solve(gram, labels.T @ self.codes) + 5e-6 * self.outputs)

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        image = _levels(self.image[1], self.image[0](x))
        text = _levels(self.text, self.data.texts[rows])
        yield torch.stack([_critic_loss(*each) for each in zip(self.critics, image, text, strict=True)]).sum()

        with frozen(self.critics):
            fooling = sum(functional.softplus(-critic(h)).mean() for critic, h in zip(self.critics, text, strict=True))
        self.outputs[rows] = (image[1] + text[1]).detach()
        cosine, gains = cosines(image[1], text[1]), label_gains(self.data.labels[rows])
        discrete = (self.codes[rows] - image[1]).square().sum() + (self.codes[rows] - text[1]).square().sum()
        yield 121 * (triplets(cosine, gains) + triplets(cosine.T, gains)) + 1.1 * discrete + fooling


def _levels(head: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The last hidden layer, and the code."""
    hidden = head[:-1](x)
    return hidden, head[-1](hidden).tanh()


def _critic_loss(critic: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    real, fake = real.detach(), fake.detach()
    between = real.lerp(fake, torch.rand_like(real[:, :1])).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty: Tensor = (slope.norm(dim=1) - 1).square().mean()
    return functional.softplus(-critic(real)).mean() + functional.softplus(critic(fake)).mean() + 10 * penalty


def label_gains(labels: Tensor) -> Tensor:
    """Each pair's gain over the ideal DCG of its row. An item without labels has none."""
    gains = (labels @ labels.T).exp2() - 1
    discounts = torch.arange(2, len(labels) + 2, device=labels.device).log2()
    return gains / (gains.sort(descending=True).values / discounts).sum(1, keepdim=True).clamp_min(1e-12)


def triplets(cosine: Tensor, gains: Tensor) -> Tensor:
    """Over (anchor, better, worse)."""
    weights = functional.relu(gains[:, :, None] - gains[:, None])
    return (weights * functional.relu(cosine[:, None] - cosine[:, :, None] + 0.4)).sum()
