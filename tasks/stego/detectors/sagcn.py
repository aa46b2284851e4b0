"""SAGCN, and the network that the other graph baselines put their own units in."""

from typing import Literal

import torch
from torch import Tensor, nn

from quintain.tasks.stego.networks import BagDetector, LogitDifference, Views, propagate


def heat_kernel(x: Tensor) -> Tensor:
    """exp(−‖xᵢ − xⱼ‖/2). No gradient flows through the graph."""
    x = x.detach() - x.detach().mean(1, keepdim=True)
    norms = x.square().sum(-1, keepdim=True)
    squares = torch.baddbmm(norms + norms.mT, x, x.mT, alpha=-2)
    squares.diagonal(dim1=1, dim2=2).zero_()
    return squares.clamp_(0, 1e4).sqrt_().mul_(-0.5).exp_()


def node_layers(features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, 160), nn.ReLU(True), nn.Linear(160, 80), nn.ReLU(True))


class GraphNetwork(nn.Module):
    """Two layers on each image, two graph units with no activation between them, a read-out and a classifier."""

    def __init__(self, features: int, first: nn.Module, second: nn.Module, flattened: int | None = None) -> None:
        super().__init__()
        self.layers = nn.Sequential(node_layers(features), first, second)
        self.flattened = flattened
        self.output = LogitDifference(5 * (flattened or 1))

    def forward(self, x: Tensor) -> Views:
        x = self.layers(x)
        return {"score": self.output(x.expand(-1, self.flattened, -1).flatten(1) if self.flattened else x.mean(1))}


class Accumulation(nn.Linear):
    def __init__(self, features: int, outputs: int, thresholds: tuple[float, ...]) -> None:
        super().__init__(features, outputs, bias=False)
        nn.init.eye_(self.weight)
        self.thresholds = thresholds

    def forward(self, x: Tensor) -> Tensor:
        smoothed = x.detach()
        for threshold in self.thresholds:
            smoothed = propagate(torch.threshold_(heat_kernel(smoothed), threshold, 0), smoothed)
        return super().forward(x + smoothed)


class Sagcn(BagDetector, name="sagcn"):
    """Smooths similar images together three times in each unit, on a heat-kernel graph without its weak edges.

    Zhang, Zheng, Zhong and Liu, "Steganographer Detection via a Similarity Accumulation Graph Convolutional
    Network", 2021. It is trained on all payloads at once, not on one after another.
    """

    seconds = 6e-6

    readout: Literal["mean", "flatten"] = "mean"
    """`flatten` takes only bags as large as those it was trained on."""

    def objection(self, images: int | None) -> str | None:
        if self.readout == "flatten" and images != self.images:
            return f"it flattens bags of exactly {self.images} images. Set its `images`, or `readout: mean`."
        return None

    def build(self, features: int) -> nn.Module:
        if self.readout == "flatten":
            return GraphNetwork(
                features, Accumulation(80, 20, (0.05,) * 3), Accumulation(20, 5, (0.1,) * 3), self.images
            )
        thresholds = (0.05, 0.1, 0.15)
        return GraphNetwork(features, Accumulation(80, 40, thresholds), Accumulation(40, 5, thresholds))
