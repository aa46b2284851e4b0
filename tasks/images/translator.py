"""The networks of image-to-image GANs, for attacks and purifiers alike."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from quintain.tasks.images.data.split import Frame


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    """A group for each channel is instance normalisation."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(outputs, outputs), nn.ReLU())


def doubling(inputs: int, outputs: int) -> nn.Sequential:
    """Learned upsampling. Unlike interpolation, it can draw patterns as fine as a pixel on a smooth input."""
    return nn.Sequential(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.GroupNorm(outputs, outputs), nn.ReLU())


class Translator(nn.Module):
    """An encoder, residual blocks and a decoder, from an image in [0, 1] and `extra` planes to another image.

    Its answer is added to the image under the last tanh, so it begins as the identity instead of learning that first.
    """

    def __init__(self, frame: Frame, extra: int, width: int, halvings: int, blocks: int, skips: bool) -> None:
        super().__init__()
        halvings = min(halvings, min(frame.height, frame.width).bit_length() - 2)
        widths = [width * min(8, 2**level) for level in range(halvings + 1)]
        self.first = _layer(frame.channels + extra, width)
        self.down = nn.ModuleList(_layer(a, b, 2) for a, b in itertools.pairwise(widths))
        deep = widths[-1]
        self.blocks = nn.ModuleList(nn.Sequential(_layer(deep, deep), _layer(deep, deep)[:2]) for _ in range(blocks))
        self.up = nn.ModuleList(doubling(a, b) for a, b in itertools.pairwise(reversed(widths)))
        self.merges = nn.ModuleList(_layer(2 * each, each) for each in reversed(widths[:-1])) if skips else None
        self.last = nn.Conv2d(width + frame.channels, frame.channels, 3, padding=1)
        for weight in self.last.parameters():
            nn.init.zeros_(weight)

    def forward(self, image: Tensor, *planes: Tensor) -> Tensor:
        centred, passed = 2 * image - 1, []
        x = self.first(torch.cat([centred, *planes], 1).contiguous(memory_format=torch.channels_last))
        for layer in self.down:
            passed.append(x)
            x = layer(x)
        for block in self.blocks:
            x = x + block(x)
        for level, earlier in enumerate(reversed(passed)):
            x = self.up[level](x)[..., : earlier.shape[2], : earlier.shape[3]]
            x = self.merges[level](torch.cat([x, earlier], 1)) if self.merges else x
        return (torch.tanh((0.999 * centred).atanh() + self.last(torch.cat([x, centred], 1))) + 1) / 2


def discriminator(inputs: int, outputs: int, width: int, halvings: int) -> nn.Sequential:
    """Strided convolutions under spectral normalisation, with `outputs` scores for each patch."""
    widths = [inputs, *(width * 2**level for level in range(halvings))]
    layers = [(spectral_norm(nn.Conv2d(a, b, 3, 2, 1)), nn.LeakyReLU(0.2)) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers), nn.Conv2d(widths[-1], outputs, 3, padding=1))
