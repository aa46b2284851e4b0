"""What descending attacks share: Adam on estimated gradients, steepest directions, and losses in torch."""

from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.nn import functional

from quintain.core.steps import Array
from quintain.tasks.blackbox.threat import Norm


class Adam:
    """Adam (Kingma and Ba, ICLR 2015) with a clock per coordinate, so that a step may touch only some."""

    def __init__(self, size: int) -> None:
        self.mean, self.square, self.time = np.zeros((3, size))

    def step(self, gradient: Array, where: Any = slice(None)) -> Array:
        """The update for a learning rate of 1. It ignores the gradient's scale, which SAT makes tiny."""
        time = self.time[where] = self.time[where] + 1
        mean = self.mean[where] = 0.9 * self.mean[where] + 0.1 * gradient
        square = self.square[where] = 0.999 * self.square[where] + 0.001 * gradient**2
        return mean / (1 - 0.9**time) / (np.sqrt(square / (1 - 0.999**time)) + 1e-30)  # type: ignore[no-any-return]


def steepest(gradient: Array, norm: Norm) -> Array:
    """For each row of (N, C, H, W), the vector of norm 1 along which the loss rises fastest."""
    if norm == "linf":
        return np.sign(gradient)
    length = np.sqrt(np.square(gradient, dtype=float).sum(axis=(1, 2, 3), keepdims=True))
    return (gradient / np.maximum(length, 1e-300)).astype(np.float32)  # type: ignore[no-any-return]


def logit_loss(kind: Literal["margin", "cross-entropy"], targeted: bool, logits: Tensor, goals: Tensor) -> Tensor:
    """`losses.loss_of`, differentiably."""
    if kind == "cross-entropy":
        own = -functional.cross_entropy(logits, goals, reduction="none")
    else:
        own = logits.gather(1, goals[:, None])[:, 0] - logits.scatter(1, goals[:, None], -np.inf).amax(1)
    return -own if targeted else own
