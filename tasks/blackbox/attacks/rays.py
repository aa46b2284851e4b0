"""RayS."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.tasks.blackbox.attack import QueryAttack
from quintain.tasks.blackbox.attacks.boundary import fooling_start
from quintain.tasks.blackbox.harness.batch import Batch, BatchSearch, Candidates, Rows
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import per_image


class Rays(QueryAttack, name="rays"):
    """Flips ever smaller blocks of a sign vector, keeping those that bring the decision boundary closer.

    Chen and Gu, "RayS: a ray searching method for hard-label adversarial attack", KDD 2020, algorithms 1
    and 3. Once blocks are single values, it starts again from the largest.

    The paper is untargeted, and among many classes few rays meet the target. So a targeted search starts with the
    signs that lead to a test image of that class, and a value goes no further than that image's does. That limit
    gives way as the radius shrinks: within eps, every query is a corner of the ball, as in the paper.
    """

    tolerance: Number = Field(1e-3, gt=0)
    """Where bisection stops, as an L2 distance."""

    @property
    def paced(self) -> bool:
        return False

    def search_batch(self, batch: Batch) -> BatchSearch:
        """At each step, an image tries its next block at its best radius, or bisects along a flip that passed."""
        blocks, eps = _Blocks(batch), batch.threat.eps
        tolerance = self.tolerance / batch.images[0].numel() ** 0.5

        def along(rows: Rows, _: slice) -> Tensor:
            size = per_image(batch.tried[rows])
            if batch.targeted:
                size = batch.reach[rows].clamp((1 - size) * (eps / (1 - eps)), size)
            return torch.addcmul(batch.images[rows], batch.direction[rows], size).clamp_(0, 1)

        # The first block is the whole image. At an L∞ radius of 1 every pixel is saturated, so no boundary is further.
        batch.direction, batch.block = torch.full_like(batch.images, -1), batch.full(0)
        if batch.targeted:
            yield from fooling_start(batch)
            batch.direction.masked_fill_(batch.x > batch.images, 1)
            batch.reach = (batch.x - batch.images).abs_()
        batch.radius = batch.far = batch.full(1.0).double()
        batch.near, batch.bisecting, batch.found = torch.zeros_like(batch.far), batch.full(False), batch.full(False)
        while True:
            batch.middle = torch.where(batch.bisecting, (batch.near + batch.far) / 2, batch.radius)
            batch.tried = batch.middle.float()
            fooled = (yield Candidates(along)).fooled
            far, near = torch.where(fooled, batch.middle, batch.far), torch.where(fooled, batch.near, batch.middle)
            passed = batch.bisecting | fooled
            done = ~passed | (far - near <= tolerance)
            better = done & passed & ((far < batch.radius) | ~batch.found)
            batch.radius, batch.found, batch.bisecting = (
                torch.where(better, far, batch.radius),
                batch.found | better,
                ~done,
            )
            batch.far, batch.near = torch.where(done, batch.radius, far), near.masked_fill_(done, 0)
            blocks.flip(
                batch.direction, torch.stack([batch.block, batch.block + 1]), torch.stack([done & ~better, done])
            )
            batch.block += done


class _Blocks:
    """The blocks in the order in which they are tried, as far as the budget can reach."""

    def __init__(self, batch: Batch) -> None:
        self._size = size = batch.images[0].numel()
        sides = [-(-size // 2**stage) for stage in range((size - 1).bit_length() + 1)]
        stages = [np.arange(0, size, side)[: batch.threat.budget + 1] for side in sides]
        starts = np.concatenate(stages)[: batch.threat.budget + 1]
        sizes = np.minimum(np.repeat(sides, [len(stage) for stage in stages])[: len(starts)], size - starts)
        self._runs = np.gcd.accumulate(sizes)  # Up to each block, all blocks consist of whole runs of this length.
        self._spans = to_device(np.stack([starts, sizes]), batch.images.device)

    def flip(self, direction: Tensor, blocks: Tensor, chosen: Tensor) -> None:
        """Negate in place the (K, N) blocks that are `chosen`, at a cost in proportion to their sizes."""
        run = int(self._runs[min(int(blocks.max()), len(self._runs) - 1)])
        starts, sizes = self._spans[:, blocks % len(self._runs)] // run
        starts += torch.arange(len(direction), device=direction.device) * (self._size // run)
        flat = direction.view(-1, run)
        for first, counts in zip(starts, sizes * chosen, strict=True):
            index = (first - counts.cumsum(0) + counts).repeat_interleave(counts)
            index += torch.arange(len(index), device=index.device)
            flat.index_copy_(0, index, flat.index_select(0, index).neg_())
