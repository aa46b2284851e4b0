"""The threat model of retrieval: how far a query may move, towards what, and how many do."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from quintain.core import seeds
from quintain.core.spec import Number, Spec
from quintain.core.steps import Array

TargetRule = Literal["disjoint", "different", "any", "item"]

_GOLDEN = (5**0.5 - 1) / 2


class Threat(Spec):
    norm: Literal["linf", "l2"] = "linf"
    """How a change is measured."""
    eps: Number = Field(8 / 255, gt=0)
    """The radius, for pixels in [0, 1]."""
    target: TargetRule = "disjoint"
    """A query's target is a label set of the database: one that shares no label with its own, one that differs from
    its own, any, or that of a random item."""
    share: Number = Field(1, ge=0, le=1)
    """The share of queries that are attacked. The rest stay clean."""
    draws: int = Field(3, ge=1, le=100)
    """How often each query meets a random purifier. It is scored by the mean of the draws, and by their worst."""

    @model_validator(mode="after")
    def _check_units(self) -> Self:
        if self.norm == "linf" and self.eps >= 1:
            raise ValueError(f"eps is for pixels in [0, 1], so {self.eps:g} allows any image. Try {self.eps:g}/255.")
        return self

    def attacked(self, queries: int, seed: int) -> Array:
        """Which queries are attacked. A larger share only adds some, and any first few hold close to the share."""
        return (seeds.stream(seed, "share").random() + _GOLDEN * np.arange(queries)) % 1 < self.share

    def distance(self, x: Array, clean: Array) -> Array:
        return np.linalg.norm((x - clean).reshape(len(x), -1), np.inf if self.norm == "linf" else 2, axis=1)  # type: ignore[no-any-return]
