"""Keeping one layer's activations for many images, and reading windows of them a line at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quintain.core.steps import Array
from quintain.tasks.nn.copying import write_rows


@dataclass
class Patch:
    """A window of the same size on each row's activations, outside which they are those of its lane."""

    values: Tensor
    """(N, C, h, w)"""
    corner: Array
    """(N, 2)"""

    @property
    def size(self) -> Array:
        return np.array(self.values.shape[2:])


class Store:
    """One layer's activations in every lane, channels last, inside a `margin` that holds the padding `fill`."""

    def __init__(self, shape: torch.Size, lanes: int, dtype: torch.dtype, margin: int, fill: float) -> None:
        self._margin, self._fill = margin, fill
        self._beyond = np.array(shape[1:]) + margin
        self._values = torch.empty(lanes, *(self._beyond + margin).tolist(), shape[0], dtype=dtype)

    def clear(self, lanes: slice) -> None:
        self._values[lanes] = self._fill

    def window(self, lanes: Array, patch: Patch, corner: Array, size: Array) -> Tensor:
        """(N, C, *size) from `corner` on: the patch where it lies, the padding beyond the edge, and else the lane."""
        first, rows = np.minimum(corner, patch.corner), np.arange(len(lanes))
        extent = (np.maximum(corner + size, patch.corner + patch.size) - first).max(axis=0)
        first = np.minimum(first, self._beyond - extent)
        found = _read(self._values, lanes, first + self._margin, extent)
        _write(found, rows, patch.corner - first, patch.values.permute(0, 2, 3, 1))
        if (extent != size).any():  # A stride can leave part of the patch unread.
            found = _read(found, rows, corner - first, size)
        return found.permute(0, 3, 1, 2)

    def keep(self, lanes: Array, patch: Patch, rows: Array) -> None:
        values = patch.values.permute(0, 2, 3, 1).index_select(0, torch.from_numpy(rows))
        _write(self._values, lanes, patch.corner[rows] + self._margin, values)


def _lines(images: Tensor, rows: Array, corner: Array, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Every run of `width` positions in (N, H, W, C) images, and the indices of those that make up the windows."""
    _, tall, wide, channels = images.shape
    starts = ((rows * tall + corner[:, 0]) * wide + corner[:, 1])[:, None] + np.arange(0, height * wide, wide)
    return images.view(-1).unfold(0, width * channels, channels), torch.from_numpy(starts.ravel())


def _read(images: Tensor, rows: Array, corner: Array, size: Array) -> Tensor:
    height, width = size.tolist()
    runs, starts = _lines(images, rows, corner, height, width)
    return runs.index_select(0, starts).view(len(rows), height, width, -1)


def _write(images: Tensor, rows: Array, corner: Array, values: Tensor) -> None:
    runs, starts = _lines(images, rows, corner, *values.shape[1:3])
    write_rows(runs, starts, values.reshape(len(starts), -1))
