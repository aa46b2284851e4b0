"""A search on scores that are drowned in noise."""

import itertools
import math

import torch
from torch import Tensor

from quintain.tasks.blackbox.attack import TopKAttack
from quintain.tasks.blackbox.harness.batch import Batch, BatchSearch, Candidates, Rows
from quintain.tasks.nn import streams
from quintain.tasks.nn.norms import per_image, pixel_step, project, steepest

_PAIRS, _REPEATS = 8, 6
_SIGNAL_TO_NOISE = 4.5
_LARGEST_PROBE = 0.25
_QUERIES_PER_TILE = 4
_MOMENTUM, _STEP = 0.97, 0.3


class TiledNes(TopKAttack, name="tiled-nes"):
    """NES on coarse tiles, with probes that grow until they stand out from the noise, and a long memory.

    It is what `auto` runs against noisy scores, where a greedy search keeps whichever draw was lucky. The tiles are
    the prior of Ilyas, Engstrom and Madry, "Prior convictions", ICLR 2019.
    """

    norms = ("linf", "l2")

    def search_batch(self, batch: Batch) -> BatchSearch:
        threat, (_, channels, height, width) = batch.threat, batch.images.shape
        values = channels * height * width
        side = max(1, round(math.sqrt(values * _QUERIES_PER_TILE / threat.budget)))
        grid = (channels, height // side + 2, width // side + 2)
        least = min(pixel_step(threat.eps, threat.norm, values) / 4, _LARGEST_PROBE)

        def spread(tiles: Tensor, iteration: int) -> Tensor:
            """(…, C, H, W) from tiles, whose edges move from one iteration to the next."""
            top, left = iteration % side, iteration // side % side
            pixels = tiles.repeat_interleave(side, -2).repeat_interleave(side, -1)
            return pixels[..., top : top + height, left : left + width]

        answers = yield Candidates(lambda rows, columns: _copies(batch.images[rows], columns), _REPEATS)
        batch.noise = answers.loss.std(1)
        batch.x, batch.velocity, batch.size = batch.images, torch.zeros_like(batch.images), batch.full(4 * least)
        for iteration in itertools.count():
            tiles = streams.signs(batch.streams, iteration, _PAIRS, *grid)
            batch.tiles = torch.stack([tiles, -tiles], 2).flatten(1, 2)

            def probes(rows: Rows, columns: slice, iteration: int = iteration) -> Tensor:
                offsets = spread(batch.tiles[rows, columns] * per_image(batch.size[rows])[:, None], iteration)
                return (batch.x[rows, None] + offsets).clamp_(0, 1)

            loss = (yield Candidates(probes, 2 * _PAIRS)).loss
            slopes = (loss[:, ::2] - loss[:, 1::2]).nan_to_num(0, 0, 0)
            signal = slopes.square().mean(1).sqrt().clamp_min(1e-300)
            weights = (slopes / signal[:, None]).float()
            gradient = spread(torch.einsum("np,npchw->nchw", weights, batch.tiles[:, ::2]), iteration)
            batch.velocity = gradient + _MOMENTUM * batch.velocity
            growth = (_SIGNAL_TO_NOISE * 2**0.5 * batch.noise / signal).clamp(0.7, 1.4).float()
            batch.size = (batch.size * growth).clamp(least, _LARGEST_PROBE)
            moved = batch.x.sub(steepest(batch.velocity, threat.norm), alpha=_STEP * threat.eps)
            batch.x = project(moved, batch.images, threat.eps, threat.norm)
            yield batch.x


def _copies(images: Tensor, columns: slice) -> Tensor:
    return images[:, None].repeat(1, len(range(_REPEATS)[columns]), 1, 1, 1)
