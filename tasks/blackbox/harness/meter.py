"""The meter: an attack's only way to the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Access, Threat
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.querying.budget import QueryCounter


@dataclass(slots=True)
class Reply:
    """What the model said of some rows."""

    labels: Array
    fooled: Array
    """Whether each label is the attacker's goal."""
    scores: Array | None
    """Log-probabilities (N, classes): −inf outside the top k under `top-k` access, None under `label`."""
    hits: Array
    """Whether each row is both fooled and inside the threat's radius."""


class Meter(QueryCounter):
    """Counts queries per sample, cuts them off at the budget and refuses invalid ones.

    `owners` arguments give, for each row, the index of its sample in `samples`.
    """

    def __init__(self, system: System, samples: Sequence[Sample], threat: Threat, access: Access, seed: int) -> None:
        super().__init__(len(samples), threat.budget, system.context.progress)
        self._system, self.samples, self.threat, self.access = system, samples, threat, access
        self.classes, self.device = system.findings.classes, system.context.device
        self.random = system.random
        """Whether one input can get two labels."""
        self.seen: dict[int, Array] = {}
        """Each sample's latest query that fooled the model from inside the radius."""
        self.nearest = np.full(len(samples), np.inf)
        """The distance of each sample's nearest query that fooled the model, inside the radius or not."""
        self.goals = np.array([sample.goal for sample in samples], np.int64)
        self._seeds = np.array([seeds.derive(seed, sample.row, "defense") for sample in samples], np.uint64)

    def ask(self, owners: Array, x: Array) -> Reply:
        """Query the model. Rows of a sample in error get a blank answer."""
        x = np.asarray(x, np.float32)
        valid = self._validate(owners, x)
        scores = np.zeros((len(x), self.classes))
        if valid.any():
            rows = slice(None) if valid.all() else valid
            scores[rows], faults = self._system.scores(x[rows], self._spend(owners[rows]))
            for row, why in faults.items():
                self.errors.setdefault(int(owners[rows][row]), why)
        labels = scores.argmax(axis=1)
        fooled = (labels == self.goals[owners]) == (self.threat.target is not None)
        if self.errors:
            fooled &= ~np.isin(owners, list(self.errors))
        hits = self._record(owners, x, fooled)
        if self.access == "top-k" and self.threat.top_k < self.classes:
            hidden = np.argsort(-scores, axis=1, kind="stable")[:, self.threat.top_k :]
            np.put_along_axis(scores, hidden, -np.inf, axis=1)
        return Reply(labels, fooled, None if self.access == "label" else scores, hits)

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
        if x.shape != (len(owners), *self.samples[0].image.shape) or not ((x >= 0) & (x <= 1)).all():
            self._validate(owners, x.detach().cpu().numpy())
            raise ValueError("The attack asked for a gradient outside the pixel range.")
        inputs = x.detach().requires_grad_()
        with seeded(int(np.bitwise_xor.reduce(self._spend(owners)) >> np.uint64(1))), torch.enable_grad():
            logits = self._system.differentiable(through_defense)(inputs)
            total = loss(logits, to_device(self.goals[owners], self.device)).sum()
            found = torch.autograd.grad(total, inputs, allow_unused=True)[0] if total.requires_grad else None
        gradient = torch.zeros_like(x) if found is None else found
        size = gradient.abs().amax((1, 2, 3)).cpu().numpy()
        self.flat.update(owners[size == 0].tolist())
        for owner in owners[~np.isfinite(size)].tolist():
            self.errors.setdefault(owner, "the model's gradient is not finite")
        return gradient.nan_to_num(posinf=0, neginf=0), logits.detach().cpu().numpy()

    def _validate(self, owners: Array, x: Array) -> Array:
        if x.shape != (len(owners), *self.samples[0].image.shape):
            raise ValueError(f"A query must be a batch of images, but has the shape {x.shape}.")
        if x.min() >= 0 and x.max() <= 1:  # NaN fails both.
            return np.ones(len(x), bool)
        invalid = owners[~((x >= 0) & (x <= 1)).reshape(len(x), -1).all(axis=1)]
        for owner in invalid.tolist():
            self.errors.setdefault(owner, "the attack sent a query that is not finite or not in [0, 1]")
        return ~np.isin(owners, invalid)

    def _spend(self, owners: Array) -> Array:
        """Count the rows, and return a seed for each that depends only on its sample and its query's number."""
        order = np.argsort(owners, kind="stable")
        number = np.empty(len(owners), np.int64)
        number[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
        number += self.queries[owners]
        self._charge(owners)
        return seeds.mix(self._seeds[owners], number.astype(np.uint64))

    def _record(self, owners: Array, x: Array, fooled: Array) -> Array:
        hits = np.zeros(len(x), bool)
        for owner in set(owners[fooled].tolist()):
            rows = np.flatnonzero(fooled & (owners == owner))
            distances = self.threat.distance(x[rows], self.samples[owner].image)
            self.nearest[owner] = min(self.nearest[owner], distances.min())
            hits[rows] = distances <= self.threat.radius
            if hits[rows].any():
                self.seen[owner] = x[rows[distances.argmin()]].copy()
        return hits
