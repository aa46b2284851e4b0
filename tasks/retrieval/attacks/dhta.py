"""Attacks that descend towards an anchor code."""

import math

from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.tasks.nn.devices import sized_by
from quintain.tasks.nn.gradients import gradient_of, pgd
from quintain.tasks.retrieval.attack import Batch, HashAttack, Target

_STEEPNESS = (*[0.1] * 5, 0.2, 0.3, 0.5, 0.7, 1.0)


class Dhta(HashAttack, name="dhta"):
    """Descends towards the code that lies nearest to several items of the target.

    Bai, Chen, Li, Wu, Guo, Xia and Yang, "Targeted attack for deep hashing based retrieval", ECCV 2020. The schedule
    of the tanh is stretched to `steps`, and the step, which the paper gives for 224 pixels, follows the image's size.
    """

    steps: int = Field(2000, ge=1)
    """Steps along the normalised gradient."""
    step: Number = Field(0.08, gt=0)
    """The length of a step as a share of eps; under L∞, its root mean square over pixels."""
    items: int = Field(9, ge=1)
    """Database items with exactly the target's labels, which vote on the anchor."""

    def gradients(self, target: Target) -> int:
        return self.steps

    @sized_by("shard")
    def craft(self, batch: Batch) -> Tensor:
        context, ball, anchors = batch.context, batch.ball, batch.anchors(self.items)

        def slope(x: Tensor, step: int) -> Tensor:
            context.progress(step / self.steps)
            alpha = _STEEPNESS[step * len(_STEEPNESS) // self.steps]
            return gradient_of(lambda x: -(anchors * (alpha * batch.output(x)).tanh()).mean(1), x)

        size = self.step * ball.eps * (math.sqrt(ball.centre[0].numel()) if ball.norm == "linf" else 1)
        return pgd(slope, ball, ball.centre, self.steps, size, "l2")


class P2p(Dhta, name="p2p"):
    """Descends towards the code of one item of the target.

    The point-to-point baseline of Bai et al., "Targeted attack for deep hashing based retrieval", ECCV 2020.
    """

    steps: int = Field(500, ge=1)
    """Steps along the normalised gradient."""
    items: int = Field(1, ge=1, le=1, repr=False)
