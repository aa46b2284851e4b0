"""The threat model: what the attacker may change, ask and see."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from quintain.core.spec import Number, Spec
from quintain.core.steps import Array

Norm = Literal["linf", "l2", "l0"]
Access = Literal["label", "top-k", "scores", "gradients"]
ACCESS: tuple[Access, ...] = ("label", "top-k", "scores", "gradients")
"""From least to most; each level includes those before it."""


class Threat(Spec):
    norm: Norm = "linf"
    """How a change is measured. `l0` counts pixels."""
    eps: Number = Field(gt=0)
    """The radius, for pixels in [0, 1]."""
    budget: int = Field(1000, ge=1, le=10**8)
    """Queries per image. A gradient counts as one. Left out, `auto`, `autoattack` and `fmn` choose their own."""
    access: Access | None = None
    """The most that any attack may see. By default each sees what it needs."""
    top_k: int = Field(1, ge=1)
    """How many classes `top-k` access shows."""
    digits: int | None = Field(None, ge=1, le=15)
    """The decimals to which the probabilities that an attacker sees are rounded."""
    levels: int | None = Field(None, ge=2, le=4096)
    """The values that a pixel can take, in every query and example; 256 means 8-bit images."""
    target: Literal["next", "random"] | int | None = None
    """The class that a targeted attack must reach: the one after the true class, a seeded draw, or a number."""
    draws: int = Field(21, ge=1)
    """Fresh draws from which the judge takes the majority, when the model's label is random."""

    @model_validator(mode="after")
    def _check_units(self) -> Self:
        if self.norm == "linf" and self.eps >= 1:
            raise ValueError(f"eps is for pixels in [0, 1], so {self.eps:g} allows any image. Try {self.eps:g}/255.")
        if self.norm == "l0" and self.eps != int(self.eps):
            raise ValueError("under l0, eps is a whole number of pixels.")
        if isinstance(self.target, int) and self.target < 0:
            raise ValueError("a target class counts from 0.")
        if self.norm != "l0" and self.radius < self.level:
            raise ValueError(f"with {self.levels} levels the least change is {self.level:g}, which is more than eps.")
        return self

    @property
    def level(self) -> float:
        """The least change of a pixel; 0 if there is no least."""
        return 1 / (self.levels - 1) if self.levels else 0

    def replace(self, **changes: Any) -> Self:
        """The copy still knows which keys were set."""
        return type(self)(**{key: getattr(self, key) for key in self.model_fields_set} | changes)

    def distance(self, x: Array, image: Array) -> Array:
        """From `image` to each row of `x` (N, C, H, W)."""
        delta = x - image
        if self.norm == "l0":
            return np.asarray(delta.any(axis=1).sum(axis=(1, 2)), float)
        flat = delta.reshape(len(x), -1)
        return np.abs(flat).max(axis=1) if self.norm == "linf" else _lengths(flat)

    @property
    def radius(self) -> float:
        """`eps`, and the rounding that float32 pixels add to a change of exactly that size."""
        return self.eps + 2e-7 if self.norm == "linf" else self.eps * (1 + 1e-5) + 1e-6

    def box(self, image: Array) -> tuple[Array, Array]:
        """The lowest and highest value that each pixel may take."""
        reach = self.eps if self.norm == "linf" else 1
        return np.maximum(image - reach, 0), np.minimum(image + reach, 1)

    def project(self, x: Array, image: Array, eps: float | None = None) -> Array:
        """The rows of `x`, brought inside the L∞ or L2 ball around `image` and inside the pixel range."""
        eps = self.eps if eps is None else eps
        delta: Array = x - image
        if self.norm == "linf":
            delta.clip(-eps, eps, out=delta)
        else:
            flat = delta.reshape(len(x), -1)
            delta *= (eps / np.maximum(_lengths(flat), eps)).reshape(-1, 1, 1, 1)
        delta += image
        return delta.clip(0, 1, out=delta)


def _lengths(rows: Array) -> Array:
    """A pairwise sum. On a large image, a float32 dot product can err by more than `Threat.radius` allows."""
    return np.sqrt(np.square(rows).sum(axis=1))
