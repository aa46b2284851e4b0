"""One image under attack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.blackbox.threat import Threat


@dataclass(frozen=True)
class Sample:
    """All that an attack knows before its first query."""

    row: int
    """Its row in the data source."""
    image: Array
    """(C, H, W) float32 in [0, 1], read-only."""
    label: int
    target: int | None
    threat: Threat
    rng: np.random.Generator
    """The attack's own stream for this image."""
    exemplars: Callable[[], Array] = lambda: np.empty(0, np.float32)
    """Loads a few test images that the goal describes: of the target class or, untargeted, of any other class."""

    @property
    def goal(self) -> int:
        """The class to reach if targeted, otherwise the class to leave."""
        return self.label if self.target is None else self.target


def streams_of(samples: Sequence[Sample], seed: int, role: str) -> Array:
    """An int64 for each sample that names its random stream for one role."""
    return np.array([seeds.derive(seed, sample.row, role) for sample in samples], np.int64)
