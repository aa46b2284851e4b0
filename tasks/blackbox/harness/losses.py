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
    """`loss_of` where only the top scores show, and `cross-entropy` where only one does.

    A hidden class has no more than the lowest score shown, and no more than the probability that is left.
    """
    hidden = scores <= FLOOR
    plain = loss_of(
        "cross-entropy", torch.minimum(filled(scores), _left(scores)).where(hidden, scores), classes, targeted
    )
    if kind == "cross-entropy":
        return plain
    shown = above_floor(scores) if kind == "scale-free" else filled(scores)
    return torch.where((~hidden).sum(1) >= 2, loss_of(kind, shown, classes, targeted), plain)


def filled(scores: Tensor) -> Tensor:
    """With the lowest score shown in place of each that is hidden."""
    hidden = scores <= FLOOR
    return torch.where(hidden, scores.masked_fill(hidden, torch.inf).amin(1, keepdim=True), scores)


def above_floor(scores: Tensor) -> Tensor:
    """(l − min l) / (max l − min l). Where just two scores show, the mean of the hidden classes serves as the least."""
    hidden = scores <= FLOOR
    count = hidden.sum(1, keepdim=True)
    two = (count == scores.shape[1] - 2) & hidden
    scores = torch.minimum(filled(scores), _left(scores) - count.double().log()).where(two, filled(scores))
    scores = scores - scores.amin(1, keepdim=True)
    return scores / scores.amax(1, keepdim=True).clamp_min(torch.finfo(scores.dtype).tiny)


def _left(scores: Tensor) -> Tensor:
    """The log of the probability that the hidden classes share."""
    return (1 - scores.exp().sum(1, keepdim=True)).clamp_min(1e-300).log()
