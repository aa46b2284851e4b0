"""The simple black-box attack."""

import functools
from typing import Literal

import numpy as np
import scipy.fft
import torch
from pydantic import Field
from torch import Tensor

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox.attack import TopKAttack
from quintain.tasks.blackbox.harness.batch import Batch, BatchSearch, Edit, Runs
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.nn import streams
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.norms import project


@functools.cache
def cosines(size: int) -> Array:
    """Orthonormal rows along one axis. An image's basis vectors are outer products of two of them."""
    return scipy.fft.idct(np.eye(size, dtype=np.float32), norm="ortho")  # type: ignore[no-any-return]


class Simba(TopKAttack, name="simba"):
    """Tries a step each way along orthonormal directions in random order, and keeps any that lowers the loss.

    Guo, Gardner, You, Wilson and Weinberger, "Simple black-box adversarial attacks", ICML 2019, algorithm 1.
    Each candidate is projected onto the threat's ball, and once all directions are used they are tried again.
    """

    norms = ("linf", "l2")

    basis: Literal["dct", "pixel"] = "dct"
    """Cosines of low frequency, or single values."""
    frequencies: int | None = Field(None, ge=1)
    """DCT frequencies along each side. By default half the side, and at most 28."""
    step: Number | None = Field(None, gt=0)
    """The L2 length of a step. By default it follows from eps."""

    @property
    def paced(self) -> bool:
        return False

    def edits_locally(self, threat: Threat) -> bool:
        return self.basis == "pixel" and self.repeats == 1

    def length(self, threat: Threat, pixels: int) -> float:
        if self.step or threat.norm == "l2":
            return self.step or threat.eps / 12
        # A pixel may have to cross the whole ball; a cosine's crest is 2/√(HW) of its length.
        return 2 * threat.eps if self.basis == "pixel" else threat.eps * float(pixels**0.5) / 4

    def search_batch(self, batch: Batch) -> BatchSearch:
        threat, (_, channels, height, width) = batch.threat, batch.images.shape
        eps, pixels = threat.eps, height * width
        down, across = (
            to_device(cosines(size)[: self.frequencies or min(28, -(-size // 2))], batch.images.device)
            for size in (height, width)
        )
        count = channels * (len(down) * len(across) if self.basis == "dct" else pixels)
        shuffled = (streams.bits(part, 0, count) for part in batch.streams.split(max(1, 2**22 // count)))
        batch.order = torch.cat([keys.topk(min(count, threat.budget)).indices for keys in shuffled])
        batch.position, batch.back = batch.full(0), batch.full(False)

        def moved(direction: Tensor, length: Tensor) -> tuple[Runs, Tensor]:
            """The places that a step changes, and their new values."""
            if self.basis == "pixel":
                pixel = Runs(batch, direction)
                return pixel, pixel.read(batch.best).add_(length[:, None])
            plane, wave = Runs(batch, direction % channels * pixels, pixels), direction[:, 0] // channels
            values, rows, columns = plane.read(batch.best), down[wave // len(across)], across[wave % len(across)]
            values.view(-1, height, width).addcmul_((rows * length)[:, :, None], columns[:, None])
            return plane, values

        if threat.norm == "linf":
            batch.low, batch.high = (batch.images - eps).clamp_(min=0), (batch.images + eps).clamp_(max=1)
        yield batch.images
        while True:
            direction = batch.order.gather(1, batch.position[:, None] % batch.order.shape[1])
            runs, values = moved(direction, self.length(threat, pixels) * (1 - 2.0 * batch.back[:, None]))
            if threat.norm == "linf":
                answers = yield Edit(runs, values.clamp_(runs.read(batch.low), runs.read(batch.high)))
            else:
                answers = yield project(runs.write(batch.best.clone(), values.clamp_(0, 1)), batch.images, eps, "l2")
            batch.position += answers.kept | batch.back
            batch.back = ~(answers.kept | batch.back)
