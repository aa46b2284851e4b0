"""AAA, the adversarial attack on attackers."""

import numpy as np
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.harness.losses import log_softmax
from quintain.tasks.images.defense import Defense, Scorer

_RATE, _BETAS = 0.1, (0.9, 0.999)


class Aaa(Defense, name="aaa"):
    """Edits the logits so that their margin falls where the real one rises, within each interval of margins.

    Chen, Huang, Tao, Wu, Xie and Huang, "Adversarial attack on attackers: post-process to mitigate black-box
    score-based query attacks", NeurIPS 2022: AAA-linear. Adam moves the logits towards the reversed margin while
    holding the top probability. The temperature is given, not fitted, and the victim's label is always kept.
    """

    stage = "output"

    interval: Number = Field(6, gt=0)
    """τ, the period of the reversal."""
    reversal: Number = Field(1, gt=0, le=1)
    """α, the slope of the reversed margin."""
    calibration: Number = Field(5, ge=0)
    """β, the weight of holding the top probability."""
    temperature: Number = Field(1, gt=0)
    """The temperature at which the victim's top probability is the one to hold."""
    iterations: int = Field(100, ge=1)
    """Adam's steps for each query."""

    @property
    def keeps_labels(self) -> bool:
        return True

    def wrap(self, victim: Scorer, context: Context) -> Scorer:
        return lambda x, row_seeds: self.mislead(victim(x, row_seeds))

    def mislead(self, logits: Array) -> Array:
        """Minimise |margin − target| + β·|top probability − confidence|, starting from the victim's logits."""
        rows, label = np.arange(len(logits)), logits.argmax(axis=1)
        own = np.arange(logits.shape[1]) == label[:, None]
        hidden = np.where(own, -np.inf, 0)
        z = np.maximum(log_softmax(logits), -1e6)  # A masked class has the logit −inf.
        margin = z[rows, label] - (z + hidden).max(axis=1)
        attractor = (np.floor(margin / self.interval) + 0.5) * self.interval
        target = attractor - self.reversal * (margin - attractor)
        confidence = _softmax(z / self.temperature)[rows, label]

        mean, square = np.zeros_like(z), np.zeros_like(z)
        for step in range(1, self.iterations + 1):
            p = _softmax(z)
            top, rival = p[rows, label], (z + hidden).argmax(axis=1)
            gradient = (self.calibration * np.sign(top - confidence) * top)[:, None] * (own - p)
            pull = np.sign(z[rows, label] - z[rows, rival] - target)
            gradient[rows, label] += pull
            gradient[rows, rival] -= pull
            mean += (1 - _BETAS[0]) * (gradient - mean)
            square += (1 - _BETAS[1]) * (gradient * gradient - square)
            z -= _RATE / (1 - _BETAS[0] ** step) * mean / (np.sqrt(square / (1 - _BETAS[1] ** step)) + 1e-8)
        z[rows, label] = np.maximum(z[rows, label], (z + hidden).max(axis=1) + 1e-6)
        return z

    def countered_by(self, attack: Attack) -> bool:
        # The counter is not to read the scores. Folding their margin back fails: near the boundary, holding the top
        # probability outweighs the reversal, so one output margin stands for two real ones.
        return attack.access in ("label", "gradients")


def _softmax(z: Array) -> Array:
    p = np.exp(z - z.max(axis=1, keepdims=True))
    return np.asarray(p / p.sum(axis=1, keepdims=True))
