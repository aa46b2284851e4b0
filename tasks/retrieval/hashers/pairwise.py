"""Hash models of images, which learn from whether pairs share a label. They differ only in their loss."""

from collections.abc import Iterator
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from quintain.core.spec import Number
from quintain.tasks.nn.objectives import TrainingObjective, cosines, likelihood, quantisation, similar
from quintain.tasks.retrieval.hashers.training import Learned, TrainingData


class Pairwise(Learned):
    stepped = True
    momentum = 0

    normalise: bool = True
    """Batch-normalise the code before its tanh. The papers do not, and need many more epochs."""

    def head(self, features: int) -> nn.Module:
        return nn.Sequential(nn.Linear(features, self.bits), *[nn.BatchNorm1d(self.bits)] * self.normalise)

    def loss(self, output: Tensor, labels: Tensor, pairs: "Pairs") -> Tensor:
        """Of a batch's outputs before their tanh."""
        raise NotImplementedError

    def objective(self, data: TrainingData) -> TrainingObjective:
        return Pairs(self, data)


class Pairs(TrainingObjective):
    bank: Tensor
    """The latest output for every training image, after its tanh."""
    updates: Tensor

    def __init__(self, design: Pairwise, data: TrainingData) -> None:
        super().__init__()
        self.design, self.data, self.image = design, data, data.image
        self.register_buffer("bank", data.outputs.tanh())
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def banked_loss(self, output: Tensor, rows: Tensor) -> Tensor:
        self.bank[rows] = output.detach().tanh()
        self.updates += 1
        return self.design.loss(output, self.data.labels[rows], self)

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        yield self.banked_loss(self.image(x), rows)


class Dpsh(Pairwise, name="dpsh"):
    """The likelihood of each pair's similarity, given the inner product of its codes.

    Li, Wang and Kang, "Feature learning based deep supervised hashing with pairwise labels", IJCAI 2016, with a
    tanh as in the attacks' papers. Their recipe is `normalise: false`, `balance: false`, `sharpness: 16` at 32 bits,
    and 100 epochs of `sgd`; the defaults train in minutes.
    """

    sharpness: Number = Field(8, gt=0)
    """The logit of two equal codes. The paper's is half the bits."""
    balance: bool = True
    """Give similar pairs as much weight in all as dissimilar ones."""

    def loss(self, output: Tensor, labels: Tensor, pairs: Pairs) -> Tensor:
        h, alike = output.tanh(), similar(labels, pairs.data.labels)
        terms = likelihood(h * (self.sharpness / self.bits) @ pairs.bank.T, alike)
        return (balanced(terms, alike) / 2 if self.balance else terms.mean()) + 50 / len(alike.T) * quantisation(
            h
        ).mean()


class Dph(Pairwise, name="dph"):
    """The squared error between each pair's code similarity and ±1.

    This is the DPH of ProS-GAN's code, whose set-up RetPur follows. The work that RetPur cites under that name is
    `priority`: Cao, Sun, Long, Wang and Yu, "Deep priority hashing", ACM MM 2018, with the constants of its code.
    """

    variant: Literal["pairwise", "priority"] = "pairwise"
    """Which of the two methods of this name."""

    def loss(self, output: Tensor, labels: Tensor, pairs: Pairs) -> Tensor:
        h = output.tanh()
        if self.variant == "pairwise":
            return (h @ pairs.bank.T / self.bits - (2 * similar(labels, pairs.data.labels) - 1)).square().mean()
        alike = similar(labels, labels)
        rarity = len(alike.T) / alike.sum(1).clamp_min(1)
        weights = priority(cosines(h, h).detach(), alike) * torch.where(alike > 0, rarity.outer(rarity).sqrt(), 1)
        return (weights * likelihood(10 * h @ h.T / self.bits, alike)).mean() + 0.1 * (h.abs() - 1).cosh().log().mean()


class HashNet(Pairwise, name="hashnet"):
    """A weighted pairwise likelihood, under a tanh that steepens towards the sign.

    Cao, Long, Wang and Yu, "HashNet: deep learning to hash by continuation", ICCV 2017.
    """

    def loss(self, output: Tensor, labels: Tensor, pairs: Pairs) -> Tensor:
        h, alike = (output * (1 + 0.005 * (pairs.updates // 200 * 200)).sqrt()).tanh(), similar(labels, labels)
        return balanced(likelihood(10 * h @ h.T / self.bits, alike), alike)


def balanced(terms: Tensor, alike: Tensor) -> Tensor:
    """The mean over similar pairs plus the mean over dissimilar ones."""
    count = alike.sum()
    own = (terms * alike).sum()
    return own / count.clamp_min(1) + (terms.sum() - own) / (alike.numel() - count).clamp_min(1)


def priority(cosine: Tensor, alike: Tensor) -> Tensor:
    """Weights of mean 1, lower for pairs that are already right."""
    hardness = ((1 - (2 * alike - 1) * cosine) / 2).clamp_min(1e-12) ** 0.1
    return hardness / hardness.mean()
