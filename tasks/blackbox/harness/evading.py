"""Gradients that lead past a classifier and its detector together."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from quintain.tasks.blackbox.harness.gradients import GradientMeter, Objective
from quintain.tasks.blackbox.harness.rejection import detector_scores
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.images.defense import Differentiable
from quintain.tasks.images.victims.victim import Network
from quintain.tasks.nn.norms import per_image, steepest
from quintain.tasks.nn.replay import Replay

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From whether each row fools the classifier, whether it is rejected, and the two unit gradients, to a direction."""

_CLEARANCE = 1e-5
"""How far below the threshold a success must be, so that the judge's last bits agree."""


def orthogonal(fooled: Tensor, rejected: Tensor, classifier: Tensor, detector: Tensor) -> Tensor:
    """The gradient of the goal that is not met, without its part along the other's.

    Bryniarski, Hingun, Pachuca, Wang and Carlini, "Evading adversarial example detection defenses with orthogonal
    projected gradient descent", ICLR 2022, section 3.
    """
    caught = fooled & rejected
    own, other = torch.where(caught, detector, classifier), torch.where(caught, classifier, detector)
    return own - other * per_image(torch.linalg.vecdot(own.flatten(1), other.flatten(1)))


def summed(fooled: Tensor, rejected: Tensor, classifier: Tensor, detector: Tensor) -> Tensor:
    """Both gradients. It goes on past the boundary, where many detectors' scores peak, to a confident mistake."""
    return classifier + detector * rejected


def rejection_of(system: System) -> Differentiable:
    """How far each image is beyond what the system accepts, (N,), with the gradient that its parts give."""
    return _excess(system, system.outputs(True), "differentiable")


def replayed_rejection(system: System) -> tuple[Differentiable, Replay]:
    """`rejection_of` with straight-through derivatives, and the replay that gives them."""
    victim = functools.partial(system.context.load(system.network).logits, output=system.findings.output)
    excess = _excess(system, system.defended(victim), "logits")
    replay = Replay(lambda x: functional.pad(excess(x)[:, None], (1, 0)))  # As the logits of accepting and rejecting.
    return lambda x: replay(x).diff()[:, 0], replay


def _excess(system: System, outputs: Differentiable, method: str) -> Differentiable:
    """`method` is how a loaded classifier is called."""

    def load(network: Network, output: str = "raw") -> Differentiable:
        return functools.partial(getattr(system.context.load(network), method), output=output)

    def victim(x: Tensor) -> Tensor:
        return system.split(load(system.network, system.findings.output)(x))[0]

    def excess(x: Tensor) -> Tensor:
        lead = system.split(outputs(x))[1] if system.rejects_by_output else None
        if system.detectors:
            return system.excess(detector_scores(system.detectors, victim, load, x), lead)
        return x.new_full((len(x),), -torch.inf, dtype=torch.float64) if lead is None else lead

    return excess


@dataclass(frozen=True)
class EvadingMeter(GradientMeter):
    """Its objective's values are margins, and are below zero only where the row is also accepted."""

    rejection: Differentiable = field(kw_only=True)
    rule: Rule = field(kw_only=True)

    @classmethod
    def of(cls, gradients: GradientMeter, rejection: Differentiable, rule: Rule) -> "EvadingMeter":
        return cls(**vars(gradients), rejection=rejection, rule=rule)

    def _pass(self, x: Tensor, aims: Tensor, objective: Objective, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        values, classifier = super()._pass(x, aims, objective, differentiate)
        alone = GradientMeter(self.meter, self.rejection)
        excess, detector = alone._pass(x, aims, lambda excess, _: excess[:, None] + _CLEARANCE, differentiate)
        fooled, rejected = per_image(values[:, 0] < 0), per_image(excess[:, 0] > 0)
        values = torch.maximum(values, excess)
        if classifier is None or detector is None:
            return values, None
        units = (steepest(gradient.nan_to_num(0, 0, 0), "l2") for gradient in (classifier, detector))
        return values, self.rule(fooled, rejected, *units)
