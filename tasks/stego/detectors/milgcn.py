"""MILGCN."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.spec import Number
from quintain.tasks.stego.networks import BagDetector, LogitDifference, Views, propagate

_EPSILON = 1e-6
_CERTAIN = 30.0
"""A logit whose sigmoid is 1."""


class Milgcn(BagDetector, name="milgcn"):
    """Graph convolutions over a learned graph of a user's images, read out by attention.

    Zhong and Zhang, "Steganographer Detection via Multiple-Instance Learning Graph Convolutional Networks" (in
    Chinese). The equations are reconstructed from its prose, and it states no width. By default it is trained
    briefly with Adam on small paired bags, and reads the per-image classifier's hidden layer in place of MDNNSD's.
    """

    decay: Number = Field(0.01, ge=0)
    """The weight of L2 regularisation."""
    width: int = Field(64, ge=1, le=4096)
    blocks: int = Field(2, ge=1, le=16)
    normalisation: Literal["decoupled", "mean-first"] = "decoupled"
    """`mean-first` is the paper's MILGCN-MF."""
    centred: bool = False
    """Centre the nodes and scale their products by 1/√width. The paper's edges are all at least ½."""
    entropy: Number = -0.01
    """λ₂·λₑ. Positive draws attention to a few images, and negative spreads it."""
    contrast: Number = Field(0.01, ge=0)
    """λ₃, the weight of the contrastive loss."""
    margin: Number | None = Field(None, gt=0)
    """Stop pushing unlike bags apart at this distance. The paper's loss has no floor."""

    def build(self, features: int) -> nn.Module:
        return _Network(self, features)

    def loss(self, views: Views, guilty: Tensor) -> Tensor:
        attention, bags = views["attention"], views["bag"]
        entropy = -(attention * attention.clamp_min(1e-30).log()).sum(1).mean()
        distance = ((bags[:, None] - bags).square().sum(-1) + _EPSILON).sqrt()
        apart = (self.margin - distance).relu() if self.margin else -distance
        pairs = torch.where(guilty[:, None] == guilty, distance, apart).triu(1)
        contrast = 2 * pairs.sum() / (len(bags) * (len(bags) - 1))
        return super().loss(views, guilty) + self.entropy * entropy + self.contrast * contrast


def normalise(r: Tensor, decoupled: bool) -> Tensor:
    mean = r.mean(1, keepdim=True)
    if decoupled:
        return functional.normalize(r, dim=-1, eps=_EPSILON) - mean
    return functional.normalize(r - mean, dim=-1, eps=_EPSILON)


class _Block(nn.Module):
    def __init__(self, spec: Milgcn, features: int) -> None:
        super().__init__()
        self.spec = spec
        self.nodes = nn.Linear(features, spec.width)
        self.mix = nn.Linear(spec.width, spec.width, bias=False)
        nn.init.xavier_uniform_(self.mix.weight)

    def forward(self, v: Tensor) -> tuple[Tensor, Tensor]:
        h = self.nodes(v).relu_()
        keys = (h - h.mean(1, keepdim=True)) / self.spec.width**0.25 if self.spec.centred else h
        products = keys @ keys.mT
        products.diagonal(dim1=1, dim2=2).fill_(_CERTAIN)
        adjacency = products.sigmoid_()
        r = self.mix(propagate(adjacency, h))
        return h + normalise(r, self.spec.normalisation == "decoupled").relu(), adjacency


class _Network(nn.Module):
    def __init__(self, spec: Milgcn, features: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(spec, spec.width if depth else features) for depth in range(spec.blocks))
        self.attend = nn.Sequential(nn.Linear(spec.width, spec.width), nn.ReLU(True), nn.Linear(spec.width, 1))
        self.output = LogitDifference(spec.width)

    def forward(self, z: Tensor) -> Views:
        views: Views = {}
        for block in self.blocks:
            z, adjacency = block(z)
            views.setdefault("adjacency", adjacency)
        attention = self.attend(z)[..., 0].softmax(1)
        bag = (attention[:, None] @ z)[:, 0]
        return {**views, "attention": attention, "bag": bag, "score": self.output(bag)}
