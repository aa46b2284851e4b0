"""What batched searches from the far side of the boundary share: a first fooling image, and bisection."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from quintain.tasks.blackbox.attacks.directions import Directions
from quintain.tasks.blackbox.harness.batch import Batch, BatchSearch, Candidates, Rows
from quintain.tasks.nn.devices import to_device

_NOISY_STARTS, _EXEMPLARS = 10, 8


def fooling_start(batch: Batch) -> BatchSearch:
    """Leave in `batch.x` any images that fool the model, however far away: noise, or images of the goal's class."""
    noise, first = Directions("uniform", batch), 0 if batch.targeted else _NOISY_STARTS
    batch.x, batch.pending = torch.empty_like(batch.images), batch.full(True)
    for attempt in itertools.count():

        def guess(rows: Rows, _: slice, attempt: int = attempt) -> Tensor:
            x = noise[batch.offsets[rows, 0]]
            if 0 <= attempt - first < _EXEMPLARS:
                _use_exemplars(batch, rows, attempt - first, x)
            batch.x[rows] = x
            return x

        batch.offsets = noise.draw(batch, -1 - attempt, 1)
        fooled = (yield Candidates(guess, where=batch.pending)).fooled
        batch.pending &= ~fooled
        if not batch.pending.any():
            return


def _use_exemplars(batch: Batch, rows: Rows, number: int, x: Tensor) -> None:
    """Put one exemplar of each of these rows in `x`, where the row has that many."""
    chosen = rows.tolist() if isinstance(rows, Tensor) else range(len(batch))[rows]
    found = {}
    for place, row in enumerate(chosen):
        sample = batch.sample(row)
        if number < len(exemplars := sample.exemplars()):
            found[place] = exemplars[number]
        elif sample.target is not None and not number:
            batch.fail(row, f"data.test has no image of the target class {sample.target} to start from")
    if found:
        x[to_device(np.array(list(found)), x.device)] = to_device(np.stack(list(found.values())), x.device)


def bisect(batch: Batch, path: Callable[[Rows, Tensor], Tensor], tolerance: float) -> BatchSearch:
    """Lower `batch.far` to the least t, within `tolerance`, at which `path(rows, t)` fools the model.

    The path must fool it at `batch.far`, and not at 0.
    """
    batch.near = torch.zeros_like(batch.far)
    while True:
        batch.middle = (batch.near + batch.far) / 2
        # Halving stops where float32 has no value between the ends.
        batch.pending = (batch.far - batch.near > tolerance) & (batch.near < batch.middle) & (batch.middle < batch.far)
        if not batch.pending.any():
            return
        fooled = (yield Candidates(lambda rows, _: path(rows, batch.middle[rows]), where=batch.pending)).fooled
        batch.far = torch.where(fooled, batch.middle, batch.far)
        batch.near = torch.where(batch.pending & ~fooled, batch.middle, batch.near)
