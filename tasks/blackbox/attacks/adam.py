"""Adam for attacks that estimate their gradient in NumPy."""

from typing import Any

import numpy as np

from quintain.core.steps import Array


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
