"""From an image's features to what a detector reads: rescaled, or passed through a per-image classifier."""

import itertools
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core import seeds
from quintain.core.spec import Number, Spec
from quintain.core.steps import Context, Output, Ref, Step
from quintain.tasks.nn import fitting
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.stego.extractor import as_features
from quintain.tasks.stego.scale import Scale

Inputs = Literal["standardised", "whitened", "screened", "probability", "logit"]
UNSUPERVISED = ("standardised", "whitened")

_BATCH = 128
_COMPONENTS = 16
_DISCRIMINANT_SPREAD = 3
"""Above that of the training noise, which would otherwise drown it."""


class ImageClassifier(Spec):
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


class TrainClassifier(Step, name="stego.train-screen"):
    """Returns `weights`, and as `features` its hidden layer on the covers and then on each payload."""

    screen: ImageClassifier
    scale: Ref
    covers: tuple[Ref, ...]
    stegos: tuple[tuple[Ref, ...], ...]
    payloads: tuple[float, ...]
    seed: int

    def run(self, context: Context) -> Output:
        screen, device, scale = self.screen, context.device, Scale.load(context, self.scale)
        x = torch.stack([scale.whiten(scale.standardised(context, shards)) for shards in (self.covers, *self.stegos)])
        x, basis = _condensed(x, scale, self.payloads) if x.shape[1] < x.shape[2] else (x, None)
        x = x.to(device)  # (1 + payloads, covers, features)
        with seeded(seeds.derive(self.seed, "screen")):
            network = screen.build(x.shape[2]).to(device)
        weights = functional.normalize(torch.tensor(self.payloads, device=device) ** -screen.emphasis, p=1, dim=0)
        optimiser = torch.optim.AdamW(network.parameters(), screen.rate, weight_decay=0.1, fused=True)
        updates = screen.epochs * fitting.batch_count(x.shape[1], _BATCH)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, screen.rate, total_steps=updates)

        def update(rows: Tensor) -> Tensor:
            batch = x[:, to_device(rows, device)]
            logits = network(batch + screen.noise * torch.randn_like(batch[0]))[..., 0]
            loss = functional.softplus(logits[0]).mean() + functional.softplus(-logits[1:]).mean(1) @ weights
            return fitting.descend(loss, optimiser, schedule)

        parts: dict[str, fitting.Stateful] = {"network": network, "optimiser": optimiser, "schedule": schedule}
        fitting.fit(context, parts, screen.epochs, self.seed, lambda _: fitting.shuffled(x.shape[1], _BATCH), update)
        hidden = network.requires_grad_(False)[:-1](x).flatten(0, 1).cpu()
        # Condensing is linear, and whitening symmetric too, so both fold into the first layer.
        first = network.cpu().get_parameter("0.weight")
        first.data = scale.whiten(first.data if basis is None else first.data @ basis.T)
        return {"weights": fitting.saved_weights(network), **as_features(hidden.numpy())}


def _condensed(x: Tensor, scale: Scale, payloads: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """Fisher's discriminant and a few principal components, and the basis that gives them.

    With fewer covers than features, a network would learn each stego image's random changes by heart. The
    discriminant would too, so each cover's own part in it is left out of its own score.
    """
    changes = sum(payload**2 * (version - x[0]) for payload, version in zip(payloads, x[1:], strict=True))
    basis = torch.cat([torch.as_tensor(changes).sum(0)[:, None], scale.axes[:, :_COMPONENTS]], 1)
    condensed = x @ basis
    condensed[..., 0] -= torch.stack([(version * changes).sum(1) for version in x])
    gain = _DISCRIMINANT_SPREAD / condensed[0, :, 0].std().clamp_min(1e-12)
    condensed[..., 0] *= gain
    basis[:, 0] *= gain
    return condensed, basis


class Encoder(Spec):
    inputs: Inputs
    scale: Ref
    screen: ImageClassifier | None = None
    weights: Ref | None = None


class Encode(Step, name="stego.encode"):
    """Returns a vector for each image, in the form of `Extract`. Every trial and epoch then only looks them up."""

    encoder: Encoder
    features: tuple[Ref, ...]

    def run(self, context: Context) -> Output:
        encoder, scale = self.encoder, Scale.load(context, self.encoder.scale)
        x = scale.standardised(context, self.features)
        if encoder.inputs == "whitened":
            x = scale.whiten(x)
        if encoder.screen and encoder.weights:
            network = encoder.screen.build(x.shape[1]).requires_grad_(False)
            fitting.load_weights(network, context, encoder.weights)
            x = network[:-1](x) if encoder.inputs == "screened" else network(x)
            x = x.sigmoid() if encoder.inputs == "probability" else x
        return as_features(x.numpy())
