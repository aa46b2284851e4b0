"""Text models in a host's memory, and how texts reach them in batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from quintain.core.steps import Array


def by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Batches of rows that need little padding and hold about `tokens` with it."""
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        longest = lengths[batch[0]] if batch else 0
        padded = longest * len(batch)
        if padded >= tokens or (padded >= tokens // 8 and lengths[row] < 0.8 * longest):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def boxed(rows: Sequence[Any]) -> Array:
    """A one-dimensional array of strings or arrays, as hosts pass rows that differ in size."""
    return np.fromiter(rows, object, len(rows))


class LoadedModel:
    """What the loaded models of this family have in common."""

    def __init__(self, module: object, device: str) -> None:
        self.device = device
        self.nbytes = 0
        self.notes: list[str] = []
        if isinstance(module, nn.Module):
            module.to(device).eval().requires_grad_(False)
            self.nbytes = sum(weight.nbytes for weight in module.parameters())

    def batch_size(self, inputs: Array) -> int:
        return 4096
