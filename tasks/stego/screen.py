"""From an image's features to what a detector reads: standardised, or passed through a per-image classifier."""

import itertools
from collections.abc import Callable
from typing import Literal

import safetensors.numpy
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.spec import Number, Spec
from quintain.core.steps import Context, Output, Ref, Step
from quintain.tasks import fitting
from quintain.tasks.stego.extractor import read_features
from quintain.tasks.victims.classifier import seeded

Inputs = Literal["standardised", "screened", "probability", "logit"]

_FEWEST_COVERS = 8
_MOST_WHITENED = 1024
_RIDGE = 0.01
_BATCH = 128


class Standardise(Step, name="stego.standardise"):
    """Each feature's mean and spread over the training covers."""

    covers: tuple[Ref, ...]
    roots: bool

    def run(self, context: Context) -> Output:
        x = torch.from_numpy(read_features(context, self.covers))
        if len(x) < _FEWEST_COVERS:
            raise QuintainError(f"Only {len(x)} training covers are usable. The others are flat or under 32 pixels.")
        spread, mean = torch.std_mean(x.sqrt() if self.roots else x, dim=0)
        # A feature that hardly varies among these covers must not explode on the next.
        floor = spread[spread > 0].median().nan_to_num(1) / 10
        scale = {"mean": mean, "spread": spread.clamp_min(floor), "roots": torch.tensor(self.roots)}
        return {"scale": safetensors.torch.save(scale)}


def standardised(context: Context, shards: tuple[Ref, ...], scale: Ref) -> Tensor:
    found = safetensors.torch.load(context.data(scale, "scale"))
    x = torch.from_numpy(read_features(context, shards)).reshape(-1, len(found["mean"]))
    return (x.sqrt_() if found["roots"] else x).sub_(found["mean"]).div_(found["spread"])


class Screen(Spec):
    """A small classifier of single images. It is to fixed features what training is to the paper's extractor."""

    width: int = Field(64, ge=1, le=4096)
    layers: int = Field(2, ge=1, le=8)
    """Hidden layers."""
    epochs: int = Field(40, ge=1)
    rate: Number = Field(2e-3, gt=0)
    noise: Number = Field(1, ge=0)
    """Added to each cover and its stego versions alike, in units of the covers' own spread."""
    emphasis: Number = Field(2, ge=0)
    """A payload's loss counts as payload to the minus this power, since the faint ones are the hard ones."""

    def build(self, features: int) -> nn.Sequential:
        sizes = [features, *[self.width] * self.layers]
        hidden = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*hidden, nn.Linear(self.width, 1))


def whitening(covers: Tensor) -> Callable[[Tensor], Tensor]:
    """A symmetric map that evens out the covers' variance, in as many directions as their number can support."""
    count, features = covers.shape
    rank = min(features, count // 4, _MOST_WHITENED)
    _, sizes, axes = torch.svd_lowrank(covers, rank, niter=1)
    variance = sizes.square() / count
    ridge = max(_RIDGE, float(variance[-1]) if rank < features else 0)
    removed = 1 - (ridge / (variance + ridge)).sqrt()
    return lambda x: (x - (x @ axes * removed) @ axes.T) / ridge**0.5


class TrainScreen(Step, name="stego.train-screen"):
    screen: Screen
    scale: Ref
    covers: tuple[Ref, ...]
    stegos: tuple[tuple[Ref, ...], ...]
    payloads: tuple[float, ...]
    seed: int

    def run(self, context: Context) -> Output:
        screen, device = self.screen, context.device
        x = torch.stack([standardised(context, shards, self.scale) for shards in (self.covers, *self.stegos)])
        x = x.to(device)  # (1 + payloads, covers, features)
        with seeded(seeds.derive(self.seed, "screen")):
            whiten, network = whitening(x[0]), screen.build(x.shape[2]).to(device)
        for version in x:
            version.copy_(whiten(version))
        weights = functional.normalize(torch.tensor(self.payloads, device=device) ** -screen.emphasis, p=1, dim=0)
        optimiser = torch.optim.AdamW(network.parameters(), screen.rate, weight_decay=0.1, fused=True)
        updates = screen.epochs * fitting.batch_count(x.shape[1], _BATCH)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, screen.rate, total_steps=updates)

        def update(rows: Tensor) -> Tensor:
            batch = x[:, rows.to(device)]
            logits = network(batch + screen.noise * torch.randn_like(batch[0]))[..., 0]
            loss = functional.softplus(logits[0]).mean() + functional.softplus(-logits[1:]).mean(1) @ weights
            return fitting.descend(loss, optimiser, schedule)

        parts: dict[str, fitting.Stateful] = {"network": network, "optimiser": optimiser, "schedule": schedule}
        fitting.fit(context, parts, screen.epochs, self.seed, lambda _: fitting.shuffled(x.shape[1], _BATCH), update)
        first = network.get_parameter("0.weight")
        first.data = whiten(first.data)  # The map is symmetric, so it folds into the first layer.
        return {"weights": fitting.saved_weights(network)}


class Encoder(Spec):
    inputs: Inputs
    scale: Ref
    screen: Screen | None = None
    weights: Ref | None = None


class Encode(Step, name="stego.encode"):
    """Returns a vector for each image, in the form of `Extract`. Every trial and epoch then only looks them up."""

    encoder: Encoder
    features: tuple[Ref, ...]

    def run(self, context: Context) -> Output:
        encoder = self.encoder
        x = standardised(context, self.features, encoder.scale)
        if encoder.screen and encoder.weights:
            network = encoder.screen.build(x.shape[1]).requires_grad_(False)
            network.load_state_dict(safetensors.torch.load(context.data(encoder.weights, "weights")))
            x = network[:-1](x) if encoder.inputs == "screened" else network(x)
            x = x.sigmoid() if encoder.inputs == "probability" else x
        return {"features": safetensors.numpy.save({"rows": x.numpy()})}
