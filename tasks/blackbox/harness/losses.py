"""Losses on log-probabilities. An attack drives them down."""

from typing import Literal

import numpy as np

from quintain.core.steps import Array

Loss = Literal["margin", "cross-entropy", "scale-free"]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))  # type: ignore[no-any-return]


def loss_of(kind: Loss, scores: Array, classes: Array, targeted: bool) -> Array:
    """The loss of each row of `scores`. `classes` holds the class to leave or, if targeted, to reach.

    `scale-free` is the margin of (l − min l) / (max l − min l). Any positive factor on the logits cancels
    in it, and with that the random ε of SAT, provided there are at least three classes.
    """
    rows = np.arange(len(scores))
    own = scores[rows, classes]
    if kind != "cross-entropy":
        others = scores.copy()
        others[rows, classes] = -np.inf
        own = own - others.max(axis=1)
    if kind == "scale-free":
        own = own / np.maximum(scores.max(axis=1) - scores.min(axis=1), 1e-300)
    return -own if targeted else own
