"""Images with only `threat.levels` values, and scores with only `threat.digits` decimals."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import lengths

_NEAR = 1.05
"""Probes around a point on the L2 sphere fall on both sides of it, and must all be rounded alike."""


def nearest_level(images: Array, levels: int) -> Array:
    steps = np.float32(levels - 1)
    return np.rint(images * steps) / steps


def quantised(x: Tensor, images: Tensor, threat: Threat) -> Tensor:
    """Each row of `x` on the grid, which `images` are on already. A row that is inside the radius stays inside it.

    Each pixel has a fixed threshold of its own for rounding up. So a change of a fifth of a level, which plain rounding
    would erase, moves a fifth of the pixels by a whole one, and attacks that probe in small steps still learn.
    """
    if not threat.levels:
        return x
    steps = threat.levels - 1
    clean = (images * steps).round_()
    delta = x * steps - clean
    size = delta.abs()
    whole = size.floor()
    excess = size - whole - _thresholds(x.shape[1:], x.device)
    moved = whole + (excess > 0)
    if threat.norm == "linf":
        # In float32, a value that is `radius` away may come out a little further.
        reach = math.floor(threat.radius * steps)
        moved = torch.where(size <= (threat.radius + 2e-7) * steps, moved.clamp_max(reach), moved)
    elif threat.norm == "l2":
        moved = _shortened(moved, whole, excess, lengths(x - images, "l2").double(), threat)
    return moved.mul_(delta.sign()).add_(clean).div_(x.new_full((1,), steps))  # A scalar is inverted, and inexactly.


def _shortened(moved: Tensor, whole: Tensor, excess: Tensor, length: Tensor, threat: Threat) -> Tensor:
    """Round down, among the values that were rounded up, those nearest their thresholds, until the row fits."""
    allowed = torch.where(length <= threat.radius, threat.eps * (1 + 1e-6), length) / threat.level
    over = moved.flatten(1).double().square().sum(1) - allowed.square()
    rows = ((over > 0) & (length <= _NEAR * threat.eps)).nonzero()[:, 0]
    excess, whole = excess[rows].flatten(1), whole[rows].flatten(1)
    order = excess.argsort(dim=1, stable=True)
    saved = ((2 * whole + 1) * (excess > 0)).gather(1, order).double()
    lowered = (saved > 0) & (saved.cumsum(1) - saved < over[rows, None])
    lowered = torch.zeros_like(whole).scatter_(1, order, lowered.float())
    return moved.index_add_(0, rows, lowered.view(-1, *moved.shape[1:]), alpha=-1)


@functools.lru_cache(maxsize=4)
def _thresholds(shape: torch.Size, device: torch.device) -> Tensor:
    """Clear of 0 and 1, so that a value on the grid stays where it is."""
    return to_device(seeds.stream(0, "dither").uniform(0.02, 0.98, shape).astype(np.float32), str(device))


def rounded_scores(scores: Tensor, digits: int | None) -> Tensor:
    """Log-probabilities whose probabilities have `digits` decimals. One that shows as 0 reads as half the last."""
    if digits is None:
        return scores
    return scores.exp().round(decimals=digits).clamp_min_(0.5 * 10.0**-digits).log_()
