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

_REPEATS, _PROBES, _STARTS, _BISECTIONS = 4, 4, 2, 16
MOST_QUERIES = _REPEATS + _PROBES + _STARTS + _BISECTIONS
_STEADY = 1e-4
"""The share of a loss by which the last bits of the logits may move it."""
_DROWNED = 0.2
"""Above this ratio of noise to a probe's effect, a greedy search keeps luck more often than progress."""
_CLOSED = 0.004
"""The share of its widest at which the lead of the best score counts as closed."""


class Scores(enum.IntEnum):
    SOUND = 0
    NOISY = 1
    DROWNED = 2
    USELESS = 3
    """Constant, or unrelated to the distance from the boundary."""


class Probe:
    """`scores` holds what each image's scores are, `scale_free` whether only that loss is steady on them, and
    `goal_shown` whether its goal is among the classes shown.
    """

    def __init__(self, meter: Meter) -> None:
        self.meter, everyone = meter, np.arange(len(meter.samples))
        self.goals = to_device(meter.goals, meter.device)
        first = meter.query(everyone, meter.images).scores
        self.goal_shown = first.gather(1, self.goals[:, None]).isfinite()[:, 0].cpu().numpy()
        clean = np.stack([self._losses(first, everyone), *[self._ask(everyone, meter.images)] * (_REPEATS - 1)])
        noisy = _spread(clean[:, 0]) > _STEADY
        for repeat in range(2, _REPEATS):
            clean[repeat][:, noisy] = self._ask(everyone[noisy], meter.images[to_device(everyone[noisy], meter.device)])
        self.scale_free = noisy & (_spread(clean[:, 1]) < _spread(clean[:, 0]) / 3)
        clean = np.where(self.scale_free, clean[:, 1], clean[:, 0])  # (repeats, N)
        noisy = _spread(clean) > _STEADY

        effect = self._effect(clean.mean(0), noisy)
        self.scores = np.where(clean.std(0, ddof=1) > _DROWNED * effect, Scores.DROWNED, Scores.NOISY) * noisy
        # Where the label holds still and the scores do not, the label says more.
        self.scores[(effect == 0) | (noisy & (not meter.random))] = Scores.USELESS
        sound = everyone[(self.scores == Scores.SOUND) & (first.isfinite().sum(1) > 1).cpu().numpy()]
        self.scores[self._jumping(sound, first)] = Scores.USELESS

    def _ask(self, owners: Array, x: Tensor) -> Array:
        return self._losses(self.meter.query(owners, x).scores, owners) if len(owners) else np.empty((2, 0))

    def _losses(self, scores: Tensor, owners: Array) -> Array:
        """(2, N): the margin and the scale-free loss."""
        measure = partial_loss if self.meter.access == "top-k" else loss_of
        goals, targeted = self.goals[to_device(owners, self.meter.device)], self.meter.threat.target is not None
        kinds: tuple[Loss, ...] = ("margin", "scale-free")
        return torch.stack([measure(kind, scores, goals, targeted) for kind in kinds]).cpu().numpy()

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

    def _jumping(self, owners: Array, clean: Tensor) -> Array:
        """Those whose two best scores never close up on the way to another label, as a true model's must."""
        meter = self.meter
        labels, widest = clean.argmax(1).cpu().numpy(), _lead(clean)
        far, found = torch.zeros_like(meter.images), np.zeros(len(labels), bool)
        for start in range(_STARTS):
            if len(asking := owners[~found[owners]]):
                index = to_device(asking, meter.device)
                far[index] = 1 - meter.images[index] if start else meter.images[index].flip(2)
                found[asking] = meter.query(asking, far[index]).labels != labels[asking]
        owners, near = owners[found[owners]], np.zeros(len(labels), np.float32)
        for halving in range(1, _BISECTIONS + 1):
            if len(owners):
                index, middle = to_device(owners, meter.device), near[owners] + np.float32(0.5**halving)
                x = meter.images[index].lerp(far[index], per_image(to_device(middle, meter.device))).clamp_(0, 1)
                reply = meter.query(owners, x)
                near[owners] = np.where(reply.labels == labels[owners], middle, near[owners])
                lead = _lead(reply.scores)
                widest[owners] = np.maximum(widest[owners], lead)
                owners = owners[lead > _CLOSED * widest[owners]]
        return owners


def _spread(losses: Array) -> Array:
    """For each column, the deviation as a share of the size."""
    return losses.std(0) / np.maximum(np.abs(losses).mean(0), 1e-300)


def _lead(scores: Tensor) -> Array:
    return -scores.topk(2).values.diff()[:, 0].cpu().numpy()
