"""Detectors that are networks over bags: how they are trained, and how hosts keep them."""

from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from scipy import special
from torch import Tensor, nn
from torch.nn import functional

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.spec import Number
from quintain.core.steps import Array, Context, Model, Needs, Output, Ref, Step
from quintain.tasks.nn import fitting
from quintain.tasks.nn.accelerate.packing import pack
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.stego.classifier import Inputs
from quintain.tasks.stego.detector import MOST_IMAGES, Detector, DetectorData
from quintain.tasks.stego.extractor import read_features

Views = dict[str, Tensor]
"""What a network makes of (bags, images, features). `score` is (bags, 1): the logit of guilt less that of
innocence, which does not saturate and tie as probabilities do. A `penalty` is added to the loss."""


class BagDetector(Detector):
    learns = True
    seconds = 2e-6

    inputs: Inputs = "screened"
    """The last hidden layer of the per-image classifier, or `standardised` features as in the paper."""
    epochs: int = Field(4, ge=1)
    """The paper takes 80."""
    batches: int = Field(100, ge=1)
    """In an epoch. The paper takes 600."""
    bags: int = Field(32, ge=1, le=1000)
    """Innocent users in a batch, and as many guilty ones. The paper takes 50."""
    images: int = Field(5, ge=1, le=MOST_IMAGES)
    """In a training bag. The paper takes 200, but large bags of training covers are too easy to learn much from."""
    paired: bool = True
    """Give each guilty training bag the covers of an innocent one. The paper draws them apart."""
    optimiser: Literal["adam", "sgd"] = "adam"
    """`adam` follows one cycle. The paper's `sgd` has a constant rate and momentum 0.9."""
    rate: Number = Field(1e-3, gt=0)
    decay: Number = Field(0.0001, ge=0)
    """The weight of L2 regularisation. The paper's 0.01 can shrink a baseline to nothing on a faint signal."""

    def build(self, features: int) -> nn.Module:
        """A module that returns `Views`."""
        raise NotImplementedError

    def loss(self, views: Views, guilty: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(views["score"][:, 0], guilty) + views.get("penalty", 0)

    def train(self, planner: Planner, data: DetectorData) -> Model:
        seconds = self.epochs * self.batches * (0.002 + 8 * self.seconds * self.bags * self.images)
        step = TrainDetector(detector=self, data=data)
        weights = planner.add(step, f"train {self.title}", Needs(seconds=seconds, resident=True))
        return BagNetwork(detector=self, weights=weights)

    def scores(self, profiles: Array, rng: np.random.Generator) -> Array:
        return profiles[:, 0]

    def probabilities(self, scores: Array) -> Array | None:
        return np.asarray(special.expit(scores))


class TrainDetector(Step, name="stego.train-detector"):
    detector: BagDetector
    data: DetectorData

    def run(self, context: Context) -> Output:
        spec, data, device = self.detector, self.data, context.device
        vectors = torch.from_numpy(read_features(context, data.vectors)).to(device)
        vectors = vectors.unflatten(0, (1 + data.payloads, -1))  # (versions, covers, features)
        with seeded(seeds.derive(data.seed, "detector")):
            network = spec.build(vectors.shape[2]).to(device)
        parts: dict[str, fitting.Stateful] = {"network": network}
        optimiser: torch.optim.Optimizer
        schedule = None
        if spec.optimiser == "sgd":
            optimiser = torch.optim.SGD(network.parameters(), spec.rate, momentum=0.9, weight_decay=spec.decay)
        else:
            optimiser = torch.optim.Adam(network.parameters(), spec.rate, weight_decay=spec.decay, fused=True)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, spec.rate, spec.epochs * spec.batches)
            parts["schedule"] = schedule
        parts["optimiser"] = optimiser
        guilty = (torch.arange(2 * spec.bags, device=device) >= spec.bags).float()
        hidden = (torch.tensor(data.shares) * spec.images).round().clamp_min(1)

        @sized_by("bags")
        def update(_: int) -> Tensor:
            shape = (spec.bags, spec.images)
            covers = torch.randint(vectors.shape[1], shape)
            rows = torch.cat([covers, covers if spec.paired else torch.randint(vectors.shape[1], shape)])
            carries = torch.rand(shape).argsort(1) < hidden[torch.randint(len(hidden), (spec.bags, 1))]
            payloads = carries * torch.randint(1, len(vectors), (spec.bags, 1))
            bags = vectors[
                to_device(torch.cat([torch.zeros_like(payloads), payloads]), device), to_device(rows, device)
            ]
            return fitting.descend(spec.loss(network(bags), guilty), optimiser, schedule)

        fitting.fit(context, parts, spec.epochs, data.seed, lambda _: range(spec.batches), update)
        return {"weights": fitting.saved_weights(network), "features": str(vectors.shape[2]).encode()}


class BagNetwork(Model, name="stego.detector"):
    detector: BagDetector
    weights: Ref

    def load(self, context: Context) -> "LoadedNetwork":
        network = self.detector.build(int(context.data(self.weights, "features")))
        network.load_state_dict(safetensors.torch.load(context.data(self.weights, "weights")))
        return LoadedNetwork(network, context.device)


class LoadedNetwork:
    def __init__(self, network: nn.Module, device: str) -> None:
        self.network, self.device = network.to(device).eval().requires_grad_(False), device
        pack(network)
        self.nbytes = sum(tensor.nbytes for tensor in network.parameters())
        self.notes: list[str] = []

    def batch_size(self, inputs: Array) -> int:
        # On a CPU, graphs that outgrow the cache cost more than a larger batch saves.
        images: int = inputs.shape[1]
        return max(1, (2**19 if self.device == "cpu" else 2**26) // (images * max(images, 128)))

    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: Any) -> Array:
        """The argument `view` names one of the `Views`. One that the network lacks comes back empty."""
        with torch.no_grad():
            views: Views = self.network(torch.from_numpy(np.require(inputs, np.float32, ["C", "W"])).to(self.device))
        return views.get(arguments.get("view", "score"), torch.empty(len(inputs), 0)).cpu().numpy()


class LogitDifference(nn.Linear):
    """The classifier's two logits, as their difference."""

    def __init__(self, features: int) -> None:
        super().__init__(features, 2)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).diff()


def propagate(adjacency: Tensor, x: Tensor) -> Tensor:
    """D^(−½)·A·D^(−½)·X, without forming the normalised matrix."""
    scale = adjacency.sum(-1, keepdim=True).rsqrt()
    return scale * (adjacency @ (scale * x))
