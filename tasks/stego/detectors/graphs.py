"""Well-known graph layers, each in place of SAGCN's unit."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.tasks.nn.devices import to_device
from quintain.tasks.stego.detectors.sagcn import GraphNetwork, heat_kernel
from quintain.tasks.stego.networks import BagDetector, propagate


class Convolution(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return propagate(heat_kernel(x), super().forward(x))


class Gcn(BagDetector, name="gcn"):
    """Graph convolution on the heat-kernel graph.

    Kipf and Welling, "Semi-Supervised Classification with Graph Convolutional Networks", ICLR 2017.
    """

    def build(self, features: int) -> nn.Module:
        return GraphNetwork(features, Convolution(80, 40, bias=False), Convolution(40, 5, bias=False))


class Attention(nn.Module):
    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.project = nn.Linear(features, outputs, bias=False)
        self.attend = nn.Linear(outputs, 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h: Tensor = self.project(x)
        own, other = self.attend(h).split(1, -1)
        return functional.leaky_relu(own + other.mT, 0.2, inplace=True).softmax(-1) @ h


class Gat(BagDetector, name="gat"):
    """One head of graph attention over all of a user's images.

    Veličković et al., "Graph Attention Networks", ICLR 2018.
    """

    def build(self, features: int) -> nn.Module:
        return GraphNetwork(features, Attention(80, 40), Attention(40, 5))


class Sampling(nn.Module):
    def __init__(self, features: int, outputs: int, neighbours: int) -> None:
        super().__init__()
        self.own, self.others = nn.Linear(features, outputs), nn.Linear(features, outputs, bias=False)
        self.neighbours = neighbours

    def forward(self, x: Tensor) -> Tensor:
        images = x.shape[1]
        count = min(self.neighbours, max(1, images - 1))
        keys = torch.rand(images, images, generator=None if self.training else torch.Generator().manual_seed(0))
        chosen = keys.fill_diagonal_(-1).topk(count, sorted=False).indices
        average = x.new_zeros(images, images).scatter_(1, to_device(chosen, x.device), 1 / count)
        both: Tensor = self.own(x) + average @ self.others(x)
        return both


class GraphSage(BagDetector, name="graphsage"):
    """Each image beside the mean of a sample of the others.

    Hamilton, Ying and Leskovec, "Inductive Representation Learning on Large Graphs", 2017. After training, bags of
    one size share one sample of positions, so that a score can be repeated.
    """

    neighbours: int = Field(25, ge=1)

    def build(self, features: int) -> nn.Module:
        return GraphNetwork(features, Sampling(80, 40, self.neighbours), Sampling(40, 5, self.neighbours))


class Cosine(nn.Linear):
    def __init__(self, features: int, outputs: int) -> None:
        super().__init__(features, outputs)
        self.beta = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        unit = functional.normalize(x, dim=-1)
        return (self.beta * unit @ unit.mT).softmax(-1) @ super().forward(x)


class Agnn(BagDetector, name="agnn"):
    """Attention by cosine similarity, with a learned temperature. A linear layer narrows each unit's features.

    Thekumparampil, Wang, Oh and Li, "Attention-based Graph Neural Network for Semi-supervised Learning", 2018.
    """

    def build(self, features: int) -> nn.Module:
        return GraphNetwork(features, Cosine(80, 40), Cosine(40, 5))
