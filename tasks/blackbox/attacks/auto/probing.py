"""A few queries that say, for each image, what its scores are good for."""

import enum

import numpy as np
import torch
from torch import Tensor

from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.losses import Loss, loss_of, partial_loss
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import per_image, pixel_step

_REPEATS, _PROBES, _STARTS, _APPROACHES = 4, 4, 3, 16
FEWEST_QUERIES = _REPEATS + _PROBES
MOST_QUERIES = FEWEST_QUERIES + _STARTS + _APPROACHES
_STEADY = 1e-4
"""The share of a loss by which the last bits of the logits may move it."""
_FAINT, _DROWNED = 0.005, 0.2
"""Ratios of noise to a probe's effect. Above the second, a greedy search keeps luck more often than progress."""
_CLOSED, _STEP, _APART = 0.0005, 0.01, 0.07
"""Shares of the widest lead. It has closed; its jump misleads small moves; its jump is more than JPEG causes."""


class Scores(enum.IntEnum):
    SOUND = 0
    NOISY = 1
    DROWNED = 2
    STEPPED = 3
    """They jump a little, as behind JPEG."""
    CONSTANT = 4
    DISGUISED = 5
    """They vary, but not with the distance from the boundary in any way that was found."""
    UNCHECKED = 6


class Probe:
    """`scores` holds what each image's scores are, `scale_free` whether only that loss is steady on them, and
    `goal_shown` whether its goal is among the classes shown. Each image must have `FEWEST_QUERIES` left.
    """

    def __init__(self, meter: Meter) -> None:
        self.meter, everyone = meter, np.arange(len(meter.samples))
        self.goals = to_device(meter.goals, meter.device)
        first = meter.query(everyone, meter.images).scores
        self.goal_shown = first.gather(1, self.goals[:, None]).isfinite()[:, 0].cpu().numpy()
        second, third = (self._ask(everyone, meter.images) for _ in range(2))  # Two draws can agree by chance.
        clean = np.stack([self._losses(first, self.goals), second, third, third])
        varying = _spread(clean[:, 0]) > _STEADY
        rows = to_device(everyone[varying], meter.device)
        clean[-1][:, varying] = self._ask(everyone[varying], meter.images[rows])
        self.scale_free = varying & (_spread(clean[:, 1]) < _spread(clean[:, 0]) / 3)
        clean = np.where(self.scale_free, clean[:, 1], clean[:, 0])  # (repeats, N)
        noisy = _spread(clean) > _STEADY

        effect, noise = self._effect(clean.mean(0), noisy), clean.std(0, ddof=1)
        noisy &= noise > _FAINT * effect
        self.scores = np.where(noise > _DROWNED * effect, Scores.DROWNED, Scores.NOISY) * noisy
        # Where the label holds still and the scores do not, the label says more.
        self.scores[noisy & (not meter.random)] = Scores.DISGUISED
        self.scores[effect == 0] = np.where(varying, Scores.DISGUISED, Scores.CONSTANT)[effect == 0]
        self._approach(everyone[(self.scores == Scores.SOUND) & (first.isfinite().sum(1) > 1).cpu().numpy()], first)

    def _ask(self, owners: Array, x: Tensor) -> Array:
        if not len(owners):
            return np.empty((2, 0))
        return self._losses(self.meter.query(owners, x).scores, self.goals[to_device(owners, self.meter.device)])

    def _losses(self, scores: Tensor, classes: Tensor, leaving: bool = False) -> Array:
        """(2, N): the margin, and the scale-free loss stretched so that it does not level off at ±1."""
        measure = partial_loss if self.meter.access == "top-k" else loss_of
        targeted = self.meter.threat.target is not None and not leaving
        kinds: tuple[Loss, ...] = ("margin", "scale-free")
        margin, free = (measure(kind, scores, classes, targeted) for kind in kinds)
        if self.meter.access != "top-k" or self.meter.threat.top_k > 1:
            free = -free.sign() * (1 + 1e-9 - free.abs()).log()
        return torch.stack([margin, free]).cpu().numpy()

    def _effect(self, clean: Array, noisy: Array) -> Array:
        """How far random perturbations of the full size move the loss. Without noise, any movement is enough."""
        meter, squares = self.meter, np.zeros(len(clean))
        step = pixel_step(meter.threat.eps, meter.threat.norm, meter.images[0].numel())
        for probe in range(_PROBES):
            owners = np.flatnonzero(noisy | (squares == 0))
            index = to_device(owners, meter.device)
            signs = streams.signs(meter.streams("probe")[index], probe, *meter.images.shape[1:])
            plain, scale_free = self._ask(owners, meter.images[index].add(signs, alpha=step).clamp_(0, 1))
            squares[owners] += (np.where(self.scale_free[owners], scale_free, plain) - clean[owners]) ** 2
        return np.sqrt(squares / _PROBES)

    def _leads(self, owners: Array, scores: Tensor, labels: Tensor) -> Array:
        """That of each image's clean label, which is below zero beyond the boundary."""
        plain, scale_free = self._losses(scores, labels[to_device(owners, labels.device)], leaving=True)
        leads: Array = np.where(self.scale_free[owners], scale_free, plain)
        return leads

    def _approach(self, owners: Array, clean: Tensor) -> None:
        """Close in on a boundary by false position. A true model's two best scores meet there."""
        meter, labels = self.meter, clean.argmax(1)
        count = len(labels)
        places, leads = np.tile([0.0, 1.0], (count, 1)), np.zeros((count, 2))  # Before the boundary, and beyond it.
        leads[:, 0] = self._leads(np.arange(count), clean, labels)
        far, lost = meter.images.clone(), owners
        for start in range(_STARTS):
            self.scores[lost[meter.remaining()[lost] == 0]] = Scores.UNCHECKED
            if len(lost := lost[meter.remaining()[lost] > 0]):
                index = to_device(lost, meter.device)
                far[index] = self._far(index, start)
                leads[lost, 1] = self._leads(lost, meter.query(lost, far[index]).scores, labels)
                lost = lost[leads[lost, 1] >= 0]
        owners = owners[leads[owners, 1] < 0]
        widest, weights, last = np.abs(leads).max(1), np.abs(leads), np.full(count, -1)
        closing = owners
        for _ in range(_APPROACHES):
            if not len(owners := owners[meter.remaining()[owners] > 0]):
                break
            share = (weights[owners, 0] / weights[owners].sum(1)).clip(0.05, 0.95)
            middle = places[owners, 0] + share * np.diff(places[owners])[:, 0]
            index, along = to_device(owners, meter.device), to_device(middle.astype(np.float32), meter.device)
            x = meter.images[index].lerp(far[index], per_image(along)).clamp_(0, 1)
            lead = self._leads(owners, meter.query(owners, x).scores, labels)
            side = (lead < 0).astype(int)
            weights[owners, 1 - side] /= 1 + (side == last[owners])  # The Illinois rule, so that both ends move.
            places[owners, side], leads[owners, side], weights[owners, side] = middle, lead, np.abs(lead)
            last[owners], widest[owners] = side, np.maximum(widest[owners], np.abs(lead))
            owners = owners[np.abs(lead) > _CLOSED * widest[owners]]
        gaps = np.abs(leads[closing]) / widest[closing, None]
        finished = np.isin(closing, owners)
        self.scores[closing[finished & (gaps.sum(1) > _STEP)]] = Scores.STEPPED
        apart = gaps.min(1) > _APART
        self.scores[closing[apart]] = np.where(finished[apart], Scores.DISGUISED, Scores.UNCHECKED)

    def _far(self, index: Tensor, start: int) -> Tensor:
        """Images that are likely to have another label. On the way to a plain negative, all scores may tie at once."""
        images = self.meter.images[index]
        if start < 2:
            return 1 - images.roll(1, 3).flip(3) if start else images.flip(2)
        return streams.uniform(self.meter.streams("probe")[index], _PROBES, *images.shape[1:])


def _spread(losses: Array) -> Array:
    """For each column, the deviation as a share of the size."""
    return losses.std(0) / np.maximum(np.abs(losses).mean(0), 1e-300)
