"""Answering a sweep of budgets with the queries of the largest.

Each budget's attack is run in full, from the smallest up, but a query that an earlier one asked is answered from
memory. So every row is what a run of that budget alone would give.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from quintain.core import stored_examples
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.steps.shard import Shard
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device

_MEMORY_BYTES = 2**28
_ENTRY_BYTES = 300


class Sweep(Shard, name="blackbox.sweep"):
    """A shard that also returns its tables at each `smaller` budget, under names that end in that number."""

    smaller: tuple[int, ...]

    @property
    def most_queries(self) -> int:
        """If nothing is remembered."""
        parts = (self.replace(threat=self.threat.replace(budget=budget), smaller=()) for budget in self.smaller)
        return super().most_queries + sum(part.most_queries for part in parts)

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
        def own(name: str) -> pa.Table:
            return context.table(self.sweep, f"{name}-{self.budget}")

        return {"samples": own("samples"), **stored_examples.copied(own)}


class _Remembering(System):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._answers: dict[tuple[int, bool, int], tuple[Array, int]] = {}
        self._factors: Tensor | None = None
        self.room = _MEMORY_BYTES // (8 * self.findings.classes + _ENTRY_BYTES)
        """How many answers it may hold."""

    def answer(self, x: Tensor, row_seeds: Array, original: bool = False) -> tuple[Tensor, Array, dict[int, str]]:
        # A row's seed stands for its image and its query's number, and so for any noise in its answer.
        keys = [(seed, original, mark) for seed, mark in zip(row_seeds.tolist(), self._fingerprints(x), strict=True)]
        answers: list[Any] = list(map(self._answers.get, keys))
        new = np.flatnonzero([answer is None for answer in answers])
        faults: dict[int, str] = {}
        if len(new):
            asked = x if len(new) == len(x) else x[to_device(new, x.device)]
            scores, labels, faults = super().answer(asked, row_seeds[new], original)
            for index, (row, *answer) in enumerate(zip(new, scores.cpu().numpy(), labels, strict=True)):
                answers[row] = tuple(answer)
                if index not in faults and len(self._answers) < self.room:
                    self._answers[keys[row]] = answers[row]
        all_scores, all_labels = map(np.array, zip(*answers, strict=True))
        return to_device(all_scores, x.device), all_labels, {int(new[index]): why for index, why in faults.items()}

    def _fingerprints(self, x: Tensor) -> list[int]:
        """A random linear hash of each image's bits, worked out on its device."""
        words = x.flatten(1).view(torch.int32)
        if self._factors is None:
            self._factors = streams.bits(words.new_zeros(1, dtype=torch.int64), 0, words.shape[1]) | 1
        return torch.cat([(part * self._factors).sum(1) for part in words.split(64)]).tolist()
