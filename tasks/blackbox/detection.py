"""The contract of a defense that rejects inputs."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import Field, model_validator
from torch import Tensor

from quintain.core.spec import Number
from quintain.tasks.images.defense import Defense, Differentiable
from quintain.tasks.images.victims.victim import Network

Load = Callable[[Network], Differentiable]
"""From a network to its outputs as a torch function, wherever it is hosted."""

_FALSE_ALARMS = 0.05


class DetectionDefense(Defense):
    """Rejects an input whose `score` is above a threshold. It sees the query as it was sent."""

    stage = "output"

    threshold: Number | None = None
    """The highest score that is accepted. By default it is set from `false_alarms`."""
    false_alarms: Number | None = Field(None, gt=0, lt=1)
    """The share of clean validation images that it may reject. By default 0.05."""

    @model_validator(mode="after")
    def _check_one_threshold(self) -> Self:
        if self.threshold is not None and self.false_alarms is not None:
            raise ValueError("give `threshold` or `false_alarms`, not both.")
        return self

    @property
    def false_alarm_rate(self) -> float:
        return self.false_alarms or _FALSE_ALARMS

    @property
    def keeps_inputs(self) -> bool:
        return False

    def score(self, x: Tensor, victim: Differentiable) -> Tensor:
        """How suspicious each image is, (N,). `victim` gives logits. Attacks differentiate this very function."""
        raise NotImplementedError

    def scorer(self, victim: Differentiable, load: Load) -> Differentiable:
        """`score` as a function of images. A detector with networks of its own overrides this instead."""
        return lambda x: self.score(x, victim)

    def countered_by(self, attack: Any) -> bool:
        return bool(attack.evades_detectors)
