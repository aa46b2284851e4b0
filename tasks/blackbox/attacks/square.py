"""Square Attack."""

import bisect
import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox.attack import TopKAttack
from quintain.tasks.blackbox.harness.batch import Batch, BatchSearch, Edit, Runs
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import lengths, per_image

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of 10,000 queries
_BULK = 32


class Square(TopKAttack, name="square"):
    """Random search that redraws one square of the perturbation at each query, staying on the edge of the ball.

    Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a query-efficient black-box adversarial
    attack via random search", ECCV 2020, algorithms 1 to 3. Under L∞, a square that would change nothing gets
    other signs, so no query is wasted on it.
    """

    norms = ("linf", "l2")

    p_init: Number = Field(0.3, gt=0, le=1)
    """The share of pixels in the first squares. It halves on the paper's schedule."""
    horizon: int | None = Field(None, ge=1)
    """The queries that the schedule is scaled to. By default the budget; the paper's is 10,000."""

    @property
    def paced(self) -> bool:
        return not self.horizon

    def side(self, spent: float, height: int, width: int) -> int:
        """The square's side once a share `spent` of the horizon is gone."""
        return _side(self.p_init, bisect.bisect_left(_HALVINGS, int(spent * 10_000)), height, width)

    def edits_locally(self, threat: Threat) -> bool:
        return threat.norm == "linf" and self.repeats == 1

    def search_batch(self, batch: Batch) -> BatchSearch:
        return self.in_cube(batch) if batch.threat.norm == "linf" else self.on_sphere(batch)

    def schedule(self, batch: Batch, draws: int) -> Iterator[tuple[int, Tensor]]:
        """For each query after the first, the square's side and (N, draws) uniform values."""
        _, _, height, width = batch.images.shape
        for step in itertools.count():
            if not step % _BULK:
                batch.draws = streams.uniform(batch.streams, 2 + step, _BULK, draws)
            spent = (1 + step) * self.repeats / (self.horizon or batch.threat.budget)
            yield self.side(spent, height, width), batch.draws[:, step % _BULK]

    def in_cube(self, batch: Batch) -> BatchSearch:
        """L∞: each channel of the square moves to a corner of the ball."""
        eps, (_, channels, _, width) = batch.threat.eps, batch.images.shape
        squares = _Squares(batch)
        choices = np.array(list(itertools.product((-eps, eps), repeat=channels)), np.float32)
        corners = to_device(choices[:, :, None], batch.images.device)  # (2^C, C, 1)

        yield (batch.images + eps * streams.signs(batch.streams, 0, channels, 1, width)).clamp_(0, 1)  # stripes
        for side, draws in self.schedule(batch, 4):
            square = squares.at(draws[:, :2], side)
            clean = square.read(batch.images).view(len(batch), channels, -1)
            choice, other = (draws[:, 2] * len(corners)).long(), (draws[:, 3] * (len(corners) - 1)).long() + 1
            first = (clean + corners.index_select(0, choice)).clamp_(0, 1).view(len(batch), -1, side)
            choice ^= other * (first.sub_(square.read(batch.best)).abs_().amax((1, 2)) == 0)
            yield Edit(square, clean.add_(corners.index_select(0, choice)).clamp_(0, 1).view_as(first))

    def on_sphere(self, batch: Batch) -> BatchSearch:
        """L2: the mass of one square moves to another, as two bumps of opposite sign."""
        eps, (_, channels, height, width) = batch.threat.eps, batch.images.shape
        squares = _Squares(batch)
        etas = functools.cache(lambda side: to_device(bumps(side), batch.images.device))

        def place(delta: Tensor) -> Tensor:
            return delta.mul_(per_image(eps / lengths(delta, "l2").clamp_min(1e-12))).add_(batch.images).clamp_(0, 1)

        side = max(1, min(height, width) // 5)
        down, across = height // side, width // side
        turns = (streams.signs(batch.streams, 0, 1, down, across) > 0).long()
        tiles = etas(side)[turns] * streams.signs(batch.streams, 1, channels, down, across, 1, 1)
        margins = [part for rest in (width % side, height % side) for part in (rest // 2, rest - rest // 2)]
        yield place(functional.pad(tiles.transpose(3, 4).reshape(-1, channels, down * side, across * side), margins))
        for side, draws in self.schedule(batch, 5 + channels):
            side = min(max(3, side | 1), height, width)
            gains, gives = squares.at(draws[:, :2], side), squares.at(draws[:, 2:4], side)
            delta = batch.best - batch.images
            spare = (eps**2 - lengths(delta, "l2") ** 2).clamp_min(0) / channels  # What clipping cut off.
            old = gains.read(delta).view(len(batch), channels, -1)
            held, nothing = _mass(old), torch.zeros_like(old)
            bump = etas(side).flatten(1)[(draws[:, 4] < 0.5).long(), None]
            new = torch.where(draws[:, 5:, None] < 0.5, bump, -bump) + old / (held + 1e-24).sqrt()
            gains.write(delta, nothing)  # First, so that an overlap counts once.
            free = held + _mass(gives.read(delta).view_as(old)) + spare[:, None, None]
            gives.write(delta, nothing)
            yield place(gains.write(delta, new * (free / (_mass(new) + 1e-24)).sqrt()))


class _Squares:
    """The places of squares, in every channel."""

    def __init__(self, batch: Batch) -> None:
        self._batch, (_, channels, self._height, self._width) = batch, batch.images.shape
        self._lines = torch.arange(channels * self._height, device=batch.images.device).view(channels, -1) * self._width

    def at(self, draws: Tensor, side: int) -> Runs:
        """Squares that (N, 2) uniform values put anywhere inside the images."""
        top, left = (draws[:, :1] * (self._height - side + 1)).long(), (draws[:, 1:] * (self._width - side + 1)).long()
        return Runs(self._batch, left.add_(top, alpha=self._width) + self._lines[:, :side].flatten(), side)


@functools.cache
def _side(p_init: float, halvings: int, height: int, width: int) -> int:
    return int(max(1, min(round((p_init / 2**halvings * height * width) ** 0.5), height - 1, width - 1)))


def _mass(values: Tensor) -> Tensor:
    return values.square().sum(2, keepdim=True)


@functools.cache
def bumps(side: int) -> Array:
    """The paper's η and its transpose, (2, side, side): two peaks of opposite sign, with an L2 norm of 1."""

    def peak(rows: int) -> Array:
        ring = np.maximum(np.abs(np.arange(rows) - rows // 2)[:, None], np.abs(np.arange(side) - side // 2))
        heights = np.cumsum(1 / np.arange(side // 2 + 1, 0, -1) ** 2)[::-1][ring]
        return heights / np.linalg.norm(heights)

    eta = np.concatenate([peak(side // 2), -peak(side - side // 2)])
    return (np.stack([eta, eta.T]) / np.linalg.norm(eta)).astype(np.float32)  # type: ignore[no-any-return]
