"""Measurements that say, for each image, whether a gradient is of use and how many draws it needs."""

import dataclasses

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from quintain.core.steps import Array
from quintain.tasks.blackbox.attacks.gradient.loop import logits_at
from quintain.tasks.blackbox.harness.gradients import GradientMeter, jittered
from quintain.tasks.blackbox.harness.losses import loss_of
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import pixel_step, steepest
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.nn.softening import SoftenedRelu

_DRAWS = (1, 4, 16, 64, 256)
_FEWEST_RANDOM_DRAWS = 8
_AGREEMENT = 0.4
"""The cosine between two averages at which each is about 0.6 from the true gradient's direction."""
_GRADIENTS_PER_BUDGET = 100
"""A budget must leave room for this many averaged gradients."""
_SOFTNESS = 0.1


@dataclasses.dataclass(frozen=True)
class Reading:
    """The logits of some clean images, and the direction in which each goal's logit rises."""

    logits: Tensor
    direction: Tensor
    """(N, D), of length 1 or 0."""

    def __getitem__(self, chosen: Array) -> "Reading":
        rows = to_device(np.flatnonzero(chosen), self.logits.device)
        return Reading(self.logits[rows], self.direction[rows])

    @property
    def flat(self) -> Array:
        return (self.direction.abs().amax(1) == 0).cpu().numpy()

    def matches(self, other: "Reading") -> Array:
        """Whether the two are one function, up to a factor and a shift of the logits."""
        own, others = (each.logits.nan_to_num(0, 0, 0) for each in (self, other))
        alike = functional.cosine_similarity(own - own.mean(1, True), others - others.mean(1, True)) > 0.9999
        alike &= torch.linalg.vecdot(self.direction, other.direction) > 0.99
        return alike.cpu().numpy()


def read(gradients: GradientMeter, owners: Array, nearby: bool = False) -> Reading:
    """At the clean images or, with `nearby` and other draws, at points beside them."""
    meter = gradients.meter
    x = meter.images[to_device(owners, meter.device)]
    if nearby:
        x = jittered(x, _streams(meter, owners) + gradients.draws, _spread(meter) / 4)
    with seeded(int(nearby)), SoftenedRelu(_SOFTNESS):
        values, gradient = gradients.evaluate(owners, x, to_device(meter.goals[owners, None], meter.device), _lead)
    assert gradient is not None
    return Reading(values[:, 1:], steepest(gradient.nan_to_num(0, 0, 0), "l2").flatten(1))


def averaged(gradients: GradientMeter, draws: int) -> GradientMeter:
    """With so many draws, over the system's randomness and over a neighbourhood that widens with them."""
    meter = gradients.meter
    jitter = 0 if draws == 1 else _spread(meter) / (4 if draws < 16 else 2)
    draws = min(max(draws, _FEWEST_RANDOM_DRAWS), most_draws(meter)) if meter.random else draws
    return dataclasses.replace(gradients, draws=draws, jitter=jitter)


def most_draws(meter: Meter) -> int:
    return max(1, meter.threat.budget // _GRADIENTS_PER_BUDGET)


def draws_needed(gradients: GradientMeter, owners: Array, first: Reading, most: Array) -> tuple[Array, Array]:
    """For each image, the fewest draws up to `most` at which two averages agree, and whether they ever did."""
    meter = gradients.meter
    needed, agreed = np.ones(len(owners), int), np.zeros(len(owners), bool)
    rows = np.arange(len(owners))
    for draws in _DRAWS:
        many = averaged(gradients, draws) if draws > 1 else gradients
        rows = rows[
            (draws <= np.minimum(most[rows], most_draws(meter))) & (meter.remaining()[owners[rows]] >= 2 * many.draws)
        ]
        if not len(rows):
            break
        here = first.direction[to_device(rows, meter.device)] if draws == 1 else read(many, owners[rows]).direction
        there = read(many, owners[rows], nearby=True)
        cosine = torch.linalg.vecdot(here, there.direction).cpu().numpy()
        needed[rows], agreed[rows] = draws, cosine > _AGREEMENT
        rows = rows[~agreed[rows] & ~(there.flat & (draws > 1))]
    return needed, agreed


def chance_gain(gradients: GradientMeter, owners: Array) -> Array:
    """About how far a random perturbation of the full size moves each margin. Unknown counts as infinite."""
    meter, found = gradients.meter, np.full(len(owners), np.inf)
    affordable = meter.remaining()[owners] >= 4 * gradients.cost(differentiate=False)
    owners = owners[affordable]
    if not len(owners):
        return found
    x, changes = meter.images[to_device(owners, meter.device)], []
    for probe in range(2):
        delta = streams.signs(_streams(meter, owners), probe, *x.shape[1:]) * _spread(meter)
        changes.append(margins_at(gradients, owners, x + delta) - margins_at(gradients, owners, x - delta))
    found[affordable] = np.hypot(*changes) / 8**0.5
    return found


def margins_at(gradients: GradientMeter, owners: Array, x: Tensor) -> Array:
    meter = gradients.meter
    logits = torch.from_numpy(logits_at(gradients, owners, x.clamp(0, 1)))
    return loss_of("margin", logits, torch.from_numpy(meter.goals[owners]), meter.threat.target is not None).numpy()


def _lead(logits: Tensor, goals: Tensor) -> Tensor:
    """The goal's lead over the mean, and then the logits. A margin's gradient would jump where two rivals tie."""
    lead = logits.gather(1, goals) - logits.nan_to_num(0, 0, 0).mean(1, keepdim=True)
    return torch.cat([lead, logits.detach()], 1)


def _spread(meter: Meter) -> float:
    return pixel_step(meter.threat.eps, meter.threat.norm, meter.images[0].numel())


def _streams(meter: Meter, owners: Array) -> Tensor:
    return meter.streams("diagnosis")[to_device(owners, meter.device)]
