"""Counting each sample's calls to the model, and cutting them off at the budget."""

from collections.abc import Callable

import numpy as np

from quintain.core.steps import Array


class BudgetSpent(Exception):
    """An attack asked for more queries than a sample has left. None of them was answered."""


class QueryCounter:
    """The part of a meter that knows nothing of what is asked.

    `owners` arguments give, for each row, the index of its sample.
    """

    def __init__(self, samples: int, budget: int, progress: Callable[[float], None]) -> None:
        self.budget, self._progress = budget, progress
        self.queries = np.zeros(samples, np.int64)
        self.limits = np.full(samples, budget)
        self.errors: dict[int, str] = {}
        """Why a sample's attack ended in error. Such a sample has no queries left."""
        self.flat: set[int] = set()
        """The samples that have had a gradient of exactly zero."""
        self.doubts: dict[int, str] = {}
        """Why a sample's standing would be no evidence of robustness."""
        self.notes: dict[int, str] = {}
        """What the attack found out about a sample, and did about it."""

    def left(self, owner: int) -> int:
        return 0 if owner in self.errors else int(self.limits[owner] - self.queries[owner])

    def remaining(self) -> Array:
        """`left` for every sample."""
        left: Array = self.limits - self.queries
        if self.errors:
            left[list(self.errors)] = 0
        return left

    def add(self, counts: Array) -> None:
        """Count this many more queries for each sample."""
        total = self.queries + counts
        if (total > self.limits).any():
            raise BudgetSpent
        self.queries = total
        self._progress(int(total.sum()) / len(total) / self.budget)

    def _charge(self, owners: Array) -> None:
        self.add(np.bincount(owners, minlength=len(self.queries)))
