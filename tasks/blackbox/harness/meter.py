"""The meter: an attack's only way to the model."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.oracle import INVALID, Oracle, in_range
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.sample import Sample, streams_of
from quintain.tasks.blackbox.threat import ACCESS, Access, Threat
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.querying.budget import QueryCounter


@dataclass(slots=True)
class Reply:
    """What the model said of some rows."""

    labels: Array
    fooled: Array
    """Whether each label is the attacker's goal."""
    scores: Any
    """Log-probabilities (N, classes): −inf outside the top k under `top-k` access, None under `label`."""
    hits: Array
    """Whether each row is both fooled and inside the threat's radius."""


class Meter(QueryCounter):
    """Counts queries per sample, cuts them off at the budget and refuses invalid ones.

    `owners` arguments give, for each row, the index of its sample in `samples`.
    """

    def __init__(self, system: System, samples: Sequence[Sample], threat: Threat, access: Access, seed: int) -> None:
        super().__init__(len(samples), threat.budget, system.context.progress)
        self.system, self.samples, self.threat, self.access, self.seed = system, samples, threat, access, seed
        self.oracle = Oracle(system, samples, threat, access)
        self.classes, self.device = system.findings.classes, system.context.device
        self.goals, self.batch_size = self.oracle.goals, self.oracle.batch_size
        self.random = system.random
        """Whether one input can get two labels."""
        self.seen: dict[int, Array] = {}
        """Each sample's latest query that fooled the model from inside the radius."""
        self.nearest = np.full(len(samples), np.inf)
        """The distance of each sample's nearest query that fooled the model, inside the radius or not."""
        self.lowest = np.full(len(samples), np.inf)
        """The lowest loss that a search on scores reached inside the radius."""
        self.asked = np.zeros(len(samples), bool)
        """Whether the model has labelled any query of each sample. A gradient shows no label."""
        self.stages: dict[int, str] = {}
        """The part of a compound attack that broke each sample."""
        self.host: Callable[..., Any] | None = None
        """Opens a batched search in the host that holds the model, if that is another process."""
        self.defense_seeds = np.array([seeds.derive(seed, sample.row, "defense") for sample in samples], np.uint64)
        self._earlier = np.zeros(len(samples), np.int64)

    @property
    def images(self) -> Tensor:
        """The clean images (N, C, H, W) on `device`."""
        return self.oracle.images

    @property
    def numbers(self) -> Array:
        """The number of each sample's next query. With `defense_seeds`, it decides any noise in the answer."""
        return self._earlier + self.queries

    def streams(self, role: str) -> Tensor:
        """Each sample's own random stream, for the functions of `quintain.tasks.nn.streams`."""
        return to_device(streams_of(self.samples, self.seed, role), self.device)

    def ask(self, owners: Array, x: Array) -> Reply:
        """Query the model. Rows of a sample in error get a blank answer."""
        reply = self.query(owners, to_device(np.require(x, np.float32, ["C", "W"]), self.device))
        reply.scores = None if reply.scores is None else reply.scores.cpu().numpy()
        return reply

    def query(self, owners: Array, x: Tensor) -> Reply:
        """As `ask`, but the images and their scores stay on `device`."""
        x = x.detach().float()
        valid = self._validate(owners, x)
        if valid.all():
            return self._query(owners, x)
        scores = None if self.access == "label" else x.new_zeros((len(x), self.classes), dtype=torch.float64)
        reply = Reply(np.zeros(len(x), np.int64), np.zeros(len(x), bool), scores, np.zeros(len(x), bool))
        if valid.any():
            rows = to_device(np.flatnonzero(valid), self.device)
            part = self._query(owners[valid], x[rows])
            reply.labels[valid], reply.fooled[valid], reply.hits[valid] = part.labels, part.fooled, part.hits
            if scores is not None:
                scores[rows] = part.scores
        return reply

    def gradient(
        self, owners: Array, x: Array, loss: Callable[[Tensor, Tensor], Tensor], through_defense: bool = True
    ) -> tuple[Array, Array]:
        """The gradient of `loss(logits, goals)` at each row, and the logits. Each row counts as a query."""
        gradient, logits = self.slope(owners, to_device(np.array(x, np.float32), self.device), loss, through_defense)
        return gradient.cpu().numpy(), logits

    def slope(
        self, owners: Array, x: Tensor, loss: Callable[[Tensor, Tensor], Tensor], through_defense: bool = True
    ) -> tuple[Tensor, Array]:
        """As `gradient`, but the images and their gradient stay on `device`."""
        if self.access != "gradients":
            raise PermissionError("This attack did not declare access to gradients.")
        if not self._validate(owners, x.detach().float()).all():
            raise ValueError("The attack asked for a gradient outside the pixel range.")
        inputs = self.oracle.sent(owners, x).detach().requires_grad_()
        with seeded(int(np.bitwise_xor.reduce(self.charge(owners)) >> np.uint64(1))), torch.enable_grad():
            logits = self.system.differentiable(through_defense)(inputs)
            total = loss(logits, to_device(self.goals[owners], self.device)).sum()
            found = torch.autograd.grad(total, inputs, allow_unused=True)[0] if total.requires_grad else None
        gradient = torch.zeros_like(x) if found is None else found
        size = gradient.abs().amax((1, 2, 3)).cpu().numpy()
        self.flat.update(owners[size == 0].tolist())
        for owner in owners[~np.isfinite(size)].tolist():
            self.errors.setdefault(owner, "the model's gradient is not finite")
        return gradient.nan_to_num(posinf=0, neginf=0), logits.detach().cpu().numpy()

    def charge(self, owners: Array) -> Array:
        """Count the rows, and return a seed for each that depends only on its sample and its query's number."""
        order = np.argsort(owners, kind="stable")
        number = np.empty(len(owners), np.int64)
        number[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
        number += self.numbers[owners]
        self._charge(owners)
        return seeds.mix(self.defense_seeds[owners], number.astype(np.uint64))

    @contextlib.contextmanager
    def stage(self, owners: Array, budget: int, access: Access, name: str) -> Iterator["Meter"]:
        """A meter for one part of a compound attack: some samples, at most `budget` more queries, and new streams.

        What it counts and sees is added to this meter at the end.
        """
        if ACCESS.index(access) > ACCESS.index(self.access):
            raise PermissionError(f"This attack did not declare access to {access}.")
        threat, seed = self.threat.replace(budget=budget), seeds.derive(self.seed, name)
        samples = [self.samples[owner] for owner in owners]
        samples = [dataclasses.replace(s, threat=threat, rng=seeds.stream(seed, s.row, "attack")) for s in samples]
        part = Meter(self.system, samples, threat, access, seed)
        part.limits, part.host = np.minimum(self.remaining()[owners], budget), self.host
        part.defense_seeds, part._earlier = self.defense_seeds[owners], self.numbers[owners]
        done = float(self.queries.mean()) / self.budget
        part._progress = lambda _: self._progress(done)
        yield part
        self.add(np.bincount(owners, part.queries, len(self.queries)).astype(np.int64))
        self.nearest[owners] = np.minimum(self.nearest[owners], part.nearest)
        self.asked[owners] |= part.asked
        self.flat.update(int(owners[owner]) for owner in part.flat)
        for record in ("seen", "errors", "doubts", "notes", "stages"):
            getattr(self, record).update({int(owners[owner]): value for owner, value in getattr(part, record).items()})

    def _validate(self, owners: Array, x: Tensor) -> Array:
        if x.shape != (len(owners), *self.oracle.shape):
            raise ValueError(f"A query must be a batch of images, but has the shape {tuple(x.shape)}.")
        valid = in_range(x)
        if valid.all():
            return valid
        self.errors = dict.fromkeys(owners[~valid].tolist(), INVALID) | self.errors
        return ~np.isin(owners, owners[~valid])

    def _query(self, owners: Array, x: Tensor) -> Reply:
        response = self.oracle.answer(owners, x, self.charge(owners))
        self.asked[owners] = True
        if response.errors:
            self.errors = response.errors | self.errors
        fooled, distances = response.fooled, response.distances
        if self.errors:
            fooled &= ~np.isin(owners, list(self.errors))
            distances[~fooled] = np.inf
        np.minimum.at(self.nearest, owners, distances)
        hits = distances <= self.threat.radius
        if hits.any():
            by_distance = np.argsort(distances, kind="stable")[: hits.sum()]
            rows = by_distance[np.unique(owners[by_distance], return_index=True)[1]]
            self.seen.update(zip(owners[rows].tolist(), x[to_device(rows, self.device)].cpu().numpy(), strict=True))
        return Reply(response.labels, fooled, response.scores, hits)
