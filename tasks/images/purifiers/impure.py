"""Purification by a masked autoencoder."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.spec import Number
from quintain.core.steps import Context
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.diffusion.pretrained import pinned
from quintain.tasks.images.diffusion.sampler import Noise
from quintain.tasks.images.diffusion.vgg import Vgg
from quintain.tasks.images.purifiers.restoring import Examples, Restoring
from quintain.tasks.nn.objectives import TrainingObjective

_GROUPS = 4
_SIGNAL = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0).tolist()


class ImPure(Restoring, name="impure"):
    """Rebuilds each quarter of an image's patches from the other three, and from its own under heavy noise.

    Liu and others, "Adversarial purification of information masking", 2023. The first half of the epochs is on clean
    images. It starts from no pretrained weights, its perceptual loss is on VGG-16 instead of VGG-19 with batch
    norm, and training uses the noise levels of inference.
    """

    patch: int | None = Field(None, ge=1)
    """The side of a patch. By default a fourteenth of the image's, and at least 4."""
    width: int = Field(768, ge=32, multiple_of=32)
    """The encoder's width. The decoder has two thirds of it."""
    layers: int = Field(12, ge=1)
    """The encoder's layers. The decoder has two thirds as many."""
    perceptual_weight: Number = Field(1, ge=0)
    """A factor on the paper's weights for the loss on VGG's features."""
    rate: Number = Field(1e-4, gt=0)
    """Adam's learning rate."""

    def architecture(self, frame: Frame) -> nn.Module:
        side = min(frame.height, frame.width)
        return Autoencoder(frame, max(1, min(self.patch or max(4, side // 14), side // 2)), self.width, self.layers)

    def restored(self, network: nn.Module, x: Tensor, noise: Noise) -> Any:
        return network(x, noise)

    def with_pinned_features(self) -> Self:
        return self.replace(features=pinned(self.features)) if self.perceptual_weight else self

    def objective(self, context: Context, network: nn.Module, examples: Examples, frame: Frame) -> TrainingObjective:
        vgg = Vgg(self.features, context).to(context.device) if self.perceptual_weight else None
        return _Masking(self, network, examples, vgg)


def _transformer(width: int, layers: int) -> nn.Module:
    heads = width // 64 if width % 64 == 0 else width // 32
    blocks = [
        nn.TransformerEncoderLayer(width, heads, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
        for _ in range(layers)
    ]
    return nn.Sequential(*blocks, nn.LayerNorm(width))


def _noised(x: Tensor, level: int, noise: Noise) -> Tensor:
    return _SIGNAL[level - 1] ** 0.5 * x + (1 - _SIGNAL[level - 1]) ** 0.5 * noise(x)  # type: ignore[no-any-return]


class Autoencoder(nn.Module):
    def __init__(self, frame: Frame, patch: int, width: int, layers: int) -> None:
        super().__init__()
        self.patch, self.grid = patch, (-(-frame.height // patch), -(-frame.width // patch))
        count, values, narrow = self.grid[0] * self.grid[1], frame.channels * patch**2, -(-width // 48) * 32
        self.embed, self.encoder = nn.Linear(values, width), _transformer(width, layers)
        self.bridge, self.decoder = nn.Linear(width, narrow), _transformer(narrow, -(-2 * layers // 3))
        self.places, self.decoder_places = (nn.Parameter(_waves(self.grid, size)) for size in (width, narrow))
        self.paint, self.blend = nn.Linear(narrow, values), nn.Conv2d(frame.channels, frame.channels, 3, padding=1)
        nn.init.dirac_(self.blend.weight)
        self.sizes = [len(group) for group in torch.arange(count).tensor_split(_GROUPS)]

    def forward(self, x: Tensor, noise: Noise) -> Tensor:
        height, width = x.shape[2:]
        padding = (0, self.grid[1] * self.patch - width, 0, self.grid[0] * self.patch - height)
        patches = functional.pixel_unshuffle(functional.pad(2 * x - 1, padding, "replicate"), self.patch).flatten(2).mT
        order = noise(patches[..., 0]).argsort(1)  # (images, patches)
        patches = patches.take_along_dim(order[..., None], 1)

        def encoded(patches: Tensor) -> Tensor:
            groups = (self.embed(patches) + self.places[order]).split(self.sizes, 1)
            return torch.cat([self.encoder(group) for group in groups], 1)

        known, own = encoded(patches), _noised(encoded(_noised(patches, 400, noise)), 600, noise)
        known, own = ((self.bridge(each) + self.decoder_places[order]).split(self.sizes, 1) for each in (known, own))
        decoded = [
            self.decoder(torch.cat([own[group], *known[:group], *known[group + 1 :]], 1))[:, :size]
            for group, size in enumerate(self.sizes)
        ]
        rebuilt = self.paint(torch.cat(decoded, 1)).take_along_dim(order.argsort(1)[..., None], 1)
        image = functional.pixel_shuffle(rebuilt.mT.unflatten(2, self.grid), self.patch)
        return (self.blend(image)[..., :height, :width] + 1) / 2  # type: ignore[no-any-return]


def _waves(grid: tuple[int, int], width: int) -> Tensor:
    """Sines and cosines of each patch's row and column."""
    places = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1]))
    angles = (places[..., None] * torch.logspace(0, -2, width // 4)).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], 1)


class _Masking(TrainingObjective):
    def __init__(self, recipe: ImPure, network: Any, examples: Examples, vgg: Vgg | None) -> None:
        super().__init__()
        self.recipe, self.network, self.examples, self.attack = recipe, network, examples, False
        self.features = vgg.forward if vgg else None

    def begin(self, epoch: int) -> None:
        self.attack = epoch >= self.recipe.epochs // 2

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        given = self.examples(x) if self.attack else x
        made = self.network(given, torch.randn_like)
        loss = functional.l1_loss(made, x)
        if self.features:
            chosen = torch.rand(len(rows), 1, *self.network.grid, device=made.device).round()
            mixed = given.lerp(made, functional.interpolate(chosen, made.shape[2:]))
            for weight, first, second in zip((30, 10, 10), self.features(mixed), self.features(x), strict=True):
                loss = loss + self.recipe.perceptual_weight * weight * functional.l1_loss(first, second)
        yield loss
