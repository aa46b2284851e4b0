"""The base of the steps that show some images to a victim behind its defense."""

from collections.abc import Iterator

import numpy as np

from quintain.core import seeds
from quintain.core.steps import Array, Context, Ref, Step
from quintain.tasks.blackbox.harness.system import Findings, System
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.defense import Defense, calls_per_query
from quintain.tasks.images.victims.victim import Network


class DefendedStep(Step):
    network: Network
    check: Ref
    """The step that holds the victim's `Findings`."""
    defense: Defense
    split: Split
    rows: tuple[int, ...]
    seed: int

    @property
    def queries_per_image(self) -> int:
        """The most that the defended victim is asked."""
        return 1

    @property
    def most_queries(self) -> int:
        return len(self.rows) * self.queries_per_image * calls_per_query(self.defense)

    @property
    def edits(self) -> bool:
        """Whether most queries differ from an earlier one in a small window."""
        return False

    def system[S: System](self, context: Context, kind: type[S]) -> S:
        return kind(context, self.network, Findings.read(context, self.check), self.defense, self.edits)

    def batches(self, context: Context, size: int, role: str) -> Iterator[tuple[Array, Array, Array]]:
        """The images, their labels, and each one's seed for this role."""
        for start in range(0, len(self.rows), size):
            context.progress(start / len(self.rows))
            rows = self.rows[start : start + size]
            row_seeds = np.array([seeds.derive(self.seed, row, role) for row in rows], np.uint64)
            yield (*self.split.load(context, rows), row_seeds)
