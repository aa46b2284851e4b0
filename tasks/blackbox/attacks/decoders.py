"""Maps from a small attack space to a perturbation of the image's size."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from quintain.core import seeds
from quintain.core.steps import Array, Context, Output, Step
from quintain.tasks.images.data.split import Split
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.fitting import descend, fit, saved_weights
from quintain.tasks.nn.seeding import seeded

_MOST_IMAGES = 4096
_BATCH = 32


def stretch(small: int, large: int) -> Array:
    """The (large, small) matrix of linear interpolation. Bilinear resizing is `down @ z @ across.T`."""
    return functional.interpolate(torch.eye(small)[None], large, mode="linear")[0].T.contiguous().numpy()


class Autoencoder(nn.Module):
    """A convolutional autoencoder whose code is an image of size `small`."""

    def __init__(self, channels: int, small: tuple[int, int], large: tuple[int, int], width: int = 16) -> None:
        super().__init__()

        def half(resize: nn.Module) -> nn.Module:
            first, last = nn.Conv2d(channels, width, 3, padding=1), nn.Conv2d(width, channels, 3, padding=1)
            return nn.Sequential(first, nn.ReLU(), resize, last)

        self.encoder = half(nn.AdaptiveAvgPool2d(small))
        self.decoder = half(nn.Upsample(large, mode="bilinear"))

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.encoder(x - 0.5)) + 0.5  # type: ignore[no-any-return]


class TrainAutoencoder(Step, name="blackbox.autoencoder"):
    """Fits an autoencoder to a seeded draw of unlabelled images. It never queries the victim."""

    split: Split
    small: tuple[int, int]
    seed: int

    def run(self, context: Context) -> Output:
        frame = self.split.frame
        rng = seeds.stream(self.seed, "autoencoder")
        count = min(_MOST_IMAGES, max(_BATCH, 2**27 // (frame.channels * frame.height * frame.width)))
        rows = np.sort(rng.permutation(len(self.split.labels(context)))[:count])
        pixels = np.stack(list(self.split.pixels(context, rows.tolist())))
        with seeded(seeds.derive(self.seed, "autoencoder", "weights")):
            module = Autoencoder(frame.channels, self.small, (frame.height, frame.width)).to(context.device)
        optimiser = torch.optim.Adam(module.parameters(), 0.005)
        batches = list(rng.integers(len(pixels), size=(max(100, 3 * len(pixels) // _BATCH), _BATCH)))

        def update(batch: Array) -> Tensor:
            x = to_device(pixels[batch], context.device) / 255
            return descend(functional.mse_loss(module(x), x), optimiser)

        fit(context, {}, 1, self.seed, lambda _: batches, update, resumable=False)
        return {"weights": saved_weights(module)}
