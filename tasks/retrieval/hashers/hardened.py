"""Adversarial training of a hash model."""

from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.campaign import Planner
from quintain.core.spec import Number
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.gradients import perturbed
from quintain.tasks.nn.objectives import TrainingObjective, cosines, frozen, quantisation, sign, similar
from quintain.tasks.retrieval.data import RetrievalData
from quintain.tasks.retrieval.hasher import Encoder
from quintain.tasks.retrieval.hashers.further import Further
from quintain.tasks.retrieval.hashers.pairwise import Dph, Pairs, Pairwise
from quintain.tasks.retrieval.hashers.training import TrainingData
from quintain.tasks.retrieval.prototypes import LabelPrototype


class Hardened(Further):
    eps: Number = Field(8 / 255, gt=0, lt=1)
    """The L∞ radius of the examples that it trains on."""
    steps: int = Field(7, ge=1)
    """PGD's steps from a random start: of eps / 4, or longer if there are fewer than seven."""

    def deploy(self, planner: Planner, data: RetrievalData, seed: int) -> Encoder:
        return self.train(planner, data, self.base.deploy(planner, data, seed), seed, cost=2 + self.steps / 2)

    def towards(self, codes: Tensor, image: nn.Module, x: Tensor) -> Tensor:
        """Examples whose codes approach these."""
        size = self.eps * max(0.25, 1.75 / self.steps)
        with frozen(image):
            return perturbed(lambda x: -(codes * image(x).tanh()).mean(1), x, self.eps, self.steps, size)


class Saat(Hardened, name="saat"):
    """Trains on examples that flee each image's mainstay code, and pulls their codes back to it.

    Yuan, Zhang, Wang and Wu, "Semantic-aware adversarial training for reliable deep hashing retrieval", IEEE TIFS
    2023. The paper runs 20 epochs of `sgd` at 0.05.
    """

    def objective(self, data: TrainingData) -> TrainingObjective:
        assert isinstance(self.base, Pairwise)
        return _Mainstays(self, self.base, data)


def mainstay(labels: Tensor, known: Tensor, codes: Tensor) -> Tensor:
    """The code nearest to those of similar items, weighted by their labels' cosine, and farthest from the rest."""
    near, far = cosines(labels, known), 1 - similar(labels, known)
    return sign(
        (near / (1 - far).sum(1, keepdim=True).clamp_min(1) - far / far.sum(1, keepdim=True).clamp_min(1)) @ codes
    )


class _Mainstays(Pairs):
    def __init__(self, recipe: Saat, design: Pairwise, data: TrainingData) -> None:
        super().__init__(design, data)
        self.recipe = recipe

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        labels = self.data.labels
        codes = mainstay(labels[rows], labels, sign(self.bank))
        clean, attacked = self.image(torch.cat([x, self.recipe.towards(-codes, self.image, x)])).chunk(2)
        h = attacked.tanh()
        yield self.banked_loss(clean, rows) - (codes * h).mean() + 1e-4 * quantisation(h).mean() / self.design.bits


class Atrdh(Hardened, name="atrdh"):
    """Trains on examples aimed at the prototype codes of random labels, with DPH's loss on their true labels.

    Wang, Zhang, Lu and Xu, "Targeted attack and defense for deep hashing", SIGIR 2021. The paper runs 100 epochs of
    `adam` at 1e-4.
    """

    def objective(self, data: TrainingData) -> TrainingObjective:
        assert isinstance(self.base, Pairwise)
        return _Prototypes(self, Dph(bits=self.base.bits), data)


class _Prototypes(Pairs):
    def __init__(self, recipe: Atrdh, design: Pairwise, data: TrainingData) -> None:
        super().__init__(design, data)
        self.recipe, self.prototype = recipe, LabelPrototype(data.labels.shape[1], design.bits)

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        labels = self.data.labels
        targets = labels[to_device(torch.randint(len(labels), rows.shape), x.device)]
        _, codes, _ = self.prototype(targets)
        closeness, alike = codes @ sign(self.bank).T / self.design.bits, similar(targets, labels)
        yield _circle(closeness, alike) + 1e-4 * quantisation(codes).mean()
        attacked = self.recipe.towards(sign(codes.detach()), self.image, x)
        clean, attacked = self.image(torch.cat([x, attacked])).chunk(2)
        yield self.banked_loss(clean, rows) + self.design.loss(attacked, labels[rows], self)


def _circle(closeness: Tensor, alike: Tensor) -> Tensor:
    """After Sun et al.'s circle loss (CVPR 2020): the pairs that are most wrong weigh most."""
    wrong = closeness * (1 - 2 * alike)
    logits = functional.relu(2 + wrong.detach()) * wrong
    return (logits.masked_fill(alike > 0, -1e4).logsumexp(1) + logits.masked_fill(alike == 0, -1e4).logsumexp(1)).mean()
