"""Losses on log-probabilities. An attack drives them down."""

from typing import Literal

import torch
from torch import Tensor

Loss = Literal["margin", "cross-entropy", "scale-free"]

FLOOR = torch.finfo(torch.float32).min
"""The score of a class that the model rules out."""


def loss_of(kind: Loss, scores: Tensor, classes: Tensor, targeted: bool) -> Tensor:
    """The loss of each row of `scores`. `classes` holds the class to leave or, if targeted, to reach.

    `scale-free` is the margin of (l − min l) / (max l − min l). Any positive factor on the logits cancels
    in it, and with that the random ε of SAT, provided there are at least three classes.
    """
    own = scores.gather(1, classes[:, None])[:, 0]
    if kind != "cross-entropy":
        own = own - scores.scatter(1, classes[:, None], -torch.inf).amax(1)
    if kind == "scale-free":
        own = own / (scores.amax(1) - scores.amin(1)).clamp_min(torch.finfo(scores.dtype).tiny)
    return -own if targeted else own


def partial_loss(kind: Loss, scores: Tensor, classes: Tensor, targeted: bool) -> Tensor:
    """`loss_of` where only the top scores show, and `cross-entropy` where too few show for `kind`.

    A hidden class has no more than the lowest score shown, and no more than the probability that is left.
    """
    hidden = scores <= FLOOR
    lowest = scores.masked_fill(hidden, torch.inf).amin(1, keepdim=True)
    left = (1 - scores.exp().sum(1, keepdim=True)).clamp_min(1e-300).log()
    plain = loss_of("cross-entropy", torch.where(hidden, torch.minimum(lowest, left), scores), classes, targeted)
    if kind == "cross-entropy":
        return plain
    enough = (~hidden).sum(1) >= (3 if kind == "scale-free" else 2)
    return torch.where(enough, loss_of(kind, torch.where(hidden, lowest, scores), classes, targeted), plain)
