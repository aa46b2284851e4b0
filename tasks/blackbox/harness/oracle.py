"""The one place where an attack's queries are answered, whichever contract it is written in."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.quantisation import quantised, rounded_scores
from quintain.tasks.blackbox.harness.rejection import with_rejection
from quintain.tasks.blackbox.harness.system import System, fools
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Access, Threat
from quintain.tasks.images.victims.classifier import rows_per_call
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import lengths

_GLANCE = 32
INVALID = "the attack sent a query that is not finite or not in [0, 1]"


@dataclass(slots=True)
class Response:
    """What the model said of some rows."""

    labels: Array
    fooled: Array
    """Whether each label is the attacker's goal."""
    scores: Tensor | None
    """Log-probabilities (N, classes): −inf outside the top k under `top-k` access, None under `label`."""
    distances: Array
    """How far each row that fooled the model is from its image. It is infinite for the others, and may be for a row
    that is outside the radius and no nearer than an earlier one."""
    errors: dict[int, str]
    """By sample, why the model gave one of its rows no answer."""


class Oracle:
    """The system as a threat lets an attacker see it. It counts nothing: its caller has charged each row.

    `owners` arguments give, for each row, the index of its sample in `samples`.
    """

    def __init__(self, system: System, samples: Sequence[Sample], threat: Threat, access: Access) -> None:
        self.system, self.samples, self.threat, self.access = system, samples, threat, access
        self.device = system.context.device
        self.goals = np.array([sample.goal for sample in samples], np.int64)
        self.shape = samples[0].image.shape
        self.batch_size = rows_per_call(samples[0].image.size, self.device)
        self._nearest = np.full(len(samples), np.inf)

    @functools.cached_property
    def images(self) -> Tensor:
        """The clean images (N, C, H, W) on the device."""
        return to_device(np.stack([sample.image for sample in self.samples]), self.device)

    def sent(self, owners: Array, x: Tensor) -> Tensor:
        """The rows as they reach the model. The same row always comes out the same."""
        if not self.threat.levels:
            return x
        return quantised(x.detach(), self.images[to_device(owners, self.device)], self.threat)

    def answer(self, owners: Array, x: Tensor, row_seeds: Array) -> Response:
        """Query the model with rows that `in_range` has passed."""
        x = self.sent(owners, x)
        scores, labels, faults = self.system.answer(x, row_seeds)
        targeted = self.threat.target is not None
        fooled = fools(labels, self.goals[owners], targeted)
        if self.system.rejects_by_output:
            scores = with_rejection(scores, to_device(self.goals[owners, None], self.device), targeted)
        errors = {int(owners[row]): why for row, why in reversed(faults.items())}
        if errors:
            fooled &= ~np.isin(owners, list(errors))
        return Response(labels, fooled, self._shown(scores), self._distances(owners, x, fooled), errors)

    def _shown(self, scores: Tensor) -> Tensor | None:
        if self.access == "label":
            return None
        shown = rounded_scores(scores, self.threat.digits)
        if self.access == "top-k" and self.threat.top_k < scores.shape[1]:
            hidden = scores.argsort(dim=1, descending=True, stable=True)[:, self.threat.top_k :]
            return shown.scatter(1, hidden, -torch.inf)
        return shown

    def _distances(self, owners: Array, x: Tensor, fooled: Array) -> Array:
        distances, rows = np.full(len(x), np.inf), np.flatnonzero(fooled)
        if len(rows) and self.threat.norm == "linf" and x.is_cpu and x[0].numel() > 64 * _GLANCE:
            # A few values bound the distance from below, which rules out most probes without a pass over them.
            few = slice(None, None, x[0].numel() // _GLANCE | 1)
            least = np.abs(x.flatten(1).numpy()[rows, few] - self.images.flatten(1).numpy()[owners[rows], few]).max(1)
            rows = rows[least <= np.maximum(self._nearest[owners[rows]], self.threat.radius)]
        if len(rows):
            delta = _rows(x, rows) - _rows(self.images, owners[rows])
            distances[rows] = lengths(delta, self.threat.norm).cpu().numpy()
            np.minimum.at(self._nearest, owners, distances)
        return distances


def _rows(x: Tensor, rows: Array) -> Tensor:
    """These rows, to be read and to broadcast: without a copy if they are one row repeated, or adjacent."""
    steps = np.diff(rows)
    if not steps.any() or (steps == 1).all():
        return x[rows[0] : rows[-1] + 1]
    return x.index_select(0, to_device(rows, x.device))


def in_range(values: Tensor) -> Array:
    """Whether each row of float32 values is finite and in [0, 1]."""
    lowest, highest = torch.stack(values.view(torch.int32).aminmax()).tolist()
    if lowest >= 0 and highest <= 0x3F800000:  # The bits of 0 to 1 are in order, and integers compare faster.
        return np.ones(len(values), bool)
    return ((values >= 0) & (values <= 1)).reshape(len(values), -1).all(1).cpu().numpy()
