"""Random directions that cost no more than a copy."""

import functools
from typing import Literal

import numpy as np
from torch import Tensor

from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.batch import Batch
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device

Kind = Literal["normal", "signs", "uniform"]

_OFFSETS = 2**20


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

    @staticmethod
    def draw(batch: Batch, counter: int, count: int) -> Tensor:
        """(N, count) offsets."""
        return streams.bits(batch.streams, counter, count).bitwise_and_(_OFFSETS - 1)

    def __getitem__(self, offsets: Tensor) -> Tensor:
        """A new tensor of shape (*offsets.shape, C, H, W)."""
        return self._windows.index_select(0, offsets.flatten()).view(*offsets.shape, *self._shape)

    def weighted_sum(self, offsets: Tensor, weights: Tensor) -> Tensor:
        """(N, C, H, W), from (N, count) offsets and weights."""
        total = weights.new_zeros(len(offsets), 1, self._shape.numel())
        width = min(offsets.shape[1], self._at_once)
        for start in range(0, len(offsets), self._at_once // width):
            rows = slice(start, start + self._at_once // width)
            for first in range(0, offsets.shape[1], width):
                columns = slice(first, first + width)
                total[rows].baddbmm_(weights[rows, None, columns], self[offsets[rows, columns]].flatten(2))
        return total.view(-1, *self._shape)


@functools.lru_cache(maxsize=8)
def _table(kind: Kind, size: int) -> Array:
    rng, count = np.random.default_rng(0), _OFFSETS + size
    if kind == "signs":
        return 2 * rng.integers(2, size=count, dtype=np.int8).astype(np.float32) - 1
    return rng.standard_normal(count, np.float32) if kind == "normal" else rng.random(count, np.float32)
