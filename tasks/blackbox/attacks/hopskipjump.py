"""HopSkipJump, first published as Boundary Attack++."""

import itertools

import torch
from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.tasks.blackbox.attack import QueryAttack
from quintain.tasks.blackbox.attacks.boundary import bisect, fooling_start
from quintain.tasks.blackbox.attacks.directions import Directions
from quintain.tasks.blackbox.harness.batch import Batch, BatchSearch, Candidates, Rows
from quintain.tasks.nn.norms import lengths, per_image, steepest

_HALVINGS = 12


class HopSkipJump(QueryAttack, name="hopskipjump"):
    """Bisects to the decision boundary, estimates its normal from labels alone, and steps along it.

    Chen, Jordan and Wainwright, "HopSkipJumpAttack: a query-efficient decision-based attack", IEEE S&P 2020,
    algorithms 1 and 2. Probes point to random corners of the cube, not anywhere on the sphere, and are
    windows on one table of signs. They are longer than the paper's 1/d of the distance, which float32 cannot
    resolve on large images, and the bisection is coarser to match. A targeted search starts from a test image
    of the target class.
    """

    norms = ("linf", "l2")

    probes: int = Field(30, ge=2)
    """Probes in the first estimate. Iteration t takes √t times as many."""
    delta: Number = Field(0.05, gt=0, le=1)
    """A probe's length, as a share of the L2 distance to the image."""

    @property
    def paced(self) -> bool:
        return False

    def search_batch(self, batch: Batch) -> BatchSearch:
        directions, norm = Directions("signs", batch), batch.threat.norm

        def ahead(rows: Rows, _: slice = slice(None)) -> Tensor:
            return torch.addcmul(batch.x[rows], batch.step[rows], per_image(batch.length[rows])).clamp_(0, 1)

        yield from fooling_start(batch)
        for t in itertools.count(1):
            yield from self.boundary(batch)
            batch.step = steepest((yield from self.normal(batch, directions, t)), norm)
            batch.length, batch.pending = lengths(batch.x - batch.images, norm) / t**0.5, batch.full(True)
            for _ in range(_HALVINGS):
                fooled = (yield Candidates(ahead, where=batch.pending)).fooled
                batch.pending &= ~fooled
                batch.length = torch.where(batch.pending, batch.length / 2, batch.length)
                if not batch.pending.any():
                    break
            batch.length = batch.length * ~batch.pending
            batch.x = ahead(slice(None))

    def boundary(self, batch: Batch) -> BatchSearch:
        """Move `batch.x` to its nearest projection towards the image that still fools the model."""
        batch.offset, batch.far = batch.x - batch.images, batch.full(1.0)
        batch.largest = lengths(batch.offset, "linf")

        def path(rows: Rows, share: Tensor) -> Tensor:
            if batch.threat.norm == "l2":
                return torch.addcmul(batch.images[rows], batch.offset[rows], per_image(share)).clamp_(0, 1)
            reach = per_image(share * batch.largest[rows])
            return batch.offset[rows].clamp_min(-reach).clamp_max_(reach).add_(batch.images[rows]).clamp_(0, 1)

        yield from bisect(batch, path, self.delta / batch.x[0].numel() ** 0.5)
        batch.x = path(slice(None), batch.far)

    def normal(self, batch: Batch, directions: Directions, t: int) -> BatchSearch:
        """Σ (φ − mean φ)·u over probes u, where φ is +1 for those that fool the model (equation 16)."""
        count = int(self.probes * t**0.5)
        batch.offsets = directions.draw(batch, t, count)
        batch.length = lengths(batch.x - batch.images, "l2") * (self.delta / batch.x[0].numel() ** 0.5)
        batch.length.clamp_min_(batch.threat.level / 2)  # Shorter probes would be lost in the rounding.

        def probes(rows: Rows, columns: slice) -> Tensor:
            return directions.probes(batch.x[rows], batch.offsets[rows, columns], batch.length[rows, None])

        phi = 2.0 * (yield Candidates(probes, count)).fooled - 1
        mean = phi.mean(1, keepdim=True)
        return directions.weighted_sum(batch.offsets, phi - mean * (phi != phi[:, :1]).any(1, keepdim=True))
