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
        self.errors: dict[int, str] = {}
        """Why a sample's attack ended in error. Such a sample has no queries left."""
        self.flat: set[int] = set()
        """The samples that have had a gradient of exactly zero."""

    def left(self, owner: int) -> int:
        return 0 if owner in self.errors else self.budget - int(self.queries[owner])

    def _charge(self, owners: Array) -> None:
        total = self.queries + np.bincount(owners, minlength=len(self.queries))
        if total.max() > self.budget:
            raise BudgetSpent
        self.queries = total
        self._progress(float(total.mean()) / self.budget)
