"""Cross-modal hash models that see no labels: their codes learn similarities that the features imply."""

import itertools
import math
from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.errors import QuintainError
from quintain.core.spec import Number
from quintain.tasks.nn.objectives import TrainingObjective, cosines, sign
from quintain.tasks.retrieval.hashers.crossmodal import CrossModal, Paired, perceptron
from quintain.tasks.retrieval.hashers.training import Optimiser, TrainingData

_MAX_GRAPH = 30_000


class Unsupervised(CrossModal):
    hidden: int = Field(4096, ge=1)
    """The width of a head's hidden layer."""
    batch: int = Field(32, ge=2)
    """Items per update."""
    optimiser: Optimiser = "sgd"
    """`adamw` runs under a one-cycle schedule."""
    decay: Number = Field(5e-4, ge=0)
    """Weight decay."""


class Dgcpn(Unsupervised, name="dgcpn"):
    """Learns a similarity that also counts the neighbours that two items have in common.

    Yu, Zhou, Zhan and Tao, "Deep graph-neighbor coherence preserving network for unsupervised cross-modal hashing",
    AAAI 2021, with the constants of its code. The number of neighbours follows that of the training items.
    """

    epochs: int = Field(100, ge=1)
    """Passes over the training data."""
    rate: Number = Field(0.005, gt=0)
    """The learning rate of the heads."""
    text_weight: Number = Field(0.01, ge=0, le=1)
    """The texts' share of the similarity of two items."""
    neighbours: Number = Field(0.4, gt=0, le=1)
    """The share of training items that are an item's neighbours."""

    def head(self, features: int) -> nn.Module:
        return perceptron((features, self.hidden, self.bits), dropout=0.5)

    def objective(self, data: TrainingData) -> TrainingObjective:
        if len(data.labels) > _MAX_GRAPH:
            raise QuintainError(f"dgcpn keeps every pair of training items, so it takes at most {_MAX_GRAPH:,} items.")
        return _Coherence(self, data)


class _Coherence(Paired):
    def __init__(self, design: Dgcpn, data: TrainingData) -> None:
        super().__init__(data)
        self.design, count = design, len(data.features)
        self.kept = min(count - 1, max(1, round(design.neighbours * count)))
        self.graph = data.features.new_zeros(count, count)
        """Each row sums to 1 over the item's neighbours."""
        items = torch.arange(count, device=self.graph.device)
        for rows in items.split(1024):
            direct = self.direct(rows, items).scatter_(1, rows[:, None], -math.inf)
            values, places = direct.topk(self.kept)
            self.graph[rows[:, None], places] = functional.normalize(values.clamp_min(1e-12), p=1, eps=1e-30)

    def direct(self, rows: Tensor, columns: Tensor) -> Tensor:
        image, text = (cosines(side[rows], side[columns]) for side in (self.data.features, self.data.texts))
        return image.lerp(text, self.design.text_weight)

    def target(self, rows: Tensor) -> Tensor:
        shared = 2 * self.kept * self.graph[rows] @ self.graph[rows].T
        return 2 * (0.7 * self.direct(rows, rows) + 0.3 * shared) - 1

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        words, target = self.data.texts[rows], self.target(rows)
        yield _coherence(self.image(x).tanh(), self.text(words).tanh(), target)
        image, text = self.image(x).tanh(), self.text(words).tanh()
        yield _coherence(image, sign(text.detach()), target)
        yield _coherence(sign(image.detach()), text, target)


def _coherence(image: Tensor, text: Tensor, target: Tensor) -> Tensor:
    across = cosines(image, text)
    all_three = cosines(image, image), across, cosines(text, text)
    apart = torch.ones_like(across).fill_diagonal_(0)
    terms = [(across.diagonal() - 1.5).square().mean(), functional.mse_loss(across, across.T)]
    terms += [(apart * (each - target)).square().mean() for each in all_three]
    terms += itertools.starmap(functional.mse_loss, itertools.combinations(all_three, 2))
    return torch.stack(terms).sum()


class Djsrh(Unsupervised, name="djsrh"):
    """Reconstructs each batch's joint similarity of images and texts.

    Su, Zhong and Zhang, "Deep joint-semantics reconstructing hashing for large-scale unsupervised cross-modal
    retrieval", ICCV 2019, with its settings for NUS-WIDE. The paper's image head is one linear layer on AlexNet's
    4,096 features; here both heads have a hidden layer, and learn at one rate.
    """

    epochs: int = Field(80, ge=1)
    """Passes over the training data."""
    rate: Number = Field(0.01, gt=0)
    """The learning rate of the heads."""
    backbone_rate: Number = Field(0.1, ge=0)
    """The backbone's learning rate, as a share of `rate`. 0 freezes it, and its features are computed once."""
    text_weight: Number = Field(0.4, ge=0, le=1)
    """The texts' share of the similarity of two items: 1 − β."""
    within: Number = Field(0.1, ge=0)
    """λ, the weight of the losses within each modality."""

    def head(self, features: int) -> nn.Module:
        return perceptron((features, self.hidden, self.bits))

    def objective(self, data: TrainingData) -> TrainingObjective:
        return _Reconstruction(self, data)


class _Reconstruction(Paired):
    def __init__(self, design: Djsrh, data: TrainingData) -> None:
        super().__init__(data)
        self.design, self.alpha = design, 1.0

    def begin(self, epoch: int) -> None:
        self.alpha = math.sqrt(epoch + 1)

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        features, words = self.data.features[rows], self.data.texts[rows]
        joint = 2 * cosines(features, features).lerp(cosines(words, words), self.design.text_weight) - 1
        target = 1.5 * (0.6 * joint + 0.4 * joint @ joint / len(rows))
        image, text = ((self.alpha * out).tanh() for out in (self.image(x), self.text(words)))
        pairs = (image, text), (image, image), (text, text)
        across, *within = (functional.mse_loss(cosines(*pair), target) for pair in pairs)
        yield across + self.design.within * sum(within)
