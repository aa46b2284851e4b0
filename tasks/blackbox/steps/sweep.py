"""Answering a sweep of budgets with the queries of the largest.

Each budget's attack is run in full, from the smallest up, but a query that an earlier one asked is answered from
memory. So every row is what a run of that budget alone would give.
"""

import hashlib
from typing import Any

import numpy as np

from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.steps.shard import Shard

_MEMORY_BYTES = 2**28
_ENTRY_BYTES = 300


class Sweep(Shard, name="blackbox.sweep"):
    """A shard that also returns its tables at each `smaller` budget, under names that end in that number."""

    smaller: tuple[int, ...]

    def run(self, context: Context) -> Output:
        system = self.system(context, _Remembering)
        output: dict[str, Any] = {}
        for budget in self.smaller:
            tables = self.replace(threat=self.threat.replace(budget=budget)).attack_on(system)
            output |= {f"{name}-{budget}": table for name, table in tables.items()}
        system.room = 0
        return {**output, **self.attack_on(system)}


class Excerpt(Step, name="blackbox.excerpt"):
    """One smaller budget's part of a sweep, as the output of a shard."""

    sweep: Ref
    budget: int

    def run(self, context: Context) -> Output:
        return {name: context.table(self.sweep, f"{name}-{self.budget}") for name in ("samples", "examples")}


class _Remembering(System):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._answers: dict[tuple[int, bool, bytes], Array] = {}
        self.room = _MEMORY_BYTES // (8 * self.findings.classes + _ENTRY_BYTES)
        """How many answers it may hold."""

    def scores(self, x: Array, row_seeds: Array, original: bool = False) -> tuple[Array, dict[int, str]]:
        # A row's seed stands for its image and its query's number, and so for any noise in its answer.
        rows = zip(row_seeds.tolist(), np.ascontiguousarray(x), strict=True)
        keys = [(seed, original, hashlib.sha256(row.data).digest()) for seed, row in rows]
        answers: list[Any] = list(map(self._answers.get, keys))
        new = [row for row, answer in enumerate(answers) if answer is None]
        scores, faults = super().scores(x[new], row_seeds[new], original) if new else ((), {})
        for index, (row, answer) in enumerate(zip(new, scores, strict=True)):
            answers[row] = answer
            if index not in faults and len(self._answers) < self.room:
                self._answers[keys[row]] = answer
        return np.stack(answers), {new[index]: why for index, why in faults.items()}
