"""SAT, the softmax activation transformation."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from quintain.core import seeds
from quintain.core.spec import Number
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import Attack, ScoreAttack
from quintain.tasks.images.defense import Defense, TensorScorer
from quintain.tasks.nn.devices import to_device


class Sat(Defense, name="sat"):
    """Flattens the output to softmax(ε·u / 2s), where u = softmax(logits) and ε is drawn for each query.

    Chen Jinyin, Wu Chang'an and Zheng Haibin, on defense by softmax activation transformation, §3.2-3.3.
    The formula is reconstructed from the paper's prose. It is computed in float64, and a tie that rounding
    makes is broken for the victim's label, so the label never changes.
    """

    stage = "output"

    low: Number = Field(0, ge=0)
    """The lower end of ε's interval."""
    high: Number = Field(1, gt=0)
    """The upper end of ε's interval."""
    epsilon: Number | None = Field(None, gt=0)
    """A fixed ε, in place of the interval."""
    sensitivity: Literal["local", "global"] = "local"
    """`local` is s = max(u, 1 − u); `global` is s = 1."""

    @model_validator(mode="after")
    def _check_interval(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low:g}) is above high ({self.high:g}).")
        return self

    @property
    def keeps_labels(self) -> bool:
        return True

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        def defended(x: Tensor, row_seeds: Array) -> Tensor:
            logits = victim(x, row_seeds)
            u = logits.softmax(1)
            s = torch.maximum(u, 1 - u) if self.sensitivity == "local" else 1
            drawn = self.low + (self.high - self.low) * seeds.uniform(row_seeds)[:, None]
            flat = (self.epsilon or to_device(drawn, x.device)) * u / (2 * s)
            label = logits.argmax(1, keepdim=True)
            tied = (flat >= flat.gather(1, label) - 1e-14).sum(1, keepdim=True) > 1
            return flat.scatter_add_(1, label, 2e-14 * tied.double())

        return defended

    def adapt(self, attack: Attack) -> Attack:
        if "answers" in type(attack).model_fields:  # A substitute learns from the labels, which SAT keeps.
            return attack.replace(answers="label")
        return attack.replace(loss="scale-free") if isinstance(attack, ScoreAttack) else attack

    def countered_by(self, attack: Attack) -> bool:
        if isinstance(attack, ScoreAttack):
            return attack.loss == "scale-free"
        return attack.access == "gradients"  # It descends the logits behind the transformation.
