"""AAA, the adversarial attack on attackers."""

import torch
from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.core.steps import Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.images.defense import Defense, TensorScorer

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

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        return lambda x, row_seeds: self.mislead(victim(x, row_seeds))

    def mislead(self, logits: Tensor) -> Tensor:
        """Minimise |margin − target| + β·|top probability − confidence|, starting from the victim's logits."""
        label = logits.argmax(1, keepdim=True)
        own = torch.zeros_like(logits).scatter_(1, label, 1)
        hidden = torch.zeros_like(logits).scatter_(1, label, -torch.inf)
        z = logits.log_softmax(1).clamp_min(-1e6)  # A masked class has the logit −inf.
        margin = z.gather(1, label) - (z + hidden).amax(1, keepdim=True)
        attractor = ((margin / self.interval).floor() + 0.5) * self.interval
        target = attractor - self.reversal * (margin - attractor)
        confidence = (z / self.temperature).softmax(1).gather(1, label)

        mean, square = torch.zeros_like(z), torch.zeros_like(z)
        for step in range(1, self.iterations + 1):
            p, (second, rival) = z.softmax(1), (z + hidden).max(1, keepdim=True)
            top, pull = p.gather(1, label), z.gather(1, label).sub_(second).sub_(target).sign_()
            gradient = (own * pull).addcmul_((top - confidence).sign_().mul_(top), own - p, value=self.calibration)
            gradient.scatter_add_(1, rival, pull.neg_())
            mean.lerp_(gradient, 1 - _BETAS[0])
            square.lerp_(gradient.square_(), 1 - _BETAS[1])
            spread = (square / (1 - _BETAS[1] ** step)).sqrt_().add_(1e-8)
            z.addcdiv_(mean, spread, value=-_RATE / (1 - _BETAS[0] ** step))
        return z.scatter_(1, label, torch.maximum(z.gather(1, label), (z + hidden).amax(1, keepdim=True) + 1e-6))

    def countered_by(self, attack: Attack) -> bool:
        # The counter is not to read the scores. Folding their margin back fails: near the boundary, holding the top
        # probability outweighs the reversal, so one output margin stands for two real ones.
        return attack.access in ("label", "gradients")
