"""The meter: a text attack's only way to the model."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from quintain.core.steps import Array
from quintain.tasks.querying.budget import QueryCounter
from quintain.tasks.text.edits import Edits, Probe
from quintain.tasks.text.sample import Sample
from quintain.tasks.text.system import System
from quintain.tasks.text.victims.reader import Blend


class Meter(QueryCounter):
    """A query and a gradient each cost one call. A query need not be valid, but only a valid one is a success."""

    def __init__(self, system: System, samples: Sequence[Sample], budget: int, gradients: bool) -> None:
        super().__init__(len(samples), budget, system.context.progress)
        self._system, self.samples, self._gradients = system, samples, gradients
        self.gradient_calls = np.zeros(len(samples), np.int64)
        """Those of each sample's `queries` that were gradients."""
        self.found: dict[int, Edits] = {}
        """Each sample's first valid query that fooled the model, other than a `Probe`."""

    def going(self, owner: int) -> bool:
        return owner not in self.found and self.left(owner) > 0

    def ask(self, owners: Sequence[int], candidates: Sequence[Edits]) -> tuple[Array, Array]:
        """The margin of each edited text, and whether it fooled the model."""
        if not owners:
            return np.empty(0), np.empty(0, bool)
        self._charge(np.array(owners))
        margins, fooled, faults = self._system.grade([self.samples[owner].document for owner in owners], candidates)
        for row, why in faults.items():
            self.errors.setdefault(owners[row], why)
        for row in np.flatnonzero(fooled).tolist():
            owner, edits = owners[row], candidates[row]
            candidate = edits and not isinstance(edits, Probe)
            if candidate and owner not in self.found and not self.samples[owner].rule.objection(edits):
                self.found[owner] = edits
        return margins, fooled

    def gradient(self, owners: Sequence[int], blends: Sequence[Blend]) -> tuple[list[Tensor], Array]:
        """How fast each blend's margin falls with the weight of each candidate, and the margins."""
        if not self._gradients:
            raise PermissionError("This attack did not declare that it needs gradients.")
        if not owners:
            return [], np.empty(0)
        self._charge(np.array(owners))
        np.add.at(self.gradient_calls, list(owners), 1)
        gains, margins = self._system.gains([self.samples[owner].document for owner in owners], blends)
        for owner, gain in zip(owners, gains, strict=True):
            size = float(gain.abs().max())
            if size == 0:
                self.flat.add(owner)
            elif not np.isfinite(size):
                self.errors.setdefault(owner, "the model's gradient is not finite")
                gain.zero_()
        return gains, margins
