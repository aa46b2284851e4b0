"""The contract of an attack on retrieval."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Discriminator, Field, Tag
from torch import Tensor

from quintain.core.campaign import Planner
from quintain.core.spec import Entry, Spec
from quintain.core.steps import Context
from quintain.tasks.images.purifiers.purifier import Purifier
from quintain.tasks.nn.gradients import Ball
from quintain.tasks.nn.objectives import sign
from quintain.tasks.retrieval.data import RetrievalData
from quintain.tasks.retrieval.database import Codes, Collection
from quintain.tasks.retrieval.hasher import Encoder, Hasher

_Source = Annotated[
    Annotated[str, Tag("label")] | Annotated[Hasher, Tag("victim")],
    Discriminator(lambda value: "label" if isinstance(value, str) else "victim"),
]


class Target(Spec):
    """What the attacker knows."""

    encoder: Encoder
    codes: Codes
    collection: Collection
    norm: str
    eps: float
    purifier: Purifier | None = None
    """Only an adaptive attack is told of it."""


@dataclass(frozen=True)
class Batch:
    """Some queries to attack."""

    context: Context
    target: Target
    rows: tuple[int, ...]
    ball: Ball

    @functools.cached_property
    def _victim(self) -> Any:
        return self.context.load(self.target.encoder.network)

    def output(self, x: Tensor) -> Tensor:
        """The hash model's numbers before their tanh, differentiably."""
        return self._victim.differentiable(x, "raw").float()  # type: ignore[no-any-return]

    def anchors(self, items: int) -> Tensor:
        """For each query, the code nearest in sum to some items of its target: their majority in each bit."""
        codes = self.target.codes.read(self.context)
        targets = self.target.collection.targets(self.context, self.rows, items, codes)
        votes = np.stack([(2.0 * codes[chosen] - 1).sum(axis=0) for chosen in targets])
        return sign(torch.tensor(votes).to(self.ball.centre))


class HashAttack(Entry):
    """Moves a query's code towards those of its target."""

    kind = "hash-attack"
    adaptive: ClassVar[bool] = False
    """Whether it is crafted anew against each purifier."""

    source: _Source | None = Field(None, exclude=True)
    """Craft on another hash model and transfer: the label of one of the `victims`, or a victim's own mapping."""

    @property
    def bound(self) -> bool:
        """Whether it keeps to the threat's radius."""
        return True

    def gradients(self, target: Target) -> int:
        """How many gradients of the hash model it takes for one query."""
        return 0

    def prepare(self, planner: Planner, data: RetrievalData, target: Target) -> Self:
        """Schedule any steps that must come first, and return the attack that reads them."""
        return self

    def craft(self, batch: Batch) -> Tensor:
        """An image for each query. A row's randomness comes from its own number alone."""
        raise NotImplementedError


class Clean(HashAttack, name="none"):
    """The queries as they are: what a model achieves, and what a purifier costs."""
