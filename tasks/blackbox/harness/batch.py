"""The batched contract: what a search for many images at once holds, asks and is told."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.nn.copying import write_rows

Rows = slice | Tensor
"""Some rows of a batch, as an index."""


class Batch:
    """The images still under attack, and the search's state, on the model's device.

    Every tensor that is an attribute has a row for each image, and loses it when that image's attack ends. That can
    happen at any `yield`, so a search keeps as attributes whatever it needs afterwards.
    """

    best: Tensor
    """Each image's proposal of the lowest loss so far, at first the clean image; read-only. Only with scores."""
    lowest: Tensor
    """The loss of `best`."""

    def __init__(self, samples: Sequence[Sample], threat: Threat, images: Tensor, streams: Tensor) -> None:
        self.threat, self.targeted, self._samples = threat, threat.target is not None, samples
        self.images = images
        """The clean images (N, C, H, W); read-only."""
        self.streams = streams
        """Each image's own random stream, for the functions of `quintain.tasks.nn.streams`."""
        self.owners = np.arange(len(samples))
        self.errors: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.owners)

    def sample(self, row: int) -> Sample:
        return self._samples[int(self.owners[row])]

    def fail(self, row: int, why: str) -> None:
        """End one image's attack in error."""
        self.errors[int(self.owners[row])] = why

    def full(self, value: float) -> Tensor:
        """(N,) of one value, whose type it takes."""
        return torch.full((len(self),), value, device=self.images.device)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...

        def __setattr__(self, name: str, value: Any) -> None: ...


class Runs:
    """Some places in each image of a batch: runs of `length` values, from (N, M) `starts` in the flattened image."""

    def __init__(self, batch: Batch, starts: Tensor, length: int = 1) -> None:
        size = batch.images.shape[1:].numel()
        self._index = (starts + torch.arange(0, len(batch) * size, size, device=starts.device)[:, None]).flatten()
        self._shape = (*starts.shape, length)

    def read(self, x: Tensor) -> Tensor:
        """A copy (N, M, length) of the values of `x` in these places."""
        return self._windows(x).index_select(0, self._index).view(self._shape)

    def write(self, x: Tensor, values: Tensor) -> Tensor:
        """Put (N, M, length) values in `x`, in place."""
        write_rows(self._windows(x), self._index, values.reshape(-1, self._shape[2]))
        return x

    def _windows(self, x: Tensor) -> Tensor:
        return x.view(-1).unfold(0, self._shape[2], 1)


@dataclass(slots=True)
class Edit:
    """A proposal that is `batch.best` with some values changed. It costs the harness no more than those values."""

    runs: Runs
    values: Tensor


@dataclass(slots=True)
class Candidates:
    """Queries that are made a part at a time, each as the model is ready for it. None becomes `batch.best`."""

    make: Callable[[Rows, slice], Tensor]
    """From some rows of the batch and some of their `count` columns to images, (rows, [columns,] C, H, W)."""
    count: int | None = None
    """Queries for each image. Their answers are (N, count); without it there is one, and they are (N,)."""
    where: Tensor | None = None
    """(N,) booleans: the images that ask. By default all do."""


@dataclass(slots=True)
class Answers:
    """The model's answer to each query of one `yield`. One that was not asked has not fooled it."""

    fooled: Tensor
    loss: Any
    """Float64 for a `ScoreAttack`, otherwise None."""
    kept: Any
    """For a `ScoreAttack`'s proposal, whether it lowered the loss, and so is now `batch.best`."""
    shown: Any
    """Under `top-k` access, whether the goal's class was among those shown."""


BatchSearch = Generator[Tensor | Edit | Candidates, Answers, Any]
"""Yields queries for every image of the batch and receives their `Answers`. A tensor is a proposal for each image."""


class Searching(Protocol):
    """What the harness reads of a `QueryAttack`."""

    @property
    def repeats(self) -> int: ...

    @property
    def confirm(self) -> int: ...

    @property
    def reads_scores(self) -> bool: ...

    def measure(self, scores: Tensor, goals: Tensor, targeted: bool) -> Tensor: ...

    def search_batch(self, batch: Batch) -> BatchSearch: ...
