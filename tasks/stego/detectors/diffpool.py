"""DiffPool."""

from pydantic import Field
from torch import Tensor, nn

from quintain.core.spec import Number
from quintain.tasks.stego.detectors.sagcn import heat_kernel, node_layers
from quintain.tasks.stego.networks import BagDetector, LogitDifference, Views, propagate


class DiffPool(BagDetector, name="diffpool"):
    """Pools the heat-kernel graph twice into learned soft clusters, in place of SAGCN's units.

    Ying et al., "Hierarchical Graph Representation Learning with Differentiable Pooling", 2018. Pooled sums are
    divided by the mean size of a cluster, so that bags may have any size.
    """

    clusters: int = Field(16, ge=4, le=256)
    """After the first pooling. The second leaves a quarter of them."""
    penalty: Number = Field(0.01, ge=0)
    """The weight of the link and entropy losses."""

    def build(self, features: int) -> nn.Module:
        return _Network(self, features)


class Pooling(nn.Module):
    def __init__(self, features: int, outputs: int, clusters: int) -> None:
        super().__init__()
        self.sizes = [outputs, clusters]
        self.convolve = nn.Linear(features, outputs + clusters)

    def forward(self, x: Tensor, adjacency: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        embedded, logits = propagate(adjacency, self.convolve(x)).split(self.sizes, -1)
        s = logits.softmax(-1)
        penalty: Tensor | float = 0.0
        if self.training:
            link = ((adjacency - s @ s.mT).square().mean((1, 2)) + 1e-12).sqrt().mean()
            penalty = link - (s * logits.log_softmax(-1)).sum(-1).mean()
        size = s.shape[1] / s.shape[2]
        # The floor keeps an empty cluster's degree above zero.
        return s.mT @ embedded / size, s.mT @ adjacency @ s / size**2 + 1e-6, penalty


class _Network(nn.Module):
    def __init__(self, spec: DiffPool, features: int) -> None:
        super().__init__()
        self.penalty = spec.penalty
        self.nodes = node_layers(features)
        self.first, self.second = Pooling(80, 40, spec.clusters), Pooling(40, 5, spec.clusters // 4)
        self.output = LogitDifference(5)

    def forward(self, x: Tensor) -> Views:
        x = self.nodes(x)
        x, adjacency, first = self.first(x, heat_kernel(x))
        x, _, second = self.second(x, adjacency)
        return {"score": self.output(x.mean(1)), "penalty": self.penalty * (first + second)}
