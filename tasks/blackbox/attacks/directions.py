"""Random directions that cost no more than a copy."""

import functools
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.batch import Batch
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device

Kind = Literal["normal", "signs", "uniform"]

_OFFSETS = 2**20
_LONG = 2**15
"""On a CPU, a call for each window of this many values costs less than gathering the windows first."""


class Directions:
    """Windows the size of an image on one long table of noise, so that a direction is named by its offset.

    Salimans, Ho, Chen, Sidor and Sutskever, "Evolution strategies as a scalable alternative to reinforcement
    learning", 2017, §2.1. Each image draws its offsets from its own stream.
    """

    def __init__(self, kind: Kind, batch: Batch) -> None:
        self._shape, device = batch.images.shape[1:], batch.images.device
        size = self._shape.numel()
        self._windows = to_device(_table(kind, size), device).unfold(0, size, 1)
        self._at_once = max(1, (2**19 if batch.images.is_cpu else 2**26) // size)
        self._singly = batch.images.is_cpu and size >= _LONG

    @staticmethod
    def draw(batch: Batch, counter: int, count: int) -> Tensor:
        """(N, count) offsets."""
        return streams.bits(batch.streams, counter, count).bitwise_and_(_OFFSETS - 1)

    def __getitem__(self, offsets: Tensor) -> Tensor:
        """A new tensor of shape (*offsets.shape, C, H, W)."""
        return self._windows.index_select(0, offsets.flatten()).view(*offsets.shape, *self._shape)

    def probes(self, x: Tensor, offsets: Tensor, lengths: Tensor) -> Tensor:
        """(N, count, C, H, W): each image moved along (N, count) directions, inside the pixel range."""
        if not self._singly:
            moves = self[offsets]
            return torch.addcmul(x[:, None], moves, lengths[..., None, None, None], out=moves).clamp_(0, 1)
        found = x.new_empty(*offsets.shape, *self._shape)
        for row, column, window, length in self._each(offsets, lengths):
            torch.add(x[row], window, alpha=length, out=found[row, column]).clamp_(0, 1)
        return found

    def weighted_sum(self, offsets: Tensor, weights: Tensor) -> Tensor:
        """(N, C, H, W), from (N, count) offsets and weights."""
        if self._singly:
            total = weights.new_zeros(len(offsets), *self._shape)
            for row, _, window, weight in self._each(offsets, weights):
                total[row].add_(window, alpha=weight)
            return total
        total = weights.new_zeros(len(offsets), 1, self._shape.numel())
        width = min(offsets.shape[1], self._at_once)
        for start in range(0, len(offsets), self._at_once // width):
            rows = slice(start, start + self._at_once // width)
            for first in range(0, offsets.shape[1], width):
                columns = slice(first, first + width)
                total[rows].baddbmm_(weights[rows, None, columns], self[offsets[rows, columns]].flatten(2))
        return total.view(-1, *self._shape)

    def _each(self, offsets: Tensor, factors: Tensor) -> Iterator[tuple[int, int, Tensor, float]]:
        """The row, column, direction and factor of each offset."""
        own, factor = offsets.numpy(), factors.expand(offsets.shape).numpy()
        for row, column in np.ndindex(own.shape):
            yield row, column, self._windows[own[row, column]].view(self._shape), float(factor[row, column])


@functools.lru_cache(maxsize=8)
def _table(kind: Kind, size: int) -> Array:
    rng, count = np.random.default_rng(0), _OFFSETS + size
    if kind == "signs":
        return 2 * rng.integers(2, size=count, dtype=np.int8).astype(np.float32) - 1
    return rng.standard_normal(count, np.float32) if kind == "normal" else rng.random(count, np.float32)
