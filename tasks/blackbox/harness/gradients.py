"""The meter's gradients, in batches that stay on the device and wait for nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quintain.core.errors import QuintainError, blames_sample
from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.images.defense import Differentiable
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device

Objective = Callable[[Tensor, Tensor], Tensor]
"""From logits (N, classes) and what each row aims at to (N, values). The first value is the loss."""
_FEWEST_CALLS = 16
"""A model may draw once for a whole batch, as random resizing does, so an average is spread over several calls."""


class NoGradient(QuintainError):
    """The model crashed while it was being differentiated."""


@dataclass(frozen=True)
class GradientMeter:
    """Evaluates a function of the victim, and charges every draw of every row as a query."""

    meter: Meter
    function: Differentiable
    draws: int = 1
    """How many evaluations are averaged."""
    jitter: float = 0
    """Each draw but the first is taken this far from the row, at most, in every pixel."""

    def __post_init__(self) -> None:
        if self.meter.access != "gradients":
            raise PermissionError("This attack did not declare access to gradients.")

    def evaluate(
        self, owners: Array, x: Tensor, aims: Tensor, objective: Objective, differentiate: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """The objective's values, and the gradient of its loss. A row outside the pixel range has NaN values.

        The values are means over the draws if the system is random, and otherwise those at `x` itself.
        """
        size, draws = self.meter.batch_size, self.cost(differentiate)
        if len(x) > size:
            cuts = (slice(start, start + size) for start in range(0, len(x), size))
            parts = [self.evaluate(owners[rows], x[rows], aims[rows], objective, differentiate) for rows in cuts]
            gradients = [gradient for _, gradient in parts if gradient is not None]
            return torch.cat([values for values, _ in parts]), torch.cat(gradients) if gradients else None
        if draws == 1:
            self.meter.charge(owners)
            values, gradient = self._pass(self.meter.oracle.sent(owners, x), aims, objective, differentiate)
        else:
            values, gradient = self._average(owners, x, aims, objective, differentiate)
        flat = x.flatten(1)
        valid = (flat.amin(1) >= 0) & (flat.amax(1) <= 1)
        return values.where(valid[:, None], torch.nan), gradient

    def cost(self, differentiate: bool = True) -> int:
        """The queries that one row takes."""
        return self.draws if differentiate or self.meter.random or not self.jitter else 1

    def _average(
        self, owners: Array, x: Tensor, aims: Tensor, objective: Objective, differentiate: bool
    ) -> tuple[Tensor, Tensor | None]:
        together = max(1, self.meter.batch_size // len(x))
        if self.meter.system.findings.random:
            together = min(together, -(-self.draws // _FEWEST_CALLS))
        found, total = [], torch.zeros_like(x)
        for done in range(0, self.draws, together):
            copies = min(together, self.draws - done)
            row_seeds = self.meter.charge(repeated := np.tile(owners, copies))
            points = x.repeat(copies, 1, 1, 1)
            if self.jitter and differentiate and (done or copies > 1):
                moved = slice(0 if done else len(x), None)
                points[moved] = jittered(
                    points[moved], to_device(row_seeds[moved].view(np.int64), x.device), self.jitter
                )
            points = self.meter.oracle.sent(repeated, points)
            values, gradient = self._pass(points, aims.repeat(copies, 1), objective, differentiate)
            found.append(values.unflatten(0, (copies, -1)))
            if gradient is not None:
                total += gradient.unflatten(0, (copies, -1)).sum(0)
        values = found[0][0] if self.jitter and not self.meter.random else torch.cat(found).mean(0)
        return values, total / self.draws if differentiate else None

    def _pass(self, x: Tensor, aims: Tensor, objective: Objective, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        x, gradient = x.detach().requires_grad_(differentiate), None
        try:
            with torch.set_grad_enabled(differentiate):
                values = objective(self.function(x), aims)
                if differentiate and values.requires_grad:
                    gradient = torch.autograd.grad(values[:, 0].sum(), x, allow_unused=True)[0]
        except Exception as error:
            if not blames_sample(error):
                raise
            raise NoGradient(
                f"The model gives no gradient: it raised {error!r}. The attack `auto` copes with that."
            ) from error
        if not differentiate:
            return values.detach(), None
        return values.detach(), torch.zeros_like(x) if gradient is None else gradient.contiguous()


def jittered(x: Tensor, row_streams: Tensor, reach: float) -> Tensor:
    """With uniform noise, reflected at the ends of the range: clipping would leave half a black pixel's draws alike."""
    noise = streams.uniform(row_streams, 0, *x.shape[1:]).sub_(0.5)
    return x.add(noise, alpha=2 * reach).abs_().sub_(1).abs_().neg_().add_(1)
