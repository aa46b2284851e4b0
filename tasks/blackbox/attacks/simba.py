"""The simple black-box attack."""

import functools
from typing import Literal

import numpy as np
import scipy.fft
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat


@functools.cache
def axis_basis(kind: str, size: int) -> Array:
    """Orthonormal rows along one axis. An image's basis vectors are outer products of two of them."""
    identity = np.eye(size, dtype=np.float32)
    return identity if kind == "pixel" else scipy.fft.idct(identity, norm="ortho")


class Simba(ScoreAttack, name="simba"):
    """Tries a step each way along orthonormal directions in random order, and keeps any that lowers the loss.

    Guo, Gardner, You, Wilson and Weinberger, "Simple black-box adversarial attacks", ICML 2019, algorithm 1.
    Each candidate is projected onto the threat's ball, and the directions are reshuffled once all are used.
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

    def length(self, sample: Sample) -> float:
        eps = sample.threat.eps
        if sample.threat.norm == "l2":
            return eps / 12
        # A pixel may have to cross the whole ball; a cosine's crest is 2/√(HW) of its length.
        return 2 * eps if self.basis == "pixel" else eps * float(sample.image[0].size ** 0.5) / 4

    def search(self, sample: Sample) -> Search:
        image, threat = sample.image, sample.threat
        down, across = (axis_basis(self.basis, size) for size in image.shape[1:])
        if self.basis == "dct":
            down, across = (rows[: self.frequencies or min(28, -(-len(rows) // 2))] for rows in (down, across))
        down = down[:, :, None] * (self.step or self.length(sample))
        space = (len(image), len(down), len(across))
        low, high = threat.box(image)

        best = image[None]
        lowest = (yield best).loss[0]
        while True:
            order = sample.rng.permutation(int(np.prod(space)))[: threat.budget]
            for plane, row, column in np.transpose(np.unravel_index(order, space)).tolist():
                step = down[row] * across[column]
                for move in (np.add, np.subtract):
                    candidate = best.copy()
                    moved = move(best[0, plane], step, out=candidate[0, plane])
                    np.minimum(np.maximum(moved, low[plane], out=moved), high[plane], out=moved)
                    if threat.norm == "l2":
                        candidate = threat.project(candidate, image)
                    loss = (yield candidate).loss[0]
                    if loss < lowest:
                        best, lowest = candidate, loss
                        break
